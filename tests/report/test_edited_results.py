"""An edited or cut result is either shown or passed over by name, and never ends a report."""

import json
import random

import pytest

from harness.config.compose import compose
from harness.report import page
from harness.report.comparison import compare
from harness.report.job_page import render_job_page
from harness.report.table import print_comparison, ranking_rows
from harness.results.reading import read_result, read_results
from harness.tasks.report import report
from tests.compatibility.samples import FORMATS
from tests.support.mutations import VALUES, edited, paths_in
from tests.support.results import write_result

WATCH = FORMATS / "watch-v1/result.json"
SAMPLES = [WATCH, FORMATS / "sweep-v1-in-turns/0/result.json"]
SAMPLES += sorted(FORMATS.glob("results-v1/*/result.json"))


def read_edited(folder, sample, path, value):
    stored = json.loads(sample.read_text("utf-8"))
    (folder / "result.json").write_text(json.dumps(edited(stored, path, value)))
    return read_results([folder])


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("config", "data", "command"), "python a.py 'x"),
        (("details", "watch", "loaders"), []),
        (("details", "watch", "main"), 9),
        (("details", "data_bytes"), 10**400),
    ],
    ids=["command", "loaders", "main", "huge"],
)
def test_a_value_that_no_run_writes_is_named(tmp_path, path, value):
    results, (problem,) = read_edited(tmp_path, WATCH, path, value)
    assert not results and str(tmp_path) in problem and ".".join(path) in problem


@pytest.mark.slow
def test_every_field_may_be_edited(tmp_path):
    generator, fields = random.Random(0), {}
    for sample in SAMPLES:
        fields = dict.fromkeys(paths_in(json.loads(sample.read_text("utf-8"))), sample) | fields
    for path, sample in fields.items():
        results, problems = read_edited(tmp_path, sample, path, generator.choice(VALUES))
        if problems:
            assert str(tmp_path) in problems[0]
            assert str(path[0]) in problems[0] or "is not a result" in problems[0]
            continue
        comparison = compare(results | {sample: read_result(sample)})
        print_comparison(comparison)
        assert len(ranking_rows(comparison)) == 2
        assert "</html>" in page.render_page(comparison)
        assert "</html>" in render_job_page(*results.values(), tmp_path)


def test_a_result_that_is_cut_anywhere_is_passed_over(tmp_path):
    whole = WATCH.read_bytes().strip()
    for length in [0, *random.Random(0).sample(range(len(whole)), 30)]:
        (tmp_path / "result.json").write_bytes(whole[:length])
        results, (problem,) = read_results([tmp_path])
        assert not results and problem.startswith(f"{tmp_path / 'result.json'} is damaged")


def test_a_result_that_reads_but_cannot_be_shown_spares_the_others(tmp_path, monkeypatch, capsys):
    write_result(tmp_path / "runs/good")
    bad = write_result(tmp_path / "runs/bad", started="never")
    rows = page.page_rows
    monkeypatch.setattr(page, "page_rows", lambda r: 1 / 0 if r.started == "never" else rows(r))
    config = compose(["task=report", f"report.runs={tmp_path / 'runs'}"])
    report(config.task, config, tmp_path)
    assert f"Passed over: {bad} can't be shown" in capsys.readouterr().out
    assert len((tmp_path / "report.csv").read_text("utf-8").splitlines()) == 2
