"""Tests the search's winner against the starting setting, on fresh trials that take turns.

The best of many noisy trials is biased upward, so the search's own figures prove nothing.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from harness.results.ratios import SAME_WITHIN, Ratio, Repeats, compare_rates
from harness.results.result import Result
from harness.results.rounds import RepeatLimits, take_turns
from harness.tasks.tune.search import REAL_GAIN, Score, Setting
from harness.tasks.tune.trials import TrialRunner

_FEWEST_ROUNDS = 3  # unless time runs out


class Decision(NamedTuple):
    """Why to use the winner, and whether that is beyond doubt. No reason means the start."""

    reason: Literal["faster", "cheaper", "feeds"] | None = None
    is_confirmed: bool = False


def decide(ratio: Ratio, winner_feeds: bool, start_feeds: bool, is_cheaper: bool) -> Decision:
    """Choose between the winner and the start, given the winner's rate over the start's.

    The rate comes first: a setting that was measured as slower is never chosen, whichever of the
    two it is. Only between settings that are as fast do feeding the step and cost decide.
    """
    if ratio.verdict == "slower":
        return Decision()
    if ratio.verdict == "faster":
        return Decision("faster", is_confirmed=True)
    is_as_fast = ratio.low is not None and ratio.low >= 1 - SAME_WITHIN
    if winner_feeds and is_cheaper and ratio.value >= 1 - SAME_WITHIN:
        return Decision("cheaper", is_as_fast)
    if ratio.value > REAL_GAIN:
        return Decision("faster", is_confirmed=False)
    if winner_feeds and not start_feeds and ratio.value >= 1:
        return Decision("feeds", ratio.verdict == "same")
    return Decision()


@dataclass
class Contender:
    """One side of the comparison, with its fresh trials."""

    setting: Setting | None  # or AS_GIVEN
    result: Result | None = None  # holds all its trials; None until the first
    scores: list[Score] = field(default_factory=list)  # one a round, until a trial fails

    @property
    def has_error(self) -> bool:
        return self.result is not None and bool(self.result.error)

    @property
    def has_failed(self) -> bool:
        """Whether its error was something other than running out of time."""
        return self.result is not None and self.result.status == "failed"

    def feeds_step(self, target: float | None) -> bool:
        utilization = statistics.median(score.utilization or 0 for score in self.scores)
        return target is not None and utilization >= target


@dataclass
class Confirmation:
    """The fresh trials of the winner and the start, and what they show."""

    winner: Contender
    start: Contender
    target: float | None  # the utilization to reach, if there is a step
    is_cheaper: bool  # the winner, than the start
    lacked_time: bool = False
    _looks: int = 1

    @property
    def rounds(self) -> int:
        return min(len(self.winner.scores), len(self.start.scores))

    @property
    def ratio(self) -> Ratio | None:
        """The winner's rate over the start's, or None before the first whole round."""
        if not self.rounds:
            return None
        repeats = [
            Repeats([score.rate for score in side.scores[: self.rounds]], range(self.rounds))
            for side in (self.winner, self.start)
        ]
        return compare_rates(repeats, reference=1, looks=self._looks)[0]

    @property
    def decision(self) -> Decision:
        ratio = self.ratio
        if ratio is None or self.winner.has_failed:
            return Decision()
        winner_feeds = self.winner.feeds_step(self.target)
        return decide(ratio, winner_feeds, self.start.feeds_step(self.target), self.is_cheaper)

    def run(self, runner: TrialRunner, most_rounds: int) -> None:
        """Run rounds until there is a verdict, the rounds or the time are spent, or one fails."""
        most_rounds = max(most_rounds, _FEWEST_ROUNDS)
        for number, side in take_turns(self._rounds(runner, most_rounds)):
            if side.result is None:
                side.result = runner.new_result(side.setting, "confirmation")
            score = runner.run(side.setting, side.result, runner.time_left())
            if score is None:
                break
            side.result.trials[-1].round = number
            side.scores.append(score)
        has_failed = self.winner.has_failed or self.start.has_failed
        self.lacked_time = self.rounds < most_rounds and not has_failed and not self._is_settled()

    def _rounds(self, runner: TrialRunner, most_rounds: int) -> Iterator[list[Contender]]:
        """Yield both sides for each round, while there is time and no verdict."""
        planned, round_s = most_rounds, 2 * runner.last_trial_s
        while self.rounds < planned and (left_s := runner.time_left()) >= round_s:
            yield [self.winner, self.start]
            round_s = left_s - runner.time_left()
            if self.rounds <= _FEWEST_ROUNDS:
                # Each look widens the interval, so allow only for those that there is time for.
                # The plan is fixed from the first look on.
                planned = min(most_rounds, self.rounds - 1 + int(left_s / round_s))
                self._looks = max(1, RepeatLimits(_FEWEST_ROUNDS, planned).looks)
            if self.rounds >= _FEWEST_ROUNDS and self._is_settled():
                return

    def _is_settled(self) -> bool:
        ratio = self.ratio
        return ratio is not None and (ratio.verdict != "undecided" or self.decision.is_confirmed)
