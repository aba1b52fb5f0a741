"""The harness replaces and deletes only what it wrote, wherever its output goes."""

import json
import shutil
import sys

import pytest

from harness.cli.main import main
from harness.cli.sweep_jobs import _free_folder
from harness.storage.outputs import is_ours
from tests.compatibility.samples import FORMATS
from tests.support.command import run

THEIRS = '{"accuracy": 0.93, "status": "done"}\n'
IMAGES = "data=image_folder", f"data.path={FORMATS / 'data/images'}", "data.size=16"
SCAN = "task=scan", "scan.decode=false", *IMAGES
REPORT = "task=report", f"report.runs={FORMATS / 'sweep-v1-in-turns'}"


def plant(folder, *names):
    """Write a user's files, and return a function that says whether all are still as they were."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(THEIRS)
    return lambda: all((folder / name).read_text() == THEIRS for name in names)


@pytest.fixture
def harness(tmp_path, monkeypatch, capsys):
    """Run the command in this process, writing to out/. Return its exit status and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")  # which the command sets

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["harness", "hydra.run.dir=out", *arguments])
        try:
            code = main()
        except SystemExit as ending:
            code = ending.code
        return code, "".join(capsys.readouterr())

    return call


@pytest.mark.parametrize(
    ("name", "arguments", "remedy"),
    [
        ("out/result.json", SCAN, "hydra.run.dir="),
        ("out/.hydra/config.yaml", REPORT, "hydra.run.dir="),
        ("out/trials/3/result.json", ("task=tune", *IMAGES), "hydra.run.dir="),
        ("mine.html", (*REPORT, "report.out=mine.html"), "report.out"),
        ("mine.xlsx", ("task=preview", "data=zoe_mix", "report.out=mine.xlsx"), "report.out"),
        ("mine.json", (*SCAN, "scan.out=mine.json"), "Name a new file"),
    ],
)
def test_a_file_whose_name_is_needed_is_kept_and_named(tmp_path, harness, name, arguments, remedy):
    is_kept = plant(tmp_path, name)
    code, output = harness(*arguments)
    assert (code, is_kept()) == (2, True)
    assert name in output and remedy in output


def test_a_report_goes_beside_the_users_files_and_replaces_only_itself(tmp_path, harness):
    is_kept = plant(tmp_path / "out", "report.html", "report.csv", "result.json")
    for _ in range(2):
        code, output = harness(*REPORT)
        assert code == 0 and "report.csv was kept" in output and "report-2.csv beside" in output
    written = {path.name for path in tmp_path.glob("out/report-*")}
    assert is_kept() and written == {"report-2.html", "report-2.csv"}


def test_a_preview_replaces_its_own_workbook(tmp_path, harness):
    preview = "task=preview", "data=zoe_mix", "report.out=mix.xlsx"
    assert [harness(*preview)[0] for _ in range(2)] == [0, 0]


def test_a_run_leaves_the_users_logs_trials_and_list_alone(tmp_path, harness):
    names = "logs/trial-0.log", "logs/trial-7.log", "trials/0/result.json", "exclude.txt"
    is_kept = plant(tmp_path / "out", *names)
    assert harness("task=scan", *IMAGES, "backend.workers=0")[0] == 0
    assert is_kept() and is_ours(tmp_path / "out/logs/trial-0-2.log")
    assert harness(*SCAN)[0] == 0
    assert is_kept() and not (tmp_path / "out/logs/trial-0-2.log").exists()
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["details"]["scan"]["exclude"] == str(tmp_path / "out/exclude-2.txt")


def test_a_folder_of_an_earlier_release_is_written_again(tmp_path, harness):
    shutil.copytree(FORMATS / "sweep-v1/0", tmp_path / "out")
    assert harness(*SCAN)[0] == 0
    assert json.loads((tmp_path / "out/result.json").read_text())["details"]["scan"]["bad"] == 0


@pytest.mark.slow
def test_a_watched_script_may_write_to_the_same_folder(tmp_path):
    is_kept = plant(tmp_path / "out", "watch/notes.txt", "trace.json", "report.html")
    script = (
        "import torch\n"
        "for batch in torch.utils.data.DataLoader(range(64), batch_size=4): pass\n"
        f"open('out/result.json', 'w').write({THEIRS!r})"
    )
    (tmp_path / "train.py").write_text(script)
    command = run(tmp_path, "task=watch", "--", sys.executable, "train.py")
    assert is_kept() and command.result == json.loads(THEIRS)
    (result,) = command.results
    assert "Another program wrote" in command.output
    (moved,) = command.folder.glob("harness-*")
    paths = {"trace": command.folder / "trace-2.json", "report": moved / "report.html"}
    for key, path in paths.items():
        assert result["details"]["watch"][key] == str(path) and is_ours(path)


def test_a_sweeps_job_takes_no_folder_that_holds_anything_to_lose(tmp_path):
    plant(tmp_path, "0/digit.png", "1/result.json", "2/.hydra/config.yaml", "3")
    shutil.copytree(FORMATS / "sweep-v1/0", tmp_path / "4")
    shutil.copytree(FORMATS / "sweep-v1/1", tmp_path / "5")  # killed before it had a result
    assert _free_folder(tmp_path, "0", set()) == tmp_path / "5"


def test_a_sweep_of_other_values_runs_and_keeps_the_earlier_jobs(tmp_path, harness):
    sweep = "--multirun", "hydra.sweep.dir=out", *SCAN
    assert harness(*sweep, "audit.simulate_ranks=1,2")[0] == 0
    assert "0 of 2 jobs" in harness(*sweep, "audit.simulate_ranks=4,8", "resume=true")[1]
    assert harness(*sweep, "audit.simulate_ranks=3,1")[0] == 0
    results = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("out/*/result.json"))]
    assert [job["config"]["audit"]["simulate_ranks"] for job in results] == [1, 2, 4, 8, 3]


@pytest.mark.slow
def test_the_links_to_a_users_own_wandb_run_are_kept(tmp_path):
    (link := tmp_path / "out/wandb/latest-run").parent.mkdir(parents=True)
    link.symlink_to("their-run")
    command = run(tmp_path, "task=scan", "scan.decode=false", "data=motion", "wandb.mode=offline")
    assert command.result["details"]["wandb"]["mode"] == "offline"
    assert link.readlink().name == "their-run"
