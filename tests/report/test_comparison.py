import pytest

from harness.report.comparison import compare
from harness.results.reading import read_results
from tests.support.results import write_result


def compared(folder, *runs):
    for number, changes in enumerate(runs):
        write_result(folder / str(number), **{"config__backend__workers": number} | changes)
    return compare(*read_results([folder]))


@pytest.mark.parametrize(
    ("runs", "answer"),
    [
        ([{}], "backend=torch_loader delivers 100 clips/s, with no other run"),
        ([{}, {"rate": 125}], "workers=1 wins at 125 clips/s, 25.0% faster than backend.workers=0"),
        ([{"rate": 300}, {}], "workers=0 wins at 300 clips/s, 3.0× the rate of"),
        ([{}, {"rate": 103}], "It is a tie: backend.workers=1 (103 clips/s) and"),
        (
            [{"rate": 200}, {"rate": 190}, {"margin": 1}],
            "tie: backend.workers=0 (200 clips/s) and backend.workers=2",
        ),
        ([{"margin": None}, {"rate": 150, "margin": None}], "one repeat gives no interval"),
        ([{"status": "failed", "error": "x"}], "No run finished"),
        ([{"audit__verdict": "fail"}], "Every run failed its audit"),
    ],
)
def test_the_answer(tmp_path, runs, answer):
    (sentence,) = compared(tmp_path, *runs).answers
    assert answer in sentence


def test_a_run_that_failed_its_audit_never_wins(tmp_path):
    comparison = compared(tmp_path, {"rate": 900, "audit__verdict": "fail"}, {}, {"rate": 50})
    places = [(run.name, run.place, run.outcome) for run in comparison.runs]
    assert places == [("1", 1, "best"), ("2", 2, "ok"), ("0", None, "failed its audit")]


@pytest.mark.parametrize(
    "change",
    [
        {"config__data__size": 112},
        {"config__data__dtype": "float32"},
        {"config__data__path": "/other", "details__data_fingerprint": "other"},
        {"details__data_fingerprint": "other"},
        {"config__measure__step_ms": 50.0},
    ],
    ids=str,
)
def test_different_work_is_never_ranked_together(tmp_path, change):
    comparison = compared(tmp_path, {}, {"rate": 900} | change)
    assert [run.place for run in comparison.runs] == [1, 1]
    assert len({group.title for group in comparison.groups}) == 2


def test_two_copies_of_the_same_data_are_compared(tmp_path):
    comparison = compared(tmp_path, {}, {"rate": 900, "config__data__path": "/scratch"})
    assert [run.place for run in comparison.runs] == [1, 2]
    assert comparison.differing == ["data.path", "backend.workers"]


def test_runs_with_the_same_settings_are_told_apart_and_other_hardware_is_flagged(tmp_path):
    comparison = compared(tmp_path, {}, {"config__backend__workers": 0, "env__usable_cores": 64})
    assert len({run.label for run in comparison.runs}) == 2
    assert "same CPU" in comparison.caveats[0]
