"""What all batchers share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.loading.backends.interface import BackendBase
from harness.loading.data.config import DataConfig
from harness.loading.plan import PADDING, Ids
from harness.loading.record import BatchRecord
from harness.loading.state import Position, SavedState
from harness.loading.workload import Block, Counters, Tensors, Workload
from harness.system import usage
from harness.system.errors import UnsupportedError


class EpochCounts(NamedTuple):
    """What only the loader knows about an epoch that it has read."""

    owed: int | None = None  # of a stream: the samples that this rank had to deliver
    skipped: int = 0  # without a plan: the slots that became padding because of a bad sample


@dataclass
class Batcher(ABC):
    """Asks a backend for blocks, and makes one rank's batches of them."""

    workload: Workload
    data: DataConfig
    backend: BackendBase
    device: torch.device
    failed: set[int] = field(default_factory=set, init=False)  # planned ids that became padding
    skipped: dict[str, str] = field(default_factory=dict, init=False)  # bad files or rows, and why
    warnings: dict[str, str] = field(default_factory=dict, init=False)  # where each first applied

    @property
    @abstractmethod
    def steps(self) -> int | None:
        """The number of batches in an epoch, if it is known."""

    def steps_from(self, start: Position) -> int | None:
        """Return the number of batches in the epoch that this position is in, if it is known."""
        return self.steps

    def resized(self, states: Sequence[SavedState]) -> Position:
        """Return where to go on from, given the states of a job of another shape."""
        raise UnsupportedError(
            "sampler=native can't be resized, since only DALI knows its order. Restore the world "
            "size and batch size, or start a new epoch with set_epoch()."
        )

    def next_epoch(self, end: Position) -> Position:
        """Return the start of the epoch that follows the one which ends here."""
        return Position(end.epoch + 1)

    @abstractmethod
    def records(self, epoch: int, start: int, bookmark: Any) -> Generator[BatchRecord, None, None]:
        """Yield the batches of an epoch, from step `start` on."""

    def planned(self, epoch: int, start: int) -> Iterator[Ids] | None:
        """Return the ids that each step from `start` on should hold, or None without a plan."""
        return None

    def read_alone(self, ids: Ids, epoch: int, step: int) -> BatchRecord | None:
        """Make a step's batch of these ids again, reading each sample alone and with no backend."""
        return None

    def epoch_counts(self, epoch: int) -> EpochCounts:
        return EpochCounts()


class BlockIntake:
    """Applies `data.on_error` to blocks, and charges their reading to the next batch."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self._usage: Counter[str] = Counter()

    def admit(self, block: Block) -> Block:
        if block.error:
            raise block.error
        bad = {self._batcher.workload.source(id_): why for id_, why in block.failures.items()}
        self._batcher.skipped |= self._batcher.data.tolerate(bad | dict(block.flaws))
        self._usage.update(block.usage)
        return block

    def charge(self, record: BatchRecord) -> BatchRecord:
        """Add to the record's counters all that was used since the last one."""
        self._usage.update(usage.drain())
        for key in [key for key in self._usage if key.startswith(usage.WARNING)]:
            self._batcher.warnings.setdefault(*key.split(usage.WARNING, 2)[1:])
            del self._usage[key]
        record.counters = record.counters | self._usage
        self._usage = Counter()
        return record


def record_of(batch: Tensors, ids: Ids, counters: Counters, bookmark: Any = None) -> BatchRecord:
    """Return the record of a batch whose slots hold these ids, and add them to it."""
    # Ids stay on the host: reading them must not make the caller wait for the GPU.
    batch = batch | {"sample_id": torch.from_numpy(ids.copy())}
    samples = int(np.count_nonzero(ids != PADDING))
    return BatchRecord(batch, samples, counters, ids=ids.ravel(), bookmark=bookmark)
