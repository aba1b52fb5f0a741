"""The scoreboard's arithmetic: the truth, the cost of watching, and the targets."""

import math
import statistics
from dataclasses import dataclass
from itertools import pairwise

MOST_ERROR = 0.03
MOST_COST = 0.01
FEWEST_RIGHT = {"in all": 15, "on several ranks": 5, "on a GPU or its stand-in": 3}

_BLOCKS = 10
# Student's t for a 95% interval, at 1 to 9 degrees of freedom. The last is safe for more. This is
# a table so that the scoreboard runs on a machine without scipy.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


@dataclass(frozen=True)
class Timing:
    """One run of a loop, by its own clock."""

    steps: list[float]  # the seconds of each step, with its wait; the first starts the loader
    apart: frozenset[int] = frozenset({0})  # the steps that are not the steady state
    gpu_waits: int = 0  # calls that waited for the GPU, and were not the loop's own

    @property
    def steady_s(self):
        return sum(s for number, s in enumerate(self.steps) if number not in self.apart)


def job_timing(ranks):
    """Combine the ranks' records. The job has finished a step when its last rank has."""
    ends = [max(times) for times in zip(*(rank["times"] for rank in ranks), strict=True)]
    return Timing(
        [end - start for start, end in pairwise(ends)],
        frozenset(number for rank in ranks for number in rank["apart"]),
        sum(rank["gpu_waits"] for rank in ranks),
    )


def true_share(real, free):
    """Return the share of the steady state that a free loader saved."""
    if (len(real.steps), real.apart) != (len(free.steps), free.apart):
        raise ValueError("The free loop took other steps than the real one.")
    return 1 - free.steady_s / real.steady_s


@dataclass(frozen=True)
class Cost:
    """The share that watching added to a loop's time, and the half-width of its 95% interval."""

    value: float
    margin: float

    @classmethod
    def mean_of(cls, values):
        if len(values) < 2:
            return cls(values[0], math.inf)
        t = _T[min(len(values) - 1, len(_T)) - 1]
        return cls(statistics.fmean(values), t * statistics.stdev(values) / math.sqrt(len(values)))

    @property
    def verdict(self):
        # Watching can't speed a loop up, so a negative value shows only noise.
        if abs(self.value) + self.margin < MOST_COST:
            return "under"
        return "over" if self.value - self.margin > MOST_COST else "unresolved"

    def __str__(self):
        return f"{self.value:+.2%} ±{self.margin:.2%}"


def cost_of_watching(pairs):
    """Return the cost over whole loops, from each round's unwatched and watched `Timing`.

    Several rounds give an interval over fresh processes. One round is cut into blocks of steps
    instead, and each block is paired with the same block of the other run, so that a loop's own
    bursts cancel. That can't tell a one-off cost from noise, and leaves it unresolved.
    """
    if len(pairs) > 1:
        return Cost.mean_of([sum(watched.steps) / sum(plain.steps) - 1 for plain, watched in pairs])
    ((plain, watched),) = pairs
    added = [after - before for before, after in zip(plain.steps, watched.steps, strict=True)]
    count = min(_BLOCKS, len(added))
    blocks = [added[n * len(added) // count : (n + 1) * len(added) // count] for n in range(count)]
    return Cost.mean_of([count * sum(block) / sum(plain.steps) for block in blocks])


@dataclass(frozen=True)
class Score:
    """One case's row of the scoreboard."""

    name: str
    truth: float
    figure: float | None  # `wait_share`, or None if watch gave none
    cost: Cost
    gpu_waits: int = 0
    ranks: int = 1
    uses_gpu: bool = False

    @property
    def error(self):
        return None if self.figure is None else self.figure - self.truth

    @property
    def is_right(self):
        return self.error is not None and abs(self.error) <= MOST_ERROR


def judge(scores, is_whole):
    """Return each target as (whether it was met, the figures in words).

    The whole scoreboard must reach `FEWEST_RIGHT`. Of a few chosen cases, each must be right.
    """
    return [_judge_figures(scores, is_whole), _judge_cost(scores), _judge_gpu_waits(scores)]


def _judge_figures(scores, is_whole):
    groups = scores, [s for s in scores if s.ranks > 1], [s for s in scores if s.uses_gpu]
    is_met, counts = True, []
    for (words, fewest), group in zip(FEWEST_RIGHT.items(), groups, strict=True):
        right, target = sum(s.is_right for s in group), fewest if is_whole else len(group)
        is_met &= right >= target
        if target:
            counts.append(f"{right} of {len(group)} {words} (target {target})")
    text = f"Within {100 * MOST_ERROR:g} points: {', '.join(counts)}."
    text += _naming("Wrong", [s for s in scores if s.figure is not None and not s.is_right])
    return is_met, text + _naming("No figure", [s for s in scores if s.figure is None])


def _judge_cost(scores):
    """The mean must be shown to be under the target, and no case may be shown to be over it."""
    means = [Cost.mean_of([s.cost.value for s in scores])]
    if len(scores) == 1 or all(s.cost.verdict == "under" for s in scores):
        # A few cases leave the interval over cases wide, even if each case is itself precise.
        margin = statistics.fmean(s.cost.margin for s in scores)
        means.append(Cost(means[0].value, margin))
    mean = min(means, key=lambda cost: cost.margin)
    over = [s for s in scores if s.cost.verdict == "over"]
    unresolved = [s for s in scores if s.cost.verdict == "unresolved"]
    text = f"Watching costs {mean} on average (target under {MOST_COST:.0%}: {mean.verdict})."
    text += _naming("Over", over) + _naming("Too noisy to tell; try ROUNDS=5", unresolved)
    return mean.verdict == "under" and not over, text


def _judge_gpu_waits(scores):
    waits, cases = sum(s.gpu_waits for s in scores), sum(s.uses_gpu for s in scores)
    text = f"Calls that waited for the GPU: {waits} in {cases} cases (target 0)."
    return not waits, text + _naming("In", [s for s in scores if s.gpu_waits])


def _naming(label, scores):
    return f" {label}: {' '.join(s.name for s in scores)}." if scores else ""
