"""Batchers for workloads whose samples are all listed in a catalog."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, MutableMapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import cycle, tee
from typing import Any

import numpy as np
import torch

from harness.loading.backends.interface import Backend, NativeReader
from harness.loading.batchers.base import Batcher, BlockIntake, EpochCounts, record_of
from harness.loading.plan import PADDING, Chunk, Ids, Plan, Sampler, Shape, Sharding, Step
from harness.loading.record import BatchRecord
from harness.loading.resizing import earlier_shapes, resized_plan, resized_position
from harness.loading.samplers.listed import padded
from harness.loading.shuffle import uniform
from harness.loading.state import Position, SavedState
from harness.loading.workload import Block, SampleWorkload, Tensors
from harness.system import usage
from harness.system.torch_internals import tree_map_only


@dataclass
class PlannedBatcher(Batcher):
    """Follows a sampler's plan. Samples that were read wait in a window until their step."""

    workload: SampleWorkload
    backend: Backend
    sharding: Sharding
    sampler_for: Callable[[Sharding], Sampler]  # resizing needs those of other shapes of the job
    sampler: Sampler
    repeats: bool  # `padding=repeat`
    _latest: tuple[object, Plan] | None = field(default=None, init=False)

    @property
    def steps(self) -> int:
        return self.sampler.steps

    def steps_from(self, start: Position) -> int:
        return self._plan(start.epoch, start.bookmark).steps

    def resized(self, states: Sequence[SavedState]) -> Position:
        return resized_position(states[0])

    def records(self, epoch: int, start: int, bookmark: Any) -> Generator[BatchRecord, None, None]:
        steps, ahead = tee(self._steps(epoch, start, bookmark))
        chunks = (chunk._replace(epoch=epoch) for step in ahead for chunk in self._chunks(step))
        intake = BlockIntake(self)
        window: dict[int, Any] = {}
        with closing(self.backend.blocks(chunks)) as blocks:
            for step in steps:
                fillers: list[Any] = []
                for number in range(len(self._chunks(step))):
                    block = intake.admit(next(blocks))
                    usage.count("samples_read", len(block.ids))
                    self.failed.update(block.failures)
                    if number < len(step.chunks):
                        window.update(self._unpack(block))
                    else:  # a filler's own turn may be yet to come, so it stays out of the window
                        fillers += block.samples()
                record = self._take_batch(step, window, fillers)
                record.bookmark = bookmark
                yield intake.charge(record)
                del record

    def planned(self, epoch: int, start: int) -> Iterator[Ids] | None:
        return (step.ids.ravel() for step in self._plan(epoch, None).walk(start))

    def read_alone(self, ids: Ids, epoch: int, step: int) -> BatchRecord | None:
        planned = next(self._steps(epoch, step, None))
        if self.repeats and (ids == PADDING).any():
            return None
        return _read_alone(self.workload, ids.reshape(planned.ids.shape), planned.shape, epoch)

    def _plan(self, epoch: int, bookmark: Any) -> Plan:
        """Return an epoch's plan, or what remains of it if the bookmark tells of resizing."""
        entries, latest = earlier_shapes(bookmark), self._latest
        if latest is None or latest[0] != (epoch, entries):
            if entries:
                catalog = self.workload.catalog
                plan = resized_plan(self.sampler_for, catalog, self.sharding, epoch, entries)
            else:
                plan = self.sampler.plan(epoch)
            latest = self._latest = (epoch, entries), plan
        return latest[1]

    def _steps(self, epoch: int, start: int, bookmark: Any) -> Iterator[Step]:
        size, sharding = self.workload.catalog.size, self.sharding
        for number, step in enumerate(self._plan(epoch, bookmark).walk(start), start):
            empty = int(_is_empty(step.ids).sum()) if self.repeats else 0
            if empty:
                draws = uniform(
                    np.arange(empty), "fill", sharding.seed, epoch, sharding.rank, number
                )
                step = step._replace(fillers=(draws * size).astype(np.int64).tolist())
            yield step

    def _chunks(self, step: Step) -> list[Chunk]:
        return [*step.chunks, *(Chunk(np.array([id_]), step.shape) for id_ in step.fillers)]

    def _unpack(self, block: Block) -> dict[int, Any]:
        """Return the block's samples by id, with None for each that could not be read."""
        return dict(block.samples()) | dict.fromkeys(block.failures)

    def _take_batch(
        self, step: Step, window: dict[int, Any], fillers: list[tuple[int, Any]]
    ) -> BatchRecord:
        planned = step.ids.ravel().tolist()
        samples = [None if id_ == PADDING else window[id_] for id_ in planned]
        for id_ in planned:
            window.pop(id_, None)  # a user's sampler may give one twice
        absent = np.array([sample is None for sample in samples]).reshape(step.ids.shape)
        ids = np.where(absent, PADDING, step.ids)
        if not self.repeats or not _is_empty(ids).any():
            return _collate(self.workload, ids, samples, step.shape, self.device)

        # The batch's own samples fill the slots of any that could not be read.
        own = [pair for pair in zip(planned, samples, strict=True) if pair[1] is not None]
        filled, per_slot = ids.copy(), ids.size // len(ids)
        places = (np.flatnonzero(_is_empty(ids)) * per_slot).tolist()
        for at, (id_, sample) in zip(places, cycle(fillers + own), strict=False):
            filled.flat[at], samples[at] = id_, sample
        record = _collate(self.workload, filled, samples, step.shape, self.device)
        record.ids, record.samples = ids.ravel(), int((ids != PADDING).sum())
        return record


def _is_empty(ids: Ids) -> Any:
    """Return whether each slot of a batch holds no sample at all."""
    return (ids.reshape(len(ids), -1) == PADDING).all(axis=1)


class CollatedBatcher(PlannedBatcher):
    """Follows a plan for a user's dataset, whose workers collate each whole batch.

    Such a batch can't be padded, so it holds only its real samples, and any fillers after them.
    """

    def _steps(self, epoch: int, start: int, bookmark: Any) -> Iterator[Step]:
        for step in super()._steps(epoch, start, bookmark):
            ids = step.ids.copy()
            if step.fillers:
                ids[ids == PADDING] = step.fillers
            yield step._replace(chunks=[Chunk(ids)], fillers=())

    def _unpack(self, block: Block) -> dict[int, Any]:
        return {0: block}

    def _take_batch(
        self, step: Step, window: dict[int, Any], fillers: list[tuple[int, Any]]
    ) -> BatchRecord:
        block = window.pop(0)
        record: BatchRecord = block.arrays["record"]
        record.batch = to_device(record.batch, self.device)
        if isinstance(record.batch, MutableMapping) and "sample_id" not in record.batch:
            record.batch["sample_id"] = torch.tensor(block.ids.tolist() or [PADDING])
        record.ids = np.where(np.isin(step.ids, block.ids), step.ids, PADDING).ravel()
        real = record.ids[record.ids != PADDING]
        record.samples = record.counters["cost"] = len(real)
        record.row_ids = padded(real, max(1, len(block.ids)))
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

    def next_epoch(self, end: Position) -> Position:
        return Position(end.epoch + 1, 0, end.bookmark)  # the reader runs on from there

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
