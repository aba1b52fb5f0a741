"""The interface of a backend: the machinery that reads data in parallel, such as DALI.

A backend is given chunks, which are groups of sample ids, and returns a block of arrays for each.
It chooses neither the samples nor their order, and does not build batches. That is why every
backend delivers the same ids in the same order. The one exception is a `NativeReader`.

A backend is built with its settings, the workload and `Resources`. plan.py explains the terms.
"""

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
    """What a backend may use, and the sizes that its buffers must allow for."""

    device: torch.device  # where blocks are to end up
    workers: int
    prefetch: int  # chunks in flight for each worker
    chunk_samples: int  # the number of samples in a long chunk
    sample_bytes: int  # the size of a typical sample in a block


class BackendBase(Protocol):
    """What a `Backend` and a `NativeReader` have in common."""

    notes: Notes  # details and warnings for the result, such as the decoder that was used
    reads_with_dali: bool = False  # DALI's operators read or decode, and don't only carry blocks
    uses_nvdec: bool = False

    def stage_ms(self, chunks: Iterator[Chunk]) -> dict[str, float]:
        """Return a sample's milliseconds in each stage that the harness's timers can't reach.

        Those are the stages inside DALI. They are measured by reading some of these chunks.
        """
        return {}

    def start_workers(self) -> None:
        """Start any workers that are not running, before an epoch and on the caller's thread.

        A process that is forked from another thread frees the caller's thread-local objects, and
        freeing PyAV's scaler there hangs.
        """
        return

    def check_workers(self) -> None:
        """Raise if a worker has died, unless the backend would notice that by itself."""
        return

    def close(self) -> None:
        """Stop the workers, and free their buffers."""


class Backend(BackendBase, Protocol):
    """A backend that follows a plan."""

    def blocks(self, chunks: Iterator[Chunk]) -> Generator[Block, None, None]:
        """Yield a block for each chunk, in order, on the device.

        It takes chunks ahead of the blocks that it has yielded. Only one call is live at a time.
        """


class NativeReader(BackendBase, Protocol):
    """A backend that follows no plan, but shards and shuffles by itself: `sampler=native`."""

    steps: int  # in every epoch
    reader_name: str  # a bookmark fits only the same reader

    def batches(
        self, epoch: int, start: int, bookmark: Any
    ) -> Generator[tuple[Block, Any], None, None]:
        """Yield a block for each step from `start` on, with the bookmark that resumes after it.

        A bookmark is plain data, for the loader's state. `bookmark` is the one from before step
        `start`, or None to begin afresh.
        """
