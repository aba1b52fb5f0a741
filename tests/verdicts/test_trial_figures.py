"""A trial's figures from its ranks' tallies, which stay small however long the job is."""

import json

import pytest

from harness.evidence.timing import RankTiming, StepTally, packed
from harness.results.result import Audit
from harness.verdicts.trial_figures import make_trial


def tally_of(steps, wait_s=lambda step: 0.01, step_s=0.03, cost=lambda step: 1):
    tally = StepTally(most_kept=128, warmup_steps=1)
    for step in range(steps):
        tally.add(4, {"cost": cost(step)}, is_turnover=False, wait_s=wait_s(step))
        tally.add_step_time(step_s)
    return tally


def trial_of(*tallies):
    ranks = [RankTiming(tally, rank, "", "cpu", 2, 4, 0) for rank, tally in enumerate(tallies)]
    return make_trial(ranks, Audit())


def test_a_long_tally_keeps_exact_totals_and_an_even_sample_of_its_steps():
    tally = tally_of(20_000, wait_s=lambda step: 0.08 if step % 8 == 0 else 0)
    assert (tally.samples, tally.wait_s, tally.step_s) == pytest.approx((80_000, 200, 600))
    assert 60 <= len(tally.kept_numbers) <= 128
    assert {round(step_s, 6) for step_s in tally.kept_steps_s} == {0.03}
    # Eight workers make every eighth wait long, and the sample must not fall in with that.
    long_waits = sum(wait_s > 0 for wait_s in tally.kept_waits_s)
    assert long_waits / len(tally.kept_numbers) == pytest.approx(1 / 8, abs=0.03)
    assert StepTally.from_json(json.loads(json.dumps(vars(tally), default=packed))) == tally


def test_ranks_of_unequal_length_are_compared_at_the_same_steps():
    short, long = (tally_of(steps, cost=lambda step: 1 + step % 7) for steps in (1000, 9000))
    assert trial_of(short, long).idle_share == 0
    assert trial_of(short, tally_of(1000, cost=lambda step: 8)).idle_share == pytest.approx(
        0.25, abs=0.02
    )


def test_utilization_is_that_of_the_rank_that_the_others_wait_for_inside_their_step():
    slow = tally_of(100, wait_s=lambda step: 0.03, step_s=0.01)
    held_up = tally_of(100, wait_s=lambda step: 0, step_s=0.04)
    trial = trial_of(held_up, slow)
    assert (trial.utilization, trial.samples_per_s) == pytest.approx((0.25, 200))


def test_the_timeline_of_a_thinned_tally_shows_when_the_loader_slowed():
    trial = trial_of(tally_of(5000, wait_s=lambda step: 0.01 if step < 4000 else 0.13))
    timeline = trial.timeline
    assert (timeline.samples_per_s[0], timeline.samples_per_s[-1]) == (100, 25)
    assert (timeline.wait_ms[0], timeline.wait_ms[-1]) == (10, 130)
    assert (trial.wait_p50_ms, trial.wait_p99_ms) == pytest.approx((10, 130), rel=0.02)


def test_the_one_rank_that_waits_stands_out_in_few_rows():
    fed = tally_of(40, wait_s=lambda step: 0, step_s=0.04)
    late = tally_of(40, wait_s=lambda step: 0.06 * (step >= 20), step_s=0.01)
    rows = trial_of(*[fed] * 700, late, *[fed] * 323).timeline.rank_waits
    assert len(rows) == 32 and (rows[0].first_rank, rows[-1].last_rank) == (0, 1023)
    (waiting,) = (row for row in rows if any(row.shares))
    assert (waiting.first_rank, waiting.last_rank) == (672, 703)
    assert (waiting.shares[0], waiting.shares[-1]) == (0, pytest.approx(6 / 7, abs=0.06))
    assert trial_of(late).timeline.rank_waits == []
