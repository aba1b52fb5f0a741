"""What the benchmarks share: fresh processes, alternation, targets and data."""

import json
import math
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness.loading.data.bdd_video.samples import write_drive
from harness.results.ratios import Repeats, compare_rates
from harness.results.rounds import take_turns
from harness.storage.cache import cache_folder
from harness.system.resources import SINGLE_THREADED

os.environ.update(SINGLE_THREADED, WANDB_MODE="disabled")
ROUNDS = 3
# A ratio whose interval holds its target gets more rounds, up to these limits.
MOST_ROUNDS, MOST_EXTRA_S = 15, 30
DATA = cache_folder(None) / "benchmarks"


@dataclass
class Turns:
    """Contenders, each a function and its arguments, and their figures in each round so far."""

    contenders: dict
    figures: dict
    start_method: str

    def __getitem__(self, name):
        return self.figures[name]

    def __iter__(self):
        return iter(self.figures)

    def add_round(self):
        done = min(map(len, self.figures.values()))
        for _, name in take_turns([list(self.contenders)], first_round=done):
            call = self.contenders[name]
            self.figures[name].append(in_fresh_process(*call, start_method=self.start_method))


@dataclass
class Claim:
    """A measured figure, and the bounds that it must lie within.

    The figure may be the `Turns` of two contenders. It then stands for their ratio, and gets more
    rounds while its interval holds a bound.
    """

    what: str
    figure: float | Turns
    at_least: float = -math.inf
    at_most: float = math.inf

    def __post_init__(self):
        self.value, self.low, self.high = self.figure, None, None
        if isinstance(self.figure, Turns):
            deadline = time.monotonic() + MOST_EXTRA_S
            self._estimate()
            while self.is_near and self.rounds < MOST_ROUNDS and time.monotonic() < deadline:
                self.figure.add_round()
                self._estimate()

    def _estimate(self):
        repeats = [Repeats(each, range(len(each))) for each in self.figure.figures.values()]
        self.rounds = len(repeats[0].rates)
        looks = max(1, self.rounds - ROUNDS + 1)
        self.value, self.low, self.high, _ = compare_rates(repeats, 1, looks)[0]

    @property
    def is_near(self):
        bounds = self.at_least, self.at_most
        return self.low is not None and any(self.low < bound < self.high for bound in bounds)

    @property
    def met(self):
        return self.at_least <= self.value <= self.at_most

    def __str__(self):
        bounds = [(">=", self.at_least), ("<=", self.at_most)]
        target = " and ".join(f"{sign} {bound:g}" for sign, bound in bounds if math.isfinite(bound))
        remarks = f"target {target}" + ", which lies inside the interval" * self.is_near
        if self.low is not None:
            remarks = (
                f"95% interval {self.low:.3f}–{self.high:.3f} in {self.rounds} rounds; {remarks}"
            )
        return f"  {'met ' if self.met else 'MISS'}  {self.what}: {self.value:.3f} ({remarks})"


def in_fresh_process(function, *args, start_method="spawn"):
    """Return what the function gives in a process of its own.

    With "forkserver" that process has already imported torch, which saves seconds. So "spawn" is
    for a function whose figure includes its imports, in time or in memory.
    """
    context = multiprocessing.get_context(start_method)
    context.set_forkserver_preload(["torch", "harness.api", "benchmarks.rig"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_call_with_environment, dict(os.environ), function, *args).result()


def _call_with_environment(environment, function, *args):
    os.environ.update(environment)  # the fork server's is that of its start
    return function(*args)


def peak_bytes():
    """Return this process's peak resident memory. `ru_maxrss` would start at its parent's."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def alternate(contenders, unit, rounds=ROUNDS, start_method="forkserver"):
    """Let the contenders take turns for so many rounds, and print and return their figures."""
    turns = Turns(contenders, {name: [] for name in contenders}, start_method)
    for _ in range(rounds):
        turns.add_round()
    for name, values in turns.figures.items():
        each = ", ".join(f"{value:.4g}" for value in values)
        print(f"        {name}: {statistics.fmean(values):.4g} {unit} ({each})", flush=True)
    return turns


def ratio(turns, above, below):
    """Return the turns of just these two, since other contenders' noise may be unlike theirs."""
    contenders = {name: turns.contenders[name] for name in (above, below)}
    return Turns(contenders, {name: list(turns[name]) for name in contenders}, turns.start_method)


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
