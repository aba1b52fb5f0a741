"""The evidence about time: where each rank's steps went, and how its loader was set up.

A step is the wait for one batch, the training step on it, and any wait for the other ranks. A
benchmark's meter and a watched job's loader log both add their steps to a `StepTally`, whose size
does not grow with the job. It holds:

- Exact totals, and a histogram of the waits for percentiles.
- An evenly thinned sample of single steps. A step's number alone decides whether it is kept, so
  all ranks keep the same steps, and those can be compared across ranks.
- The longest waits and the longest steps, which a sample would miss.
- A timeline: the totals at some moments, which lie closest together where the pace changed.
"""

import base64
import copy
import heapq
import math
import statistics
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.evidence.profile import thin_observations
from harness.system.processes import CpuUse

QUEUE_LENGTHS = 2  # a timed window should hold the loader's queue this many times
MOST_LONGEST = 128  # waits, and steps
# The counters in which stack samples split a watched rank's steps, and the time between samples.
STEP_SAMPLES, STEP_SAMPLE_S = ("sampled_steps", "working_ns", "meeting_ns"), 0.01

Floats = NDArray[np.float64]

_MOST_MOMENTS = 256
_LEAST_STRETCHES = 64  # that the timeline keeps, however even the pace is
_MOMENT_S = 0.05  # between two moments, at least
_RECENT_STEPS = 31
_BUCKETS_PER_E = 40  # so that a wait is known to within about 1%
# Its multiples, modulo 1, spread evenly. Keeping every second or fourth step instead would fall in
# with the rhythm of the workers, and see only the long waits or only the short ones.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass
class StepTally:
    """The timed steps of one loader on one rank.

    In a watched job that uses a GPU, durations are on the GPU's clock: a wait is its idle time.
    """

    most_kept: int  # steps in the sample
    warmup_steps: int = 0  # that came before these; with none, step 0 holds the loader's start-up
    first_batch_s: float = 0  # the wait for the very first batch, whether or not it is timed
    first_step_s: float = 0  # the training step on that batch

    steps: int = 0
    samples: int = 0
    wait_s: float = 0  # for batches
    host_wait_s: float = 0  # inside the calls that ask for them, while a GPU may be working
    step_s: float = 0  # in the training step
    meet_s: float = 0  # waiting for the other ranks, where that can be told from the step
    turnovers: int = 0  # changes from one epoch to the next
    turnover_s: float = 0  # the part of `wait_s` that those took
    counters: dict[str, int] = field(default_factory=dict)  # such as the time in each stage

    waits: dict[int, int] = field(default_factory=dict)  # counts by bucket, without the start-up
    # Heaps of the seconds, and the number of their step.
    longest_waits: list[tuple[float, int]] = field(default_factory=list)
    longest_steps: list[tuple[float, int]] = field(default_factory=list)

    # The sample, by columns. Steps are numbered from 0, which is always kept.
    kept_share: float = 1  # of the steps
    kept_numbers: "array[int]" = field(default_factory=lambda: array("I"))
    kept_waits_s: "array[float]" = field(default_factory=lambda: array("f"))
    kept_steps_s: "array[float]" = field(default_factory=lambda: array("f"))  # with `meet_s`
    kept_costs: dict[int, int] = field(default_factory=dict)  # of training, if the loader says

    # For each moment: its time, and the steps, samples and `wait_s` before it.
    moments: "array[float]" = field(default_factory=lambda: array("d"))
    ended_at: float = 0  # the time at which the last step ended

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "StepTally":
        """Read a tally's fields, of which the arrays were written by `packed`."""
        tally = cls(**fields)
        tally.waits = {int(bucket): count for bucket, count in tally.waits.items()}
        tally.kept_costs = {int(number): cost for number, cost in tally.kept_costs.items()}
        tally.longest_waits = [(seconds, number) for seconds, number in tally.longest_waits]
        tally.longest_steps = [(seconds, number) for seconds, number in tally.longest_steps]
        for name in ("kept_numbers", "kept_waits_s", "kept_steps_s", "moments"):
            setattr(tally, name, array(fields[name][0], base64.b64decode(fields[name][1:])))
        return tally

    @property
    def seconds(self) -> float:
        return self.wait_s + self.step_s + self.meet_s

    @property
    def holds_startup(self) -> bool:
        """Whether step 0 waited for the loader to start."""
        return bool(self.steps and not self.warmup_steps)

    def timeline(self) -> Floats:
        """Return a row for each of the `moments`, and one for the end."""
        end = (self.ended_at, self.steps, self.samples, self.wait_s)
        return np.append(self.moments, end).reshape(-1, 4)

    def recent_step_s(self) -> float:
        """Return the median of the latest kept steps, without the last, which may be unfinished."""
        return statistics.median(self.kept_steps_s[-_RECENT_STEPS - 1 : -1] or [0.0])

    def add(
        self,
        samples: int,
        counters: Mapping[str, int],
        is_turnover: bool,
        wait_s: float,
        step_s: float = 0,
        meet_s: float = 0,
        *,
        host_wait_s: float | None = None,
        at: float | None = None,
    ) -> None:
        """Count a step. `is_turnover` is for the first batch of any epoch but the first.

        `at` is the time at which its wait began, if that is not the end of the step before.
        """
        number, at = self.steps, self.ended_at if at is None else at
        if number * _GOLDEN_RATIO % 1 < self.kept_share:
            self.kept_numbers.append(number)
            self.kept_waits_s.append(wait_s)
            self.kept_steps_s.append(step_s + meet_s)
            if "cost" in counters:
                self.kept_costs[number] = counters["cost"]
            if len(self.kept_numbers) > self.most_kept:
                self._thin_sample()
        if number or self.warmup_steps:
            bucket = int(math.log(1e9 * wait_s + 1) * _BUCKETS_PER_E)
            self.waits[bucket] = self.waits.get(bucket, 0) + 1
            _keep_if_long(self.longest_waits, wait_s, number)
        else:
            self.first_step_s = step_s
        if not self.moments or at >= self.moments[-4] + _MOMENT_S:
            self.moments.extend((at, number, self.samples, self.wait_s))
            if len(self.moments) > 4 * _MOST_MOMENTS:
                self._thin_timeline()
        if is_turnover:
            self.turnovers += 1
            self.turnover_s += wait_s
        self.steps += 1
        self.samples += samples
        self.wait_s += wait_s
        self.host_wait_s += wait_s if host_wait_s is None else host_wait_s
        self.step_s += step_s
        self.meet_s += meet_s
        self.ended_at = at + wait_s + step_s + meet_s
        totals = self.counters
        for name, amount in counters.items():
            totals[name] = totals.get(name, 0) + amount
        thin_observations(totals)

    def add_step_time(self, step_s: float) -> None:
        """Give the last step its training time, which a watched job learns only afterwards."""
        self.step_s += step_s
        self.ended_at += step_s
        _keep_if_long(self.longest_steps, step_s, self.steps - 1)
        if self.kept_numbers[-1] == self.steps - 1:
            self.kept_steps_s[-1] += step_s

    def add_epoch_end(self, wait_s: float, host_wait_s: float) -> None:
        """Count the wait for the end of an epoch, in which the loader stops its workers."""
        self.wait_s += wait_s
        self.host_wait_s += host_wait_s
        self.turnover_s += wait_s
        self.ended_at += wait_s
        _keep_if_long(self.longest_waits, wait_s, self.steps - 1)
        if self.kept_numbers[-1] == self.steps - 1:
            self.kept_waits_s[-1] += wait_s

    def count(self, name: str, amount: int) -> None:
        self.counters[name] = self.counters.get(name, 0) + amount

    def copy(self) -> "StepTally":
        return StepTally(**{name: copy.copy(part) for name, part in vars(self).items()})

    def _thin_sample(self) -> None:
        self.kept_share /= 2
        stays = np.array(self.kept_numbers) * _GOLDEN_RATIO % 1 < self.kept_share
        self.kept_numbers = array("I", np.array(self.kept_numbers)[stays].tobytes())
        self.kept_waits_s = array("f", np.array(self.kept_waits_s)[stays].tobytes())
        self.kept_steps_s = array("f", np.array(self.kept_steps_s)[stays].tobytes())
        if costs := self.kept_costs:
            self.kept_costs = {n: costs[n] for n in self.kept_numbers if n in costs}

    def _thin_timeline(self) -> None:
        """Drop the moments between the stretches that are most alike, as Ward's clustering does.

        So a stall of seconds keeps its edges in a job of days.
        """
        moments = np.array(self.moments).reshape(-1, 4)
        seconds, steps, _, wait_s = np.diff(moments, axis=0).T
        pace, joined_s = steps / seconds, seconds[:-1] + seconds[1:]
        change = np.diff(wait_s / seconds) ** 2 + (np.diff(pace) / (pace[:-1] + pace[1:])) ** 2
        harm = change * seconds[:-1] * seconds[1:] / joined_s
        is_too_long = joined_s > seconds.sum() / _LEAST_STRETCHES
        stays, left = [True] * len(moments), len(moments) // 8
        for inner in np.lexsort((joined_s, harm.round(6), is_too_long)).tolist():
            if left and stays[inner] and stays[inner + 2]:  # never both ends of one stretch
                stays[inner + 1], left = False, left - 1
        self.moments = array("d", moments[stays].tobytes())


def _keep_if_long(longest: list[tuple[float, int]], seconds: float, number: int) -> None:
    if len(longest) < MOST_LONGEST:
        heapq.heappush(longest, (round(seconds, 6), number))
    elif seconds > longest[0][0]:
        heapq.heapreplace(longest, (round(seconds, 6), number))


def packed(values: "array[Any]") -> str:
    """Write an array as text, which is many times faster and shorter than a list in JSON."""
    return values.typecode + base64.b64encode(values).decode()


def wait_of_bucket(bucket: int) -> float:
    """Return the seconds in the middle of a bucket of `StepTally.waits`."""
    return math.exp((bucket + 0.5) / _BUCKETS_PER_E) / 1e9 if bucket else 0


@dataclass(frozen=True)
class RankTiming:
    """One rank's tally, with what else is known of the rank over the same time."""

    tally: StepTally
    rank: int
    host: str
    device: str
    cores: int
    queue_depth: int  # batches that the loader may read ahead
    loader_cpu_s: float  # of the rank and its workers, without that of the training step
    cpu: CpuUse | None = None  # of all the rank's processes
    init_s: float = 0  # to open the loader
    epochs: int = 0  # whole epochs' worth of steps in the tally; 0 if it is not known to be whole
    step_slowdown: float | None = None  # the step's time over its time alone, if that was timed
    peak_pss_mb: float | None = None  # if the rank measured that itself
    is_replica: bool = False  # it reads the same samples as another rank, which counts them
    blind_spot: str | None = None  # why the time that training waited can't be seen, if so


@dataclass(frozen=True)
class LoaderSettings:
    """How a loader was set up and observed, as far as that bears on its diagnosis."""

    workers: int | None = None  # of each rank; None if the loader doesn't show them
    persistent: bool | None = None
    pin_memory: bool | None = None
    in_order: bool | None = None
    is_stream: bool = False
    device: str | None = None  # that batches are delivered to: "cpu" or "cuda"
    runs_user_code: bool = False
    as_is: bool = False  # it is the user's own, so advice names DataLoader's arguments
    is_watched: bool = False  # a script drove it, so no `measure.*` key applies

    # Only of the built-in loader.
    backend: str | None = None
    layout: str | None = None  # `data.layout`, if the workload has that key
    is_video: bool = False
    dali_reads: bool = False  # DALI's own operator reads the files
    dali_works: bool = False  # DALI's threads do more than carry what the workers made
    dali_pipelines: int | None = None  # None under sampler=native, which always has one
    uses_nvdec: bool = False  # the GPU decodes its videos

    @property
    def persistent_setting(self) -> str:
        """The setting that keeps the workers between epochs, as advice writes it."""
        return "persistent_workers=True" if self.as_is else "backend.persistent=true"
