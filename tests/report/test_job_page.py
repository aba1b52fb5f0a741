"""What a job's page says, who writes it, and the geometry of its charts."""

import pytest

from harness.cli import job
from harness.config.compose import compose
from harness.evidence.profile import Frame, Profile, Stack
from harness.report.job_charts import flame_graph
from harness.report.job_page import headline, render_job_page
from harness.results.reading import read_result
from harness.results.result import Result
from harness.storage.outputs import is_ours
from harness.tasks.report import report
from harness.verdicts.profile import CodeTimes
from tests.compatibility.samples import FORMATS
from tests.support.results import FAILED_AUDIT, write_result, write_slow_job

STORED = FORMATS / "results-v1"


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("../watch-v1", "6% of the loop went to waiting for data"),
        ("bench", "The loader delivers 164 images/s"),
        ("audit-pass", "The audit passed"),
        ("audit-fail", "The audit failed"),
        ("scan", "The scan found 2 bad files or rows"),
        ("tune", "No better setting was confirmed"),
        ("failed", "The rate is not known"),
    ],
)
def test_a_stored_result_opens_with_its_tasks_answer(name, line):
    page = render_job_page(read_result(STORED / name / "result.json"), STORED / name)
    assert f"<h1>{line}</h1>" in page


def test_a_failed_baseline_shows_beside_the_headline(tmp_path):
    result = read_result(STORED / "bench-baseline-profile/result.json")
    for is_slower in (False, True):
        result.details.baseline.slower = is_slower
        header = render_job_page(result, tmp_path).partition("</header>")[0]
        assert ("Slower than the baseline" in header) == is_slower


def test_a_headline_claims_no_more_than_is_known(tmp_path):
    blind = read_result(write_slow_job(tmp_path, metrics__utilization=None))
    assert headline(blind) == "The time lost to waiting is not known"
    wrong = read_result(write_result(tmp_path, **FAILED_AUDIT))
    assert headline(wrong).endswith("but fails its audit")
    audit = read_result(STORED / "audit-pass/result.json")
    audit.audit.findings = blind.audit.findings
    assert headline(audit) == "The audit passed, with 2 warnings"


@pytest.mark.parametrize(
    ("status", "exit_code", "words"),
    [
        ("failed", 1, "The job crashed."),
        ("failed", 130, "The job was interrupted."),
        ("timeout", 5, "The job timed out."),
        ("running", 0, "The job was still running"),
    ],
)
def test_a_job_that_did_not_end_well_keeps_its_figures(tmp_path, status, exit_code, words):
    result = read_result(write_slow_job(tmp_path, status=status, exit_code=exit_code))
    page = render_job_page(result, tmp_path)
    assert words in page and "<h1>78% of the loop" in page and "Best cure" in page


@pytest.mark.parametrize(("stored", "name"), [("bench", "report.html"), ("tune", "job.html")])
def test_a_run_writes_its_page_and_prints_the_path(tmp_path, capsys, stored, name):
    for _ in range(2):  # the second replaces the first
        job.save_and_show(read_result(STORED / stored / "result.json"), tmp_path)
    assert list(tmp_path.glob("*.html")) == [tmp_path / name] and is_ours(tmp_path / name)
    assert read_result(tmp_path / "result.json").details.page == str(tmp_path / name)
    assert str(tmp_path / name) in capsys.readouterr().out


def test_a_page_that_cannot_be_written_costs_no_result(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "page_path", lambda *_: tmp_path / "result.json/report.html")
    job.save_and_show(Result(), tmp_path)
    saved = read_result(tmp_path / "result.json")
    assert saved.details.page is None and "page could not be written" in saved.warnings[0]


def test_a_report_on_one_result_is_that_jobs_page(tmp_path):
    write_slow_job(tmp_path / "runs/a")
    config = compose(["task=report", f"report.runs={tmp_path / 'runs'}"])
    report(config.task, config, tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<h1>78% of the loop" in page and f"<dd>{tmp_path / 'runs/a'}</dd>" in page


def call_tree(stacks):
    return CodeTimes(Profile(stacks, looks=100), sample_ms=100, idle_ms=0, blocked_ms=0).call_tree


def test_a_flame_graph_splits_a_users_function_by_line_and_joins_a_librarys():
    first, second = (Frame("data.py", line, "get", "user") for line in (1, 2))
    opening, decoding = (Frame("PIL/Image.py", line, "load", "library") for line in (7, 8))
    stacks = {(first,): 25, (second, opening): 20, (second,): 25, (second, decoding): 30}
    boxes = flame_graph(call_tree([Stack(*each) for each in stacks.items()]))
    assert [box[:4] for box in boxes] == [
        (0, 0, 75, "get (data.py:2)"),
        (1, 0, 50, "load (PIL/Image.py)"),
        (0, 75, 25, "get (data.py:1)"),
    ]


def test_a_call_tree_is_bounded_and_loses_no_caller():
    frames = [Frame("data.py", line, "get", "user") for line in range(100)]
    tree = call_tree([Stack((frame,) * 4, 100 + frame.line) for frame in frames])
    assert [call.depth for call in tree] == ([0, 1, 2, 3] * 38)[:150]
    assert tree[0].line == 99
