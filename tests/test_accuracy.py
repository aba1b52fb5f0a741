"""The arithmetic of `make accuracy`, on timings that are written out."""

from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.accuracy.boards import BOARDS
from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.loop import Run
from benchmarks.accuracy.running import CaseError, Round
from benchmarks.accuracy.scoring import (
    DECODING,
    CauseScore,
    Cost,
    FedScore,
    Score,
    ShareScore,
    Timing,
    cost_of_watching,
    job_timing,
    judge,
    judge_causes,
    line_times,
    measured_gain,
    shares,
    transform_times,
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


RIGHT_CAUSE = CauseScore("right", "stall", first="stall", gain=2, measured=2.5)


@pytest.mark.parametrize(
    ("change", "count", "expected"),
    [
        ({"first": "few_workers"}, 3, [True, True, True]),
        ({"first": None, "gain": None}, 4, [False, True, True]),
        ({"gain": None}, 6, [True, True, True]),
        ({"gain": None}, 7, [True, True, False]),
        ({"measured": 2.7}, 7, [True, True, False]),
        ({"measured": 1.3}, 7, [True, True, False]),
        ({"first": "few_workers"}, 7, [False, True, False]),  # another cure's gain doesn't count
        ({"gain": 1.1, "measured": 1.01}, 1, [True, False, True]),
    ],
)
def test_the_targets_for_thirty_causes(change, count, expected):
    scores = [replace(RIGHT_CAUSE, **change)] * count + [RIGHT_CAUSE] * (30 - count)
    assert [is_met for is_met, _ in judge_causes(scores, is_whole=True)] == expected


def test_the_measured_gain_leaves_out_the_first_step():
    assert measured_gain(Timing([1, 6, 6]), Timing([9, 2, 2])) == 3
    with pytest.raises(ValueError, match="other steps"):
        measured_gain(Timing([1, 6, 6]), Timing([9, 2]))


def test_only_an_empty_list_of_causes_passes_for_well_fed():
    verdicts = [FedScore("fed", causes, 0).is_right for causes in ([], None, ["stall"])]
    assert verdicts == [True, False, False]


def test_lines_count_for_their_block_and_a_stray_line_counts_against_all():
    timers = [{"name": "loop", "file": "data.py", "first": 5, "last": 6}]
    places = [("/a/data.py", 5), ("/a/data.py", 6), ("/a/data.py", 4), ("/lib/Image.py", 5)]
    figures = shares(line_times([{"file": f, "line": n, "ms": 2} for f, n in places], timers))
    assert figures == {"loop": 0.5, "data.py:4": 0.25, "Image.py:5": 0.25}
    assert not ShareScore("case", {"loop": 1}, figures).is_right
    assert not ShareScore("case", {"loop": 1}, {}).is_right
    assert ShareScore("case", {"loop": 1}, {"loop": 0.96, "data.py:4": 0.04}).is_right


def test_transforms_are_matched_by_class_and_reading_counts_with_decoding():
    names = "read", "decode", "v2.Resize(size=224)", "Resize", "collate"
    rows = [{"name": name, "ms": 1} for name in names]
    assert shares(transform_times(rows)) == {DECODING: 0.5, "Resize": 0.5}


def test_the_switch_takes_the_advised_arguments_or_else_its_own(tmp_path):
    advice = {"code": "DataLoader(..., num_workers=6)", "cure": "Or set prefetch_factor=4."}
    runs = ("cured", advice), ("cured", None), ("real", advice)
    options = [Run(v, tmp_path, tmp_path, advice=a).cured_options(num_workers=2) for v, a in runs]
    assert options == [{"num_workers": 6}, {"num_workers": 2}, {}]


def test_there_are_two_loops_for_each_cause_and_ten_that_are_well_fed():
    causes = Counter(case.expected for case in CASES.values() if case.group == "causes")
    assert list(causes.values()) == [2] * 15
    assert sum(case.group == "fed" for case in CASES.values()) == 10
    assert {case.group for case in CASES.values()} == set(BOARDS)


def watched(*findings, loaders=({"number": 0},)):
    """Return a round whose result has these findings, each given as a kind and a severity."""
    listed = [{"kind": k, "severity": s, "message": f"About {k}."} for k, s in findings]
    audit = {"verdict": "pass", "findings": listed}
    return Round({}, Timing([]), {"audit": audit, "details": {"watch": {"loaders": loaders}}}, [])


def scored(name, *rounds):
    return BOARDS[CASES[name].group].score(CASES[name], rounds)


def targets_met(group, scores, is_whole=True):
    return [is_met for is_met, _ in BOARDS[group].judge(scores, is_whole)]


def test_a_fault_counts_only_if_every_round_reports_its_kind():
    right, other = watched(("split_overlap", "warning")), watched(("missing", "failure"))
    found, rows = scored("overlapping_subsets", right)
    assert rows == [("split_overlap", "ok", "pass", "split_overlap (warning)")]
    missed, rows = scored("overlapping_subsets", right, other)
    assert rows[0][1] == "MISS" and rows[-1][-1] == "missing (failure): About missing."
    assert targets_met("faulty", [found] * 18 + [missed] * 2) == [True]
    assert targets_met("faulty", [found] * 18 + [missed] * 3) == [False]
    assert targets_met("faulty", [found] * 19 + [missed], is_whole=False) == [False]


def test_correct_loops_may_get_one_warning_and_no_failure():
    clean, _ = scored("k_fold", watched())
    failed, _ = scored("k_fold", watched(("duplicated", "failure")))
    warned, rows = scored("k_fold", watched(), watched(("value_range", "warning")))
    assert rows[0][1] == "MISS" and rows[1][-1] == "value_range (warning): About value_range."
    assert targets_met("correct", [clean] * 20 + [warned]) == [True, True]
    assert targets_met("correct", [clean] * 20 + [warned] * 2) == [True, False]
    assert targets_met("correct", [clean] * 20 + [failed]) == [False, True]
    assert targets_met("correct", [clean, warned], is_whole=False) == [True, False]


def test_a_loop_that_watch_did_not_see_is_not_taken_for_correct():
    with pytest.raises(CaseError, match="saw no loader"):
        scored("k_fold", watched(loaders=[]))


def test_each_fault_has_several_loops_and_over_twenty_loops_are_correct():
    faults = Counter(case.expected for case in CASES.values() if case.group == "faulty")
    assert len(faults) == 11 and min(faults.values()) >= 2
    assert sum(case.group == "correct" for case in CASES.values()) > 20
