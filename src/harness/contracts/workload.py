"""What a workload offers to backends and to the loader."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from harness.contracts.plan import Catalog, Ids
from harness.contracts.progress import Progress

if TYPE_CHECKING:
    import torch

Tensors: TypeAlias = dict[str, "torch.Tensor"]


class Block(NamedTuple):
    """The samples of one run: each array has a row for each id."""

    ids: Ids
    arrays: dict[str, Any]  # NumPy's from a workload's `read`, torch's from a backend
    failure: str = ""  # why the run could not be read; it then has no arrays


@dataclass
class Notes:
    """What a part wants the result to say."""

    details: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __or__(self, other: Notes) -> Notes:
        warnings = list(dict.fromkeys(self.warnings + other.warnings))
        return Notes(self.details | other.details, warnings)


@dataclass(frozen=True)
class Preparation:
    """What a workload needs in order to index its data."""

    cache_dir: Path
    seed: int
    progress: Progress
    refresh: bool  # False trusts the index: this run has already checked it against the files


class DaliGraph(NamedTuple):
    define: Callable[[], tuple[Any, ...]]  # calls DALI's operators, and names its reader READER
    samples: int  # what that reader must find: DALI passes over bad files in silence


READER = "reader"


class DaliGraphs(Protocol):
    """A workload's samples through DALI's own operators, on one device."""

    notes: Notes

    def planned(self, runs: Sequence[Ids], scratch: Path) -> DaliGraph:
        """Yields these runs' samples in order. It may keep files in `scratch`, a plain path."""

    def sharded(self, reader_options: dict[str, Any]) -> DaliGraph:
        """Leaves the order to DALI's reader, which is given these options."""

    def block(self, outputs: Sequence[torch.Tensor]) -> Block:
        """The samples in a graph's outputs, with the ids that DALI says they have."""


class Workload(Protocol):
    """Picklable, since workers may be spawned."""

    catalog: Catalog
    notes: Notes
    skipped: dict[str, str]  # files left out of the catalog, and why
    decoder: str  # what `read` decodes with
    fields: tuple[str, ...]  # the arrays of a block
    delivered_bytes: int  # of one sample in a batch

    def read(self, run: Ids) -> Block:
        """The Python read path. Bad data is the block's `failure`, not an exception."""

    def collate(self, rows: Sequence[Tensors | None], device: torch.device) -> Tensors:
        """A batch of these rows of blocks. None is a slot of padding."""

    def describe(self, sample_id: int) -> dict[str, Any]:
        """Where a sample came from; `path` at least."""

    def files(self) -> list[Path]:
        """Every file that samples are read from."""

    def dali_graphs(self, device: str, sharded: bool) -> DaliGraphs | str:
        """Graphs for DALI on "cpu" or "gpu", or the reason why it can't read this data."""
