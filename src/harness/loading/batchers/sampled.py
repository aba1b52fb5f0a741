"""Batchers for workloads whose samples are all listed in a catalog."""

from collections import Counter
from collections.abc import Generator, Iterator, MutableMapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import tee
from typing import Any

import numpy as np
import torch

from harness.loading.backends.interface import Backend, NativeReader
from harness.loading.batchers.base import Batcher, BlockIntake, EpochCounts, record_of
from harness.loading.plan import PADDING, Chunk, Ids, Sampler, Shape, Step
from harness.loading.record import BatchRecord
from harness.loading.workload import Block, SampleWorkload, Tensors
from harness.system import usage
from harness.system.torch_internals import tree_map_only


@dataclass
class PlannedBatcher(Batcher):
    """Follows a sampler's plan. Samples that were read wait in a window until their step."""

    workload: SampleWorkload
    sampler: Sampler
    backend: Backend

    @property
    def steps(self) -> int:
        return self.sampler.steps

    def records(self, epoch: int, start: int, bookmark: Any) -> Generator[BatchRecord, None, None]:
        steps, ahead = tee(self._steps(epoch, start))
        chunks = (chunk._replace(epoch=epoch) for step in ahead for chunk in step.chunks)
        intake = BlockIntake(self)
        window: dict[int, Any] = {}
        with closing(self.backend.blocks(chunks)) as blocks:
            for step in steps:
                for _ in step.chunks:
                    block = intake.admit(next(blocks))
                    usage.count("samples_read", len(block.ids))
                    self.failed.update(block.failures)
                    window.update(self._unpack(block))
                yield intake.charge(self._take_batch(step, window))

    def planned(self, epoch: int, start: int) -> Iterator[Ids] | None:
        return (step.ids.ravel() for step in self.sampler.plan(epoch).walk(start))

    def read_alone(self, ids: Ids, epoch: int, step: int) -> BatchRecord | None:
        planned = next(self._steps(epoch, step))
        return _read_alone(self.workload, ids.reshape(planned.ids.shape), planned.shape, epoch)

    def _steps(self, epoch: int, start: int) -> Iterator[Step]:
        return self.sampler.plan(epoch).walk(start)

    def _unpack(self, block: Block) -> dict[int, Any]:
        """Return the block's samples by id, with None for each that could not be read."""
        return dict(block.samples()) | dict.fromkeys(block.failures)

    def _take_batch(self, step: Step, window: dict[int, Any]) -> BatchRecord:
        samples = [None if id_ == PADDING else window.pop(id_) for id_ in step.ids.ravel().tolist()]
        absent = np.array([sample is None for sample in samples]).reshape(step.ids.shape)
        ids = np.where(absent, PADDING, step.ids)
        return _collate(self.workload, ids, samples, step.shape, self.device)


class CollatedBatcher(PlannedBatcher):
    """Follows a plan for a user's dataset, whose workers collate each whole batch.

    Such a batch can't be padded, so it holds only its real samples.
    """

    def _steps(self, epoch: int, start: int) -> Iterator[Step]:
        for step in super()._steps(epoch, start):
            yield step._replace(chunks=[Chunk(step.ids)])

    def _unpack(self, block: Block) -> dict[int, Any]:
        return {0: block}

    def _take_batch(self, step: Step, window: dict[int, Any]) -> BatchRecord:
        block = window.pop(0)
        record: BatchRecord = block.arrays["record"]
        record.batch = to_device(record.batch, self.device)
        if isinstance(record.batch, MutableMapping) and "sample_id" not in record.batch:
            record.batch["sample_id"] = torch.tensor(block.ids.tolist() or [PADDING])
        record.ids = np.where(np.isin(step.ids, block.ids), step.ids, PADDING).ravel()
        record.samples = record.counters["cost"] = len(block.ids)
        return record


@dataclass
class NativeBatcher(Batcher):
    """Takes batches in the order of a DALI reader that shards and shuffles by itself."""

    workload: SampleWorkload
    backend: NativeReader
    _skipped_by_epoch: Counter[int] = field(default_factory=Counter, init=False)

    @property
    def steps(self) -> int:
        return self.backend.steps

    def records(self, epoch: int, start: int, bookmark: Any) -> Generator[BatchRecord, None, None]:
        intake = BlockIntake(self)
        self._skipped_by_epoch[epoch] = 0
        for block, next_bookmark in self.backend.batches(epoch, start, bookmark):
            intake.admit(block)
            usage.count("samples_read", len(block.ids))
            bad = np.isin(block.ids, list(block.failures))
            self._skipped_by_epoch[epoch] += int(bad.sum())
            block.ids[bad] = PADDING
            samples = [None if id_ == PADDING else sample for id_, sample in block.samples()]
            record = _collate(self.workload, block.ids, samples, None, self.device)
            record.bookmark = next_bookmark
            yield intake.charge(record)

    def read_alone(self, ids: Ids, epoch: int, step: int) -> BatchRecord | None:
        return _read_alone(self.workload, ids, None, epoch)

    def epoch_counts(self, epoch: int) -> EpochCounts:
        return EpochCounts(skipped=self._skipped_by_epoch[epoch])


def _read_alone(
    workload: SampleWorkload, ids: Ids, shape: Shape | None, epoch: int
) -> BatchRecord | None:
    """Return the batch of these ids, or None if the Python reader can't read one of them."""
    samples: list[Tensors | None] = []
    for id_ in ids.ravel().tolist():
        if id_ == PADDING:
            samples.append(None)
            continue
        block = workload.read(Chunk(np.array([id_]), shape, epoch))
        if block.failures:
            return None
        _, sample = next(block.samples())
        samples.append(tree_map_only(np.ndarray, torch.tensor, sample))
    return _collate(workload, ids, samples, shape, torch.device("cpu"))


def _collate(
    workload: SampleWorkload,
    ids: Ids,
    samples: list[Tensors | None],
    shape: Shape | None,
    device: torch.device,
) -> BatchRecord:
    per_slot = ids.size // len(ids)  # more than one where samples are packed
    slots = [samples[first : first + per_slot] for first in range(0, ids.size, per_slot)]
    with usage.stage("main_collate"):
        batch, counters = workload.collate(slots, shape, device)
    return record_of(batch, ids, counters)


def to_device(batch: Any, device: torch.device) -> Any:
    """Start copying every tensor in a batch of any structure to the device."""
    if device.type == "cpu":
        return batch
    with usage.stage("main_transfer"):
        return tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch
        )
