"""Times any iterable of batches, on one rank. docs/reference/measuring.md describes the method.

A loader reads ahead. A clock that starts on a full queue therefore overstates the rate, and so
does one that stops after the queue has run down at the end of an epoch. To avoid both, the meter
takes batches in phases, with no pause between them:

1. First batch. It is reported apart, since it holds the start-up.
2. Drain. Take as many batches as the loader can queue, flat out.
3. Settle. If there is a training step, take as many again at its pace.
4. Window. Only this phase counts towards the rate. It lasts at least `measure.seconds` and two
   queue lengths. If it gets near the end of the epoch, it goes on to a whole number of epochs.
5. Look ahead. If the epoch's length is unknown, take one more queue length, to see whether the
   window was near the end. If it was, the window goes on after all.

Workers deliver in bursts. Phases 2 to 4 end on a longer wait than usual, which is the start of a
burst, so that the window holds whole bursts.

With `measure.epochs` there are no phases: the window is those epochs, start-up included.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.config.settings import MeasureConfig
from harness.system.errors import HarnessError
from harness.system.processes import CpuCounters, CpuUse

QUEUE_LENGTHS = 2  # a window should hold the loader's queue this many times
_PATIENCE_S = 10  # a phase that is short of steps is given at least this long to get them

# Says whether a phase is over, from its steps and seconds so far, and from whether the last wait
# for a batch was at least the phase's mean.
_PhaseEnd = Callable[[int, float, bool], bool]


class StepTimes(NamedTuple):
    """What one step delivered, and where its time went."""

    samples: int
    wait_s: float  # for the batch
    step_s: float  # in the training step
    meet_s: float  # for the other ranks
    end: float  # on the clock
    epoch: int  # counted from the trial's first


@dataclass(frozen=True)
class Measurement:
    """What the meter saw on one rank."""

    first_batch_s: float
    warmup_steps: int  # all those before the window
    epochs: int  # whole epochs' worth of steps in the window; 0 if it is part of one
    epoch_before: int  # of the step before the window; -1 if there is none
    cpu: CpuUse  # of the rank and its workers, in the window
    window: NDArray[np.float64]  # a row of StepTimes for each step; `end` counts from the start
    turnovers_s: list[float]  # the wait for the first batch of each later epoch
    epoch_steps: int | None  # if the loader said, or an epoch ended

    def column(self, name: str) -> NDArray[np.float64]:
        """Return one field of `StepTimes` for every step of the window."""
        return self.window[:, StepTimes._fields.index(name)]


class Meter:
    """Takes batches as a training loop would, and notes the times of every step.

    Args:
        batch_samples: Yields each batch's number of real samples, once the batch is ready on its
            device. Each iteration over it is the next epoch.
        config: The length of the window, and of the sleep that stands in for a training step.
        queue_depth: Returns how many batches the loader may read ahead, once it has given one.
        epoch_steps: The length of an epoch, if it is known.
        first_step: Where in the first epoch the loader starts.
        meet: Waits for the other ranks, at every step. It takes this rank's vote and returns
            whether any rank voted yes, so all ranks end a phase at the same step.
        show_progress: Is told the share of the window that is done, which is 0 before it.
        train: The training step, in place of the sleep.
    """

    def __init__(
        self,
        batch_samples: Iterable[int],
        config: MeasureConfig,
        queue_depth: Callable[[], int],
        epoch_steps: int | None = None,
        first_step: int = 0,
        meet: Callable[[bool], bool] = bool,
        show_progress: Callable[[float], None] = lambda done: None,
        train: Callable[[], None] | None = None,
    ) -> None:
        self._config = config
        self._queue_depth = queue_depth
        self._epoch_steps = epoch_steps
        self._first_step = first_step
        self._meet = meet
        self._show_progress = show_progress
        self._train = train or (self._sleep if config.step_ms else None)
        self._batches = self._across_epochs(batch_samples)
        self._steps: list[StepTimes] = []
        self._began = 0.0
        self._last_wait_s = 0.0

    def run(self) -> Measurement:
        self._began = time.perf_counter()
        if not self._config.epochs:
            self._warm_up()
        warmup_steps = len(self._steps)
        # The window starts as the last step ended. Any pause here would let the queue fill for
        # free, so even the time that it takes to read the CPU counters is inside the window.
        window_start = self._time_after(warmup_steps)
        cpu_before = CpuCounters.read()
        if self._config.epochs:
            end_step, cpu_after = self._time_whole_epochs()
        else:
            end_step, cpu_after = self._time_window(warmup_steps)

        steps = self._steps[:end_step]
        window = np.array(steps[warmup_steps:], np.float64)
        window[:, StepTimes._fields.index("end")] -= window_start
        whole_epochs = 0
        if self._epoch_steps and len(window) % self._epoch_steps == 0:
            whole_epochs = len(window) // self._epoch_steps
        return Measurement(
            first_batch_s=steps[0].wait_s,
            warmup_steps=warmup_steps,
            epochs=self._config.epochs or whole_epochs,
            epoch_before=steps[warmup_steps - 1].epoch if warmup_steps else -1,
            cpu=cpu_after.since(cpu_before),
            window=window,
            turnovers_s=[
                after.wait_s
                for before, after in itertools.pairwise(steps)
                if after.epoch > before.epoch
            ],
            epoch_steps=self._epoch_steps,
        )

    def _warm_up(self) -> None:
        """Run phases 1 to 3: first batch, drain and settle."""
        self._run_phase(lambda *_: True, paced=False)
        self._run_phase(self._is_warm, paced=False)
        if self._train:
            self._run_phase(self._is_warm, paced=True)

    def _is_warm(self, steps: int, seconds: float, long_wait: bool) -> bool:
        self._show_progress(0)
        if seconds >= max(self._config.seconds, _PATIENCE_S):
            return True  # with so few batches in so long, no queue is feeding us
        depth = self._queue_depth()
        return steps >= depth and (long_wait or steps >= 2 * depth + 16)

    def _time_window(self, warmup_steps: int) -> tuple[int, CpuCounters]:
        """Run phases 4 and 5. Return the count of steps and the counters at the window's end."""
        self._run_phase(self._is_window_over, paced=True)
        window_end = len(self._steps), CpuCounters.read()
        if not self._meet(self._epoch_steps is None):
            return window_end  # every rank knows the epoch's length, and so has allowed for it
        self._run_phase(self._has_looked_ahead, paced=True)
        if not self._meet(self._epoch_steps is not None):
            return window_end  # no rank's epoch ended, so the steps just taken are dropped
        self._run_phase(self._is_window_over, paced=True, since_step=warmup_steps)
        return len(self._steps), CpuCounters.read()

    def _is_window_over(self, steps: int, seconds: float, long_wait: bool) -> bool:
        least_s = self._config.seconds
        self._show_progress(seconds / least_s)
        if seconds < least_s:
            return False
        # An epoch's last batches were read long before, and its first ones wait for a refill. A
        # window that gets that far must end where it began, a whole number of epochs later.
        read_up_to = self._first_step + len(self._steps) + 1 + self._queue_depth()
        if self._epoch_steps and read_up_to > self._epoch_steps:
            return steps % self._epoch_steps == 0
        if steps < QUEUE_LENGTHS * self._queue_depth():
            return seconds >= least_s + max(2 * least_s, _PATIENCE_S)  # `caveats` warns of this
        return long_wait or seconds >= 1.5 * least_s

    def _has_looked_ahead(self, steps: int, seconds: float, long_wait: bool) -> bool:
        return steps > self._queue_depth() or self._epoch_steps is not None

    def _time_whole_epochs(self) -> tuple[int, CpuCounters]:
        """Run `measure.epochs`. Return the count of steps and the counters at their end.

        A rank that has finished goes on meeting the others, so that uneven ranks don't hang.
        """
        total_steps = (self._config.epochs or 1) * (self._epoch_steps or 0)
        while self._take_step(lambda got_batch: got_batch, paced=True):
            self._show_progress(len(self._steps) / total_steps if total_steps else 0.01)
        end_step = len(self._steps) - 1  # in the last step, no rank got a batch
        if not end_step:
            raise HarnessError("The loader gave no batch in epoch 0.")
        return end_step, CpuCounters.read()

    def _run_phase(self, is_over: _PhaseEnd, paced: bool, since_step: int | None = None) -> None:
        """Take steps until the phase is over on any rank. `since_step` resumes an earlier one."""
        steps_before = len(self._steps) if since_step is None else since_step
        began = self._time_after(steps_before)
        waited_s = 0.0

        def vote(got_batch: bool) -> bool:
            nonlocal waited_s
            waited_s += self._last_wait_s
            steps = len(self._steps) + 1 - steps_before  # with the one in progress
            long_wait = self._last_wait_s * steps >= waited_s
            return is_over(steps, time.perf_counter() - began, long_wait)

        while not self._take_step(vote, paced):
            pass

    def _take_step(self, vote: Callable[[bool], bool], paced: bool) -> bool:
        """Take a batch, train on it if `paced`, and meet the ranks. Return whether any voted yes.

        A step starts when the one before it ended, so no time goes uncounted.
        """
        asked = self._time_after(len(self._steps))
        batch = next(self._batches, None)
        arrived = trained = time.perf_counter()
        self._last_wait_s = arrived - asked
        if paced and self._train and batch is not None:
            self._train()
            trained = time.perf_counter()
        any_voted_yes = self._meet(vote(batch is not None))
        if batch is not None:
            epoch, samples = batch
        else:
            epoch, samples = (self._steps[-1].epoch if self._steps else 0), 0
        end = time.perf_counter()
        self._steps.append(
            StepTimes(samples, self._last_wait_s, trained - arrived, end - trained, end, epoch)
        )
        return any_voted_yes

    def _time_after(self, steps: int) -> float:
        """Return the time on the clock when this many steps had been taken."""
        return self._steps[steps - 1].end if steps else self._began

    def _sleep(self) -> None:
        time.sleep(self._config.step_ms / 1000)

    def _across_epochs(self, batch_samples: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Yield each batch's epoch and samples, and learn an epoch's length when the first ends."""
        for epoch in itertools.islice(itertools.count(), self._config.epochs):
            steps = 0
            for samples in batch_samples:
                steps += 1
                yield epoch, samples
            if epoch == 0:
                # With whole epochs, one rank may have nothing while the others have batches.
                if not steps and not self._config.epochs:
                    raise HarnessError("The loader gave no batch in epoch 0.")
                self._epoch_steps = self._first_step + steps
            elif not steps:
                raise HarnessError(
                    f"The loader gave no batch in epoch {epoch}. If it can be read only once, "
                    "pass measure.epochs=1."
                )
