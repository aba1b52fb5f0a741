"""The sweep's schedule and verdicts together, on simulated machines."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from harness.results.ratios import Repeats, compare_rates
from harness.results.rounds import RepeatLimits, rounds_until_decided, take_turns

DEFAULT = RepeatLimits(3, 8)


@dataclass(eq=False)
class SimulatedJob:
    speed: float
    limits: RepeatLimits = DEFAULT
    has_failed: bool = False
    rates: list = field(default_factory=list)
    rounds: list = field(default_factory=list)

    @property
    def taken(self):
        return len(self.rates)


def sweep(speeds, random, noise=0.1, drift=0.25, drift_trials=None, limits=DEFAULT):
    """Run a sweep on a machine that slows down by `drift`. Return its jobs and their ratios."""
    jobs = [SimulatedJob(speed, limits) for speed in speeds]

    def ratios():
        return compare_rates([Repeats(job.rates, job.rounds) for job in jobs], looks=limits.looks)

    def contenders():
        ranked = sorted(zip(jobs, ratios(), strict=True), key=lambda pair: -pair[1].value)
        return [[ranked[0][0], *(job for job, ratio in ranked[1:] if ratio.verdict == "undecided")]]

    last_trial = (drift_trials or limits.most * len(jobs)) - 1
    for trial, (number, job) in enumerate(take_turns(rounds_until_decided(jobs, contenders))):
        machine = 1 - drift * min(1, trial / last_trial)
        job.rates.append(job.speed * machine * random.normal(1, noise))
        job.rounds.append(number)
    return jobs, ratios()


def share_called_slower(speeds, among, sweeps, **options):
    random = np.random.default_rng(0)
    verdicts = (sweep(speeds, random, **options)[1][among] for _ in range(sweeps))
    return np.mean([any(ratio.verdict == "slower" for ratio in ratios) for ratios in verdicts])


# The whole drift falls either within the longest sweep, or within the shortest.
@pytest.mark.parametrize("drift_trials", [16, 6])
def test_equal_settings_are_seldom_called_different_and_gaps_are_found(drift_trials):
    options = {"drift_trials": drift_trials}
    assert share_called_slower([100, 100], slice(None), 1500, **options) <= 0.05
    assert share_called_slower([130, 100], slice(1, 2), 800, **options) >= 0.9
    assert share_called_slower([200, 100], slice(1, 2), 300, **options) >= 0.99


def test_more_settings_or_more_rounds_give_no_more_false_differences():
    assert share_called_slower([100] * 5, slice(None), 400) <= 0.05
    assert share_called_slower([100] * 2, slice(None), 400, limits=RepeatLimits(3, 16)) <= 0.05


def test_only_undecided_jobs_and_the_best_get_more_rounds():
    jobs, _ = sweep([100, 20, 100], np.random.default_rng(0))
    assert [job.taken for job in jobs] == [8, 3, 8]


def test_the_order_is_reversed_in_each_round_and_a_failed_job_drops_out():
    jobs = [SimulatedJob(speed, RepeatLimits(3, 3)) for speed in (1, 2, 3)]
    order = []
    for number, job in take_turns(rounds_until_decided(jobs, list), first_round=5):
        order.append((number, job.speed))
        job.rates.append(1)
        job.has_failed = (number, job.speed) == (6, 2)
    assert order == [(5, 1), (5, 2), (5, 3), (6, 3), (6, 2), (6, 1), (7, 1), (7, 3)]
