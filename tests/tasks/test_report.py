import csv
import json
import shlex
import sys

import pytest

from harness.config.compose import compose
from harness.report.formatting import command_of
from harness.results.reading import read_result
from tests.support.command import run
from tests.support.results import SAMPLE, write_result, write_sweep


def test_a_report_on_several_folders_passes_over_bad_results_and_needs_no_torch(tmp_path):
    first, second = write_sweep(tmp_path / "第一 run=1"), tmp_path / "second"
    write_result(second / "failed", status="failed", error="=cmd|'/c calc'!A0 [bold]")
    write_result(second / "newer", schema=2)
    write_result(second / "wrong", metrics__samples_per_s="fast")
    write_result(second / "not a number", metrics__samples_per_s__mean=float("nan"))
    write_result(second / "sparse", details={}, env={}, trials=[])
    write_result(second / "mistyped", details__straggler=3)
    for name, text in {"cut": SAMPLE.read_text()[:200], "deep": "[" * 10**5, "other": "[]"}.items():
        write_result(second / name).write_text(text)

    page = tmp_path / "new folder" / "page.html"
    arguments = "task=report", f"report.runs=[{first},{second},{first}]", f"report.out={page}"
    output = run(
        tmp_path, *arguments, launcher=(sys.executable, "-X", "importtime", "-m", "harness")
    ).output
    assert "torch" not in {line.rpartition("|")[2].strip() for line in output.splitlines()}
    for name in ("newer", "wrong", "mistyped", "not a number", "cut", "deep", "other"):
        assert f"Passed over: {second / name / 'result.json'}" in output
        assert f"{name}/result.json" in page.read_text("utf-8")
    assert "Upgrade the harness" in output
    assert "[bold]" in output
    assert not (tmp_path / "out/result.json").exists()

    with page.with_suffix(".csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 14
    assert (rows[0]["place"], rows[0]["backend.workers"], rows[0]["ranks"]) == ("1", "4", "2")
    assert float(rows[0]["samples_per_s"]) == pytest.approx(50 * 8**0.9)
    assert (rows[0]["verdict"], rows[0]["ratio"], rows[-1]["verdict"]) == ("best", "1.0", "")
    assert "batch_size" not in rows[0]
    assert rows[-1]["error"].startswith("'=cmd")


def test_names_that_look_like_markup_or_formulas_stay_text(tmp_path):
    for name in ("=1+1", "<script>alert(1)", "@SUM(1)"):
        write_result(tmp_path / "runs" / name, config__data__path=name, config__seed=f"é{name}")
    folder = run(
        tmp_path, "task=report", "report.runs=runs", env={"PYTHONIOENCODING": "ascii"}
    ).folder
    assert "<script>alert" not in (folder / "report.html").read_text("utf-8")
    with (folder / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = {(row["run"], row["data.path"]) for row in csv.DictReader(file)}
    assert cells == {(name, name) for name in ("'=1+1", "<script>alert(1)", "'@SUM(1)")}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("report.runs=nowhere", "does not exist"),
        pytest.param("report.runs=.", "No result.json", marks=pytest.mark.slow),
    ],
)
def test_nothing_to_report_on(tmp_path, argument, message):
    assert message in run(tmp_path, "task=report", argument, expect=2).output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_saved_again_by_an_editor_reads_the_same(tmp_path, encoding):
    (tmp_path / "result.json").write_text(SAMPLE.read_text("utf-8"), encoding, newline="\r\n")
    assert read_result(tmp_path / "result.json") == read_result(SAMPLE)


@pytest.mark.parametrize("path", ["/plain", "/a b/$(touch x); 数据", "/it's,here"])
def test_the_command_reproduces_the_run(tmp_path, path):
    typed = json.dumps(path, ensure_ascii=False) if "'" in path else f"'{path}'"
    stored = write_result(tmp_path, overrides=[f"data.path={typed}", "seed=3", "resume=true"])
    words = shlex.split(command_of(read_result(stored)))
    config = compose(words[3:])
    assert words[:3] == ["python", "-m", "harness"]
    assert (config.data.path, config.seed, config.resume) == (path, 3, False)
