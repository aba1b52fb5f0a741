"""The summary's rows on a job that `task=watch` observed."""

from harness.report.formatting import command_line, counted, figure, times
from harness.results.details import SlowSample, WatchedLoader
from harness.results.result import Result

_SLOW_SHOWN = 5
_HOTTEST_SHOWN = 3
_NOT_TUNABLE = (None, "none", "transfer")  # bottlenecks that no setting of the workers removes


def waiting(result: Result) -> list[str]:
    """Say how long the main loader kept the job waiting, and so what a perfect one would gain."""
    watch = result.details.watch
    if watch is None:
        return []
    main = next(loader for loader in watch.loaders if loader.number == watch.main)
    ending = "; the job was ended early" if watch.was_stopped else ""
    return [_wait_share(main), f"{_name(main)}{ending}"]


def next_step(result: Result) -> list[str]:
    """Give the command that tunes the main loader for the job's own step, if the job waits."""
    watch, details = result.details.watch, result.details
    if not (watch and result.metrics.utilization and details.bottleneck not in _NOT_TUNABLE):
        return []
    trial = result.trials[0]
    step_ms = 1000 * trial.seconds * result.metrics.utilization / trial.steps
    words = ["task=tune", f"measure.step_ms={float(f'{step_ms:.3g}'):g}"]
    if len(watch.loaders) > 1:
        words.append(f"data.pick={watch.main}")
    return [
        f"A step takes {figure(step_ms)} ms. To find the settings that keep up with it:",
        command_line(result, words),
    ]


def slow_samples(result: Result) -> list[str]:
    samples = result.details.slow_samples
    return [_slowest(samples)] if samples else []


def other_loaders(result: Result) -> list[str]:
    watch = result.details.watch
    lines = []
    for loader in watch.loaders if watch else ():
        if watch and loader.number != watch.main:
            lines += [_name(loader), *(f"  {line}" for line in _about(loader))]
    return lines


def files(result: Result) -> list[str]:
    watch = result.details.watch
    if watch is None or watch.trace is None:
        return []
    return [f"{watch.report}", f"{watch.trace} (open it in Perfetto)"]


def _name(loader: WatchedLoader) -> str:
    use = ", without gradients" if loader.is_evaluation else ""
    return (
        f"loader {loader.number}: {loader.dataset} at {loader.place}{use}, "
        f"{loader.batches:,} {'batch' if loader.batches == 1 else 'batches'} in "
        f"{counted(max(1, loader.epochs), 'epoch')}"
    )


def _wait_share(loader: WatchedLoader) -> str:
    share = loader.wait_share
    if share is None:
        return "not known" if loader.samples_per_s else "too few batches to time"
    gain = times(1 / max(1 - share, 0.001))
    return (
        f"{share:.1%} of {figure(loader.seconds)} s went to waiting for data, so a perfect loader "
        f"would make this loop up to {gain} as fast"
    )


def _about(loader: WatchedLoader) -> list[str]:
    lines = [_wait_share(loader)]
    if loader.samples_per_s and loader.diagnosis:
        guess = " (a guess)" if loader.counted_by else ""
        lines.append(f"{figure(loader.samples_per_s)} samples/s{guess}; audit: {loader.verdict}")
        if loader.bottleneck != "none":
            lines.append(f"limit: {loader.bottleneck}. {loader.diagnosis.advice}")
            hottest = loader.profile[:_HOTTEST_SHOWN]
            lines += [f"{entry.share:4.0%} {entry.function}" for entry in hottest]
            lines += [f"slowest: {_slowest(loader.slow_samples)}"] * bool(loader.slow_samples)
    if slowest := loader.straggler:
        lines.append(f"rank {slowest.rank} on {slowest.host} waits longest")
    return lines


def _slowest(samples: list[SlowSample]) -> str:
    return ", ".join(f"index {s.index} ({figure(s.ms)} ms)" for s in samples[:_SLOW_SHOWN])
