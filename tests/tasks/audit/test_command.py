"""The audit and the training example, each run as a user runs it."""

import subprocess
import sys

import pytest
from PIL import Image

from tests.support.command import run
from tests.support.images import photos, write_files
from tests.support.ranks import LOADERS, custom


def test_a_failed_audit_through_the_command(tmp_path):
    command = run(tmp_path, "task=audit", *custom("Resumable", fault="epoch"), "ranks=2", expect=3)
    result = command.result
    messages = {finding["kind"]: finding["message"] for finding in result["audit"]["findings"]}
    assert (result["status"], set(messages)) == ("ok", {"duplicated", "resume_mismatch"})
    assert "in a new process" in messages["resume_mismatch"]
    assert "FAIL: 80 of 40 samples, 40 repeated" in command.output
    assert "samples/s" not in command.output


@pytest.mark.slow
@pytest.mark.dali
def test_the_command_saves_the_contact_sheet(tmp_path):
    write_files(tmp_path / "data", photos())
    data = "data=image_folder", f"data.path={tmp_path / 'data'}", "data.size=16", "batch_size=4"
    options = "backend.workers=1", "device=cpu", "audit.against=dali_cpu"
    against = run(tmp_path, "task=audit", *data, *options).result["details"]["against"]
    assert (against["backend"], against["steps"]) == ("dali_cpu", 6)
    with Image.open(against["contact_sheet"]) as sheet:
        assert sheet.format == "PNG"


@pytest.mark.slow
def test_the_training_example_resumes_exactly(tmp_path):
    def train(checkpoint, steps):
        script, data = LOADERS.parents[2] / "examples/train.py", f"data.path={tmp_path / 'data'}"
        command = [sys.executable, script, tmp_path / checkpoint, str(steps), data, "batch_size=8"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    write_files(tmp_path / "data", photos())
    uninterrupted = train("b.pt", 8)
    assert "step 8" in uninterrupted
    assert train("a.pt", 4) + train("a.pt", 8) == uninterrupted


WITHOUT_A_SAMPLER = """
import os, sys, torch
from torch.utils.data import DataLoader

first = 100 * int(os.environ["RANK"]) if sys.argv[1] == "separate" else 0

class Noisy:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return first + index + torch.rand(2)

for batch in DataLoader(Noisy(), 4, shuffle=True):
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("datasets", "verdict", "kinds", "unchecked"),
    [
        ("shared", "fail", ["duplicated"], ["simulate_ranks"]),
        ("separate", "unchecked", [], ["missing", "duplicated", "simulate_ranks"]),
    ],
)
def test_a_script_on_two_ranks_is_judged_without_a_second_start(
    tmp_path, datasets, verdict, kinds, unchecked
):
    (script := tmp_path / "train.py").write_text(WITHOUT_A_SAMPLER)
    options = "task=audit", "ranks=2", "audit.simulate_ranks=8"
    command = *options, "--", sys.executable, script, datasets
    result = run(tmp_path / "run", *command, expect=3 if kinds else 0).result
    assert result["audit"]["verdict"] == verdict
    assert [finding["kind"] for finding in result["audit"]["findings"]] == kinds
    assert result["details"]["unchecked"] == [*unchecked, "split_overlap"]
