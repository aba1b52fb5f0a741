"""The summary of one run, as the terminal and the page show it.

Each row is a function from a result to its lines, and returns none if the result has nothing to
say on the subject. The rows on measurements are here. `_ROWS` lists the short summary that the
terminal prints, and `_FURTHER_ROWS` what the page adds to it.
"""

import os
import shlex
from collections.abc import Callable, Collection
from pathlib import Path

from harness.report import advice_rows, cause_rows, change_rows, check_rows, tuning_rows
from harness.report.formatting import (
    abridged,
    counted,
    figure,
    interval,
    layout_cost,
    layout_projection,
    ratio_interval,
    times,
    title_parts,
    unit_of,
)
from harness.report.terminal import console, plain, print_error
from harness.results.details import Changes, SourceRows, WandbRun
from harness.results.result import RESULT_FILE, Result
from harness.system.errors import bad_place

_Rows = dict[str, Callable[[Result], list[str]]]

_ERROR_LABELS = {"failed": "Error", "timeout": "Timed out", "unsupported": "Unsupported"}


def _is_current_folder(folder: str | None) -> bool:
    try:
        return folder == os.getcwd()
    except OSError:  # the user's code has deleted it
        return False


def print_summary(result: Result, folder: Path, typed_command: str | None = None) -> None:
    """Print the rows and warnings of a run, or its error, and then where its result is.

    `typed_command` is the command after `--` with its secrets, for the lines that are meant to be
    pasted. Only a terminal gets it, since other output may be kept in a log.
    """
    out = console()
    if _has_figures(result):
        out.print(plain(f"\n{' · '.join(title_parts(result))}", "bold"))
        result = result.model_copy(deep=True)
        if _is_current_folder(result.cwd):
            result.cwd = None  # so that its commands need no `cd`
        if typed_command and out.file.isatty():
            result.config["data"]["command"] = typed_command
        print_rows([*summary_rows(result), *_baseline_hint(result, folder)])
        print_warnings(result.warnings)
    if result.status in _ERROR_LABELS:
        print_error(result.error or "", _ERROR_LABELS[result.status])
    out.print(plain(f"Result: {folder / RESULT_FILE}", "dim"))
    print_wandb(result.details.wandb)


def print_changes(
    before: tuple[Path, Result], after: tuple[Path, Result], changes: Changes
) -> None:
    """Print what changed between two watched runs, which are given with their files."""
    rows = {
        label: [f"{title_parts(result)[-1]} ({path})"]
        for label, (path, result) in (("Before", before), ("After", after))
    }
    rows["Rate"] = change_rows.rate_lines(changes)
    rows["Changed"] = change_rows.code_lines(changes)
    rows["Findings"] = change_rows.finding_lines(changes)
    print_rows([("" if n else label, text) for label in rows for n, text in enumerate(rows[label])])


def print_rows(rows: list[tuple[str, str]]) -> None:
    for label, text in rows:
        console().print(plain(f"  {label:<10}", "dim") + plain(text, _style(label, text)))


def _baseline_hint(result: Result, folder: Path) -> list[tuple[str, str]]:
    """Name the page of a before and after, or say how to get one if there is a repair to make."""
    details = result.details
    if details.changes:
        return [("Compared", details.changes.report)] if details.changes.report else []
    has_finding = any(not finding.accepted for finding in result.audit.findings)
    if not (details.watch and (details.causes or has_finding)) or details.sweep:
        return []
    if any(_is_current_folder(str(parent)) for parent in folder.parents):
        folder = folder.relative_to(Path.cwd())
    return [("Then", f"After your repair, watch again with {shlex.quote(f'baseline={folder}')}")]


def _has_figures(result: Result) -> bool:
    """Say whether there is more to show than an error. A watched job may fail late."""
    return result.status == "ok" or result.details.watch is not None


def _style(label: str, text: str) -> str:
    if text.startswith("FAIL"):
        return "bold red"
    return "bold" if label in ("Rate", "Use", "Waiting", "Cure") else ""


def print_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        console().print(plain("  ! ", "yellow") + plain(warning))


def print_wandb(run: WandbRun | None) -> None:
    """Print the address of the W&B run, or the command that uploads an offline one."""
    if run and run.mode == "online":
        console().print(plain(f"W&B: {run.url}", "dim"))
    elif run and run.mode == "offline" and run.folder:
        command = f"wandb sync {shlex.quote(run.folder)}"
        console().print(plain(f"W&B, offline. To upload: {command}", "dim"))


def summary_rows(result: Result) -> list[tuple[str, str]]:
    """Return the label and text of each line. Only the first line of a row has a label."""
    return _lines(result, _ROWS, _BENCHMARK_ONLY if result.details.watch else ())


def page_rows(result: Result) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Return the lines that go above a run's tables on the page, and those that go below."""
    in_tables = ["Slowest", "Cure"] if result.details.causes else ["Slowest"]
    above = _lines(result, _ROWS, [*in_tables, *_FURTHER_ROWS.keys() - {"Limit"}, "Page"])
    return above, _lines(result, _FURTHER_ROWS, [label for label, _ in above])


def all_rows(result: Result) -> dict[str, list[str]]:
    """Return the lines of each row by its label, for a job's page. Charts replace `Slowest`."""
    if not (_has_figures(result) or result.trials or result.details.scan):
        return {}
    rows = {label: describe(result) for label, describe in (_ROWS | _FURTHER_ROWS).items()}
    return {
        label: rows[label] for label in rows if rows[label] and label not in ("Slowest", "Page")
    }


def _lines(result: Result, rows: _Rows, left_out: Collection[str]) -> list[tuple[str, str]]:
    if not _has_figures(result):
        return []
    return [
        (label if number == 0 else "", line)
        for label, describe in rows.items()
        if label not in left_out
        for number, line in enumerate(describe(result))
    ]


def _line_of_figures(*parts: tuple[str, float | None]) -> list[str]:
    """Put each figure that is not None into its template, and join them into at most one line."""
    texts = [template.format(figure(value)) for template, value in parts if value is not None]
    return [", ".join(texts)] if texts else []


def _rate(result: Result) -> list[str]:
    rate = result.metrics.samples_per_s
    if rate.mean is None:
        return []
    basis = "in the job" if result.details.watch else counted(len(result.trials), "repeat")
    if span := interval(rate):
        basis = f"95% interval {span}, {basis}"
    line = f"{figure(rate.mean)} {unit_of(result)}/s ({basis})"
    if counted_by := result.details.counted_by:
        line += f"; a guess, with samples counted by {counted_by}"
    return [line]


def _baseline(result: Result) -> list[str]:
    baseline = result.details.baseline
    if changes := result.details.changes:
        first, *others = change_rows.rate_lines(changes)
        return [f"FAIL. {first}" if baseline and baseline.slower else first, *others]
    if baseline is None:
        return []
    if baseline.slower:
        verdict = "FAIL: slower than noise and tolerance allow"
    elif baseline.verdict == "slower":
        verdict = "pass: slower, but not surely by more than the tolerance"
    else:
        verdict = f"pass: {baseline.verdict or 'no slower'}"
    rate = f"{times(baseline.ratio)} its {figure(baseline.samples_per_s)} {unit_of(result)}/s"
    if baseline.ratio_low and baseline.ratio_high:
        span = ratio_interval(baseline.ratio_low, baseline.ratio_high)
        rate += f" (95% interval {span}×, unpaired)"
    return [f"{verdict}, at {rate}"]


def _wait(result: Result) -> list[str]:
    return _line_of_figures(
        ("{} ms a batch at the median", result.metrics.wait_p50_ms),
        ("{} ms at p99", result.metrics.wait_p99_ms),
    )


def _phases(result: Result) -> list[str]:
    return _line_of_figures(
        ("index {} s", result.details.index_s),
        ("open {} s", result.metrics.init_s),
        ("first batch {} s", result.metrics.first_batch_s),
        ("epoch {} s", result.metrics.epoch_s),
    )


def _cost(result: Result) -> list[str]:
    return _line_of_figures(
        ("{} ms of CPU a sample", result.metrics.cpu_ms_per_sample),
        ("{} MB of memory", result.metrics.peak_pss_mb),
        ("{} MB on GPUs", result.metrics.peak_gpu_mb),
    )


def _loader(result: Result) -> list[str]:
    details = result.details
    if not (details.device and result.trials and result.trials[0].ranks):
        return []
    parts = []
    if batch_size := details.batch_size if details.loader else result.config.get("batch_size"):
        parts.append(f"batch {batch_size}")
    cores = counted(result.trials[0].ranks[0].cores, "core")
    if details.workers is None:
        parts.append(cores)
    else:
        parts.append(f"{counted(details.workers, 'worker')} on {cores}")
    if details.decoder not in (None, "nothing", "your dataset"):
        parts.append(f"decoded by {details.decoder}")
    if details.data_loaders:
        parts.append(f"in {details.data_loaders} DataLoaders")
    if not details.watch:  # a script moves its batches itself
        parts.append(f"to {details.device}")

    lines = [", ".join(parts)]
    if details.dali_stages:
        reason = f" ({details.decoder_reason})" if details.decoder_reason else ""
        lines.append(f"DALI: {details.dali_stages}{reason}")
    return lines


def _ranks(result: Result) -> list[str]:
    slowest = result.details.straggler
    if slowest is None:
        return []
    over = f" over {result.details.collectives}" if result.details.collectives else ""
    return [
        f"{result.world_size}{over}; the slowest, rank "
        f"{slowest.rank} on {slowest.host}, waits for data {slowest.wait_share:.0%} of "
        f"the time, the others {slowest.others_wait_share:.0%}"
    ]


def _pictures(result: Result) -> list[str]:
    return [path] if (path := result.details.sample_sheet) else []


def _waste(result: Result) -> list[str]:
    metrics = result.metrics
    parts = []
    if metrics.tokens_per_s is not None:
        parts.append(f"{figure(metrics.tokens_per_s)} useful tokens/s")
    if metrics.padding_share is not None:
        parts.append(f"{metrics.padding_share:.1%} of each sequence is padding")
    if metrics.idle_share is not None and result.world_size > 1:
        parts.append(f"uneven costs would idle ranks {metrics.idle_share:.1%} of the time")
    return ["; ".join(parts)] if parts else []


def _storage(result: Result) -> list[str]:
    metrics = result.metrics
    lines = _line_of_figures(
        ("{} MB/s", metrics.mb_per_s),
        ("{} requests a sample", metrics.requests_per_sample),
        ("{} bytes fetched for each one used", metrics.fetched_over_used),
    )
    if lines and metrics.retries is not None:
        lines[0] += f", {metrics.retries:,} retries"
    return lines


def _text(result: Result) -> list[str]:
    rate, label_0_share = result.metrics.characters_per_s, result.metrics.label_0_share
    if rate is None or label_0_share is None:
        return []
    return [f"{figure(rate)} characters/s; {label_0_share:.1%} of samples have label 0"]


def _data(result: Result) -> list[str]:
    details = result.details
    if details.cache is None or details.files is None or details.data_bytes is None:
        return []
    samples = "a stream" if details.samples is None else f"{details.samples:,} {unit_of(result)}"
    line = (
        f"{samples} in {counted(details.files, 'file')}, "
        f"{figure(details.data_bytes / 1e6)} MB, cache {details.cache.mode}"
    )
    if details.cache.resident_share is not None:
        line += f" ({details.cache.resident_share:.0%} resident)"
    return [line]


def _layout(result: Result) -> list[str]:
    """Describe a run's copy, if it read one."""
    layout = result.details.layout
    if layout is None or layout.name == "source":
        return []
    return [
        f"{layout.name}: {layout_cost(layout)}",
        *layout_projection(layout),
        f"kept in {layout.folder}",
    ]


def _sources(result: Result) -> list[str]:
    lines = [
        f"{name}: {rows.delivered:,} of {rows.asked:,} rows"
        for name, rows in (result.details.sources or {}).items()
        if isinstance(rows, SourceRows)  # and not redacted
    ]
    return abridged(lines, "sources")


def _skipped(result: Result) -> list[str]:
    skipped = result.details.skipped_files or {}
    return abridged([bad_place(*entry) for entry in skipped.items()], "skipped_files")


_ROWS: _Rows = {
    "Waiting": advice_rows.waiting,
    "Stalls": advice_rows.stalls,
    "Rate": _rate,
    "Baseline": _baseline,
    "Changed": change_rows.changed_code,
    "Findings": change_rows.changed_findings,
    "Feeds": advice_rows.step_fed,
    "Slowest": cause_rows.slowest_code,
    "Cure": cause_rows.cure,
    "Limit": cause_rows.bottleneck_without_cure,
    "Hottest": cause_rows.hottest_without_lines,
    "Audit": check_rows.audit_verdict,
    "Checked": check_rows.audit_scope,
    "Resume": check_rows.resuming,
    "Simulated": check_rows.simulated_ranks,
    "Against": check_rows.comparison,
    "Scan": check_rows.scanned_files,
    "Trained": check_rows.trained_tokens,
    "Remarks": check_rows.scan_remarks,
    "Loader": _loader,
    "Ranks": _ranks,
    "Waste": _waste,
    "Storage": _storage,
    "Text": _text,
    "Data": _data,
    "Layout": _layout,
    "Sources": _sources,
    "Skipped": _skipped,
    "Unchanged": tuning_rows.still_waiting,
    "Picked": tuning_rows.picked_loader,
    "Tuned": tuning_rows.tuning_gain,
    "Use": tuning_rows.tuned_setting,
    "Trials": tuning_rows.tuning_trials,
    "Others": advice_rows.other_slow_loaders,
    "Pictures": _pictures,
    "Next": advice_rows.next_step,
    "Page": advice_rows.page,
}
# These say what a benchmark ran. Someone who watches their own job knows that.
_BENCHMARK_ONLY = ("Loader", "Ranks")
_FURTHER_ROWS: _Rows = {
    "Limit": cause_rows.bottleneck,
    "Stages": cause_rows.stage_times,
    "Hottest": cause_rows.hottest_functions,
    "Samples": cause_rows.slow_samples,
    "Wait": _wait,
    "Phases": _phases,
    "Cost": _cost,
    "Watched": advice_rows.watched_loader,
    "Loader": _loader,
    "Ranks": _ranks,
    "Others": advice_rows.other_loaders,
    "Files": advice_rows.files,
}
