"""Tests the search's winner against the starting setting, on fresh trials that take turns.

The best of many noisy trials is biased upward, so the search's own figures prove nothing.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.results.result import Result
from harness.tasks.tune.search import REAL_GAIN
from harness.tasks.tune.setting import Score, Setting
from harness.tasks.tune.trials import TrialRunner

ROUNDS = 3
_GAIN_IN_FEWER_ROUNDS = 1.25


@dataclass
class Contender:
    """One side of the comparison, with its fresh trials."""

    setting: Setting | None  # or AS_GIVEN
    result: Result | None = None  # holds all its trials; None until the first
    scores: list[Score] = field(default_factory=list)  # of those that succeeded

    @property
    def has_error(self) -> bool:
        return self.result is not None and bool(self.result.error)

    @property
    def has_failed(self) -> bool:
        """Whether its error was something other than running out of time."""
        return self.result is not None and self.result.status == "failed"


def take_turns(runner: TrialRunner, winner: Contender, start: Contender) -> None:
    """Run rounds of one trial for each, until they are done, time runs out or one has an error."""
    order = [winner, start]
    for _ in range(ROUNDS):
        if runner.time_left() < 2 * runner.last_trial_s or winner.has_error or start.has_error:
            return
        for contender in order:
            if contender.result is None:
                contender.result = runner.new_result(contender.setting, "confirmation")
            if score := runner.run(contender.setting, contender.result, runner.time_left()):
                contender.scores.append(score)
        order.reverse()  # so that a drift in the machine's speed favours neither


def is_confirmed(
    winner: Sequence[Score], start: Sequence[Score], target: float | None, is_cheaper: bool
) -> bool:
    """Return whether the fresh scores show that the winner is better than the start.

    If neither reaches the `target` utilization, every trial of the winner must beat every trial of
    the start. By chance, three beat three others once in 20.
    """
    if not winner or not start:
        return False
    if _feeds_step(start, target):
        return _feeds_step(winner, target) and is_cheaper
    if _feeds_step(winner, target):
        return True
    always_faster = min(score.rate for score in winner) > max(score.rate for score in start)
    needed_gain = REAL_GAIN if len(winner) >= ROUNDS else _GAIN_IN_FEWER_ROUNDS
    return always_faster and _mean_rate(winner) > needed_gain * _mean_rate(start)


def speedup(winner: Sequence[Score], start: Sequence[Score]) -> float | None:
    """Return the winner's mean rate over the start's, or None if either has no trial."""
    return _mean_rate(winner) / _mean_rate(start) if winner and start else None


def _feeds_step(scores: Sequence[Score], target: float | None) -> bool:
    utilization = statistics.median(score.utilization or 0 for score in scores)
    return target is not None and utilization >= target


def _mean_rate(scores: Sequence[Score]) -> float:
    return statistics.fmean(score.rate for score in scores)
