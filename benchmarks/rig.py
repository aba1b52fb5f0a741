"""What the benchmarks share: fresh processes, alternation, targets and data."""

import json
import math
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
from harness.results.ratios import Ratio, Repeats, compare_rates
from harness.results.rounds import take_turns
from harness.storage.cache import cache_folder
from harness.system.resources import SINGLE_THREADED

os.environ.update(SINGLE_THREADED, WANDB_MODE="disabled")
ROUNDS = 3
DATA = cache_folder(None) / "benchmarks"


@dataclass
class Claim:
    """A measured figure, and the bounds that it must lie within. A ratio shows its interval."""

    what: str
    figure: float | Ratio
    at_least: float = -math.inf
    at_most: float = math.inf

    @property
    def value(self):
        return self.figure.value if isinstance(self.figure, Ratio) else self.figure

    @property
    def met(self):
        return self.at_least <= self.value <= self.at_most

    def __str__(self):
        bounds = [(">=", self.at_least), ("<=", self.at_most)]
        target = " and ".join(f"{sign} {bound:g}" for sign, bound in bounds if math.isfinite(bound))
        remarks = f"target {target}"
        if isinstance(self.figure, Ratio) and self.figure.low is not None:
            low, high = self.figure.low, self.figure.high
            remarks = f"95% interval {low:.3f}–{high:.3f}; {remarks}"
            if any(low < bound < high for _, bound in bounds):
                remarks += ", which lies inside the interval"
        return f"  {'met ' if self.met else 'MISS'}  {self.what}: {self.value:.3f} ({remarks})"


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def alternate(contenders, unit, rounds=ROUNDS):
    """Run each contender once a round, and return their figures by name.

    A contender is a function and its arguments. They take turns, in reverse order every other
    round, so that a drift in the machine's speed hits all alike.
    """
    figures = {name: [] for name in contenders}
    for _, name in take_turns([list(contenders)] * rounds):
        figures[name].append(in_fresh_process(*contenders[name]))
    for name, values in figures.items():
        each = ", ".join(f"{value:.4g}" for value in values)
        print(f"        {name}: {statistics.fmean(values):.4g} {unit} ({each})", flush=True)
    return figures


def ratio(figures, above, below):
    """Return one contender's figure over another's, with its interval, paired by round.

    Only these two are passed on, since other contenders' noise may be quite unlike theirs.
    """
    repeats = [Repeats(figures[name], range(len(figures[name]))) for name in (above, below)]
    return compare_rates(repeats, reference=1)[0]


def run_command(*overrides):
    """Run the real command with one repeat, and return its result."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "harness", f"hydra.run.dir={folder}", "measure.repeats=1"]
        subprocess.run([*command, *overrides], check=True, capture_output=True)
        return json.loads(Path(folder, "result.json").read_text())


def command_rate(*overrides):
    return run_command(*overrides)["metrics"]["samples_per_s"]["mean"]


def drives():
    """Return a folder of 16 videos of 8 s, writing them the first time.

    They are 720p H.264 with a keyframe every 30 frames, and half of them are sideways.
    """
    folder = DATA / "drives"
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(16):
        path = folder / f"{number:02}.mov"
        if not path.exists():
            write_drive(path, number, seconds=8)
    return folder
