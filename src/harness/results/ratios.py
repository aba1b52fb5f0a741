"""Whether one setting is slower than another. docs/guides/comparing.md explains the method.

Sweeps, reports, baselines, the tuner and the benchmarks all decide through `compare_rates`.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from harness.results.result import Result
from harness.results.statistics import student_t

SAME_WITHIN = 0.05
_FALSE_DIFFERENCES = 0.05  # the share of comparisons of equal settings that may find a difference
# Looks at a growing series share most of their data, so allowing for n of them takes less than
# dividing by n. The exponent comes from the simulation in the tests.
_LOOKS_EXPONENT = 0.8

Verdict = Literal["slower", "faster", "same", "undecided"]


class Repeats(NamedTuple):
    """The rates of one setting's repeats, and the round of each if settings took turns."""

    rates: Sequence[float]
    rounds: Sequence[int] | None = None


class Ratio(NamedTuple):
    """One setting's rate over another's, with a 95% interval if there were enough repeats."""

    value: float
    low: float | None = None
    high: float | None = None
    paired: bool = False  # the two took turns, so the machine's drift cancels out

    @property
    def verdict(self) -> Verdict:
        if self.low is None or self.high is None:
            return "undecided"
        if self.low >= 1 - SAME_WITHIN and self.high <= 1 + SAME_WITHIN:
            return "same"
        if self.high < 1:
            return "slower"
        return "faster" if self.low > 1 else "undecided"

    def inverse(self) -> "Ratio":
        return Ratio(
            1 / self.value, self.high and 1 / self.high, self.low and 1 / self.low, self.paired
        )


def compare_rates(
    settings: Sequence[Repeats], reference: int | None = None, looks: int = 1
) -> list[Ratio]:
    """Return each setting's rate over that of `settings[reference]`, or else over the fastest's.

    All the settings pool their noise, so pass together only those that were measured together.
    The intervals hold for all pairs of them at once. `looks` is the number of times that the
    caller may compare while it adds repeats, stopping once it has a verdict.
    """
    fit = _fit_paired(settings) or _fit_unpaired(settings)
    # A reported rate is the arithmetic mean of the repeats, and the fit is of the geometric one.
    log_rates = fit.log_rates + [
        math.log(statistics.fmean(rates) / statistics.geometric_mean(rates))
        for rates, _ in settings
    ]
    base = int(np.argmax(log_rates)) if reference is None else reference
    values = np.exp(log_rates - log_rates[base])
    if fit.freedom < 1:
        return [Ratio(float(value), paired=fit.paired) for value in values]

    pairs = max(1, math.comb(len(settings), 2))
    critical = student_t(fit.freedom, _FALSE_DIFFERENCES / pairs / looks**_LOOKS_EXPONENT)
    spreads = np.diag(fit.covariance) + fit.covariance[base, base] - 2 * fit.covariance[base]
    margins = critical * np.sqrt(fit.squared_error / fit.freedom * spreads.clip(0))
    factors = np.exp(margins.clip(max=math.log(1e6)))  # a wider interval would say no more
    return [
        Ratio(float(value), float(value / factor), float(value * factor), fit.paired)
        for value, factor in zip(values, factors, strict=True)
    ]


def compare_unpaired(result: Result, reference: Result) -> Ratio:
    """Return one result's rate over that of another, which was measured at another time."""
    pair = [Repeats(_repeats_of(each).rates) for each in (result, reference)]
    return compare_rates(pair, reference=1)[0]


def ratios_to_best(sweeps: Sequence[Sequence[Result]]) -> list[Ratio]:
    """Return each result's rate over the fastest's, in the order given.

    Each inner list holds the results that were measured together. Only those of the fastest's
    list pool their noise and are paired by round.
    """
    if not sweeps:
        return []
    within, leaders = [], []
    for jobs in sweeps:
        looks = max((job.details.sweep.looks for job in jobs if job.details.sweep), default=1)
        ratios = compare_rates(list(map(_repeats_of, jobs)), looks=looks)
        within.append(ratios)
        leaders.append(jobs[int(np.argmax([ratio.value for ratio in ratios]))])
    best = int(np.argmax([leader.metrics.samples_per_s.mean or 0 for leader in leaders]))
    to_best = []
    for number, (jobs, ratios) in enumerate(zip(sweeps, within, strict=True)):
        if number == best:
            to_best += ratios
            continue
        leader = compare_unpaired(leaders[number], leaders[best])
        for job, in_sweep in zip(jobs, ratios, strict=True):
            to_best.append(_no_surer_than(compare_unpaired(job, leaders[best]), in_sweep, leader))
    return to_best


def _no_surer_than(ratio: Ratio, in_sweep: Ratio, leader: Ratio) -> Ratio:
    """Widen the interval of a job that may be as fast as its leader, which may be the fastest.

    An unpaired interval does not allow for the sweep's many comparisons, so it alone could call a
    job slower that its own sweep left undecided.
    """
    if ratio.verdict != "slower" or in_sweep.verdict != "undecided" or leader.verdict == "slower":
        return ratio
    if in_sweep.high is None or leader.high is None:
        return Ratio(ratio.value)
    return ratio._replace(high=in_sweep.high * max(leader.high, 1))


def _repeats_of(result: Result) -> Repeats:
    """Return the repeats of a timed result, scaled to the mean that it reports."""
    mean = result.metrics.samples_per_s.mean or 0
    trials = [trial for trial in result.trials if trial.samples_per_s > 0]
    if not trials:
        return Repeats([mean])
    # The scale is 1 unless someone has edited the mean, as in a baseline that sets a target.
    scale = mean / statistics.fmean(trial.samples_per_s for trial in trials)
    rounds = [trial.round for trial in trials if trial.round is not None]
    rates = [scale * trial.samples_per_s for trial in trials]
    return Repeats(rates, rounds if len(rounds) == len(rates) else None)


class _Fit(NamedTuple):
    """A least-squares fit of the logarithms of the rates, whose noise is alike for all settings."""

    log_rates: np.ndarray  # of each setting, up to a constant
    covariance: np.ndarray  # of those, if one repeat has a variance of 1
    squared_error: float
    freedom: int
    paired: bool


def _fit_unpaired(settings: Sequence[Repeats]) -> _Fit:
    logs = [np.log(setting.rates) for setting in settings]
    return _Fit(
        log_rates=np.array([values.mean() for values in logs]),
        covariance=np.diag([1 / len(values) for values in logs]),
        squared_error=float(sum(len(values) * values.var() for values in logs)),
        freedom=sum(len(values) - 1 for values in logs),
        paired=False,
    )


def _fit_paired(settings: Sequence[Repeats]) -> _Fit | None:
    """Fit each repeat as its setting's speed times the machine's speed in its round.

    This returns None unless the rounds that settings share link all of them.
    """
    if len(settings) < 2 or any(setting.rounds is None for setting in settings):
        return None
    logs = np.log([rate for setting in settings for rate in setting.rates])
    of_setting = np.repeat(np.arange(len(settings)), [len(setting.rates) for setting in settings])
    rounds = np.array([number for setting in settings for number in setting.rounds or ()])
    design = np.hstack(
        [of_setting[:, None] == np.arange(len(settings)), rounds[:, None] == np.unique(rounds)[1:]]
    ).astype(float)
    gram = design.T @ design
    if np.linalg.matrix_rank(gram, hermitian=True) < len(gram):
        return None
    covariance = np.linalg.inv(gram)
    fitted = covariance @ (design.T @ logs)
    return _Fit(
        log_rates=fitted[: len(settings)],
        covariance=covariance[: len(settings), : len(settings)],
        squared_error=float(np.sum((logs - design @ fitted) ** 2)),
        freedom=len(logs) - len(gram),
        paired=True,
    )
