"""What a backend is given, and what it offers to the loader."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from harness.loading.plan import Chunk
from harness.loading.workload import Block
from harness.system.notes import Notes

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Resources:
    device: torch.device
    workers: int
    prefetch: int  # runs in flight for each worker
    chunk_samples: int  # in a long run
    sample_bytes: int


class BackendBase(Protocol):
    notes: Notes

    def stage_ms(self, chunks: Iterator[Chunk]) -> dict[str, float]:
        """A sample's time in the stages that run where no timer of ours reaches, on these runs."""
        return {}

    def close(self) -> None: ...


class Backend(BackendBase, Protocol):
    def blocks(self, chunks: Iterator[Chunk]) -> Generator[Block, None, None]:
        """A block for each run, in order, on the device. One call is live at a time."""


class NativeReader(BackendBase, Protocol):
    """A backend that shards and shuffles by itself, following no plan."""

    steps: int

    def batches(
        self, epoch: int, start: int, bookmark: Any
    ) -> Generator[tuple[Block, Any], None, None]:
        """A block for each step, and the bookmark (plain data) that resumes after it."""
