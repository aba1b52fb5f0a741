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
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_TIMEOUT_S = 180


class CaseError(Exception):
    """A case gave no timing or no result."""


@dataclass(frozen=True)
class Round:
    """One measurement of a case."""

    unwatched: dict[str, Timing]  # by variant
    watched: Timing
    result: dict  # the watched run's result.json
    timers: list[dict]  # what `Timers.totals` gave in the first rank's unwatched runs

    def listed(self, field):
        """Return a list of the result's details, or None if watch gave none."""
        return self.result["details"].get(field)

    @property
    def wait_share(self):
        """The figure of the main loader, which is the one that a user is shown first."""
        watch = self.result["details"].get("watch") or {"loaders": []}
        main = [loader for loader in watch["loaders"] if loader["number"] == watch["main"]]
        return main[0]["wait_share"] if main else None


def run_round(case, variants, watched_first=True):
    """Run the real loop under watch in one process, and these variants unwatched in another.

    Both processes import their libraries at once, to save time, and then run one after the other.
    If the watched one is first, the other is given its causes, so that it can follow the advice.
    """
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        output = Path(name, "output")
        harness = [sys.executable, "-m", "harness", "task=watch", "wandb.mode=disabled"]
        harness += [f"hydra.run.dir={output}", *case.settings, "--"]
        watched = stack.enter_context(_Job(case, Path(name, "watched"), ["real"], harness))
        jobs = [watched]
        if variants:
            plain = stack.enter_context(_Job(case, Path(name, "plain"), variants))
            jobs = [watched, plain] if watched_first else [plain, watched]
        for job in jobs:
            job.wait_until_ready()
        causes = []
        for job in jobs:
            job.run(causes)
            if job is watched:
                result = json.loads((output / "result.json").read_text())
                causes = result["details"].get("causes") or []
        records = {variant: plain.records(variant) for variant in variants}
        return Round(
            {variant: job_timing(ranks) for variant, ranks in records.items()},
            job_timing(watched.records("real")),
            result,
            [timer for ranks in records.values() for timer in ranks[0]["timers"]],
        )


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

    def run(self, causes):
        try:
            self._process.communicate(json.dumps(causes).encode(), _TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._fail(f"took over {_TIMEOUT_S} s")
        if (refused := self._folder / REFUSED_FILE).exists():
            self._fail(f"tried to reach {refused.read_text()}")
        if status := self._process.returncode:
            self._fail(f"exited with status {status}")

    def records(self, variant):
        paths = [record_path(self._folder, variant, rank) for rank in range(self._case.ranks)]
        return [json.loads(path.read_text()) for path in paths]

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
    env["HF_HOME"] = str(folder)
    if not case.uses_gpu:
        env["CUDA_VISIBLE_DEVICES"] = ""
    return env
