"""The catalog of a workload's samples, and the plan that a sampler makes of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int64]
Integers: TypeAlias = NDArray[np.signedinteger[Any]]
Shape: TypeAlias = tuple[int, int, int]  # frames, height, width

PADDING = -1


class Locality(NamedTuple):
    """Runs of consecutive ids that are cheap to read together."""

    bounds: Ids  # run r is ids bounds[r] up to bounds[r + 1]
    sources: Ids  # the file that holds each run, ascending


class Packing(NamedTuple):
    """Samples share a slot while their costs add up to no more than `capacity`."""

    capacity: int
    groups: Integers | None = None  # only samples of one group share a slot


class Stream(NamedTuple):
    """Pieces of files, whose samples are known only once they are read."""

    bounds: Ids  # source s is pieces bounds[s] up to bounds[s + 1]
    forward_only: NDArray[np.bool_]  # for each source: going back in it means starting over
    piece_samples: int  # roughly
    max_samples: int | None  # in an epoch, on all ranks


PLACE_BITS = 26  # a streamed sample's id is its piece, and then its place there


@dataclass(frozen=True)
class Catalog:
    """Samples 0..size-1, or a stream's pieces. An array has an entry for each sample."""

    size: int
    sample_bytes: int  # of a typical sample, in a block
    fingerprint: str  # differs whenever an id would mean another sample
    locality: Locality | None = None
    chunk_size: int = 1  # without locality: how many samples a worker is given at once
    costs: Integers | None = None  # None if they are all alike, or the plan has no use for them
    packing: Packing | None = None
    extents: Integers | None = None  # [size, 3]: the Shape of its source; zeros if not visual
    ordered: bool = False  # an evaluation set: in order, and whole
    stream: Stream | None = None
    collated: bool = False  # a run is a whole batch, which comes ready in its block


@dataclass(frozen=True)
class Sharding:
    """One rank's part in an epoch."""

    batch_size: int
    drop_last: bool = False
    seed: int = 0
    rank: int = 0
    world_size: int = 1

    @property
    def slots(self) -> int:
        """In one step, on all ranks."""
        return self.batch_size * self.world_size

    def steps(self, samples: int) -> int:
        """Steps in an epoch: the same on every rank."""
        return samples // self.slots if self.drop_last else -(-samples // self.slots)


class Chunk(NamedTuple):
    """A worker's unit of work."""

    ids: Ids
    shape: Shape | None = None
    epoch: int = 0  # seeds whatever is random in reading it


class Step(NamedTuple):
    ids: Ids  # [slots], or [slots, samples] when packed; PADDING where there is none
    chunks: list[Chunk]  # to be read, after those of earlier steps, before the batch can be cut
    shape: Shape | None = None  # its bucket


class Footprint(NamedTuple):
    """What a plan keeps in memory, in samples."""

    chunk: int  # a long run
    window: int  # read, and waiting to be cut into batches
    batch: int
    sample_bytes: int


class Plan(Protocol):
    """Which ids one rank gets at each step of one epoch."""

    def walk(self, start: int) -> Iterator[Step]:
        """The steps from `start` on. Their runs hold each of their ids once, and no other."""


class Sampler(Protocol):
    """Does no I/O, and knows neither the backend nor its workers."""

    footprint: Footprint
    steps: int  # in every epoch

    def plan(self, epoch: int) -> Plan: ...
