"""What the benchmarks share: fresh processes, alternation, targets and data."""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness.loading.data.bdd_video.samples import write_drive
from harness.storage.cache import cache_folder
from harness.system.cores import SINGLE_THREADED

os.environ.update(SINGLE_THREADED, WANDB_MODE="disabled")
ROUNDS = 3
DATA = cache_folder(None) / "benchmarks"


@dataclass
class Claim:
    what: str
    value: float
    at_least: float = float("-inf")
    at_most: float = float("inf")

    @property
    def met(self):
        return self.at_least <= self.value <= self.at_most

    def __str__(self):
        bounds = [(">=", self.at_least), ("<=", self.at_most)]
        target = " and ".join(f"{sign} {b:g}" for sign, b in bounds if abs(b) != float("inf"))
        return (
            f"  {'met ' if self.met else 'MISS'}  {self.what}: {self.value:.3f} (target {target})"
        )


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def alternate(contenders, unit, rounds=ROUNDS):
    """Each contender's figure in every round. They take turns, so drift hits all alike."""
    figures = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            figures[name].append(in_fresh_process(*contenders[name]))
    for name, values in figures.items():
        each = ", ".join(f"{value:.4g}" for value in values)
        print(f"        {name}: {statistics.median(values):.4g} {unit} ({each})", flush=True)
    return figures


def ratio(figures, above, below):
    """The median of the rounds' own ratios."""
    return statistics.median(a / b for a, b in zip(figures[above], figures[below], strict=True))


def run_command(*overrides):
    """The result of the real command."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "harness", f"hydra.run.dir={folder}", "measure.repeats=1"]
        subprocess.run([*command, *overrides], check=True, capture_output=True)
        return json.loads(Path(folder, "result.json").read_text())


def command_rate(*overrides):
    return run_command(*overrides)["metrics"]["samples_per_s"]["mean"]


def drives():
    """16 files of 8 s: 720p H.264 with a keyframe every 30 frames, half of them sideways."""
    folder = DATA / "drives"
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(16):
        if not (path := folder / f"{number:02}.mov").exists():
            write_drive(path, number, seconds=8)
    return folder
