"""The package works outside the checkout, and leaves a user's environment as it is."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.command import ONE_EPOCH, run
from tests.support.install import install


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_the_main_job_runs_from_an_installed_copy(tmp_path, h264, source):
    site = install(tmp_path, source)
    (site / "harness/conf/experiment/installed.yaml").write_text("# @package _global_\nseed: 7")
    overrides = f"data.path={h264}", "experiment=installed", *ONE_EPOCH
    env = {"PYTHONPATH": str(site)}
    result = run(tmp_path / "elsewhere", *overrides, env=env, fresh=True).result
    assert (result["audit"]["verdict"], result["config"]["seed"]) == ("pass", 7)


def test_the_installed_command_gives_its_version():
    command = Path(sys.executable).with_name("harness")
    printed = subprocess.run([command, "--version"], capture_output=True, text=True, check=True)
    assert printed.stdout == f"harness {version('loader-harness')}\n"


OBSERVANT_DATASET = """
import os, sys
from torch.utils.data import DataLoader

UNWANTED = {"av", "boto3", "cv2", "datasets", "pyarrow", "pypinyin", "tokenizers"}

class Observant:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        assert not UNWANTED & set(sys.modules), UNWANTED & set(sys.modules)
        assert not {"OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"} & set(os.environ)
        return index

def loader():
    return DataLoader(Observant(), 4, num_workers=1)

class WithOpenCV(Observant):
    def __init__(self):
        import cv2
        cv2.setNumThreads(3)

    def __getitem__(self, index):
        assert sys.modules["cv2"].getNumThreads() == 3
        return index
"""


@pytest.mark.parametrize(
    ("target", "task"), [("Observant", "bench"), ("loader", "audit"), ("WithOpenCV", "bench")]
)
@pytest.mark.slow
def test_a_users_processes_keep_their_libraries_and_threads(tmp_path, monkeypatch, target, task):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "mine.py").write_text(OBSERVANT_DATASET)
    overrides = f"data.target=mine.py:{target}", f"task={task}", "measure.epochs=1"
    command = run(tmp_path, "data=custom", *overrides, "measure.repeats=1", fresh=True)
    assert command.result["audit"]["delivered"] == 16
