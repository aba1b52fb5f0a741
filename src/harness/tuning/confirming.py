"""Whether a winner really wins. The best of many noisy trials is biased upward."""

import statistics
from collections.abc import Sequence

from harness.tuning.search import REAL_GAIN
from harness.tuning.setting import Score

ROUNDS = 3
_GAIN_IN_FEWER_ROUNDS = 1.25


def is_confirmed(
    winner: Sequence[Score], start: Sequence[Score], target: float | None, is_cheaper: bool
) -> bool:
    """From fresh trials that took turns. By chance, three beat three others once in 20."""

    def feeds(scores: Sequence[Score]) -> bool:
        return (
            target is not None and statistics.median(s.utilization or 0 for s in scores) >= target
        )

    if not winner or not start:
        return False
    if feeds(start):
        return feeds(winner) and is_cheaper
    if feeds(winner):
        return True
    ours, theirs = ([score.rate for score in scores] for scores in (winner, start))
    needed = REAL_GAIN if len(ours) >= ROUNDS else _GAIN_IN_FEWER_ROUNDS
    return min(ours) > max(theirs) and statistics.fmean(ours) > needed * statistics.fmean(theirs)
