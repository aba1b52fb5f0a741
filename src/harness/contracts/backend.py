"""What a backend is given, and what it offers to the loader."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from harness.contracts.plan import Run
from harness.contracts.workload import Block, Notes

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Resources:
    device: torch.device
    workers: int
    prefetch: int  # runs in flight for each worker
    run_samples: int  # in a long run
    sample_bytes: int


class Backend(Protocol):
    notes: Notes

    def blocks(self, runs: Iterator[Run]) -> Generator[Block, None, None]:
        """A block for each run, in order, on the device. One call is live at a time."""

    def close(self) -> None: ...


class NativeReader(Protocol):
    """A backend that shards and shuffles by itself, following no plan."""

    notes: Notes
    steps: int

    def batches(
        self, epoch: int, start: int, bookmark: Any
    ) -> Generator[tuple[Block, Any], None, None]:
        """A block for each step, and the bookmark (plain data) that resumes after it."""

    def close(self) -> None: ...
