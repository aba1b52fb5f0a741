"""Two watched runs, as `task=report` and `baseline=` show them."""

import json
import re
import sys

import pytest

from harness.report.comparison import compare
from harness.results.reading import read_results
from tests.support.command import run
from tests.support.watched import DECODE, FLIP, write_watched

SCRIPT = """
import sys, time, torch

class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.full([4], float(sys.argv[1]))

for batch in torch.utils.data.DataLoader(Files(), 2, shuffle=True):
    time.sleep(0.002)
"""


def test_the_earlier_run_is_before_and_no_line_reaches_the_page(tmp_path):
    write_watched(tmp_path / "b", findings=["same_order_every_epoch"])
    lines = [(23, 2.0, DECODE), (24, 1.0, FLIP)]
    write_watched(tmp_path / "a", 5, hour=2, command="python fixed.py --key hunter2", lines=lines)
    output = run(tmp_path, "task=report", "report.runs=[a,b]", "report.out=page.html").output
    assert "Faster: 2.0× the earlier rate. Likely 1.82–2.2×" in output
    assert "640 → 1,280 samples/s; waiting for data 60.0% → 20.0%" in output
    assert re.search(r"fixed.py:23 +8.00 → 2.00 ms a sample +image = decode", output)
    assert "gone: same_order_every_epoch" in output and "The scripts differ" in output
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "fixed.py:23" in page and "The scripts differ" in page
    assert "hunter2" not in page and "flip(" not in page


@pytest.mark.parametrize(("script", "is_compared"), [("train.py 2", True), ("other.py", False)])
def test_a_folder_is_a_before_and_after_only_of_one_script(tmp_path, script, is_compared):
    write_watched(tmp_path / "runs/a", command="python train.py 0")
    write_watched(tmp_path / "runs/b", 5, hour=2, command=f"python {script}")
    output = run(tmp_path, "task=report", "report.runs=runs").output
    assert ("the earlier rate" in output) is is_compared


def test_runs_of_one_script_are_one_kind_of_work(tmp_path):
    for workers in (1, 2, 3):
        write_watched(tmp_path / str(workers), 30 / workers, command=f"python train.py {workers}")
    (group,) = compare(*read_results([tmp_path])).groups
    assert [each.verdict for each in group.runs] == ["best", "undecided", "undecided"]
    assert group.title == "/project/train.py"


@pytest.mark.slow
def test_a_watch_names_the_baseline_that_shows_its_repair(tmp_path):
    def watch(folder, value, *arguments, expect=0):
        words = "task=watch", f"hydra.run.dir={folder}", *arguments
        script = "--", sys.executable, "train.py", value
        return run(tmp_path, *words, *script, expect=expect, default_folder=True).output

    (tmp_path / "train.py").write_text(SCRIPT)
    (hint,) = re.findall(r"watch again with (\S+)", watch("before", "nan"))
    assert hint == "baseline=before"
    output = watch("after", "1", hint, "baseline_tolerance=0.99")
    details = json.loads((tmp_path / "after/result.json").read_text())["details"]
    assert [(each["kind"], each["state"]) for each in details["changes"]["findings"]] == [
        ("not_finite", "gone")
    ]
    assert details["baseline"]["ratio"] == details["changes"]["ratio"]
    assert "gone: not_finite" in output and details["changes"]["report"] in output
    assert "not_finite" in (tmp_path / "after/changes.html").read_text("utf-8")

    def on_this_machine(result):
        result["env"] = json.loads((tmp_path / "after/result.json").read_text())["env"]
        result["details"] |= {"batch_size": 2}
        result["details"]["watch"]["loaders"][0]["counted_by"] = None

    # The script's step takes no time, so all of its loop is waiting.
    (tmp_path / "train.py").write_text(SCRIPT.replace("\n    time.sleep(0.002)", "\n    pass"))
    write_watched(tmp_path / "fast", 0, 1e-6, edit=on_this_machine)
    assert "FAIL. Slower" in watch("slow", "1", "baseline=fast", expect=4)
