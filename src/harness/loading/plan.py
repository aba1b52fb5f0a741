"""The types that say which samples exist, and in which order each rank gets them.

    workload ─ Catalog ─► sampler ─ Chunks ─► backend ─ Blocks ─► batcher ─► batches

catalog   What a sampler may know about the data: how many samples there are, which are cheap to
          read together, and what each costs. Samples are numbered from 0, and that is their id.
sharding  One rank's part of the work: its rank, the world size, the batch size and the seed.
plan      The steps that one rank takes in one epoch. A sampler makes it from those two.
step      One batch of a plan: its ids, and the chunks that must be read before it can be built.
slot      One position in a batch, so a batch has `batch_size` slots. A slot holds one sample, or
          several under packing, or padding.
chunk     A group of samples that one worker reads in one go, such as the clips between two
          keyframes. Its samples may end up in different batches.
block     The arrays that reading a chunk gives. See `workload.Block`.
stream    Data whose samples can't be counted without reading it all, such as a text corpus.
piece     A part of one of a stream's files. A stream's catalog lists pieces instead of samples,
          and each piece is read as one chunk.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int64]
Integers: TypeAlias = NDArray[np.signedinteger[Any]]
Shape: TypeAlias = tuple[int, int, int]  # frames, height, width

PADDING = -1  # the id of a position that holds no sample
IGNORE_INDEX = -100  # the label that torch's losses ignore
PLAN_BYTES_PER_SAMPLE = 32  # about what it takes to shuffle an epoch

# The id of a stream's sample is `(piece << PLACE_BITS) + its position in that piece`.
PLACE_BITS = 26


class Locality(NamedTuple):
    """A division of the ids into chunks of consecutive ids that are cheap to read together."""

    bounds: Ids  # chunk c holds the ids in range(bounds[c], bounds[c + 1])
    sources: Ids  # each chunk's file, or stretch of the data, as ascending numbers


class Packing(NamedTuple):
    """The rule by which several samples share one slot, as short texts share one sequence."""

    capacity: int  # the most that the costs in one slot may add up to
    groups: Integers | None = None  # each sample's group; only samples of one group share a slot


class Stream(NamedTuple):
    """Files that are divided into pieces, whose samples are known only once they are read."""

    bounds: Ids  # file f holds the pieces in range(bounds[f], bounds[f + 1])
    forward_only: NDArray[np.bool_]  # for each file: going back means starting over, as in gzip
    piece_samples: int  # an estimate of the samples in one piece
    max_samples: int | None  # the most samples in an epoch, on all ranks together


@dataclass(frozen=True)
class Catalog:
    """All that a sampler knows about a workload's samples, whose ids are `range(size)`.

    For a stream, `size` counts pieces. `costs` and `extents` have one entry for each sample.
    """

    size: int
    sample_bytes: int  # the size of a typical sample in a block
    fingerprint: str  # changes whenever an id would mean another sample
    locality: Locality | None = None
    chunk_size: int = 1  # the most samples in a chunk, unless the plan follows `locality`
    # The work that each sample makes for the model, such as its tokens. None if all samples cost
    # the same, or if the plan has no use for costs.
    costs: Integers | None = None
    packing: Packing | None = None
    extents: Integers | None = None  # [size, 3]: the Shape of each image or video; else zeros
    ordered: bool = False  # an evaluation set, which must be read in order and whole
    stream: Stream | None = None
    collated: bool = False  # each chunk is a whole batch, and its block holds it already collated
    labels: Integers | None = None  # these two are only for a user's sampler to look at
    dataset: Any = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # more that a state must match


@dataclass(frozen=True)
class Sharding:
    """One rank's part of an epoch: the settings that divide the samples into ranks and batches."""

    batch_size: int
    drop_last: bool = False
    seed: int = 0
    rank: int = 0
    world_size: int = 1

    @property
    def slots(self) -> int:
        """The number of slots in one step on all ranks together: the global batch size."""
        return self.batch_size * self.world_size

    def steps(self, samples: int) -> int:
        """Return the number of steps in an epoch of so many samples. All ranks take as many."""
        return samples // self.slots if self.drop_last else -(-samples // self.slots)

    def rank_range(self, size: int) -> range:
        """Return this rank's part of `range(size)`, when that is cut evenly into one for each."""
        return range(size * self.rank // self.world_size, size * (self.rank + 1) // self.world_size)


class Chunk(NamedTuple):
    """A group of samples that one worker reads in one go."""

    ids: Ids
    shape: Shape | None = None  # the shape to resize them to, under `sampler.buckets`
    epoch: int = 0  # seeds whatever is random in reading them


class Step(NamedTuple):
    """One batch of one rank's plan, and what must be read for it.

    Its samples are in its `chunks` or in those of earlier steps, so `chunks` may be empty.
    """

    ids: Ids  # [slots], or [slots, samples] under packing; PADDING where there is no sample
    chunks: list[Chunk]  # to be read after the chunks of earlier steps
    shape: Shape | None = None  # the shape of all its samples, under `sampler.buckets`
    fillers: Sequence[int] = ()  # under `padding=repeat`: the samples for its empty slots


class Footprint(NamedTuple):
    """How many samples a plan keeps in memory. Prefetching and buffers are sized from this."""

    chunk: int  # samples in a long chunk
    window: int  # samples that have been read, and wait for their batch
    batch: int  # samples in a batch
    sample_bytes: int


class Owed(NamedTuple):
    """The samples that all ranks together have yet to deliver in an epoch, in groups.

    A group is a bucket, a chunk, or simply all of them.
    """

    ids: Ids
    bounds: Ids  # group g is ids[bounds[g] : bounds[g + 1]]
    shapes: Sequence[Shape] | None = None  # of each group, if they are buckets
    is_sorted: bool = False  # by cost or bucket, so steps must be taken in a random order
    window: int | None = None  # if the groups are chunks: the samples to mix at a time

    @classmethod
    def listing(cls, ids: Ids, is_sorted: bool = False) -> "Owed":
        return cls(ids, np.array([0, len(ids)]), is_sorted=is_sorted)

    def only(self, mask: NDArray[np.bool_]) -> "Owed":
        """Return those of these samples that the mask selects."""
        before = np.searchsorted(np.flatnonzero(mask), self.bounds)
        return self._replace(ids=self.ids[mask], bounds=before)


def spans_mask(size: int, starts: Ids, ends: Ids) -> NDArray[np.bool_]:
    """Return which of `range(size)` lie in these spans, which are not empty and don't overlap."""
    edges = np.zeros(size + 1, np.int8)
    edges[starts] += 1
    edges[ends] -= 1
    return np.cumsum(edges[:-1], dtype=np.int8).astype(bool)


class Plan(Protocol):
    """The ids that one rank gets at each step of one epoch."""

    @property
    def steps(self) -> int: ...

    def walk(self, start: int) -> Iterator[Step]:
        """Yield the steps from number `start` on.

        Their chunks hold each of their ids once and no other id, so resuming reads nothing twice.
        """


class Sampler(Protocol):
    """A maker of plans: a pure function of the catalog, the sharding and the epoch.

    It does no I/O, and knows neither the backend nor its workers.
    """

    footprint: Footprint
    steps: int  # the same in every epoch and on every rank, unless the sampler is a user's

    def plan(self, epoch: int) -> Plan: ...

    def owed(self, epoch: int, step: int) -> Owed:
        """Return what the plans of all ranks hold from this step on."""
