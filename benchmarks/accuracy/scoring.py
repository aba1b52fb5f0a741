"""The scoreboard's arithmetic: the truths, the cost of watching, and the targets."""

import math
import os
import re
import statistics
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

MOST_ERROR = 0.03
MOST_COST = 0.01
FEWEST_RIGHT = {"in all": 15, "on several ranks": 5, "on a GPU or its stand-in": 3}
MOST_GAIN_ERROR = 0.3  # of the expected gain
LEAST_GAIN = 1.05  # that counts as faster; a smaller one could be noise
FEWEST_RIGHT_CAUSES = 27
FEWEST_RIGHT_GAINS = 24
MOST_SHARE_ERROR = 0.05
LEAST_FOUND_PERCENT = 90  # of the faulty loops
MOST_WARNED = 1  # of the correct loops
DECODING = "read and decode"  # a timer can't tell the two apart inside a library's call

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


@dataclass(frozen=True)
class CauseScore:
    """One row of the board of causes."""

    name: str
    expected: str
    first: str | None  # of `details.causes`
    gain: float | None  # that watch expected of curing the first cause
    measured: float  # the gain of curing the expected cause

    @property
    def is_right(self):
        return self.first == self.expected

    @property
    def is_faster(self):
        return self.measured >= LEAST_GAIN

    @property
    def is_within(self):
        """The gain of another cause's cure is never right, even if the numbers agree."""
        if not self.is_right or self.gain is None:
            return False
        return abs(self.measured / self.gain - 1) <= MOST_GAIN_ERROR


def measured_gain(real, cured):
    """Return how many times as fast the steady state became."""
    if len(real.steps) != len(cured.steps):
        raise ValueError("The cured loop took other steps than the real one.")
    return real.steady_s / cured.steady_s


def judge_causes(scores, is_whole):
    right, within = (FEWEST_RIGHT_CAUSES, FEWEST_RIGHT_GAINS) if is_whole else (None, None)
    gain_words = f"The measured gain is within {MOST_GAIN_ERROR:.0%} of the expected one"
    return [
        _count("The first cause is right", scores, lambda s: s.is_right, right),
        _count("The advice makes the loop faster", scores, lambda s: s.is_faster),
        _count(gain_words, scores, lambda s: s.is_within, within),
    ]


@dataclass(frozen=True)
class FedScore:
    """One row of the board of well-fed loops."""

    name: str
    causes: list[str] | None  # None if the result has no such list, which is not an empty one
    wait_share: float | None

    @property
    def is_right(self):
        return self.causes == []


def judge_fed(scores, is_whole):
    return [_count("A well-fed loop gets no cause", scores, lambda s: s.is_right)]


@dataclass(frozen=True)
class ShareScore:
    """One row of the board of lines: each part's share of a sample's time."""

    name: str
    truths: dict[str, float]
    figures: dict[str, float]  # empty if watch gave none

    @property
    def errors(self):
        """A part that only one side has counts as zero on the other."""
        parts = self.truths | self.figures
        return {part: self.figures.get(part, 0) - self.truths.get(part, 0) for part in parts}

    @property
    def is_right(self):
        return bool(self.figures) and max(map(abs, self.errors.values())) <= MOST_SHARE_ERROR


def shares(times):
    """Return each name's share of the total, from (name, time) pairs in which names may repeat."""
    totals = Counter()
    for name, time in times:
        totals[name] += time
    whole = totals.total()
    return {name: time / whole for name, time in totals.items()} if whole else {}


def line_times(lines, timers):
    """Name each of `details.lines` after the timed block that holds it, or else by its place."""
    for line in lines:
        file = os.path.basename(line["file"])
        blocks = (
            timer["name"]
            for timer in timers
            if timer["file"] == file and timer["first"] <= line["line"] <= timer["last"]
        )
        yield next(blocks, f"{file}:{line['line']}"), line["ms"]


def transform_times(transforms):
    """Name each of `details.transforms` as its timer is, and drop the rows that have no timer."""
    for row in transforms:
        if row["name"] in ("read", "decode"):
            yield DECODING, row["ms"]
        elif row["name"] not in ("collate", "garbage collection"):
            yield re.split(r"[ (]", row["name"])[0].rpartition(".")[2], row["ms"]


def judge_shares(scores, is_whole):
    words = f"Every line's or transform's share is within {100 * MOST_SHARE_ERROR:g} points"
    return [_count(words, scores, lambda s: s.is_right)]


@dataclass(frozen=True)
class FindingScore:
    """One row of the board of faulty loops, or of correct ones."""

    name: str
    expected: str | None  # the kind of finding, if the loop has a fault
    rounds: list[list[dict]]  # each round's findings

    @property
    def is_found(self):
        """One watch must be enough, so every round must report the fault."""
        return all(any(f["kind"] == self.expected for f in findings) for findings in self.rounds)

    def has(self, severity):
        return any(f["severity"] == severity for findings in self.rounds for f in findings)


def judge_faulty(scores, is_whole):
    target = math.ceil(len(scores) * LEAST_FOUND_PERCENT / 100) if is_whole else None
    return [_count("One watch finds the fault", scores, lambda s: s.is_found, target)]


def judge_correct(scores, is_whole):
    target = len(scores) - MOST_WARNED if is_whole else None
    return [
        _count("A correct loop gets no failure", scores, lambda s: not s.has("failure")),
        _count("A correct loop gets no warning", scores, lambda s: not s.has("warning"), target),
    ]


def _count(words, scores, passes, target=None):
    """Judge a target that is a count of cases. By default, all must pass."""
    missed, target = [s for s in scores if not passes(s)], target or len(scores)
    passed = len(scores) - len(missed)
    text = f"{words} in {passed} of {len(scores)} (target {target})."
    return passed >= target, text + _naming("Not in", missed)


def _naming(label, scores):
    return f" {label}: {' '.join(s.name for s in scores)}." if scores else ""
