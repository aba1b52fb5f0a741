"""What all batchers share."""

import copy
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from harness.loading.backends.interface import BackendBase
from harness.loading.batch_tree import leaves_of_type, map_leaves
from harness.loading.data.config import DataConfig
from harness.loading.plan import PADDING, Chunk, Ids
from harness.loading.record import BatchRecord, EpochCounts
from harness.loading.state import Position, SavedState
from harness.loading.workload import LEFT_OUT, Block, Counters, Tensors, Workload
from harness.system import usage
from harness.system.errors import InputError, UnsupportedError


@dataclass
class Batcher(ABC):
    """Asks a backend for blocks, and makes one rank's batches of them."""

    workload: Workload
    data: DataConfig
    backend: BackendBase
    device: torch.device
    padding: str  # what becomes of a slot with no sample: "short", "mask" or "repeat"
    failed: set[int] = field(default_factory=set, init=False)  # planned ids that could not be read
    skipped: dict[str, str] = field(default_factory=dict, init=False)  # bad files or rows, and why
    warnings: dict[str, str] = field(default_factory=dict, init=False)  # where each first applied
    # With no workers, `records` reads on another thread, and a decoder serves one at a time.
    _reading: threading.Lock = field(default_factory=threading.Lock, init=False)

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

    def records(self, start: Position) -> Generator[BatchRecord, None, None]:
        """Yield the batches of an epoch, from this position on."""
        with closing(self._records(*start)) as records:
            while True:
                with self._reading:
                    record = next(records, None)
                if record is None:
                    return
                yield record
                del record  # or its batch would live on while the next one is made

    @abstractmethod
    def _records(self, epoch: int, start: int, bookmark: Any) -> Generator[BatchRecord, None, None]:
        """Yield the batches of an epoch, from step `start` on."""

    def check_failures(self) -> None:  # noqa: B027
        """Raise if the machine is to blame for what `data.on_error=skip` has been skipping.

        Call this on the training thread, as `fill_if_empty`.
        """

    def fill_if_empty(self, record: BatchRecord, position: Position) -> None:
        """Give a step with no sample a batch that repeats a real one, unless `padding=mask`.

        The rank can then take the step with the others. Its record still counts no sample. Call
        this on the training thread, since reading may seed the global random generators.
        """
        if self.padding == "mask" or (record.batch["sample_id"] != PADDING).any():
            return
        with self._reading:
            filler = self._filler(position)
        if filler is None:
            raise InputError(
                "No readable sample was found to fill a step. Run task=scan to list the bad files."
            )
        record.batch = filler.batch
        record.row_ids = np.full(filler.batch["sample_id"].numel(), PADDING)

    @abstractmethod
    def _filler(self, position: Position) -> BatchRecord | None:
        """Read a batch for an empty step, with no backend. It depends only on the position."""

    def _read_here(self, chunk: Chunk, device: torch.device) -> Block:
        """Read a chunk in this process, and return its arrays as a backend would."""
        block = self.workload.read(chunk)
        arrays = map_leaves(np.ndarray, torch.tensor, block.arrays)
        for name in arrays.keys() - set(self.workload.host_fields):
            arrays[name] = to_device(arrays[name], device)
        return block._replace(arrays=arrays)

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
        source = self._batcher.workload.source
        bad = {source(id_): why for id_, why in block.failures.items() if why != LEFT_OUT}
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


def record_of(
    batch: Tensors, batch_ids: Ids, counters: Counters, ids: Ids, row_ids: Ids
) -> BatchRecord:
    """Return the record of a batch, and add `batch_ids`, the samples in its rows, to the batch.

    `ids` is of the step's slots, and `row_ids` of the batch's rows. Both mark fillers as PADDING.
    """
    # Ids stay on the host: reading them must not make the caller wait for the GPU.
    batch = batch | {"sample_id": torch.from_numpy(batch_ids.copy())}
    samples = int(np.count_nonzero(ids != PADDING))
    return BatchRecord(batch, samples, counters, ids=ids.ravel(), row_ids=row_ids.ravel())


def to_device(batch: Any, device: torch.device) -> Any:
    """Start copying every tensor in a batch of any structure to the device."""
    if device.type == "cpu":
        return batch

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=True)
        if not leaves_of_type(torch.Tensor, leaf):  # its `to` means something else
            return leaf
        own = copy.copy(leaf)  # such as a batch of graphs, whose `to` may work in place
        result = own.to(device)
        return own if result is None else result

    with usage.stage("main_transfer"):
        # A PackedSequence's own `to` leaves `batch_sizes` on the host, where RNNs require them.
        return map_leaves(_HasTo, moved, batch, whole=(PackedSequence,))


class _HasTo(ABC):  # noqa: B024
    """Any class with a `to` method, except a model or a dataset that a batch links to."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        is_linked = issubclass(other, torch.nn.Module | torch.utils.data.Dataset)
        return callable(getattr(other, "to", None)) and not is_linked
