"""`task=tune` through the real command. test_task.py tests its decisions, on a modelled loader.

Every loader here feeds its step on any machine. Which trial ran faster is never asserted.
"""

import sys

import pytest

from harness.config.compose import compose
from tests.support.command import run
from tests.support.ranks import LOADERS, custom

SLOW = LOADERS.with_name("slow_loaders.py")
ALWAYS_FED = (
    "task=tune",
    "tune.seconds=0.2",
    "measure.step_ms=50",
    "tune.utilization=0.001",
    "measure.max_repeats=3",
)


def test_the_cheapest_setting_is_kept(tmp_path):
    target = custom(f"{SLOW}:loader", workers=0)
    command = run(tmp_path, *target, *ALWAYS_FED)
    details = command.result["details"]
    tune = details["tune"]
    assert (details["best"]["backend.workers"], tune["gain"], tune["finished"]) == (0, False, True)
    assert [(row["setting"], row["outcome"]) for row in tune["trials"]] == [("as given", "ok")]
    assert command.result["metrics"]["samples_per_s"]["mean"] == tune["trials"][0]["samples_per_s"]
    assert compose([*target, *tune["overrides"].split()]).data.rebuild
    assert (command.folder / "trials/0/result.json").exists()
    assert "No real gain." in command.output
    assert "Keep your settings." in command.output
    assert "DataLoader(..." not in command.output


@pytest.mark.slow
def test_tuning_survives_a_crash(tmp_path):
    target = custom(f"{SLOW}:loader", workers=4, most_workers=2, size=16)
    command = run(tmp_path, *target, *ALWAYS_FED)
    details = command.result["details"]
    tune = details["tune"]
    assert "worker died" in tune["trials"][0]["outcome"]
    assert tune["start"]["backend.workers"] == 1
    workers = details["best"]["backend.workers"]
    assert workers == (0 if tune["reason"] else 1)
    assert tune["rounds"] == (3 if tune["verdict"] else 0)
    assert f"DataLoader(..., num_workers={workers}" in command.output
    assert len(list(command.folder.glob("trials/*/result.json"))) == len(tune["trials"])
    assert "backend.workers" in (command.folder / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_stream_that_repeats_itself_starts_from_one_worker(tmp_path):
    target = custom(f"{SLOW}:repeating", "data.id_key=id", workers=2)
    command = run(tmp_path, *target, *ALWAYS_FED)
    tune = command.result["details"]["tune"]
    assert tune["trials"][0]["outcome"].startswith("duplicated")
    assert tune["start"]["backend.workers"] == 1
    assert any("the stream repeats itself" in text for text in command.result["warnings"])


SCRIPT = """
import sys, time, torch
from torch.utils.data import DataLoader

class Rows:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.get_num_threads()

def raise_threads(worker):
    torch.set_num_threads(4)

if __name__ == "__main__":
    train = DataLoader(Rows(), num_workers=1, worker_init_fn=raise_threads)
    valid = DataLoader(Rows()) if "validate" in sys.argv else []
    print("threads", {int(batch) for batch in train}, "in order", getattr(train, "in_order", False))
    with torch.no_grad():
        for batch in valid:
            time.sleep(0.001)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return "--", sys.executable, tmp_path / "train.py"


@pytest.mark.slow
def test_a_rebuild_applies_both_cures_and_names_the_loader_that_still_waits(tmp_path, script):
    overrides = "backend.workers=2", "backend.threads=1", "backend.in_order=false"
    output = run(
        tmp_path / "run", "task=watch", "data.rebuild=true", *overrides, *script, "validate"
    ).output
    assert "threads {1} in order False" in output
    assert output.count("still waits") == 1
    assert "Loader 1 (Rows at " in output
    assert "task=tune data.pick=1 " in output


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [(), ("validate",)])
def test_the_choice_of_loader_is_a_warning_only_if_there_are_several(tmp_path, script, arguments):
    quick = "measure.seconds=0.2", "measure.repeats=1"
    result = run(tmp_path / "run", *quick, *script, *arguments).result
    assert result["details"]["picked"].startswith("Rows of 40 samples")
    assert any("data.pick" in warning for warning in result["warnings"]) == bool(arguments)
