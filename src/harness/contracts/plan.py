"""The catalog of a workload's samples, and the plan that a sampler makes of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int64]

PADDING = -1


@dataclass(frozen=True)
class Catalog:
    """Samples 0..size-1, cut into runs: consecutive ids that are cheap to read together."""

    run_bounds: Ids  # run r is ids run_bounds[r] up to run_bounds[r + 1]
    run_sources: Ids  # the file that holds each run, ascending
    sample_bytes: int  # in a block
    fingerprint: str  # differs whenever an id would mean another sample

    @property
    def size(self) -> int:
        return int(self.run_bounds[-1])


@dataclass(frozen=True)
class Share:
    """One rank's part in an epoch."""

    batch_size: int
    drop_last: bool = False
    seed: int = 0
    rank: int = 0
    world_size: int = 1

    def steps(self, samples: int) -> int:
        """Steps in an epoch: the same on every rank."""
        per_step = self.batch_size * self.world_size
        return samples // per_step if self.drop_last else -(-samples // per_step)


class Step(NamedTuple):
    ids: Ids  # one for each slot of the batch, or PADDING
    runs: list[Ids]  # to be read, after those of earlier steps, before the batch can be cut


class Footprint(NamedTuple):
    """What a plan keeps in memory, in samples."""

    run: int  # a long run
    window: int  # read, and waiting to be cut into batches


class Plan(Protocol):
    """Which ids one rank gets at each step of one epoch."""

    def walk(self, start: int) -> Iterator[Step]:
        """The steps from `start` on. Their runs hold each of their ids once, and no other."""


class Sampler(Protocol):
    """Does no I/O, and knows neither the backend nor its workers."""

    footprint: Footprint

    def plan(self, epoch: int) -> Plan: ...
