"""The arithmetic of `make accuracy`, on timings that are written out."""

from dataclasses import replace

import pytest

from benchmarks.accuracy.scoring import (
    Cost,
    Score,
    Timing,
    cost_of_watching,
    job_timing,
    judge,
    true_share,
)

CHEAP = Cost(0.002, 0.001)
RIGHT = Score("right", truth=0.5, figure=0.52, cost=CHEAP)
ENOUGH = [replace(RIGHT, ranks=2)] * 5 + [replace(RIGHT, uses_gpu=True)] * 3 + [RIGHT] * 7


def met(scores, is_whole=True):
    return [is_met for is_met, _ in judge(scores, is_whole)]


def test_the_truth_leaves_out_the_first_step_and_a_checkpoint():
    apart = frozenset({0, 2})
    real, free = Timing([30, 4, 60, 4], apart), Timing([9, 1, 50, 1], apart)
    assert true_share(real, free) == 0.75
    with pytest.raises(ValueError, match="other steps"):
        true_share(real, Timing([9, 1, 50], apart))


def test_a_step_ends_when_its_last_rank_has_finished():
    early = {"times": [10, 11, 15, 16], "apart": [0], "gpu_waits": 1}
    late = {"times": [10, 13, 14, 19], "apart": [0, 1], "gpu_waits": 2}
    assert job_timing([early, late]) == Timing([3, 2, 4], frozenset({0, 1}), gpu_waits=3)


@pytest.mark.parametrize(
    ("added", "value", "verdict"),
    [
        ([0.1] * 20, 0.005, "under"),
        ([0.4] * 20, 0.02, "over"),
        ([2, 2, -2, -2] * 5, 0, "unresolved"),  # noise
        ([-1] * 20, -0.05, "unresolved"),  # the unwatched run was disturbed
        ([8] + [0] * 19, 0.02, "unresolved"),  # a one-off cost in the first step counts
    ],
)
def test_one_round_gives_a_cost_only_as_precise_as_its_steps(added, value, verdict):
    plain = [10] * 15 + [50] * 5  # a burst in both runs is not noise
    watched = [step + more for step, more in zip(plain, added, strict=True)]
    cost = cost_of_watching([(Timing(plain), Timing(watched))])
    assert (cost.value, cost.verdict) == (pytest.approx(value), verdict)


def test_several_rounds_resolve_a_one_off_cost():
    cost = cost_of_watching([(Timing([50, 50]), Timing([50 + s, 50])) for s in (1.9, 2, 2.1)])
    assert cost.value == pytest.approx(0.02)
    assert cost.margin == pytest.approx(4.303 * 0.001 / 3**0.5)
    assert cost.verdict == "over"


@pytest.mark.parametrize("figure", [0.46, 0.54, None])
def test_each_count_of_right_cases_must_be_reached(figure):
    assert met(ENOUGH) == [True, True, True]
    for number, spare in ((0, [RIGHT]), (5, [RIGHT]), (8, [])):
        scores = ENOUGH + spare
        scores[number] = replace(scores[number], figure=figure)
        assert met(scores) == [False, True, True]


def test_each_of_a_few_chosen_cases_must_be_right():
    assert met([RIGHT], is_whole=False) == [True, True, True]
    assert met([RIGHT, replace(RIGHT, figure=0.4)], is_whole=False) == [False, True, True]


def test_a_costly_case_or_a_wait_for_the_gpu_is_a_miss():
    assert met([*ENOUGH, replace(RIGHT, cost=Cost(0.02, 0.001))]) == [True, False, True]
    assert met([*ENOUGH, replace(RIGHT, gpu_waits=1)]) == [True, True, False]


def test_noise_never_passes_for_a_low_cost():
    noisy = [replace(RIGHT, name="noisy", cost=Cost(value, 0.1)) for value in (0.05, -0.05)]
    assert met(noisy, is_whole=False)[1] is False
    assert met([replace(RIGHT, cost=Cost(0, 0.1))], is_whole=False)[1] is False
    _, (is_met, text), _ = judge([*ENOUGH, replace(noisy[0], cost=Cost(0, 0.1))], is_whole=True)
    assert is_met and "Too noisy to tell; try ROUNDS=5: noisy." in text
