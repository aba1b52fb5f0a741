"""One run, at a glance."""

from collections.abc import Iterator
from pathlib import Path

from harness.report.figures import counted, figure, interval
from harness.report.terminal import console, plain, print_error
from harness.results.record import RESULT_FILE, Result

_LABELS = {"failed": "Error", "timeout": "Timed out", "unsupported": "Unsupported"}
_LISTED = 10


def print_summary(result: Result, folder: Path) -> None:
    out = console()
    if result.status == "ok":
        parts = (result.config[part]["name"] for part in ("data", "sampler", "backend"))
        out.print(plain(f"\n{' · '.join(parts)}", "bold"))
        for label, text in _rows(result):
            style = "bold" if label == "Rate" else ""
            style = "bold red" if label == "Audit" and result.audit.verdict == "fail" else style
            out.print(plain(f"  {label:<9}", "dim") + plain(text, style))
        for warning in result.warnings:
            out.print(plain("  ! ", "yellow") + plain(warning))
    else:
        print_error(result.error or "", _LABELS[result.status])
    out.print(plain(f"Result: {folder / RESULT_FILE}", "dim"))


def _rows(result: Result) -> Iterator[tuple[str, str]]:
    metrics, details, config = result.metrics, result.details, result.config
    unit, rate = details["sample_unit"], metrics.samples_per_s
    span = f"95% interval {interval(rate)}, " if interval(rate) else ""
    repeats = counted(len(result.trials), "repeat")
    yield "Rate", f"{figure(rate.mean or 0)} {unit}/s ({span}{repeats})"
    if metrics.utilization is not None:
        step = f"a step of {config['measure']['step_ms']:g} ms"
        yield "Feeds", f"{step} {metrics.utilization:.1%} of the time"
    yield "Audit", _audit(result)
    for finding in result.audit.findings:
        yield "", finding.message

    def seconds(value: float | None) -> str:
        return f"{figure(value or 0)} s"

    p50, p99 = figure(metrics.wait_p50_ms or 0), figure(metrics.wait_p99_ms or 0)
    yield "Wait", f"{p50} ms a batch at the median, {p99} ms at p99"
    phases = [
        f"index {seconds(details['index_s'])}",
        f"open {seconds(metrics.init_s)}",
        f"first batch {seconds(metrics.first_batch_s)}",
    ]
    yield (
        "Phases",
        ", ".join(phases + [f"epoch {seconds(metrics.epoch_s)}"] * bool(metrics.epoch_s)),
    )
    costs = [f"{figure(metrics.cpu_ms_per_sample or 0)} ms of CPU a sample"]
    costs += [f"{metrics.peak_pss_mb or 0:,.0f} MB of memory"] * bool(metrics.peak_pss_mb)
    costs += [f"{metrics.peak_gpu_mb or 0:,.0f} MB on GPUs"] * bool(metrics.peak_gpu_mb)
    yield "Cost", ", ".join(costs)

    cores = result.trials[0].ranks[0].cores
    setup = f"batch {config['batch_size']}, {counted(details['workers'], 'worker')}"
    setup += (
        f" on {counted(cores, 'core')}, decoded by {details['decoder']}, to {details['device']}"
    )
    yield "Loader", setup + f"; DALI: {details.get('dali_stages')}" * ("dali_stages" in details)
    if straggler := details.get("straggler"):
        yield (
            "Ranks",
            f"{result.env['world_size']} over {details['collectives']}; the slowest, rank "
            f"{straggler['rank']} on {straggler['host']}, waits for data "
            f"{straggler['wait_share']:.0%} of the time, the others "
            f"{straggler['others_wait_share']:.0%}",
        )
    yield "Data", _data(result)
    skipped = details.get("skipped_files", {})
    for number, (path, why) in enumerate(list(skipped.items())[:_LISTED]):
        yield "" if number else "Skipped", f"{path}: {why}"
    if len(skipped) > _LISTED:
        yield "", f"and {len(skipped) - _LISTED:,} more (details.skipped_files in {RESULT_FILE})"


def _audit(result: Result) -> str:
    audit, unit = result.audit, result.details["sample_unit"]
    counts = f"{audit.delivered:,} of {audit.expected:,} {unit}"
    skipped = f", {audit.skipped:,} skipped" if audit.skipped else ""
    return {
        "pass": f"pass: {counts}, each once{skipped}",
        "partial": f"partial: no fault in {counts}{skipped}; measure.epochs=1 checks them all",
        "fail": f"FAIL: {counts}, {audit.missing:,} missing, {audit.duplicated:,} repeated",
    }[audit.verdict]


def _data(result: Result) -> str:
    details = result.details
    text = f"{details['samples']:,} {details['sample_unit']} in {counted(details['files'], 'file')}"
    text += f", {figure(details['data_bytes'] / 1e6)} MB, cache {details['cache']['mode']}"
    if (resident := details["cache"]["resident_share"]) is not None:
        text += f" ({resident:.0%} resident)"
    return text
