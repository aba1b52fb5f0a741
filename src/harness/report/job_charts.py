"""The geometry of the charts on a job's page. The template draws them, with no script.

Positions are percentages of a chart's width and height, so that a chart fits any screen.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from harness.report.formatting import figure
from harness.results.details import CallTime, Stall
from harness.results.result import RankWaits, Timeline

_SHADES = 10  # of a rank's wait
_TIME_UNITS = (("h", 3600), ("min", 60), ("s", 1))


class Box(NamedTuple):
    """One call in a flame graph."""

    depth: int
    left: float
    width: float
    label: str
    time: str
    is_users: bool


class Plot(NamedTuple):
    """One quantity against time."""

    title: str
    top: str  # the value at the top edge; the bottom is 0
    path: str  # of an SVG


class RankRow(NamedTuple):
    label: str
    paths: dict[float, str]  # of an SVG, by opacity


class TimeCharts(NamedTuple):
    """The charts that share the axis of time."""

    plots: list[Plot]
    stalls: list[tuple[float, float]]  # the left edge and the width of each
    ranks: list[RankRow]
    ticks: dict[float, str]


def flame_graph(calls: Sequence[CallTime]) -> list[Box]:
    """Put each call below its caller, as wide as its share of the sampled time."""
    whole_ms = sum(call.ms for call in calls if call.depth == 0)
    boxes: list[Box] = []
    next_left = {0: 0.0}  # by depth
    for call in calls if whole_ms > 0 else ():
        left, width = next_left.get(call.depth, 0), 100 * call.ms / whole_ms
        next_left[call.depth], next_left[call.depth + 1] = left + width, left
        is_users = call.line is not None
        label = f"{call.function} ({call.file}{f':{call.line}' if is_users else ''})"
        time = f"{figure(call.ms)} ms a sample"
        boxes.append(Box(call.depth, round(left, 3), round(width, 3), label, time, is_users))
    return boxes


def time_charts(timeline: Timeline, stalls: Sequence[Stall], unit: str) -> TimeCharts | None:
    """Return None if the timeline has too few slices to show a change."""
    if len(timeline.seconds) < 2 or (end_s := timeline.seconds[-1]) <= 0:
        return None
    edges = [round(100 * seconds / end_s, 2) for seconds in (0, *timeline.seconds)]
    return TimeCharts(
        plots=[
            _plot(f"Rate, in {unit}/s", timeline.samples_per_s, edges),
            _plot("Wait for a batch, in ms", timeline.wait_ms, edges),
        ],
        stalls=[(100 * each.at_s / end_s, 100 * each.seconds / end_s) for each in stalls],
        ranks=[_rank_row(row, edges) for row in timeline.rank_waits],
        ticks=_ticks(end_s),
    )


def _plot(title: str, values: Sequence[float], edges: Sequence[float]) -> Plot:
    """Draw steps, since each value is the mean over a slice."""
    top = _round_up(max(values, default=0), (1, 1.5, 2, 3, 4, 5, 6, 8, 10))
    steps = (
        f"V{100 - 100 * value / top:.1f}H{right}"
        for value, right in zip(values, edges[1:], strict=False)
    )
    return Plot(title, f"{top:,.10g}", f"M0 100{''.join(steps)}V100")


def _rank_row(row: RankWaits, edges: Sequence[float]) -> RankRow:
    paths: dict[float, str] = {}
    shades = [round(share * _SHADES) / _SHADES for share in row.shares]
    slices = zip(shades, itertools.pairwise(edges), strict=False)
    for shade, alike in itertools.groupby(slices, key=lambda each: each[0]):
        spans = [span for _, span in alike]
        if shade:
            paths[shade] = f"{paths.get(shade, '')}M{spans[0][0]} 1H{spans[-1][1]}"
    is_one = row.first_rank == row.last_rank
    return RankRow(str(row.first_rank) if is_one else f"{row.first_rank}–{row.last_rank}", paths)


def _ticks(end_s: float) -> dict[float, str]:
    unit, factor = next((pair for pair in _TIME_UNITS if end_s >= 3 * pair[1]), _TIME_UNITS[-1])
    end = end_s / factor
    step = _round_up(end / 6, (1, 2, 5, 10))
    values = (number * step for number in range(int(0.96 * end / step) + 1))
    return {round(100 * value / end, 2): f"{value:g} {unit}" for value in values}


def _round_up(value: float, multiples: Sequence[float]) -> float:
    """Return the least of these multiples of a power of ten that is not below the value."""
    if value <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(value))
    return next((each * power for each in multiples if each * power >= value), value)
