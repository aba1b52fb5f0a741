"""Stored results still open, and today's results still hold every key that they held."""

import csv
import json
import shutil

import pytest

from tests.compatibility.samples import (
    FORMATS,
    changed_types,
    make_older,
    read_sample,
    read_with_paths_in,
)
from tests.support.command import Command, run

RESULTS = FORMATS / "results-v1"
SLOWER_THAN_BASELINE = 4


def report_on(runs, folder):
    """Run task=report on a folder, and return the rows of its CSV file by run."""
    command = Command(folder, "task=report", f"report.runs={runs}", "report.out=report.html")
    assert command.finish().code == 0, command.output
    with (folder / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


def test_the_report_opens_every_stored_result(tmp_path):
    runs = shutil.copytree(RESULTS, tmp_path / "runs")
    shutil.copytree(FORMATS / "sweep-v1", runs / "sweep")
    for name in ("sweep-v1-in-turns", "watch-v1"):
        shutil.copytree(FORMATS / name, runs / name)
    (runs / "first").mkdir()
    shutil.copy(FORMATS / "result-v1.json", runs / "first/result.json")
    stored = {
        path.parent.relative_to(runs).as_posix(): json.loads(path.read_text("utf-8"))
        for path in runs.rglob("result.json")
    }

    rows = report_on(runs, tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert rows.keys() == stored.keys()
    for name, result in stored.items():
        row, metrics = rows[name], result["metrics"]
        figures = {
            "samples_per_s": metrics["samples_per_s"]["mean"],
            "low": metrics["samples_per_s"]["low"],
            "high": metrics["samples_per_s"]["high"],
            "utilization": metrics["utilization"],
            "cpu_ms_per_sample": metrics["cpu_ms_per_sample"],
            "peak_pss_mb": metrics["peak_pss_mb"],
        }
        assert {key: float(row[key]) if row[key] else None for key in figures} == figures, name
        assert row["error"] == (result["error"] or "")
        assert all(warning in row["warnings"] for warning in result["warnings"])
        assert name in page
    assert (rows["audit-pass"]["audit"], rows["audit-fail"]["audit"]) == ("pass", "fail")


def test_the_report_ranks_a_result_with_those_that_have_newer_keys(tmp_path):
    for name in ("older", "newer", "other_work"):
        shutil.copytree(RESULTS / "bench", tmp_path / "runs" / name)
    make_older(tmp_path / "runs/older/result.json")
    other_work = read_sample("results-v1/bench/result.json")
    other_work["config"]["data"]["decode"] = False
    (tmp_path / "runs/other_work/result.json").write_text(json.dumps(other_work))

    rows = report_on(tmp_path / "runs", tmp_path)
    assert rows["older"]["work"] == rows["newer"]["work"] != rows["other_work"]["work"]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in RESULTS.iterdir()))
def test_the_same_command_writes_every_stored_key(folder, name):
    stored = json.loads(read_with_paths_in(folder, f"results-v1/{name}/result.json"))
    shutil.copytree(RESULTS / "bench", folder / "results/bench")  # one of the runs has a baseline
    command = Command(folder, *stored["overrides"]).finish()

    assert command.code == stored["exit_code"], command.output
    today = command.result
    assert not changed_types(stored, today)
    assert (today["schema"], today["status"]) == (stored["schema"], stored["status"])
    if name.startswith("audit"):
        assert today["audit"]["verdict"] == stored["audit"]["verdict"]
    if name.startswith("scan"):
        assert (command.folder / "exclude.txt").is_file()
    if name == "tune":
        assert (command.folder / "trials/0/result.json").is_file()


def run_against(folder, baseline, *overrides):
    """Run one repeat against a baseline, and return the result. This machine may be the slower."""
    command = Command(folder, *overrides, "measure.repeats=1", f"baseline={baseline}").finish()
    assert command.code in (0, SLOWER_THAN_BASELINE), command.output
    return command.result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "same_work_as"),
    [("bench", "bench"), ("bench-custom", "bench-custom"), ("bench-baseline-profile", "bench")],
)
def test_a_stored_result_serves_as_a_baseline(folder, name, same_work_as):
    baseline = read_sample(f"results-v1/{name}/result.json")
    same_work = read_sample(f"results-v1/{same_work_as}/result.json")
    today = run_against(folder, RESULTS / name / "result.json", *same_work["overrides"])
    rate = baseline["metrics"]["samples_per_s"]["mean"]
    assert today["details"]["baseline"]["samples_per_s"] == rate


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tune", "tune/trials/0"])
def test_a_stored_tuning_result_serves_as_a_baseline(folder, name):
    loader = "data=custom", "data.target=loaders.py:loader", "data.id_key=id", "device=cpu"
    today = run_against(folder, RESULTS / name, *loader, "measure.epochs=1")
    assert today["details"]["baseline"]["ratio"] > 0


@pytest.mark.slow
def test_a_key_that_a_baseline_lacks_counts_as_its_default(folder):
    baseline = shutil.copytree(RESULTS / "bench", folder / "baseline") / "result.json"
    make_older(baseline)
    overrides = read_sample("results-v1/bench/result.json")["overrides"]
    assert "baseline" in run_against(folder, baseline, *overrides)["details"]
    refused = run(folder, *overrides, f"baseline={baseline}", "data.decode=false", expect=2)
    assert "data.decode" in refused.result["error"]
