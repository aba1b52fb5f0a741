"""The evidence about time: where each rank's steps went, and how its loader was set up.

A step is the wait for one batch, the training step on it, and any wait for the other ranks. A
benchmark's meter and a watched job's loader log both add their steps to a `StepTally`, whose size
does not grow with the job. It holds three things:

- Exact totals.
- A histogram of the waits, for percentiles.
- An evenly thinned sample of single steps. A step's number alone decides whether it is kept, so
  all ranks keep the same steps, and those can be compared across ranks.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.system.processes import CpuUse

QUEUE_LENGTHS = 2  # a timed window should hold the loader's queue this many times

_BUCKETS_PER_E = 40  # so that a wait is known to within about 1%
# Its multiples, modulo 1, spread evenly. Keeping every second or fourth step instead would fall in
# with the rhythm of the workers, and see only the long waits or only the short ones.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class KeptStep(NamedTuple):
    """One step of a tally's sample, with the totals of all steps before it."""

    number: int  # from 0, which is always kept
    seconds_before: float
    samples_before: int
    wait_before_s: float
    wait_s: float
    step_s: float
    meet_s: float
    cost: int | None  # of training on its batch, if the loader gives one


@dataclass
class StepTally:
    """The timed steps of one loader on one rank."""

    most_kept: int  # steps in the sample
    warmup_steps: int = 0  # that came before these; with none, step 0 holds the loader's start-up
    first_batch_s: float = 0  # the wait for the very first batch, whether or not it is timed

    steps: int = 0
    samples: int = 0
    wait_s: float = 0  # for batches
    step_s: float = 0  # in the training step
    meet_s: float = 0  # waiting for the other ranks, where that can be told from the step
    turnovers: int = 0  # changes from one epoch to the next
    turnover_s: float = 0  # the part of `wait_s` that those took
    counters: dict[str, int] = field(default_factory=dict)  # such as the time in each stage

    waits: dict[int, int] = field(default_factory=dict)  # counts by bucket, without the start-up
    kept: list[KeptStep] = field(default_factory=list)
    kept_share: float = 1  # of the steps

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "StepTally":
        tally = cls(**fields)
        tally.waits = {int(bucket): count for bucket, count in tally.waits.items()}
        tally.kept = list(map(KeptStep._make, tally.kept))
        return tally

    @property
    def seconds(self) -> float:
        return self.wait_s + self.step_s + self.meet_s

    @property
    def startup(self) -> KeptStep | None:
        """The step that waited for the loader to start, if it is one of these."""
        return None if self.warmup_steps or not self.kept else self.kept[0]

    def add(
        self,
        samples: int,
        counters: Mapping[str, int],
        is_turnover: bool,
        wait_s: float,
        step_s: float = 0,
        meet_s: float = 0,
    ) -> None:
        """Count a step. `is_turnover` is for the first batch of any epoch but the first."""
        number = self.steps
        if number * _GOLDEN_RATIO % 1 < self.kept_share:
            before = (number, self.seconds, self.samples, self.wait_s)
            self.kept.append(
                KeptStep._make((*before, wait_s, step_s, meet_s, counters.get("cost")))
            )
            if len(self.kept) > self.most_kept:
                self._thin_out()
        if number or self.warmup_steps:
            bucket = int(math.log(1e9 * wait_s + 1) * _BUCKETS_PER_E)
            self.waits[bucket] = self.waits.get(bucket, 0) + 1
        if is_turnover:
            self.turnovers += 1
            self.turnover_s += wait_s
        self.steps += 1
        self.samples += samples
        self.wait_s += wait_s
        self.step_s += step_s
        self.meet_s += meet_s
        totals = self.counters
        for name, amount in counters.items():
            totals[name] = totals.get(name, 0) + amount

    def add_step_time(self, step_s: float) -> None:
        """Add to the last step's training time, which a watched job learns only afterwards."""
        self.step_s += step_s
        if (last := self.kept[-1]).number == self.steps - 1:
            self.kept[-1] = last._replace(step_s=last.step_s + step_s)

    def add_epoch_end(self, wait_s: float) -> None:
        """Count the wait for the end of an epoch, in which the loader stops its workers."""
        self.wait_s += wait_s
        self.turnover_s += wait_s

    def count(self, name: str, amount: int) -> None:
        self.counters[name] = self.counters.get(name, 0) + amount

    def _thin_out(self) -> None:
        self.kept_share /= 2
        self.kept = [s for s in self.kept if s.number * _GOLDEN_RATIO % 1 < self.kept_share]


def wait_of_bucket(bucket: int) -> float:
    """Return the seconds in the middle of a bucket of `StepTally.waits`."""
    return math.exp((bucket + 0.5) / _BUCKETS_PER_E) / 1e9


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
    is_replica: bool = False  # it reads the same samples as another rank, which counts them
    sees_step: bool = True  # false if a background thread takes the batches for the training loop


@dataclass(frozen=True)
class LoaderSettings:
    """How a loader was set up and observed, as far as that bears on its diagnosis."""

    workers: int | None = None  # of each rank; None if the loader doesn't show them
    persistent: bool | None = None
    pin_memory: bool | None = None
    device: str | None = None  # that batches are delivered to: "cpu" or "cuda"
    runs_user_code: bool = False
    as_is: bool = False  # it is the user's own, so advice names DataLoader's arguments
    is_watched: bool = False  # a script drove it, so no `measure.*` key applies

    # Only of the built-in loader.
    backend: str | None = None
    layout: str | None = None  # `data.layout`, if the workload has that key
    dali_reads: bool = False  # DALI's own operator reads the files
    dali_works: bool = False  # DALI's threads do more than carry what the workers made
    dali_pipelines: int | None = None  # None under sampler=native, which always has one
    uses_nvdec: bool = False  # the GPU decodes its videos
