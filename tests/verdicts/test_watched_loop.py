"""The share that a perfect loader would save, against simulated jobs that are run both ways."""

import numpy as np
import pytest

from harness.evidence.timing import RankTiming, StepTally
from harness.results.result import Audit
from harness.verdicts.watched_loop import judge_loop


def simulate(waits_s, work_s, meets_every=1):
    """Return each rank's steps, with its waits for the others, and how long the job takes."""
    steps_s, now = np.broadcast_to(work_s, waits_s.shape).copy(), np.zeros(len(waits_s))
    for step in range(waits_s.shape[1]):
        now += waits_s[:, step] + steps_s[:, step]
        if meets_every and (step + 1) % meets_every == 0:
            steps_s[:, step] += now.max() - now
            now[:] = now.max()
    return steps_s, now.max()


def judged(waits_s, steps_s, sampled_work_s=None):
    ranks = []
    for rank, columns in enumerate(zip(waits_s, steps_s, strict=True)):
        tally = StepTally(most_kept=2048, warmup_steps=1)
        for wait_s, step_s in np.transpose(columns).tolist():
            tally.add(1, {}, False, wait_s)
            tally.add_step_time(step_s)
        if sampled_work_s is not None:
            working_s = sampled_work_s[rank].sum()
            tally.count("sampled_steps", tally.steps)
            tally.count("working_ns", round(1e9 * working_s))
            tally.count("meeting_ns", round(1e9 * (tally.step_s - working_s)))
        ranks.append(RankTiming(tally, rank, "", "cpu", 2, 1, 0))
    return judge_loop(ranks, Audit(), job_began=0)


def waits_of(kind, steps):
    random, shape = np.random.default_rng(0), (4, steps)
    if kind == "in turn":
        return 0.06 * (np.arange(steps) % 20 == 5 * np.arange(4)[:, None])
    if kind == "together":
        return np.tile(0.3 * (np.arange(steps) % 8 == 0), (4, 1))
    if kind == "one slow rank":
        return np.tile([[0.04], [0], [0], [0]], steps)
    if kind == "rare and long":
        waits_s = random.exponential(0.001, shape)
        waits_s[range(4), np.arange(1, 5) * (steps // 5)] = steps / 200
        return waits_s
    return random.exponential(0.02, shape)


@pytest.mark.parametrize("steps", [96, 2400])
@pytest.mark.parametrize("meets_every", [1, 4, None])
@pytest.mark.parametrize("kind", ["in turn", "together", "one slow rank", "rare and long", "noise"])
def test_the_figure_is_what_a_perfect_loader_saves(kind, meets_every, steps):
    waits_s = waits_of(kind, steps)
    work_s = np.random.default_rng(1).normal(0.06, 0.001, waits_s.shape)
    steps_s, seconds = simulate(waits_s, work_s, meets_every)
    _, perfect_s = simulate(0 * waits_s, work_s, meets_every)
    loop = judged(waits_s, steps_s)
    assert 1 - loop.trial.utilization == pytest.approx(1 - perfect_s / seconds, abs=0.02)
    assert (loop.step_s, loop.pauses.long_steps) == (pytest.approx(0.06, rel=0.03), 0)


@pytest.mark.parametrize("seen_share", [1, 0.5], ids=["all_reduce", "inside backward"])
@pytest.mark.parametrize("more_s", [0, 0.03, 0.06], ids=["equal", "partly free", "free"])
@pytest.mark.parametrize("busiest", [0, 1])
@pytest.mark.parametrize("kind", ["in turn", "one slow rank", "noise"])
def test_stack_samples_show_a_wait_behind_a_busier_rank(kind, busiest, more_s, seen_share):
    waits_s = waits_of(kind, 400)
    work_s = np.full(waits_s.shape, 0.06)
    work_s[busiest] += more_s
    steps_s, seconds = simulate(waits_s, work_s)
    loop = judged(waits_s, steps_s, work_s - 0.06 * (1 - seen_share))
    assert loop.trial.utilization == pytest.approx(400 * work_s.max() / seconds, abs=0.02)
    assert loop.step_s == pytest.approx(work_s.max(), rel=0.05)


@pytest.mark.parametrize("steps", [200, 2400])
@pytest.mark.parametrize("more_s", [0, 0.02, 0.06], ids=["equal", "partly free", "free"])
def test_varying_waits_show_a_busier_rank_without_stack_samples(more_s, steps):
    random = np.random.default_rng(0)
    waits_s = random.uniform(0, [[0.001], [0.05], [0.001]], (3, steps))
    work_s = random.normal([[0.03 + more_s], [0.03], [0.03]], 0.001, waits_s.shape)
    steps_s, seconds = simulate(waits_s, work_s)
    _, perfect_s = simulate(0 * waits_s, work_s)
    loop = judged(waits_s, steps_s)
    assert loop.trial.utilization == pytest.approx(perfect_s / seconds, abs=0.02)


@pytest.mark.parametrize("wait_s", [0.01, 0.02, 0.05])
def test_waits_before_the_short_steps_of_accumulation_are_not_free(wait_s):
    random = np.random.default_rng(0)
    waits_s = np.tile([[0, 0], [wait_s, 0]], 200) + random.uniform(0, 0.001, (2, 400))
    work_s = random.normal(np.tile([0.01, 0.03], (2, 200)), 0.0003)
    steps_s, seconds = simulate(waits_s, work_s)
    assert judged(waits_s, steps_s).trial.utilization == pytest.approx(8 / seconds, abs=0.02)


def test_a_rank_that_no_one_waits_for_loses_nothing():
    loop = judged(np.tile([[0.01], [0]], 100), np.tile([[0.01], [0.03]], 100))
    assert loop.trial.utilization == pytest.approx(1)


def test_ranks_with_different_steps_have_no_figure():
    loop = judged([[0.01] * 100, [0.04] * 25], [[0.01] * 100, [0.04] * 25])
    assert (loop.trial.utilization, loop.step_s) == (None, None)
    assert "different numbers of steps" in loop.not_known


def test_one_ranks_checkpoint_is_left_out_but_its_stall_is_not():
    waits_s, work_s = np.full((2, 400), 0.02), np.full((2, 400), 0.02)
    work_s[0, 100], waits_s[1, 300] = 30.02, 8.02
    loop = judged(waits_s, simulate(waits_s, work_s)[0])
    assert (loop.trial.seconds, loop.trial.utilization) == pytest.approx((24, 1 / 3))
    assert (loop.pauses.long_steps, loop.pauses.long_steps_s) == (1, pytest.approx(30))
    assert [(stall.rank, round(stall.at_s), stall.lost_s) for stall in loop.stalls] == [(1, 42, 8)]


@pytest.mark.parametrize(
    ("steps_s", "step_s", "warmup_s", "long_steps"),
    [
        pytest.param([30] + [0.01] * 999, 0.01, 29.99, 0, id="compiling"),
        pytest.param([0.3, 0.2, 0.1] + [0.01] * 97, 0.01, 0.57, 0, id="autotuning"),
        pytest.param(([0.02] * 99 + [2]) * 5, 0.02, 0, 5, id="checkpoints"),
        pytest.param(([0.02] * 99 + [2]) * 50, 0.02, 0, 50, id="checkpoints of a long job"),
        pytest.param(([0.01] * 3 + [0.09]) * 25, 0.03, 0, 0, id="accumulation"),
        pytest.param(([0.04] * 15 + [1]) * 10, 0.1, 0, 0, id="a slow optimizer"),
        pytest.param(([0] * 63 + [3.2]) * 5, 0.05, 0, 0, id="bursts"),
        pytest.param(([0] * 7 + [0.8]) * 600, 0.1, 0, 0, id="bursts of a long job"),
        pytest.param([0, 0, 0, 60.8] + [0, 0, 0, 0.8] * 20, 0.2, 60, 0, id="compiling in bursts"),
    ],
)
def test_warm_up_and_pauses_are_told_from_a_loops_rhythm(steps_s, step_s, warmup_s, long_steps):
    loop = judged([[0.01] * len(steps_s)], [steps_s])
    assert (loop.step_s, loop.trial.utilization) == pytest.approx(
        (step_s, step_s / (step_s + 0.01))
    )
    assert (loop.pauses.warmup_s, loop.pauses.long_steps) == pytest.approx((warmup_s, long_steps))


def test_a_stall_of_seconds_keeps_its_edges_in_a_job_of_hours():
    waits_s = np.random.default_rng(0).exponential(0.02, 40_000)
    waits_s[9000:9005] = 2
    (stall,) = judged([waits_s], [np.full(40_000, 0.3)]).stalls
    began_s = waits_s[:9000].sum() + 9000 * 0.3
    assert (stall.at_s, stall.seconds, stall.lost_s) == pytest.approx((began_s, 11.5, 10), abs=0.5)


@pytest.mark.parametrize(
    "waits_s",
    [
        pytest.param([0] * 16 + [0.3] * 200, id="slow once its queue is empty"),
        pytest.param(([0] * 7 + [3]) * 30, id="workers that deliver together"),
        pytest.param(([0] * 7 + [3]) * 3, id="the same, briefly"),
        pytest.param(([0] * 15 + [0.9]) * 300, id="the same, more often"),
    ],
)
def test_a_loader_that_is_always_slow_has_no_stalls(waits_s):
    assert judged([waits_s], [[0.06] * len(waits_s)]).stalls == []
