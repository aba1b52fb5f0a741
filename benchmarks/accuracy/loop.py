"""What a case is written with: the `case` decorator, and a `Run` with its clock and its switch."""

import ast
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.accuracy.timers import Timers

BATCH_SIZE = 2
CASES = {}
_LOADER_OPTION = r"\b(num_workers|prefetch_factor|persistent_workers|in_order)=(\d+|True|False)"


@dataclass(frozen=True)
class Case:
    loop: Callable[["Run"], None]
    # What its board should find: the wait share that its sleeps imply, a cause, or a finding.
    expected: float | str | None = None
    ranks: int = 1
    uses_gpu: bool = False
    needs: tuple[str, ...] = ()  # modules, which are imported before any loop starts
    settings: tuple[str, ...] = ()  # for `task=watch`

    @property
    def name(self):
        return self.loop.__name__

    @property
    def group(self):
        return self.loop.__module__.rpartition(".")[2]


def case(expected=None, **fields):
    """Add the decorated loop to the scoreboard, under its own name."""

    def register(loop):
        if loop.__name__ in CASES:
            raise ValueError(f"Two cases are named {loop.__name__}. Rename one.")
        CASES[loop.__name__] = Case(loop, expected, **fields)
        return loop

    return register


def sleep_ms(ms):
    if ms:
        time.sleep(ms / 1000)


class SlowDataset(torch.utils.data.Dataset):
    """Rows that are slow to read. `read_ms` is a batch's time, or gives it from the step."""

    def __init__(self, steps, read_ms, replicas=1):
        self._steps, self._rows_per_step = steps, BATCH_SIZE * replicas
        self._read_ms = read_ms if callable(read_ms) else lambda step: read_ms

    def __len__(self):
        return self._steps * self._rows_per_step

    def __getitem__(self, index):
        sleep_ms(self._read_ms(index // self._rows_per_step) / BATCH_SIZE)
        return torch.full((4,), float(index))


class Run:
    """One rank's run of a case.

    `variant` is the switch: "real" is the loop as written, "free" has a free loader, "cured"
    follows the advice, and "timed" turns the timers on. `advice` is the entry of `details.causes`
    for the case's expected cause, if watch listed it.
    """

    def __init__(self, variant, folder, shared, rank=0, ranks=1, gpu=None, advice=None):
        self.is_free, self.is_cured = variant == "free", variant == "cured"
        self.folder, self._shared = folder, shared
        self.timers = Timers(folder / "timers.jsonl" if variant == "timed" else None)
        self.advice = f"{advice.get('code') or ''}\n{advice['cure']}" if advice else ""
        self.rank, self.ranks, self.gpu = rank, ranks, gpu
        self._times, self._apart, self._gpu_waits = [], [0], 0

    def made_once(self, name, write):
        """Return the path of data that all the variants share. The first calls `write(path)`."""
        path = self._shared / f"{self.rank}-{name}"
        if not path.exists():
            write(path)
        return path

    def advised(self, pattern, default):
        """Return what the pattern's group matches in the advice, or else the default."""
        match = re.search(pattern, self.advice)
        return match[1] if match else default

    def cured_options(self, **default):
        """Return the DataLoader arguments that the switch changes: the advised ones, or these."""
        if not self.is_cured:
            return {}
        # The advice may offer several cures. Its first line that sets an argument is the main one.
        for line in self.advice.splitlines():
            if found := re.findall(_LOADER_OPTION, line):
                return {name: ast.literal_eval(value) for name, value in found}
        return default

    def switch(self, loader, steps=None):
        """Return the loader or, if it is to be free, a list of as many ready batches."""
        return [next(iter(loader))] * (steps or len(loader)) if self.is_free else loader

    def loader(self, steps, read_ms, workers=0, replicas=None, **options):
        """Return a DataLoader of `SlowDataset`, behind the switch. Workers persist by default."""
        if self.is_free:
            return [torch.zeros(BATCH_SIZE, 4)] * steps
        replicas = replicas or self.ranks
        dataset = SlowDataset(steps, read_ms, replicas)
        if self.ranks > 1:
            shard = self.rank % replicas
            options["sampler"] = DistributedSampler(dataset, replicas, shard, shuffle=False)
        options.setdefault("persistent_workers", workers > 0)
        return DataLoader(dataset, BATCH_SIZE, num_workers=workers, **options)

    def train(self, loader, step, epochs=2):
        """Run and time the usual loop. `step` is a step's milliseconds, or a function to call."""
        self.begin()
        for _ in range(epochs):
            for _batch in loader:
                if callable(step):
                    step()
                else:
                    sleep_ms(step)
                self.end_step()

    @property
    def step(self):
        """The number of the current step, counted from 0 across epochs."""
        return len(self._times) - 1

    def begin(self):
        """Start the clock, on all ranks together."""
        if self.ranks > 1:
            torch.distributed.barrier()
        if self.gpu:
            self.gpu.start_clock()
        self._read_clock()

    def set_apart(self):
        """Leave the current step out of the steady state, as the first always is."""
        self._apart.append(self.step)

    def end_step(self):
        self._read_clock()
        if self.gpu:
            self._gpu_waits = self.gpu.waits_by_others

    def _read_clock(self):
        # On a GPU, a step ends when its kernels do, and the host may be far ahead by then.
        self._times.append(self.gpu.mark() if self.gpu else time.perf_counter())

    def record(self):
        """Return what `scoring.job_timing` needs, and the timers' totals."""
        times = self.gpu.times_of(self._times) if self.gpu else self._times
        clock = {"times": times, "apart": self._apart, "gpu_waits": self._gpu_waits}
        return clock | {"timers": self.timers.totals()}
