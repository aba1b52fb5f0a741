import json

import pytest

from harness import HarnessError
from harness.results.baseline import load_baseline
from harness.results.reading import read_result
from tests.support.command import ONE_EPOCH, run
from tests.support.results import write_result


@pytest.mark.parametrize(
    ("rate", "margin", "tolerance", "slower"),
    [
        (150, 0.02, 0.05, False),
        (94, 0.02, 0.05, False),
        (90, 0.02, 0.05, True),
        (90, 0.02, 0.1, False),
        (80, 0.3, 0.05, False),
        (90, None, 0.05, True),
    ],
)
def test_slower_means_beyond_noise_and_tolerance(tmp_path, rate, margin, tolerance, slower):
    baseline = load_baseline(str(write_result(tmp_path / "then").parent))
    notes = baseline.judge(read_result(write_result(tmp_path, rate, margin)), tolerance)
    assert notes.details["baseline"].slower is slower


def test_a_large_loss_fails_through_noise_of_15_percent(tmp_path):
    baseline = load_baseline(str(write_result(tmp_path / "then", rates=[243, 286, 329])))
    now = read_result(write_result(tmp_path, rates=[204, 150, 177]))
    verdict = baseline.judge(now, 0.05).details["baseline"]
    assert (verdict.slower, verdict.verdict, round(verdict.ratio, 2)) == (True, "slower", 0.62)


def test_a_loss_that_noise_may_explain_says_how_to_decide(tmp_path):
    baseline = load_baseline(str(write_result(tmp_path / "then", rates=[80, 100, 120])))
    notes = baseline.judge(read_result(write_result(tmp_path, rates=[70, 85, 100])), 0.05)
    assert notes.details["baseline"].verdict == "undecided"
    assert "measure.repeats=6" in notes.warnings[0]


@pytest.mark.parametrize(
    "change", [{"status": "failed"}, {"audit__verdict": "fail"}, {"schema": 9}]
)
def test_a_bad_baseline_is_refused(tmp_path, change):
    with pytest.raises(HarnessError, match=r"baseline: .*result\.json"):
        load_baseline(str(write_result(tmp_path, **change)))


@pytest.mark.slow
def test_exit_statuses_through_the_command(tmp_path, h264):
    job = f"data.path={h264}", *ONE_EPOCH
    stored, path = run(tmp_path / "first", *job).result, tmp_path / "base line.json"
    for rate, code in ((1e-3, 0), (1e9, 4)):
        stored["metrics"]["samples_per_s"]["mean"] = rate
        path.write_text(json.dumps(stored))
        command = run(tmp_path, *job, f"baseline={path}", expect=code)
        assert command.result["status"] == "ok"
        assert ("FAIL: slower" in command.output) == bool(code)
    refused = run(tmp_path, *job, f"baseline={path}", "data.size=16", expect=2)
    assert "data.size (32 then, 16 now)" in refused.output
    assert refused.result["trials"] == []
