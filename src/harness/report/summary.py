"""One run, at a glance. A line whose figures a result lacks is left out."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from harness.report.advice_rows import ADVICE_ROWS, TUNE_ROWS
from harness.report.check_rows import CHECK_ROWS
from harness.report.figures import abridged, counted, figure, interval, unit_of
from harness.report.terminal import console, plain, print_error
from harness.results.record import RESULT_FILE, Result
from harness.results.settings import title_parts

_LABELS = {"failed": "Error", "timeout": "Timed out", "unsupported": "Unsupported"}


def print_summary(result: Result, folder: Path) -> None:
    out = console()
    if result.status == "ok":
        out.print(plain(f"\n{' · '.join(title_parts(result))}", "bold"))
        for label, text in summary_rows(result):
            style = (
                "bold red"
                if text.startswith("FAIL")
                else "bold"
                if label in ("Rate", "Use")
                else ""
            )
            out.print(plain(f"  {label:<10}", "dim") + plain(text, style))
        print_warnings(result.warnings)
    else:
        print_error(result.error or "", _LABELS[result.status])
    out.print(plain(f"Result: {folder / RESULT_FILE}", "dim"))
    print_wandb(result)


def print_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        console().print(plain("  ! ", "yellow") + plain(warning))


def print_wandb(result: Result) -> None:
    run = result.details.get("wandb", {})
    if run.get("mode") == "online":
        console().print(plain(f"W&B: {run['url']}", "dim"))
    elif run.get("mode") == "offline":
        console().print(
            plain(f"W&B, offline. To upload: wandb sync {shlex.quote(run['folder'])}", "dim")
        )


def summary_rows(result: Result) -> list[tuple[str, str]]:
    rows = []
    for label, describe in _ROWS.items() if result.status == "ok" else ():
        # `details` is free-form, and a report reads results that other releases wrote.
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            rows += [("" if n else label, line) for n, line in enumerate(describe(result))]
    return rows


def _rate(result: Result) -> list[str]:
    if (rate := result.metrics.samples_per_s).mean is None:
        return []
    span = f"95% interval {interval(rate)}, " if interval(rate) else ""
    repeats = counted(len(result.trials), "repeat")
    return [f"{figure(rate.mean or 0)} {unit_of(result)}/s ({span}{repeats})"]


def _baseline(result: Result) -> list[str]:
    baseline = result.details["baseline"]
    verdict = "FAIL: slower" if baseline["slower"] else "pass: no slower"
    against = (
        f"{baseline['ratio']:.0%} of its {figure(baseline['samples_per_s'])} {unit_of(result)}/s"
    )
    return [f"{verdict} than noise and tolerance allow, at {against}"]


def _known(*parts: tuple[str, float | None]) -> list[str]:
    line = ", ".join(form.format(figure(value)) for form, value in parts if value is not None)
    return [line] if line else []


def _wait(result: Result) -> list[str]:
    median, p99 = result.metrics.wait_p50_ms, result.metrics.wait_p99_ms
    return _known(("{} ms a batch at the median", median), ("{} ms at p99", p99))


def _phases(result: Result) -> list[str]:
    return _known(
        ("index {} s", result.details.get("index_s")),
        ("open {} s", result.metrics.init_s),
        ("first batch {} s", result.metrics.first_batch_s),
        ("epoch {} s", result.metrics.epoch_s),
    )


def _cost(result: Result) -> list[str]:
    return _known(
        ("{} ms of CPU a sample", result.metrics.cpu_ms_per_sample),
        ("{} MB of memory", result.metrics.peak_pss_mb),
        ("{} MB on GPUs", result.metrics.peak_gpu_mb),
    )


def _loader(result: Result) -> list[str]:
    details, cores = result.details, result.trials[0].ranks[0].cores
    batch = details.get("batch_size") if "loader" in details else result.config["batch_size"]
    workers = f"{counted(details['workers'], 'worker')} on " if "workers" in details else ""
    parts = [
        batch and f"batch {batch}",
        workers + counted(cores, "core"),
        details.get("decoder") not in (None, "nothing", "your dataset")
        and f"decoded by {details['decoder']}",
        "counted_by" in details and f"samples counted by {details['counted_by']}",
        f"to {details['device']}",
    ]
    line = ", ".join(part for part in parts if part)
    if "dali_stages" not in details:
        return [line]
    reason = f" ({details['decoder_reason']})" if "decoder_reason" in details else ""
    return [line, f"DALI: {details['dali_stages']}{reason}"]


def _ranks(result: Result) -> list[str]:
    slowest = result.details["straggler"]
    return [
        f"{result.env['world_size']} over {result.details['collectives']}; the slowest, rank "
        f"{slowest['rank']} on {slowest['host']}, waits for data {slowest['wait_share']:.0%} of "
        f"the time, the others {slowest['others_wait_share']:.0%}"
    ]


def _waste(result: Result) -> list[str]:
    metrics, parts = result.metrics, []
    if metrics.tokens_per_s is not None:
        parts.append(f"{figure(metrics.tokens_per_s)} useful tokens/s")
    if metrics.padding_share is not None:
        parts.append(f"{metrics.padding_share:.1%} of each sequence is padding")
    if metrics.idle_share is not None and result.env["world_size"] > 1:
        parts.append(f"uneven costs would idle ranks {metrics.idle_share:.1%} of the time")
    return ["; ".join(parts)] if parts else []


def _storage(result: Result) -> list[str]:
    metrics = result.metrics
    line = _known(
        ("{} MB/s", metrics.mb_per_s),
        ("{} requests a sample", metrics.requests_per_sample),
        ("{} bytes fetched for each one used", metrics.fetched_over_used),
    )
    return line if metrics.retries is None else [f"{line[0]}, {metrics.retries:,} retries"]


def _text(result: Result) -> list[str]:
    metrics = result.metrics
    if metrics.characters_per_s is None:
        return []
    ends = f"{metrics.label_0_share:.1%} of samples have label 0"
    return [f"{figure(metrics.characters_per_s)} characters/s; {ends}"]


def _sources(result: Result) -> list[str]:
    sources = result.details["sources"].items()
    lines = [f"{name}: {own['delivered']:,} of {own['asked']:,} rows" for name, own in sources]
    return abridged(lines, "sources")


def _data(result: Result) -> list[str]:
    details, cache = result.details, result.details["cache"]
    samples = (
        "a stream" if details["samples"] is None else f"{details['samples']:,} {unit_of(result)}"
    )
    line = (
        f"{samples} in {counted(details['files'], 'file')}, "
        f"{figure(details['data_bytes'] / 1e6)} MB, cache {cache['mode']}"
    )
    resident = cache["resident_share"]
    return [line if resident is None else f"{line} ({resident:.0%} resident)"]


def _skipped(result: Result) -> list[str]:
    lines = [f"{path}: {why}" for path, why in result.details["skipped_files"].items()]
    return abridged(lines, "skipped_files")


_ROWS: dict[str, Callable[[Result], list[str]]] = {
    "Rate": _rate,
    "Baseline": _baseline,
    **ADVICE_ROWS,
    **CHECK_ROWS,
    "Wait": _wait,
    "Phases": _phases,
    "Cost": _cost,
    "Loader": _loader,
    "Ranks": _ranks,
    "Waste": _waste,
    "Storage": _storage,
    "Text": _text,
    "Data": _data,
    "Sources": _sources,
    "Skipped": _skipped,
    **TUNE_ROWS,
}
