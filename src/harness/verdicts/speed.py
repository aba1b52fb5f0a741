"""What timed trials show: the figures, the bottleneck, and how far they can be trusted.

Bench, tune and watch all call `conclude`. So a figure, cause or caveat that is added here appears
in every task that has the evidence for it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from harness.evidence.profile import Profile
from harness.evidence.timing import QUEUE_LENGTHS, LoaderSettings
from harness.report.formatting import counted
from harness.results.details import Cause, Diagnosis, SlowSample, Stall, Straggler
from harness.results.result import Metrics, RankFigures, Result, Trial
from harness.results.statistics import spread, summarise
from harness.system.notes import Notes
from harness.verdicts.cause_evidence import Evidence
from harness.verdicts.causes import find_causes
from harness.verdicts.diagnosis import diagnose
from harness.verdicts.profile import CodeTimes
from harness.verdicts.time_breakdown import cores_lost, time_breakdown

_NOTABLE_SHARE = 0.1


@dataclass(frozen=True)
class Conclusion:
    """What the trials of one loader show."""

    metrics: Metrics
    bottleneck: str
    diagnosis: Diagnosis
    straggler: Straggler | None  # None for one rank
    code: CodeTimes  # empty unless the workers' stacks were sampled
    causes: list[Cause]
    caveats: list[str]

    @property
    def code_details(self) -> dict[str, object]:
        code = self.code
        times = {"profile": code.functions, "lines": code.lines, "transforms": code.transforms}
        return {**times, "call_tree": code.call_tree} if code.spots else {}

    def add_to(self, result: Result) -> None:
        result.metrics = self.metrics
        details = {
            "bottleneck": self.bottleneck,
            "diagnosis": self.diagnosis,
            "causes": self.causes,
        }
        if self.straggler:
            details["straggler"] = self.straggler
        result.add(Notes(details | self.code_details, self.caveats))


def conclude(
    trials: Sequence[Trial],
    loader: LoaderSettings,
    profile_of: Callable[[Sequence[RankFigures]], Profile] = lambda ranks: Profile(),
    stalls: Sequence[Stall] = (),
    slow_samples: Sequence[SlowSample] = (),
) -> Conclusion:
    """Work out the metrics, diagnosis, causes and caveats of one loader's trials.

    `profile_of` gives what was observed of the loader's code on some ranks.
    """
    metrics, times = summarise(trials), time_breakdown(trials, loader)
    straggler = _straggler(trials) if len(trials[0].ranks) > 1 else None
    profile = profile_of([rank for trial in trials for rank in trial.ranks])
    code = CodeTimes(profile, times.busy_ms, times.idle_ms, times.blocked_ms)
    evidence = Evidence(
        trials,
        loader,
        metrics.utilization,
        straggler,
        times,
        code,
        profile_of,
        stalls,
        slow_samples,
    )
    causes = find_causes(evidence)
    bottleneck, diagnosis = diagnose(evidence, causes)
    caveats = list(_shared_machine(trials))
    if loader.is_watched:
        metrics.init_s = None  # the script built the loader, out of our sight
    else:
        caveats += _window_warnings(trials)
    caveats += _loader_warnings(trials)
    if causes and code.spots and not profile.is_fair:
        caveats.append(
            "The lines were sampled without a CPU timer, so brief Python code may be charged to "
            "the library call after it. The timer needs Linux 5.9 (5.16 on ARM), and a loader that "
            "works on its process's main thread."
        )
    return Conclusion(metrics, bottleneck, diagnosis, straggler, code, causes, caveats)


def _shared_machine(trials: Sequence[Trial]) -> Iterator[str]:
    """Yield a warning if other programs took cores that these trials needed."""
    if lost := cores_lost(trials):
        yield (
            f"The machine was shared: other programs took {lost:.1f} of a rank's "
            f"{counted(trials[0].ranks[0].cores, 'core')} when the rank needed them, so the rate "
            "may be too low. Stop those programs, or measure on another machine."
        )


def _window_warnings(trials: Sequence[Trial]) -> Iterator[str]:
    """Yield the reasons why a benchmark's rate may not be that of a long run."""
    first = trials[0]
    if any(_has_untimed_step(trial) for trial in trials):
        yield (
            "The step could not be timed alone on a batch like those of the window. If the loader "
            "slows the step, utilization is overstated."
        )
    rate_spread = spread([trial.samples_per_s for trial in trials])
    if rate_spread > _NOTABLE_SHARE:
        yield (
            f"The repeats differ by {rate_spread:.0%}. Stop other work on the machine, or raise "
            "measure.seconds."
        )
    for trial in trials:
        if not trial.epochs and trial.steps < QUEUE_LENGTHS * trial.queue_depth:
            yield (
                f"The window held {trial.steps} batches, and the loader reads up to "
                f"{trial.queue_depth} ahead, so the rate is rough. Raise measure.seconds."
            )
            break
    if first.epochs > 1:
        epoch_s = first.seconds / first.epochs
        if (first.turnover_s or 0) > _NOTABLE_SHARE * epoch_s:
            yield (
                f"An epoch lasts only {epoch_s:.2g} s, so the rate includes many epoch turnovers. "
                "More data may run faster."
            )
    padded, delivered = first.audit.padded, first.audit.delivered
    if padded and delivered and padded > delivered and first.steps > 2:
        yield (
            "Most of the steps' slots held no sample. Use more data, fewer ranks or a lower "
            "data.max_samples."
        )
    # Watching a batch costs more where the probe also times a user's dataset.
    is_probed = "collate_ns" in first.amounts
    brief_ms, overhead_ms = (5, 0.1) if is_probed else (1, 0.05)
    batch_ms = 1000 * first.seconds / first.steps
    if batch_ms < brief_ms:
        yield (
            f"A batch takes only {batch_ms:.2g} ms, and watching it up to {overhead_ms} ms, so "
            "the rate is understated."
        )


def _has_untimed_step(trial: Trial) -> bool:
    calls_step = "step_ns" in trial.amounts and trial.utilization is not None
    return calls_step and all(rank.step_slowdown is None for rank in trial.ranks)


def _loader_warnings(trials: Sequence[Trial]) -> Iterator[str]:
    """Yield the ways in which the loader did not run as the user would expect."""
    if shrunk := trials[0].amounts.get("shrunk_rows"):
        yield (
            f"In the first trial's window, {shrunk:,} rows got fewer tiles to fit data.max_length."
        )
    if reread := sum(trial.amounts.get("reread_after_dali", 0) for trial in trials):
        yield f"DALI's reader failed on some batches, so ours read those {reread:,} samples."
    if min(rank.cores for rank in trials[0].ranks) == 1:
        yield (
            "A rank has only one usable core. If the machine has more, ask for them (Slurm: "
            "--cpus-per-task) or run fewer ranks."
        )


def _straggler(trials: Sequence[Trial]) -> Straggler:
    """Return the rank that waited longest for its data, and so kept the others waiting."""
    seconds = sum(trial.seconds for trial in trials)
    by_rank = zip(*(trial.ranks for trial in trials), strict=True)
    wait_shares = [sum(figures.wait_s for figures in repeats) / seconds for repeats in by_rank]
    slowest = wait_shares.index(max(wait_shares))
    return Straggler(
        rank=trials[0].ranks[slowest].rank,
        host=trials[0].ranks[slowest].host,
        wait_share=wait_shares[slowest],
        others_wait_share=(sum(wait_shares) - wait_shares[slowest]) / (len(wait_shares) - 1),
    )
