"""What a workload may offer DALI, beside its Python read path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from harness.contracts.plan import Ids
from harness.contracts.workload import Block, Notes, Reader, Tensors

if TYPE_CHECKING:
    import torch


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

    def planned(self, runs: Sequence[Ids], scratch: Path, upto: str | None = None) -> DaliGraph:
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
