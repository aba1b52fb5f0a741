"""What a workload offers to backends and to the loader."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from harness.loading.plan import Catalog, Chunk, Ids, Shape
from harness.storage.cache import CacheContext
from harness.system.errors import HarnessError
from harness.system.notes import Notes

if TYPE_CHECKING:
    import torch


Tensors: TypeAlias = dict[str, "torch.Tensor"]
Slots: TypeAlias = Sequence[Sequence[Tensors | None]]  # each slot's samples; None is padding
Counters: TypeAlias = dict[
    str, int
]  # amounts in a batch; `cost` is the work that it makes for a rank


class Block(NamedTuple):
    """The samples of one run that could be read."""

    ids: Ids
    arrays: dict[str, Any]  # NumPy's from `read`, torch's from a backend; else any object
    sizes: dict[str, list[int]]  # each sample's rows in an array that has not one for each
    failures: dict[int, str]  # why each of the run's other ids could not be read
    flaws: Mapping[str, str] = {}  # bad parts that have no id, such as lines
    usage: Mapping[str, int] = {}  # what reading it took
    error: HarnessError | None = None  # what must end the run

    @staticmethod
    def ragged(samples: Mapping[int, Mapping[str, Any]], failures: dict[int, str]) -> Block:
        """Of samples whose arrays differ in their first axis."""
        names = next(iter(samples.values()), {})
        parts = {name: [sample[name] for sample in samples.values()] for name in names}
        arrays = {name: np.concatenate(own) if own[1:] else own[0] for name, own in parts.items()}
        sizes = {name: [len(part) for part in own] for name, own in parts.items()}
        return Block(np.array(list(samples), np.int64), arrays, sizes, failures)

    @staticmethod
    def failed(ids: Ids, why: str) -> Block:
        return Block.ragged({}, dict.fromkeys(ids.tolist(), why))

    def holding(self, samples: Mapping[int, Mapping[str, Any]], failures: dict[int, str]) -> Block:
        """With these samples instead. Its arrays are lists, which saves copying them together."""
        names = next(iter(samples.values()), {})
        arrays = {name: [sample[name] for sample in samples.values()] for name in names}
        ids = np.array(list(samples), np.int64)
        return self._replace(ids=ids, arrays=arrays, sizes={}, failures=failures)

    def samples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each id, with views of its arrays."""
        places: dict[str, Sequence[Any]] = dict.fromkeys(self.arrays, range(len(self.ids)))
        for name, sizes in self.sizes.items():
            places[name] = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        for row, id_ in enumerate(self.ids.tolist()):
            yield id_, {name: array[places[name][row]] for name, array in self.arrays.items()}


@dataclass(frozen=True)
class IndexContext(CacheContext):
    """What a workload needs in order to index its data."""

    seed: int
    balanced: bool = False  # the plan needs the catalog's costs
    bucketed: bool = False  # the plan needs its extents, and gives each run a shape
    for_dali: bool = False  # DALI's own reader may be asked to read the data
    scanning: bool = False  # index and download all that any later run could need


class Reader(Protocol):
    """The Python read path. Picklable, since workers may be spawned."""

    decoder: str
    main_stage: str = "decode"  # where its time goes, outside the stages that it marks
    runs_user_code: bool = False
    fields: tuple[str, ...]  # the arrays of a block
    host_fields: tuple[str, ...]  # those of them that stay on the CPU until the batch is cut

    def read(self, chunk: Chunk) -> Block:
        """Bad data goes in the block's `failures`, and is no exception."""

    def describe(self, sample_id: int) -> dict[str, Any]:
        """Where a sample came from: its `path`, and its `row` if the file has rows."""

    def source(self, id_: int) -> str:
        """The file or row that one of a run's ids is read from."""
        own = self.describe(id_)
        return f"{own['path']} row {own['row']}" if "row" in own else str(own["path"])


class Remark(NamedTuple):
    """Something odd about files or rows that can still be read."""

    what: str  # worded to follow their number
    places: list[str]


class Workload(Reader, Protocol):
    catalog: Catalog
    notes: Notes
    skipped: dict[str, str]  # files or rows left out of the catalog, and why
    growth: int  # a sample's bytes in a batch, over those in a block

    def files(self) -> list[Any]:
        """The location of every file that samples are read from."""

    def suspects(self) -> dict[str, str]:
        """For a scan: what is in the catalog, but will fail when it is read, and why."""
        return {}

    def remarks(self) -> dict[str, Remark]:
        """For a scan, by kind."""
        return {}

    def summarise(self, delivered: Ids) -> Notes:
        """What to report, given the ids that all ranks delivered in the first epoch."""
        return Notes()

    def dali_graphs(self, device: str, sharded: bool) -> DaliGraphs | str:
        """Graphs for DALI on "cpu" or "gpu", or the reason why its readers can't read this data."""
        return "DALI has no reader for this workload"

    def dali_stage(self, device: str) -> DaliStage | None:
        return None


class SampleWorkload(Workload, Protocol):
    """Its samples are read one by one, and put side by side by the loader."""

    def collate(
        self, slots: Slots, shape: Shape | None, device: torch.device
    ) -> tuple[Tensors, Counters]: ...


class Pool(Protocol):
    """The samples of several pieces of a stream."""

    ids: Ids

    def take(self, rows: Ids) -> dict[str, Any]:
        """Part of a batch, as arrays."""


class StreamWorkload(Workload, Protocol):
    """A run is one piece, and its block holds all the piece's samples."""

    def pool(self, blocks: Sequence[Block]) -> Pool: ...

    def join(
        self, parts: Sequence[dict[str, Any]], size: int, device: torch.device
    ) -> tuple[Tensors, Counters]:
        """A batch of these parts, padded to `size`."""

    def describe(self, sample_id: int, epoch: int = 0) -> dict[str, Any]: ...


class DaliGraph(NamedTuple):
    define: Callable[[], tuple[Any, ...]]  # calls DALI's operators, and names its reader READER
    samples: int  # what that reader must find: DALI passes over bad files in silence


READER = "reader"


class DaliGraphs(Protocol):
    """A workload's samples through DALI's own reader, on one device."""

    notes: Notes
    stages: tuple[str, ...]  # where a graph can be cut short
    ragged: bool = False  # the samples of its first output differ in shape
    least_threads: int | None = None  # None if its reader has no use for threads

    def planned(self, chunks: Sequence[Ids], scratch: Path, upto: str | None = None) -> DaliGraph:
        """Yields these runs' samples in order. It may keep files in `scratch`, a plain path."""

    def sharded(self, reader_options: dict[str, Any]) -> DaliGraph:
        """Leaves the order to DALI's reader, which is given these options."""

    def block(self, outputs: Sequence[Any]) -> Block:
        """The samples in a graph's outputs, with the ids that DALI says they have."""

    def reread(self, ids: Ids, device: torch.device) -> Block | None:
        """A run that DALI failed on, by the Python read path, if its samples fail one by one."""
        return None


class DaliStage(Protocol):
    """Work that DALI's operators take over from the Python read path, on a flat batch of items.

    A sample may have any number of items, such as its images.
    """

    notes: Notes
    reader: Reader  # leaves that work undone

    def define(self, upto: str = "transform") -> tuple[Any, ...]:
        """Calls DALI's operators, or only those up to "decode".

        An item's arrays come in by `external_source`s of their names.
        """

    def items(self, sample: Tensors) -> list[dict[str, Any]]: ...

    def finish(self, sample: Tensors, outputs: Sequence[Sequence[torch.Tensor]]) -> Tensors:
        """The sample as `collate` takes it, given the graph's outputs for each of its items."""
