"""The interface of a workload: one kind of data, such as a folder of videos or a text corpus.

A workload does three things, and the rest of the library knows it only through them:

1. It lists its samples in a catalog, from which a sampler plans the epoch (`Workload.catalog`).
2. It reads a chunk, a group of samples, into a block of arrays. A backend's workers call this
   (`Reader.read`).
3. It builds a batch from the samples that the plan puts in the batch's slots
   (`SampleWorkload.collate`). A stream, whose samples are known only once its pieces are read,
   does this with `StreamWorkload.pool` and `join`.

It may also let DALI's operators do all of the reading (`DaliGraphs`), or part of it (`DaliStage`).
plan.py explains the terms.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from harness.loading.plan import Catalog, Chunk, Ids, Shape
from harness.storage.cache import CacheContext
from harness.system.errors import HarnessError
from harness.system.notes import Notes
from harness.system.progress import Progress

if TYPE_CHECKING:
    import torch

Tensors: TypeAlias = dict[str, "torch.Tensor"]
# The samples in each slot of a batch: one, or several under packing. None is padding.
Slots: TypeAlias = Sequence[Sequence[Tensors | None]]
# Amounts in a batch, such as its tokens. "cost" is the work that the batch makes for its rank.
Counters: TypeAlias = dict[str, int]

# In a block's `failures`: the sample is left out on purpose, so `data.on_error` does not apply.
LEFT_OUT = "is left out"


class Block(NamedTuple):
    """The result of reading one chunk: the arrays of its samples, and what could not be read.

    Each array holds all the samples along its first axis, in the order of `ids`. A sample has one
    row there, unless `sizes` has an entry for that array.
    """

    ids: Ids  # the samples that could be read
    # NumPy arrays from `Reader.read`, and tensors from a backend. Other objects pass unchanged.
    arrays: dict[str, Any]
    sizes: dict[str, list[int]]  # for each ragged array, the number of rows of each sample
    failures: dict[int, str]  # why each of the chunk's other ids could not be read
    flaws: Mapping[str, str] = {}  # bad data that has no id, such as a line: where, and why
    usage: Mapping[str, int] = {}  # what reading took, from `system.usage`
    error: HarnessError | None = None  # an error for the loader to raise, which ends the run

    @staticmethod
    def ragged(samples: Mapping[int, Mapping[str, Any]], failures: dict[int, str]) -> Block:
        """Return a block of samples, given by id, whose arrays may differ in their first axis."""
        arrays, sizes = {}, {}
        for name, parts in _by_field(samples).items():
            arrays[name] = np.concatenate(parts) if len(parts) > 1 else parts[0]
            sizes[name] = [len(part) for part in parts]
        return Block(np.array(list(samples), np.int64), arrays, sizes, failures)

    @staticmethod
    def failed(ids: Ids, why: str) -> Block:
        """Return the block of a chunk whose samples all failed for one reason."""
        return Block.ragged({}, dict.fromkeys(ids.tolist(), why))

    def holding(self, samples: Mapping[int, Mapping[str, Any]], failures: dict[int, str]) -> Block:
        """Return a copy of this block that has these samples and failures instead.

        Its arrays are lists with an item for each sample, which saves concatenating them.
        """
        ids = np.array(list(samples), np.int64)
        return self._replace(ids=ids, arrays=_by_field(samples), sizes={}, failures=failures)

    def samples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each sample's id, and views of its part of each array."""
        indices: dict[str, Sequence[Any]] = dict.fromkeys(self.arrays, range(len(self.ids)))
        for name, sizes in self.sizes.items():
            indices[name] = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        for row, id_ in enumerate(self.ids.tolist()):
            yield id_, {name: array[indices[name][row]] for name, array in self.arrays.items()}


def _by_field(samples: Mapping[int, Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Turn a dict for each sample into a list for each field."""
    names = next(iter(samples.values()), {})
    return {name: [sample[name] for sample in samples.values()] for name in names}


@dataclass(frozen=True)
class IndexContext(CacheContext):
    """What a workload is told when it indexes its data and builds its catalog."""

    seed: int
    balanced: bool = False  # the plan needs the catalog's costs
    bucketed: bool = False  # the plan needs the catalog's extents, and gives each chunk a shape
    for_dali: bool = False  # DALI's own reader may be asked to read the data
    scanning: bool = False  # index and download all that any later run could need
    native: bool = False  # DALI's own reader chooses the order, under `sampler=native`


class Reader(Protocol):
    """The part of a workload that reads chunks in Python, in a backend's workers.

    It must be picklable, since workers may be spawned.
    """

    decoder: str  # the name to report for what decodes the data, such as "pyav"
    main_stage: str = "decode"  # the stage that gets the time which `read` gives to no other
    runs_user_code: bool = False
    fields: tuple[str, ...]  # the names of a block's arrays
    host_fields: tuple[str, ...]  # those of them that stay on the CPU until the batch is built

    def read(self, chunk: Chunk) -> Block:
        """Read a chunk's samples. Bad data does not raise: it goes in the block's `failures`."""

    def describe(self, sample_id: int) -> dict[str, Any]:
        """Return where a sample came from: its `path`, and its `row` if the file has rows."""

    def source(self, id_: int) -> str:
        """Name, for a message, the file or row that one of a chunk's ids is read from."""
        origin = self.describe(id_)
        return f"{origin['path']} row {origin['row']}" if "row" in origin else str(origin["path"])


class Remark(NamedTuple):
    """Something odd that a scan reports about files or rows that can still be read."""

    what: str  # worded to follow the number of places
    places: list[str]  # the files or rows


class Workload(Reader, Protocol):
    """Indexed data that is ready to be read. It is a `SampleWorkload` or a `StreamWorkload`."""

    catalog: Catalog
    notes: Notes
    skipped: dict[str, str]  # files or rows left out of the catalog, and why
    growth: int  # how many times larger a sample is in a batch than in a block
    data_bytes: int | None = None  # the size of `files()`, where the index tells it
    classes: Sequence[str] = ()  # the name of each label
    # Reading seeds or draws from them, so it can't run on a thread beside the training step.
    seeds_global_generators: bool = False

    def open_copy(self, cache_dir: Path, progress: Progress) -> None:
        """Open the copy that `data.layout` asks for, and build what it lacks.

        This comes after indexing, which one process does, because every node can help with it.
        """
        return

    def v1_fingerprints(self) -> Collection[str]:
        """Return the fingerprints that a state of version 1 may hold for this same catalog.

        It is called only to accept such a state or baseline, so it may read the data again.
        """
        return [self.catalog.fingerprint]

    def content_fingerprint(self) -> str | None:
        """Return a hash of the samples that ignores their names, order and storage, if known.

        Runs that share it did the same work, although an id may mean another sample in each.
        """
        return None

    def other_numberings(self) -> Iterable[Workload]:
        """Return this same data with each other set of sample ids that a stored state may count in.

        It is called only for a state that does not fit the catalog.
        """
        return ()

    def describe_in_epoch(self, sample_id: int, epoch: int) -> dict[str, Any]:
        """Do as `describe`, for a sample that may be another in each epoch."""
        return self.describe(sample_id)

    def files(self) -> list[Any]:
        """Return the location of every file that samples are read from."""

    def suspects(self) -> dict[str, str]:
        """Return, for a scan, the files or rows in the catalog that will fail to read, and why."""
        return {}

    def remarks(self) -> dict[str, Remark]:
        """Return, for a scan, what is odd about the data, by kind."""
        return {}

    def summarise(self, delivered: Ids) -> Notes:
        """Return what to report, given the ids that all ranks delivered in the first epoch."""
        return Notes()

    def dali_graphs(self, device: str, sharded: bool) -> DaliGraphs | str:
        """Return graphs for DALI on "cpu" or "gpu", or the reason why it can't read this data.

        `sharded` says that DALI's reader will choose the order, instead of following a plan.
        """
        return "DALI has no reader for this workload"

    def dali_stage(self, device: str) -> DaliStage | None:
        """Return the work that DALI can take over when it can't read the data itself, if any."""
        return None


class SampleWorkload(Workload, Protocol):
    """A workload whose catalog lists every sample, like a map-style dataset."""

    def collate(
        self, slots: Slots, shape: Shape | None, device: torch.device
    ) -> tuple[Tensors, Counters]:
        """Build a batch from the samples in its slots. `shape` is its bucket, if it has one."""


class Pool(Protocol):
    """The samples of several pieces of a stream, which are shuffled together."""

    ids: Ids

    def take(self, rows: Ids) -> dict[str, Any]:
        """Return the arrays of the samples at these positions of `ids`, as part of a batch."""


class StreamWorkload(Workload, Protocol):
    """A workload whose catalog lists pieces of files, like an iterable dataset.

    A chunk is one piece, and its block holds all of that piece's samples.
    """

    def pool(self, blocks: Sequence[Block]) -> Pool:
        """Gather the samples of these pieces."""

    def join(
        self, parts: Sequence[dict[str, Any]], size: int, device: torch.device
    ) -> tuple[Tensors, Counters]:
        """Build a batch from parts that `Pool.take` returned, padded to `size` slots."""

    def describe(self, sample_id: int, epoch: int = 0) -> dict[str, Any]:
        """Return where a sample came from. A piece may give other samples in each epoch."""

    def describe_in_epoch(self, sample_id: int, epoch: int) -> dict[str, Any]:
        return self.describe(sample_id, epoch)


READER = "reader"  # the name of the reader operator in every DaliGraph


class DaliGraph(NamedTuple):
    """The definition of a DALI pipeline that starts with one of DALI's own readers."""

    define: Callable[[], tuple[Any, ...]]  # calls DALI's operators, and returns their outputs
    samples: int  # how many the reader must find. DALI passes over bad files in silence


class DaliGraphs(Protocol):
    """The graphs that read a workload's samples with DALI's own reader, on one device."""

    notes: Notes
    reader_name: str  # DALI's operator, such as "readers.file"
    uses_nvdec: bool = False
    stages: tuple[str, ...]  # the stages after which a graph can be cut short, to time them
    ragged: bool = False  # the samples of a graph's first output differ in shape
    least_threads: int | None = None  # the fewest threads to give it; None if it can't use threads

    def planned(
        self, chunks: Sequence[Ids], scratch: Path, upto: str | None = None, epoch: int = 0
    ) -> DaliGraph:
        """Return a graph that gives these chunks' samples in order, and ends after stage `upto`.

        It may keep files in `scratch`, whose path has no spaces.
        """

    def sharded(self, reader_options: dict[str, Any]) -> DaliGraph:
        """Return a graph that leaves the order to DALI's reader, which is given these options."""

    def block(self, outputs: Sequence[Any], epoch: int = 0) -> Block:
        """Return the samples in a graph's outputs, with the ids that DALI says they have."""

    def reread(self, ids: Ids, device: torch.device, epoch: int = 0) -> Block | None:
        """Read in Python a chunk that DALI failed on, to save its good samples.

        Return None if a chunk's samples can only fail together.
        """
        return None


class DaliStage(Protocol):
    """Work that DALI's operators take over from the Python reader, such as decoding images.

    DALI works on a flat batch of items. A sample may have any number of items, such as its images.
    """

    notes: Notes
    reader: Reader  # a reader that leaves this work undone

    def define(self, upto: str = "transform") -> tuple[Any, ...]:
        """Call DALI's operators, or only those up to "decode", and return their outputs.

        Each of an item's arrays comes in through an `external_source` of the same name.
        """

    def items(self, sample: Tensors) -> list[dict[str, Any]]:
        """Split a sample from `reader` into the items that the graph takes."""

    def finish(self, sample: Tensors, outputs: Sequence[Sequence[torch.Tensor]]) -> Tensors:
        """Return the sample as `collate` takes it, given the graph's outputs for each item."""


Allocate = Callable[[int], NDArray[np.uint8]]  # returns so many bytes

_allocate: ContextVar[Allocate | None] = ContextVar("allocate", default=None)


def block_array(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Return an uninitialised array for a block's pixels. Call it at most once for a chunk."""
    allocate = _allocate.get()
    return np.empty(shape, np.uint8) if allocate is None else allocate(prod(shape)).reshape(shape)


@contextmanager
def allocating(allocate: Allocate) -> Iterator[None]:
    """Have `block_array` take its memory from this function."""
    token = _allocate.set(allocate)
    try:
        yield
    finally:
        _allocate.reset(token)
