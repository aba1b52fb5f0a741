"""Times any iterable of batches. docs/measuring.md gives the rules and their reasons."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.config.settings import MeasureConfig
from harness.system.errors import HarnessError
from harness.system.processes import tree_cpu_seconds

QUEUE_LENGTHS = 2  # a window should hold the loader's queue this many times
_PATIENCE_S = 10  # how long a phase may be drawn out for the sake of its step count, at least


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
    epoch_before: int  # of the step before the window; -1 if there is none
    cpu_s: float
    window: NDArray[np.float64]  # a row for each Step; `end` counts from the window's start
    turnovers_s: list[float]
    epoch_steps: int | None  # where it is known, or an epoch ended

    def column(self, name: str) -> NDArray[np.float64]:
        return self.window[:, Step._fields.index(name)]


class Meter:
    """Each iteration of `arrivals` is the next epoch, and gives each batch's real samples once the
    batch is ready on its device. `train` is the step, if it is not a sleep.

    `meet` is where ranks wait for each other at every step. Each passes a vote, and gets back
    whether any rank voted yes. `show` is told the share that is done.
    """

    def __init__(
        self,
        records: Iterable[int],
        config: MeasureConfig,
        queue_depth: int,
        epoch_steps: int | None = None,
        first_step: int = 0,
        meet: Callable[[bool], bool] = bool,
        show: Callable[[float], None] = lambda done: None,
        train: Callable[[], None] | None = None,
    ) -> None:
        self._config, self._depth, self._first_step = config, queue_depth, first_step
        self._meet, self._show, self._length = meet, show, epoch_steps
        self._train = train or (self._sleep if config.step_ms else None)
        self._records = self._epochs(records)
        self._steps: list[Step] = []
        self._began = self._wait_s = 0.0

    def run(self) -> Reading:
        self._began = time.perf_counter()
        if not self._config.epochs:
            self._phase(False, lambda steps, seconds, long_wait: True)
            self._phase(False, self._warm)  # flat out, to drain whatever has queued up
            if self._train:
                self._phase(True, self._warm)  # the queue settles at the step's pace
        warmup = len(self._steps)
        # The clock starts first: any pause before it would let the queue fill for free.
        start, cpu_s = self._end_of(warmup), tree_cpu_seconds()
        end, cpu_end_s = self._whole_epochs() if self._config.epochs else self._window(warmup)

        steps, length = self._steps[:end], self._length
        window = np.array(steps[warmup:], np.float64)
        window[:, Step._fields.index("end")] -= start
        whole = len(window) // length if length and not len(window) % length else 0
        return Reading(
            first_batch_s=steps[0].wait_s,
            warmup_steps=warmup,
            epochs=self._config.epochs or whole,
            epoch_before=steps[warmup - 1].epoch if warmup else -1,
            cpu_s=cpu_end_s - cpu_s,
            window=window,
            turnovers_s=[
                after.wait_s
                for before, after in itertools.pairwise(steps)
                if after.epoch > before.epoch
            ],
            epoch_steps=length,
        )

    def _whole_epochs(self) -> tuple[int, float]:
        """A rank that has finished goes on meeting the others, so uneven ranks don't hang."""
        total = (self._config.epochs or 1) * (self._length or 0)
        while self._step(True, lambda arrived: arrived):
            self._show(len(self._steps) / total if total else 0.01)
        if len(self._steps) == 1:
            raise HarnessError("The loader gave no batch in epoch 0.")
        return len(self._steps) - 1, tree_cpu_seconds()

    def _window(self, warmup: int) -> tuple[int, float]:
        self._phase(True, self._window_done)
        end, cpu_s = len(self._steps), tree_cpu_seconds()
        if not self._meet(self._length is None):
            return end, cpu_s
        # The epoch may be about to end, and the window have drained the queue. Look ahead.
        self._phase(True, lambda steps, *_: steps > self._depth or self._length is not None)
        if not self._meet(self._length is not None):
            return end, cpu_s
        self._phase(True, self._window_done, since=warmup)
        return len(self._steps), tree_cpu_seconds()

    def _phase(
        self, paced: bool, done: Callable[[int, float, bool], bool], since: int | None = None
    ) -> None:
        """Take batches until a rank is `done`, which is given the steps and seconds so far."""
        first = len(self._steps) if since is None else since
        began, waited_s = self._end_of(first), 0.0

        def vote(arrived: bool) -> bool:
            nonlocal waited_s
            count, waited_s = len(self._steps) + 1 - first, waited_s + self._wait_s
            return done(count, time.perf_counter() - began, self._wait_s * count >= waited_s)

        while not self._step(paced, vote):
            pass

    def _step(self, paced: bool, vote: Callable[[bool], bool]) -> bool:
        """Take a batch, train on it and meet the other ranks. Whether any voted yes."""
        clock, asked = time.perf_counter, self._end_of(len(self._steps))
        record = next(self._records, None)
        arrived = stepped = clock()
        self._wait_s = arrived - asked
        if paced and self._train and record:
            self._train()
            stepped = clock()
        outcome = self._meet(vote(record is not None))
        epoch, samples = record or (self._steps[-1].epoch if self._steps else 0, 0)
        end = clock()
        self._steps.append(
            Step(samples, self._wait_s, stepped - arrived, end - stepped, end, epoch)
        )
        return outcome

    def _end_of(self, steps: int) -> float:
        return self._steps[steps - 1].end if steps else self._began

    def _sleep(self) -> None:
        time.sleep(self._config.step_ms / 1000)

    def _epochs(self, records: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Each batch's epoch and samples. The first epoch's end tells how long one is."""
        for epoch in itertools.islice(itertools.count(), self._config.epochs):
            steps = 0
            for steps, samples in enumerate(records, 1):  # noqa: B007
                yield epoch, samples
            if not steps and (epoch or not self._config.epochs):
                raise HarnessError(
                    f"The loader gave no batch in epoch {epoch}."
                    + " If it can be read only once, pass measure.epochs=1." * bool(epoch)
                )
            if not epoch:
                self._length = self._first_step + steps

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
        if self._length and self._first_step + len(self._steps) + 1 + self._depth > self._length:
            return steps % self._length == 0
        if steps < QUEUE_LENGTHS * self._depth:
            return seconds >= least_s + max(2 * least_s, _PATIENCE_S)
        return long_wait or seconds >= 1.5 * least_s
