"""The terminal's table and the rows of the CSV file, on fixed figures."""

import json
import re
import shlex

import pytest
from rich.cells import cell_len

from harness.report.comparison import compare
from harness.report.table import print_comparison, ranking_rows
from harness.results.reading import read_results
from tests.support.results import (
    FAILED_AUDIT,
    write_job,
    write_layouts,
    write_mixed,
    write_result,
    write_watched_jobs,
)

RED, GREEN = "\x1b[31m", re.compile(r"\x1b\[(?:1;)?32m(\w+)")


@pytest.fixture
def printed(capsys, monkeypatch):
    """Return a function that prints a folder's comparison, to a log or a terminal of some width."""

    def lines(folder, terminal_width=None):
        for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
            monkeypatch.delenv(name, raising=False)
        if terminal_width:
            monkeypatch.setenv("FORCE_COLOR", "1")
            monkeypatch.setenv("TERM", "xterm")
            monkeypatch.setenv("COLUMNS", str(terminal_width))
        print_comparison(compare(*read_results([folder])))
        return capsys.readouterr().out.splitlines()

    return lines


def table_in(lines):
    """Return the lines before the last blank one, without their colours."""
    end = max(number for number, line in enumerate(lines) if not line)
    return [re.sub(r"\x1b\[[\d;]*m", "", line) for line in lines[:end]]


def test_name_rate_ratio_and_verdict_come_first(tmp_path, printed):
    lines = table_in(printed(write_mixed(tmp_path) / "loaders"))
    heading, _, best, slower = (re.split(r"\s{2,}", line.strip()) for line in lines[1:])
    assert heading[:4] == ["name", "samples/s", "ratio (95%)", "verdict"]
    assert best[:4] == ["a.py:waits", "279", "1.00×", "best"]
    assert slower[:2] + slower[3:4] == ["a.py:spins", "49.0", "slower"]
    assert re.fullmatch(r"0\.18× \(0\.\d+–0\.\d+\)", slower[2])


@pytest.mark.parametrize(("terminal_width", "widest"), [(None, 100), (250, 100), (80, 80)])
@pytest.mark.parametrize(
    "stem", ["x" * 300, "数据" * 70, "[bold] word " * 20], ids=["long", "wide", "markup"]
)
def test_long_labels_wrap_and_no_figure_is_cut(tmp_path, printed, stem, terminal_width, widest):
    for number, rates in enumerate([[12_345_678] * 3, [1_000, 3_000, 2_000]]):
        write_job(tmp_path / str(number), rates, config__seed=f"{stem}{number}{stem}")
    write_job(tmp_path / "2", [99_999_999] * 3, config__seed="bad", **FAILED_AUDIT)
    write_result(tmp_path / "other work", config__data__size=stem)

    lines = table_in(printed(tmp_path, terminal_width))
    assert max(map(cell_len, lines)) <= widest
    text = "\n".join(lines)
    assert "…" not in text
    assert re.search(r"12,345,678 +1\.00× +best", text)
    assert re.search(r"2,000 +0\.00016× \([\d.]+–[\d.]+\) +slower", text)
    names = "".join(re.split(r"\s{3,}", line)[0] for line in lines).replace(" ", "")
    assert all(f"{stem}{number}{stem}".replace(" ", "") in names for number in (0, 1))


def test_a_failed_audit_is_red_and_last_and_only_the_best_is_green(tmp_path, printed):
    lines = printed(write_mixed(tmp_path) / "sweep", terminal_width=100)
    row, finding = (line for line in lines if RED in line)
    assert "898" in row and "failed its audit" in row
    assert not lines[lines.index(row) + 1]
    assert "96 deliveries repeated a sample." in finding
    assert GREEN.findall("\n".join(lines)) == ["best"]


def test_cautions_then_the_command_on_one_line_then_the_answer(tmp_path, printed):
    sweep = tmp_path / "a folder with a long name" / "sweep"
    write_job(
        sweep / "0", [100, 120, 90], workers=1, details__limit=5, details__available="6 files"
    )
    write_job(sweep / "1", [110, 100, 95], workers=2)
    *_, caution, _, command, answer = printed(sweep, terminal_width=80)
    assert "subset of the data" in caution
    assert shlex.split(command)[:4] == ["python", "-m", "harness", "--multirun"]
    assert command.strip() == compare(*read_results([sweep])).groups[0].more_repeats
    assert "Undecided: backend.workers=1 leads" in answer


def test_each_kind_of_work_has_a_table_in_its_unit_and_an_answer(tmp_path, printed):
    lines = printed(write_mixed(tmp_path))
    units = [line.split()[1] for line in lines if line.startswith("name")]
    assert units == ["clips/s", "images/s", "samples/s", "verdict"]
    assert [line[:7] for line in lines[-3:]] == ["Work 1,", "Work 2,", "Work 3,"]


def test_rows_hold_the_verdict_the_ratio_and_the_settings_that_were_used(tmp_path):
    rows = ranking_rows(compare(*read_results([write_mixed(tmp_path)])))
    assert json.loads(json.dumps(rows)) == rows
    assert len({tuple(row) for row in rows}) == 1
    by_run = {row["run"]: row for row in rows}
    standings = [
        (by_run[f"sweep/{n}"]["verdict"], by_run[f"sweep/{n}"]["not_ranked"]) for n in (5, 0, 6, 7)
    ]
    assert standings == [
        ("best", None),
        ("slower", None),
        (None, "failed its audit"),
        (None, "unsupported"),
    ]
    spins = by_run["loaders/1"]
    assert (spins["label"], spins["batch_size"], spins["backend.workers"]) == (
        "a.py:spins",
        "4",
        "1",
    )
    assert spins["ratio"] == pytest.approx(147 / 838)
    assert spins["ratio_low"] < spins["ratio"] < spins["ratio_high"] < 1


def test_a_failed_job_shows_its_exception_and_no_frames(tmp_path, printed):
    error = (
        "Your code raised KeyError.\nTraceback (most recent call last):\n"
        '  File "a.py", line 3, in get\n    row[key]\n    ~~~^^^^^\n'
        "  File \"b.py\", line 9, in row\n    raise KeyError(key)\nKeyError: 'label'"
    )
    write_result(tmp_path, status="failed", error=error)
    assert printed(tmp_path)[-2].endswith("failed: Your code raised KeyError. KeyError: 'label'")


def test_a_crashed_watch_keeps_its_figures_and_says_why_it_ended(tmp_path, printed):
    text = "\n".join(printed(write_watched_jobs(tmp_path)))
    assert re.search(r"python crashes.py +[\d,.]+ +failed +78%", text)
    assert "failed: The command exited with status 1." in text and "Not measured" not in text


def test_a_lossless_layout_says_so_and_has_no_psnr_in_the_csv_file(tmp_path, printed):
    assert "lossless" in printed(write_layouts(tmp_path))[3]
    rows = ranking_rows(compare(*read_results([tmp_path])))
    assert [row["layout_psnr_db"] for row in rows] == [None, 33.7, None]


def test_rows_have_the_verdict_columns_when_nothing_is_ranked(tmp_path):
    write_result(tmp_path, status="failed", error="It broke.")
    (row,) = ranking_rows(compare(*read_results([tmp_path])))
    assert [row[key] for key in ("verdict", "ratio", "ratio_low", "ratio_high")] == [None] * 4


def test_the_interval_of_a_slower_run_never_seems_to_reach_1(tmp_path, printed):
    lines = printed(write_mixed(tmp_path) / "sweep")
    assert any(re.search(r"0\.95× \(0\.91–0\.99\d\) +slower", line) for line in lines)
