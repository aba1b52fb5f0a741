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

Afterwards the training step is timed alone, with the loader stopped. A loader can hold a step up
without ever making it wait for a batch: its threads take the GIL, its workers take the cores, and
a collective in the step waits for another rank's data. The step's time in the window includes all
that, so a step that is held up would look well fed.
"""

import copy
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.config.settings import MeasureConfig
from harness.evidence.timing import QUEUE_LENGTHS, StepTally
from harness.loading.config import LoaderConfig
from harness.system.errors import HarnessError
from harness.system.processes import CpuCounters, CpuUse

_MOST_KEPT_STEPS = 4096
_PATIENCE_S = 10  # a phase that is short of steps is given at least this long to get them
# Of the step, when it is timed alone.
_LEAST_CALLS, _LEAST_S = 8, 0.5
_MOST_CALLS, _MOST_S = 1000, 5
_BRIEF_SLEEP_S = 0.001

# Says whether a phase is over, from its steps and seconds so far, and from whether the last wait
# for a batch was at least the phase's mean.
_PhaseEnd = Callable[[int, float, bool], bool]


Batch = tuple[int, Mapping[str, int]]  # its real samples, and its counters
# The arguments of `StepTally.add`, and whether the step can be compared with the step alone.
_Step = tuple[tuple[int, Mapping[str, int], bool, float, float, float], bool]


@dataclass(frozen=True)
class TimedTrial:
    """The instructions that every rank gets for one timed trial."""

    loader: LoaderConfig
    measure: MeasureConfig
    repeat: int = 0  # numbers the trial, and the epoch that it starts in
    start_share: float = 0  # of the way through that epoch
    times_stages: bool = False  # time DALI's stages too, after the window
    profile: bool = (
        False  # sample the workers' stacks closely, and those of the built-in loader too
    )
    memory_mb: float | None = None  # the trial is ended if its processes on one node hold more


class Measurement(NamedTuple):
    """What the meter saw on one rank."""

    tally: StepTally  # of the window
    cpu: CpuUse  # of the rank and its workers, in the window
    epochs: int  # whole epochs' worth of steps in the window; 0 if it is part of one
    epoch_steps: int | None  # if the loader said, or an epoch ended
    mean_step_s: float | None  # of the window's steps that can be compared with the step alone


class Meter:
    """Takes batches as a training loop would, and tallies the steps of the window.

    Args:
        batches: Yields each batch's samples and counters, once the batch is ready on its device.
            Each iteration over it is the next epoch.
        config: The length of the window, and of the sleep that stands in for a training step.
        queue_depth: Returns how many batches the loader may read ahead, once it has given one.
        epoch_steps: The length of an epoch, if it is known.
        first_step: Where in the first epoch the loader starts.
        meet: Waits for the other ranks, at every step. It takes this rank's vote and returns
            whether any rank voted yes, so all ranks end a phase at the same step.
        show_progress: Is told the share of the window that is done, which is 0 before it.
        train: The training step, in place of the sleep. It returns whether its time can be
            compared with that of the step alone.
    """

    def __init__(
        self,
        batches: Iterable[Batch],
        config: MeasureConfig,
        queue_depth: Callable[[], int],
        epoch_steps: int | None = None,
        first_step: int = 0,
        meet: Callable[[bool], bool] = bool,
        show_progress: Callable[[float], None] = lambda done: None,
        train: Callable[[], bool] | None = None,
    ) -> None:
        self._config = config
        self._queue_depth = queue_depth
        self._epoch_steps = epoch_steps
        self._first_step = first_step
        self._meet = meet
        self._show_progress = show_progress
        self._train = train or (self._sleep if config.step_ms else None)
        self._batches = self._across_epochs(batches)
        self._tally = StepTally(_MOST_KEPT_STEPS)
        self._steps = 0  # in all phases
        self._step_ended = self._last_wait_s = 0.0
        self._is_in_window = False
        self._held_back: list[_Step] | None = None  # steps that may yet join the window
        self._comparable_steps, self._comparable_s = 0, 0.0

    def run(self) -> Measurement:
        tally = self._tally
        self._step_ended = time.perf_counter()
        if not self._config.epochs:
            self._warm_up()
        tally.warmup_steps, self._is_in_window = self._steps, True
        # The window starts as the last step ended. Any pause here would let the queue fill for
        # free, so even the time that it takes to read the CPU counters is inside the window.
        cpu_before = CpuCounters.read()
        cpu_after = self._time_whole_epochs() if self._config.epochs else self._time_window()

        whole_epochs = 0
        if self._epoch_steps and tally.steps % self._epoch_steps == 0:
            whole_epochs = tally.steps // self._epoch_steps
        comparable = self._comparable_steps
        return Measurement(
            tally=tally,
            cpu=cpu_after.since(cpu_before),
            epochs=self._config.epochs or whole_epochs,
            epoch_steps=self._epoch_steps,
            mean_step_s=self._comparable_s / comparable if comparable else None,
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

    def _time_window(self) -> CpuCounters:
        """Run phases 4 and 5, and return the CPU counters at the window's end."""
        self._run_phase(self._is_window_over, paced=True)
        cpu_at_end = CpuCounters.read()
        if not self._meet(self._epoch_steps is None):
            return cpu_at_end  # every rank knows the epoch's length, and so has allowed for it
        looked_ahead: list[_Step] = []
        self._held_back = looked_ahead
        self._run_phase(self._has_looked_ahead, paced=True)
        if not self._meet(self._epoch_steps is not None):
            return cpu_at_end  # no rank's epoch ended, so the steps just taken are dropped
        self._held_back = None
        for step in looked_ahead:
            self._add_to_window(step)
        self._run_phase(self._is_window_over, paced=True, resumes_window=True)
        return CpuCounters.read()

    def _is_window_over(self, steps: int, seconds: float, long_wait: bool) -> bool:
        least_s = self._config.seconds
        self._show_progress(seconds / least_s)
        if seconds < least_s:
            return False
        # An epoch's last batches were read long before, and its first ones wait for a refill. A
        # window that gets that far must end where it began, a whole number of epochs later.
        read_up_to = self._first_step + self._steps + 1 + self._queue_depth()
        if self._epoch_steps and read_up_to > self._epoch_steps:
            return steps % self._epoch_steps == 0
        if steps < QUEUE_LENGTHS * self._queue_depth():
            return seconds >= least_s + max(2 * least_s, _PATIENCE_S)  # the result warns of this
        return long_wait or seconds >= 1.5 * least_s

    def _has_looked_ahead(self, steps: int, seconds: float, long_wait: bool) -> bool:
        return steps > self._queue_depth() or self._epoch_steps is not None

    def _time_whole_epochs(self) -> CpuCounters:
        """Run `measure.epochs`, and return the CPU counters at their end.

        A rank that has finished goes on meeting the others, so that uneven ranks don't hang.
        """
        total_steps = (self._config.epochs or 1) * (self._epoch_steps or 0)
        while self._take_step(lambda got_batch: got_batch, paced=True):
            self._show_progress(self._steps / total_steps if total_steps else 0.01)
        if not self._tally.steps:
            raise HarnessError("The loader gave no batch in epoch 0.")
        return CpuCounters.read()

    def _run_phase(self, is_over: _PhaseEnd, paced: bool, resumes_window: bool = False) -> None:
        """Take steps until the phase is over on any rank."""
        steps_before, began, waited_s = self._steps, self._step_ended, 0.0
        if resumes_window:
            steps_before, began = steps_before - self._tally.steps, began - self._tally.seconds

        def vote(got_batch: bool) -> bool:
            nonlocal waited_s
            waited_s += self._last_wait_s
            steps = self._steps + 1 - steps_before  # with the one in progress
            long_wait = self._last_wait_s * steps >= waited_s
            return is_over(steps, time.perf_counter() - began, long_wait)

        while not self._take_step(vote, paced):
            pass

    def _take_step(self, vote: Callable[[bool], bool], paced: bool) -> bool:
        """Take a batch, train on it if `paced`, and meet the ranks. Return whether any voted yes.

        A step starts when the one before it ended, so no time goes uncounted.
        """
        batch = next(self._batches, None)
        arrived = trained = time.perf_counter()
        wait_s = self._last_wait_s = arrived - self._step_ended
        is_comparable = False
        if paced and self._train and batch is not None:
            is_comparable = self._train()
            trained = time.perf_counter()
        any_voted_yes = self._meet(vote(batch is not None))
        end = self._step_ended = time.perf_counter()
        if not self._steps:
            self._tally.first_batch_s, is_comparable = wait_s, False  # the step warms itself up
        self._steps += 1
        # The epochs are over once no rank gets a batch, and that is no step.
        if self._is_in_window and (batch is not None or any_voted_yes):
            samples, counters, is_turnover = batch or (0, {}, False)
            times = samples, counters, is_turnover, wait_s, trained - arrived, end - trained
            self._add_to_window((times, is_comparable))
        return any_voted_yes

    def _add_to_window(self, step: _Step) -> None:
        if self._held_back is not None:
            self._held_back.append(step)
            return
        times, is_comparable = step
        self._tally.add(*times)
        if is_comparable:
            *_, step_s, _ = times
            self._comparable_steps += 1
            self._comparable_s += step_s

    def _sleep(self) -> bool:
        time.sleep(self._config.step_ms / 1000)
        return True

    def _across_epochs(
        self, batches: Iterable[Batch]
    ) -> Iterator[tuple[int, Mapping[str, int], bool]]:
        """Yield each batch, and whether it begins a later epoch. Learn an epoch's length, too."""
        for epoch in itertools.islice(itertools.count(), self._config.epochs):
            steps = 0
            for samples, counters in batches:
                steps += 1
                yield samples, counters, steps == 1 and epoch > 0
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


def copy_of(batch: Any) -> Any:
    """Return a copy that outlives the loader and that a step may change, or None if it has none."""
    try:
        return copy.deepcopy(batch)
    except Exception:  # a user's batch may hold anything
        return None


def time_step_alone(
    step: Callable[[Any], None], batch: Any, meet: Callable[[bool], bool]
) -> list[float]:
    """Return the seconds of several calls of the step, or nothing if it can't be called again.

    `meet` is the meter's. Through it all ranks make the same number of calls, since the step may
    use collectives.
    """
    if meet(batch is None):
        return []
    seconds: list[float] = []
    began = time.perf_counter()
    while True:
        fresh_batch = copy_of(batch)
        elapsed = time.perf_counter() - began
        has_enough = len(seconds) >= _LEAST_CALLS and elapsed >= _LEAST_S
        if meet(has_enough or len(seconds) >= _MOST_CALLS or elapsed >= _MOST_S):
            return seconds
        called, has_failed = time.perf_counter(), False
        try:
            step(fresh_batch)
        except HarnessError:  # such as a learning-rate schedule that ends with the epoch
            has_failed = True
        seconds.append(time.perf_counter() - called)
        if meet(has_failed):
            return []


def time_sleep_alone(step_s: float) -> list[float]:
    """Return how long the sleep of `measure.step_ms` takes. A brief one ends just as late."""
    seconds = []
    for _ in range(2 * _LEAST_CALLS):
        began = time.perf_counter()
        time.sleep(_BRIEF_SLEEP_S)
        seconds.append(step_s + time.perf_counter() - began - _BRIEF_SLEEP_S)
    return seconds


def step_slowdown(in_window_s: float | None, alone_s: Sequence[float]) -> float | None:
    """Return the step's mean time in the window over that alone, or None if either is unknown.

    It is 1 unless the gap exceeds two standard errors, so that noise is not blamed on the loader.
    """
    if in_window_s is None or not alone_s:
        return None
    alone = statistics.fmean(alone_s)
    error = statistics.stdev(alone_s) / math.sqrt(len(alone_s)) if len(alone_s) > 1 else 0
    return in_window_s / alone if in_window_s > alone + 2 * error else 1
