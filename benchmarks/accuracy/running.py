"""Runs a case with and without `task=watch`, in fresh processes that can't reach the network."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.accuracy.job import READY_FILE, REFUSED_FILE, record_path
from benchmarks.accuracy.scoring import Timing, job_timing

ROOT = Path(__file__).parents[2]
OFFLINE = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",  # for transformers, timm and accelerate
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "YOLO_OFFLINE": "true",  # no test of the connection, so no analytics and no version check
    "YOLO_AUTOINSTALL": "false",
    "GLOO_SOCKET_IFNAME": "lo",
}
_TIMEOUT_S = 180


class CaseError(Exception):
    """A case gave no timing or no result."""


@dataclass(frozen=True)
class Round:
    """One measurement of a case."""

    real: Timing
    free: Timing
    watched: Timing
    result: dict  # the watched run's result.json

    @property
    def wait_share(self):
        """The figure of the main loader, which is the one that a user is shown first."""
        watch = self.result["details"].get("watch") or {"loaders": []}
        main = [loader for loader in watch["loaders"] if loader["number"] == watch["main"]]
        return main[0]["wait_share"] if main else None


def run_round(case, watched_first=False):
    """Run the real and the free loop in one process, and the real loop under watch in another.

    Both processes import their libraries at once, to save time, and then run one after the other.
    The real loop comes first in both, so that both pay alike for what is done on first use.
    """
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        output = Path(name, "output")
        harness = [sys.executable, "-m", "harness", "task=watch", "wandb.mode=disabled"]
        harness += [f"hydra.run.dir={output}", *case.settings, "--"]
        plain = stack.enter_context(_Job(case, Path(name, "plain"), ["real", "free"]))
        watched = stack.enter_context(_Job(case, Path(name, "watched"), ["real"], harness))
        jobs = [watched, plain] if watched_first else [plain, watched]
        for job in jobs:
            job.wait_until_ready()
        for job in jobs:
            job.run()
        result = json.loads((output / "result.json").read_text())
        return Round(plain.timing("real"), plain.timing("free"), watched.timing("real"), result)


class _Job:
    """A process of `job.py`. Leaving the block kills whatever is left of it."""

    def __init__(self, case, folder, variants, prefix=()):
        self._case, self._folder = case, folder
        folder.mkdir()
        script = [sys.executable, "-m", "benchmarks.accuracy.job", case.name, folder, *variants]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [*prefix, *script],
                cwd=folder,
                env=_environment(case, folder),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.stdin.close()
        self._process.wait()

    def wait_until_ready(self):
        deadline = time.monotonic() + _TIMEOUT_S
        while not (self._folder / READY_FILE).exists():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self._fail("did not reach its loop")
            time.sleep(0.05)

    def run(self):
        self._process.stdin.close()
        try:
            status = self._process.wait(_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._fail(f"took over {_TIMEOUT_S} s")
        if (refused := self._folder / REFUSED_FILE).exists():
            self._fail(f"tried to reach {refused.read_text()}")
        if status:
            self._fail(f"exited with status {status}")

    def timing(self, variant):
        paths = [record_path(self._folder, variant, rank) for rank in range(self._case.ranks)]
        return job_timing([json.loads(path.read_text()) for path in paths])

    def _fail(self, what):
        log = (self._folder / "log").read_text(errors="replace").splitlines()
        raise CaseError("\n    ".join([f"the {self._folder.name} job {what}", *log[-15:]]))


def _environment(case, folder):
    # The jobs run in their own folders, where a relative entry of the path would mean another.
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    env = os.environ | OFFLINE
    env["PYTHONPATH"] = os.pathsep.join([*map(os.path.abspath, inherited), str(ROOT)])
    env["OMP_NUM_THREADS"] = "1"
    env["YOLO_CONFIG_DIR"] = str(folder)  # so that the user's own settings stay untouched
    if not case.uses_gpu:
        env["CUDA_VISIBLE_DEVICES"] = ""
    return env
