"""The summary's rows on the time that a training step waits, and on what else a watch saw."""

from harness.report.cause_rows import TUNABLE, best_cure, slowest_samples
from harness.report.formatting import command_line, counted, figure, times
from harness.results.details import Stall, WatchedLoader
from harness.results.result import Result
from harness.results.settings import flatten
from harness.results.statistics import FED_UTILIZATION

_HOTTEST_OF_OTHERS = 3
_STALLS_SHOWN = 3
_NOTABLE_SHARE = 0.03  # of a loop
_NOTABLE_LOSS = 0.01  # of the time in all of a job's loops
_LONG_AFTER_SHARE = 0.25  # of a loop's time, for which the job goes on without it
_NOT_TUNABLE = (None, "none", "transfer", "stall")  # no setting of the workers removes these


def step_fed(result: Result) -> list[str]:
    """Say how much of the time the training step had data, and how many cores it would take."""
    utilization = result.metrics.utilization
    if utilization is None or result.details.watch:
        return []
    settings = flatten(result.config)
    step, step_ms = settings.get("measure.step"), settings.get("measure.step_ms")
    if not step:
        step = f"a step of {step_ms:g} ms" if isinstance(step_ms, int | float) else "the step"
    line = f"{step}, which has data {utilization:.1%} of the time"
    diagnosis = result.details.diagnosis
    if diagnosis and diagnosis.cores_per_gpu:
        cores = figure(diagnosis.cores_per_gpu)
        line += f"; to keep up, the loader needs {cores} cores for each GPU"
    return [line]


def waiting(result: Result) -> list[str]:
    """Say how long the main loader kept the job waiting, and so what a perfect one would gain."""
    watch, main = result.details.watch, _main_loader(result)
    if watch is None or main is None:
        return []
    lines = [*_wait_share(main), *_part_of_job(main)]
    if watch.was_stopped:
        return [*lines, f"{_name(main)}; the job was ended early"]
    is_plain = len(watch.loaders) == 1 and not (main.is_evaluation or main.restarts)
    return lines if is_plain else [*lines, _name(main)]


def watched_loader(result: Result) -> list[str]:
    main = _main_loader(result)
    return [_name(main)] if main else []


def stalls(result: Result) -> list[str]:
    main = _main_loader(result)
    return _stalls(main) if main else []


def next_step(result: Result) -> list[str]:
    """Give the command that tunes the main loader for the job's own step, if that may help."""
    watch, main = result.details.watch, _main_loader(result)
    utilization, details = result.metrics.utilization, result.details
    if details.causes:
        may_help = any(cause.cause in TUNABLE for cause in details.causes)
    else:
        may_help = details.bottleneck not in _NOT_TUNABLE
    if not (watch and main and utilization and may_help):
        return []
    if details.loader != "DataLoader":  # the tuner takes no other kind from a script
        return []
    # `step_ms` is optional in a stored result.
    timed = (1000 * each.seconds * utilization / each.steps for each in result.trials if each.steps)
    if not (step_ms := main.step_ms or next(timed, None)):
        return []
    words = ["task=tune", f"measure.step_ms={float(f'{step_ms:.3g}'):g}"]
    # Without a pick, the tuner takes the script's first loader that runs with gradients on.
    is_plainly_default = [(each.number, each.is_evaluation) for each in watch.loaders] == [
        (0, False)
    ]
    if not is_plainly_default:
        main = next(loader for loader in watch.loaders if loader.number == watch.main)
        # A later job's loaders are numbered on from the first job's, which the tuner can't know.
        words.append(f"data.pick={main.place if main.job else main.number}")
    return [
        f"A step takes {figure(step_ms)} ms. To find the settings that keep up with it:",
        command_line(result, words),
    ]


def other_slow_loaders(result: Result) -> list[str]:
    """Give a line to each other loader that loses notable time, with its best cure."""
    watch = result.details.watch
    if watch is None:
        return []
    least_s = _NOTABLE_LOSS * sum(loader.seconds for loader in watch.loaders)
    lines = []
    for loader in watch.loaders:
        share = loader.own_wait_share if loader.shares_loop_with else loader.wait_share
        if loader.number == watch.main or share is None:
            continue
        if share > 1 - FED_UTILIZATION and share * loader.seconds >= least_s:
            line = (
                f"{share:.0%} of {figure(loader.seconds)} s went to waiting for loader "
                f"{loader.number} ({loader.dataset} at {loader.place})"
            )
            lines.append(f"{line}; {cure}" if (cure := best_cure(loader)) else line)
    return lines


def other_loaders(result: Result) -> list[str]:
    watch = result.details.watch
    lines = []
    for loader in watch.loaders if watch else ():
        if watch and loader.number != watch.main:
            lines += [_name(loader), *(f"  {line}" for line in _about(loader))]
    return lines


def page(result: Result) -> list[str]:
    watch = result.details.watch
    path = result.details.page or (watch.report if watch else None)
    return [path] if path else []


def files(result: Result) -> list[str]:
    watch = result.details.watch
    viewers = {"Perfetto": watch.trace if watch else None, "speedscope": result.details.speedscope}
    return [f"{path} (open it in {viewer})" for viewer, path in viewers.items() if path]


def _main_loader(result: Result) -> WatchedLoader | None:
    watch = result.details.watch
    return next(each for each in watch.loaders if each.number == watch.main) if watch else None


def _name(loader: WatchedLoader) -> str:
    use = ", without gradients" if loader.is_evaluation else ""
    if loader.job:
        use += f", in job {loader.job}"
    if loader.restarts:
        use += f", after {counted(loader.restarts, 'restart')}"
    return (
        f"loader {loader.number}: {loader.dataset} at {loader.place}{use}, "
        f"{loader.batches:,} {'batch' if loader.batches == 1 else 'batches'} in "
        f"{counted(max(1, loader.epochs), 'epoch')}"
    )


def _wait_share(loader: WatchedLoader) -> list[str]:
    share, host_share = loader.wait_share, loader.host_wait_share
    if share is None:
        return [f"not known, since {loader.not_known}" if loader.not_known else "not known"]
    gain = times(1 / max(1 - share, 0.001))
    perfect = "perfect loaders" if loader.shares_loop_with else "a perfect loader"
    lines = [
        f"{share:.1%} of {figure(loader.seconds)} s went to waiting for data, so {perfect} "
        f"would make this loop up to {gain} as fast"
    ]
    if loader.shares_loop_with:
        *first, last = map(str, sorted([loader.number, *loader.shares_loop_with]))
        lines.append(
            f"loaders {', '.join(first)} and {last} share this loop, and "
            f"{loader.own_wait_share or 0:.1%} of it went to loader {loader.number}"
        )
    if host_share is not None and host_share > share + _NOTABLE_SHARE:
        lines.append(f"the script is in next() for {host_share:.1%}, but other work goes on then")
    elif host_share is not None and share > host_share + _NOTABLE_SHARE and loader.ranks > 1:
        lines.append(f"no rank waits more than {host_share:.1%}, but each holds up the others")
    least_s, left_out = max(1, _NOTABLE_SHARE * loader.seconds), []
    if loader.warmup_s >= least_s and 1000 * loader.warmup_s > 2 * (loader.step_ms or 0):
        left_out.append(f"{figure(loader.warmup_s)} s of warm-up")
    if loader.long_steps:
        steps = counted(loader.long_steps, "very long step")
        left_out.append(f"{figure(loader.long_steps_s)} s in {steps}, such as checkpoints")
    return [*lines, f"not counted: {' and '.join(left_out)}"] if left_out else lines


def _part_of_job(loader: WatchedLoader) -> list[str]:
    """Say how much of the job the loop covers, if the job ran on for long without a loader."""
    if loader.wait_share is None or loader.after_s < max(1, _LONG_AFTER_SHARE * loader.seconds):
        return []
    covered = loader.seconds / (loader.seconds + loader.after_s)
    return [
        f"the job then ran for {figure(loader.after_s)} s with no loader in use, so this loop is "
        f"at most {covered:.0%} of the job, which would be up to "
        f"{times(1 / (1 - covered * loader.wait_share))} as fast"
    ]


def _stalls(loader: WatchedLoader) -> list[str]:
    def described(stall: Stall) -> str:
        others = f" and {counted(stall.ranks - 1, 'other')}" if stall.ranks > 1 else ""
        where = f" on rank {stall.rank}{others}" if loader.ranks > 1 else ""
        return (
            f"from second {stall.at_s:,.0f} to {stall.at_s + stall.seconds:,.0f} ({stall.time}), "
            f"{figure(stall.lost_s)} s were lost{where}"
        )

    worst = sorted(loader.stalls, key=lambda stall: -stall.lost_s)[:_STALLS_SHOWN]
    lines = [described(stall) for stall in loader.stalls if stall in worst]
    if len(loader.stalls) > len(worst):
        lines.append("and shorter ones, in details.watch.loaders")
    return lines


def _about(loader: WatchedLoader) -> list[str]:
    lines = [*_wait_share(loader), *(f"stall: {line}" for line in _stalls(loader))]
    if loader.samples_per_s and loader.diagnosis:
        guess = " (a guess)" if loader.counted_by else ""
        lines.append(f"{figure(loader.samples_per_s)} samples/s{guess}; audit: {loader.verdict}")
        if loader.bottleneck != "none":
            lines.append(f"limit: {loader.bottleneck}; {best_cure(loader)}")
            hottest = loader.profile[:_HOTTEST_OF_OTHERS]
            lines += [f"{entry.share:4.0%} {entry.function}" for entry in hottest]
            if loader.slow_samples:
                lines.append(f"slowest: {slowest_samples(loader.slow_samples)}")
    if slowest := loader.straggler:
        lines.append(f"rank {slowest.rank} on {slowest.host} waits longest")
    return lines
