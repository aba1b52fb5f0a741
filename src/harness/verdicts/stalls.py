"""Finds the stretches of a job in which a loader was far slower than it usually is."""

import heapq
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import NamedTuple

import numpy as np

from harness.evidence.timing import RankTiming, StepTally, wait_of_bucket
from harness.results.details import Stall

_MOST_STALLS = 10
_LEAST_LOST_S = 1
_LEAST_SHARE = 0.5  # of a stall's time goes to waiting beyond the usual, so the rate is halved
_LONGEST_BREAK_S = 1  # within one stall
_RECURRING = 4  # a wait that comes this many times, and in 1% of the steps, is no surprise
_FACTOR = 3  # of a stall's loss, over such a wait


class _Stretch(NamedTuple):
    began: float
    ended: float
    lost_s: float
    rank: int


def find_stalls(ranks: Sequence[RankTiming], job_began: float) -> list[Stall]:
    """Return the stalls that cost most, in order of time. Ranks that stall together have one."""
    stretches = sorted(stretch for rank in ranks for stretch in _stretches(rank.tally, rank.rank))
    stalls = []
    for group in _joined(stretches, 0):
        began, worst = group[0].began, max(group, key=lambda stretch: stretch.lost_s)
        stalls.append(
            Stall(
                at_s=round(max(0, began - job_began), 2),
                seconds=round(max(stretch.ended for stretch in group) - began, 2),
                lost_s=round(worst.lost_s, 2),
                rank=worst.rank,
                ranks=len({stretch.rank for stretch in group}),
                time=datetime.fromtimestamp(began, timezone.utc).isoformat(timespec="seconds"),
            )
        )
    worst_first = heapq.nlargest(_MOST_STALLS, stalls, key=lambda stall: stall.lost_s)
    return sorted(worst_first, key=lambda stall: stall.at_s)


def _stretches(tally: StepTally, rank: int) -> Iterator[_Stretch]:
    timeline = tally.timeline()
    seconds, steps, _, wait_s = np.diff(timeline, axis=0).T
    # The median is over steps, of which a stall has few however long it lasts.
    each_s = wait_s / steps
    order = each_s.argsort()
    usual_s = each_s[order[np.searchsorted(steps[order].cumsum(), tally.steps / 2)]]
    lost_s = wait_s - usual_s * steps
    slow = [
        _Stretch(timeline[row, 0], timeline[row + 1, 0], lost_s[row], rank)
        for row in np.flatnonzero(lost_s >= _LEAST_SHARE * seconds).tolist()
    ]
    least_s = max(_LEAST_LOST_S, _FACTOR * _recurring_wait_s(tally)) if slow else 0
    for group in _joined(slow, _LONGEST_BREAK_S):
        began, ended = float(group[0].began), float(group[-1].ended)
        # The usual wait of the steps in between counts against it, as workers deliver in bursts.
        _, taken, _, waited_s = np.diff(timeline[np.searchsorted(timeline[:, 0], [began, ended])].T)
        lost = float(waited_s[0] - usual_s * taken[0])
        mean_s = (tally.wait_s - waited_s[0]) / max(1, tally.steps - taken[0])
        is_unusual = waited_s[0] - mean_s * taken[0] >= _LEAST_SHARE * (ended - began)
        if lost >= least_s and is_unusual and taken[0] < tally.steps / 2:
            yield _Stretch(began, ended, lost, rank)


def _recurring_wait_s(tally: StepTally) -> float:
    """Return the longest wait that is part of the loader's rhythm, or of each epoch's start."""
    turnover_s = tally.turnover_s / tally.turnovers if tally.turnovers >= _RECURRING else 0
    left = max(_RECURRING, tally.steps / 100)
    for bucket in sorted(tally.waits, reverse=True):
        left -= tally.waits[bucket]
        if left <= 0:
            return max(turnover_s, wait_of_bucket(bucket))
    return turnover_s


def _joined(stretches: Sequence[_Stretch], longest_break_s: float) -> list[list[_Stretch]]:
    """Group stretches, which come in order of their beginnings, that touch or nearly do."""
    groups: list[list[_Stretch]] = []
    ended = -np.inf
    for stretch in stretches:
        if stretch.began > ended + longest_break_s:
            groups.append([])
        groups[-1].append(stretch)
        ended = max(ended, stretch.ended)
    return groups
