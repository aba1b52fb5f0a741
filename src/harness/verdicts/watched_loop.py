"""What the tallies of a watched loader show about its loop, or why they show nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from harness.evidence.timing import RankTiming
from harness.results.details import Stall
from harness.results.result import Audit, Trial
from harness.verdicts.lost_time import Pauses, can_be_lined_up, usual_step_s, without_pauses
from harness.verdicts.stalls import find_stalls
from harness.verdicts.trial_figures import make_trial

_LEAST_STEPS = 3  # besides each epoch's first, which waits for the loader to start
_TOO_FEW = "it gave too few batches to time"


@dataclass(frozen=True)
class WatchedLoop:
    """One loader's loop on all its ranks. The trial's utilization is 1 minus the share lost."""

    trial: Trial | None = None  # None if no step was timed
    not_known: str | None = None  # why there is no utilization
    host_wait_share: float | None = None
    step_s: float | None = None
    pauses: Pauses = field(default_factory=Pauses)
    stalls: list[Stall] = field(default_factory=list)


def judge_loop(ranks: Sequence[RankTiming], audit: Audit, job_began: float) -> WatchedLoop:
    """Work out a loop's figures. Times of day are counted from `job_began`."""
    blind_spot = next((rank.blind_spot for rank in ranks if rank.tally.steps), None)
    ranks = [rank for rank in ranks if rank.tally.steps and rank.tally.seconds]
    if not any(rank.tally.samples and rank.tally.step_s and not rank.is_replica for rank in ranks):
        return WatchedLoop(not_known=blind_spot or _TOO_FEW)
    not_known, stalls = why_not_known(ranks), find_stalls(ranks, job_began)
    steady, pauses = zip(*without_pauses([rank.tally for rank in ranks]), strict=True)
    ranks = [
        replace(
            rank,
            tally=tally,
            blind_spot=not_known,
            cpu=rank.cpu and rank.cpu.scaled(tally.seconds / rank.tally.seconds),
        )
        for rank, tally in zip(ranks, steady, strict=True)
    ]
    trial = make_trial(ranks, audit, job_began=job_began)
    step_s = None
    if trial.utilization is not None:
        step_s = usual_step_s(steady, trial.utilization * trial.seconds / trial.steps)
    host_share = min(1, max(tally.host_wait_s / tally.seconds for tally in steady))
    longest = max(pauses, key=lambda each: each.warmup_s + each.long_steps_s)
    return WatchedLoop(
        trial, not_known, None if not_known == _TOO_FEW else host_share, step_s, longest, stalls
    )


def why_not_known(ranks: Sequence[RankTiming]) -> str | None:
    """Return why these tallies can't tell what a perfect loader would save, if they can't."""
    tallies = [rank.tally for rank in ranks]
    # In a loop that restarts its loader at each step, waiting for that start is the steady state.
    steady = (t.steps - t.turnovers + t.counters.get("restarts", 0) for t in tallies)
    if max(steady) < _LEAST_STEPS:
        return _TOO_FEW
    if blind_spot := next((rank.blind_spot for rank in ranks if rank.blind_spot), None):
        return blind_spot
    return None if can_be_lined_up(tallies) else "its ranks take different numbers of steps"
