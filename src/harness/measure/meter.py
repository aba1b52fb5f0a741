"""Times any sized iterable of batches. docs/measuring.md gives the rules and their reasons."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from harness.contracts.errors import HarnessError
from harness.contracts.plan import PADDING, Ids
from harness.measure.config import MeasureConfig
from harness.measure.resources import tree_cpu_seconds

QUEUE_LENGTHS = 2  # a window should hold the loader's queue this many times
_PATIENCE_S = 10  # how long a phase may be drawn out for the sake of its step count, at least


class Batches(Protocol):
    """Each iteration is the next epoch. A batch is ready on its device when it is yielded."""

    def __iter__(self) -> Iterator[Any]: ...
    def __len__(self) -> int: ...


class Step(NamedTuple):
    samples: int
    wait_s: float
    step_s: float
    meet_s: float
    end: float
    epoch: int


@dataclass(frozen=True)
class Reading:
    """What one rank saw."""

    first_batch_s: float
    warmup_steps: int
    epochs: int  # whole epochs' worth of steps in the window; 0 if it is part of one
    cpu_s: float
    window: NDArray[np.float64]  # a row for each Step; `end` counts from the window's start
    turnovers_s: list[float]
    first_epoch: list[Ids]  # the ids of each step of it that was seen

    def column(self, name: str) -> NDArray[np.float64]:
        return self.window[:, Step._fields.index(name)]


class Meter:
    """`meet` is where ranks wait for each other at every step. Each passes its vote on ending
    the phase, and gets back whether any rank voted so. `show` is told the share that is done."""

    def __init__(
        self,
        batches: Batches,
        config: MeasureConfig,
        queue_depth: int,
        first_step: int = 0,
        meet: Callable[[bool], bool] = bool,
        show: Callable[[float], None] = lambda done: None,
    ) -> None:
        self._config, self._depth, self._first_step = config, queue_depth, first_step
        self._meet, self._show = meet, show
        self._length = len(batches)
        self._arrivals = _endless(batches)
        self._steps: list[Step] = []
        self._first_epoch: list[Ids] = []

    def run(self) -> Reading:
        pace_s, epochs = self._config.step_ms / 1000, self._config.epochs
        if not epochs:
            self._phase(0, lambda steps, seconds, long_wait: True)
            self._phase(0, self._warm)  # flat out, to drain whatever has queued up
            if pace_s:
                self._phase(pace_s, self._warm)  # the queue settles at the step's pace
        warmup = len(self._steps)
        # The clock starts first: any pause before it would let the queue fill for free.
        start = self._steps[-1].end if warmup else time.perf_counter()
        cpu_s = tree_cpu_seconds()
        self._phase(pace_s, self._epochs_done if epochs else self._window_done)
        cpu_s = tree_cpu_seconds() - cpu_s

        steps = self._steps
        window = np.array(steps[warmup:], np.float64)
        window[:, Step._fields.index("end")] -= start
        return Reading(
            first_batch_s=steps[0].wait_s,
            warmup_steps=warmup,
            epochs=0 if len(window) % self._length else len(window) // self._length,
            cpu_s=cpu_s,
            window=window,
            turnovers_s=[
                steps[i].wait_s for i in range(1, len(steps)) if steps[i].epoch > steps[i - 1].epoch
            ],
            first_epoch=self._first_epoch,
        )

    def _phase(self, pace_s: float, done: Callable[[int, float, bool], bool]) -> None:
        """Take batches until the ranks agree. `done` is given the steps and seconds so far."""
        clock, count, waited_s = time.perf_counter, 0, 0.0
        began = asked = self._steps[-1].end if self._steps else clock()
        while True:
            epoch, ids = next(self._arrivals)
            arrived = clock()
            if pace_s:
                time.sleep(pace_s)
            stepped = clock()
            wait_s = arrived - asked
            count, waited_s = count + 1, waited_s + wait_s
            over = self._meet(done(count, stepped - began, wait_s * count >= waited_s))
            asked = clock()
            samples = int(np.count_nonzero(ids != PADDING))
            step_s = stepped - arrived if pace_s else 0.0
            self._steps.append(Step(samples, wait_s, step_s, asked - stepped, asked, epoch))
            if not epoch:
                self._first_epoch.append(ids)
            if over:
                return

    # Workers deliver in bursts. A phase ends on a longer wait than usual, the start of a burst,
    # so that the window holds whole bursts.

    def _warm(self, steps: int, seconds: float, long_wait: bool) -> bool:
        self._show(0)
        if seconds >= max(self._config.seconds, _PATIENCE_S):
            return True  # so few batches in so long: no queue is feeding us
        return steps >= self._depth and (long_wait or steps >= 2 * self._depth + 16)

    def _window_done(self, steps: int, seconds: float, long_wait: bool) -> bool:
        least_s = self._config.seconds
        self._show(seconds / least_s)
        if seconds < least_s:
            return False
        # An epoch's last batches were read long before, and its first ones wait for a refill. A
        # window that gets that far must end where it began, a whole number of epochs later.
        if self._first_step + len(self._steps) + 1 + self._depth > self._length:
            return steps % self._length == 0
        if steps < QUEUE_LENGTHS * self._depth:
            return seconds >= least_s + max(2 * least_s, _PATIENCE_S)
        return long_wait or seconds >= 1.5 * least_s

    def _epochs_done(self, steps: int, seconds: float, long_wait: bool) -> bool:
        total = (self._config.epochs or 1) * self._length
        self._show(steps / total)
        return steps >= total


def _endless(batches: Batches) -> Iterator[tuple[int, Ids]]:
    """Each batch's epoch and ids. No batch is kept: kept ones use up file descriptors."""
    epoch = 0
    while True:
        ids = None
        for batch in batches:
            ids = np.asarray(batch["sample_id"]).flatten()
            del batch
            yield epoch, ids
        if ids is None:
            raise HarnessError(f"The loader gave no batch in epoch {epoch}.")
        epoch += 1
