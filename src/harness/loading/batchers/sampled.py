"""Batchers for workloads whose samples are all listed in a catalog."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, MutableMapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice, tee
from typing import Any

import numpy as np
import torch

from harness.loading.backends.interface import Backend, NativeReader
from harness.loading.batchers.base import Batcher, BlockIntake, record_of, to_device
from harness.loading.batchers.failure_streak import FailureStreak
from harness.loading.plan import PADDING, Chunk, Ids, Plan, Sampler, Shape, Sharding, Step
from harness.loading.record import BatchRecord, EpochCounts
from harness.loading.resizing import earlier_shapes, resized_plan, resized_position
from harness.loading.samplers.listed import CustomSampler, padded
from harness.loading.shuffle import uniform
from harness.loading.state import Position, SavedState
from harness.loading.workload import Block, SampleWorkload, Tensors
from harness.system import usage

_FILLER_TRIES = 100_000  # samples that may fail to read, before an empty step is an error
_CPU = torch.device("cpu")


@dataclass
class _SampleBatcher(Batcher):
    """Collates samples that were read one by one, and applies `padding` to the empty slots."""

    workload: SampleWorkload
    _bad_fillers: set[int] = field(default_factory=set, init=False)

    def _collate(
        self,
        ids: Ids,
        samples: list[Tensors | None],
        shape: Shape | None,
        device: torch.device,
        fillers: Sequence[tuple[int, Tensors]] = (),
    ) -> BatchRecord:
        """Return the batch of these samples. `ids` is PADDING wherever a sample is None."""
        per_slot = ids.size // len(ids)  # more than one where samples are packed
        slots = [samples[first : first + per_slot] for first in range(0, ids.size, per_slot)]
        is_empty, rows, batch_ids = _is_empty(ids), np.arange(len(ids)), ids.copy()
        if self.padding == "short":  # `fill_if_empty` replaces a batch with no sample at all
            rows = rows[:1] if is_empty.all() else rows[~is_empty]
        elif self.padding == "repeat":
            # The batch's own samples fill the slots of any that could not be read.
            own = [(i, s) for i, s in zip(ids.flat, samples, strict=True) if s is not None]
            for slot, (id_, sample) in zip(rows[is_empty], cycle([*fillers, *own]), strict=False):
                batch_ids.flat[slot * per_slot], slots[slot][0] = id_, sample
        with usage.stage("main_collate"):
            batch, counters = self.workload.collate([slots[row] for row in rows], shape, device)
        return record_of(batch, batch_ids[rows], counters, ids, ids[rows])

    def _read_batch(
        self, ids: Ids, shape: Shape | None, epoch: int, device: torch.device
    ) -> BatchRecord | None:
        """Read each sample alone, and return their batch, or None if one can't be read."""
        samples: list[Tensors | None] = [None] * ids.size
        for place in np.flatnonzero(ids != PADDING):
            block = self._read_here(Chunk(np.array([ids.flat[place]]), shape, epoch), device)
            if block.failures:
                return None
            _, samples[place] = next(block.samples())
        return self._collate(ids, samples, shape, device)

    def _read_again(self, ids: Ids, shape: Shape | None, epoch: int) -> BatchRecord | None:
        """Do `read_alone`, unless the batch holds fillers, which its ids don't name."""
        is_empty = _is_empty(ids)
        if {"short": is_empty.all(), "repeat": is_empty.any()}.get(self.padding):
            return None
        return self._read_batch(ids, shape, epoch, _CPU)

    def _first_readable(self, ids: Iterable[int], step: Step, epoch: int) -> BatchRecord | None:
        """Return a batch for this step that holds the first of these samples that can be read."""
        slots = np.full_like(step.ids, PADDING)
        untried = (i for i in ids if i not in self.failed and i not in self._bad_fillers)
        for slots.flat[0] in islice(untried, _FILLER_TRIES):
            if record := self._read_batch(slots, step.shape, epoch, self.device):
                return record
            self._bad_fillers.add(int(slots.flat[0]))
        return None


@dataclass
class PlannedBatcher(_SampleBatcher):
    """Follows a sampler's plan. Samples that were read wait in a window until their step."""

    backend: Backend
    sharding: Sharding
    sampler_for: Callable[[Sharding], Sampler]  # resizing needs those of other shapes of the job
    sampler: Sampler
    _latest: tuple[object, Plan] | None = field(default=None, init=False)
    _streak: FailureStreak = field(default_factory=FailureStreak, init=False)

    @property
    def steps(self) -> int:
        return self.sampler.steps

    def steps_from(self, start: Position) -> int:
        return self._plan(start.epoch, start.bookmark).steps

    def resized(self, states: Sequence[SavedState]) -> Position:
        return resized_position(states[0])

    def _records(self, epoch: int, start: int, bookmark: Any) -> Generator[BatchRecord, None, None]:
        steps, ahead = tee(self._steps(epoch, start, bookmark))
        chunks = (chunk._replace(epoch=epoch) for step in ahead for chunk in self._chunks(step))
        intake = BlockIntake(self)
        window: dict[int, Any] = {}
        with closing(self.backend.blocks(chunks)) as blocks:
            for step in steps:
                fillers: list[Any] = []
                for number, chunk in enumerate(self._chunks(step)):
                    block = intake.admit(next(blocks))
                    usage.count("samples_read", len(block.ids))
                    self.failed.update(block.failures)
                    self._streak.add(chunk._replace(epoch=epoch), block, self.workload)
                    if number < len(step.chunks):
                        window.update(self._unpack(block))
                    else:  # a filler's own turn may be yet to come, so it stays out of the window
                        fillers += block.samples()
                record = self._take_batch(step, window, fillers)
                record.bookmark = bookmark
                yield intake.charge(record)
                del record

    def check_failures(self) -> None:
        if self._streak.is_long:
            with self._reading:
                self._streak.check(self.workload)

    def planned(self, epoch: int, start: int) -> Iterator[Ids] | None:
        return (step.ids.ravel() for step in self._plan(epoch, None).walk(start))

    def read_alone(self, ids: Ids, epoch: int, step: int) -> BatchRecord | None:
        planned = next(self._plan(epoch, None).walk(step))
        return self._read_again(ids.reshape(planned.ids.shape), planned.shape, epoch)

    def _filler(self, position: Position) -> BatchRecord | None:
        step = next(self._plan(position.epoch, position.bookmark).walk(position.step))
        return self._first_readable(self._ids_to_repeat(position, step.shape), step, position.epoch)

    def _ids_to_repeat(self, position: Position, shape: Shape | None) -> Iterator[int]:
        """Yield ids that this epoch delivers in this bucket, this rank's first.

        They come from the plans and not the catalog, since a user's sampler may hold samples out.
        """
        epoch, sharding = position.epoch, self.sharding
        samplers = (self.sampler_for(replace(sharding, rank=r)) for r in range(sharding.world_size))
        share = self._draws(1, position)[0]
        for plan in chain(
            [self._plan(epoch, position.bookmark)], (s.plan(epoch) for s in samplers)
        ):
            first = int(share * plan.steps)
            for step in chain(plan.walk(first), islice(plan.walk(0), first)):
                if step.shape == shape:
                    yield from step.ids[step.ids != PADDING].tolist()

    def _draws(self, count: int, position: Position) -> Any:
        seed, rank = self.sharding.seed, self.sharding.rank
        return uniform(np.arange(count), "fill", seed, position.epoch, rank, position.step)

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
        """Yield the plan's steps, with the fillers that the backend is to read for each."""
        for number, step in enumerate(self._plan(epoch, bookmark).walk(start), start):
            if count := self._fillers_needed(step):
                position = Position(epoch, number, bookmark)
                if self.padding == "repeat" and not isinstance(self.sampler, CustomSampler):
                    ids = self._draws(count, position) * self.workload.catalog.size
                    fillers = ids.astype(np.int64).tolist()
                else:
                    fillers = list(islice(cycle(self._ids_to_repeat(position, None)), count))
                step = step._replace(fillers=fillers)
            yield step

    def _fillers_needed(self, step: Step) -> int:
        return int(_is_empty(step.ids).sum()) if self.padding == "repeat" else 0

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
        return self._collate(ids, samples, step.shape, self.device, fillers)


def _is_empty(ids: Ids) -> Any:
    """Return whether each slot of a batch holds no sample at all."""
    return (ids.reshape(len(ids), -1) == PADDING).all(axis=1)


class CollatedBatcher(PlannedBatcher):
    """Follows a plan for a user's dataset, whose workers collate each whole batch.

    Such a batch can't be padded, so it holds only its real samples, and any fillers after them.
    """

    def check_failures(self) -> None:
        """Do nothing, since a worker raises if it finds no sample to fill a step with."""

    def fill_if_empty(self, record: BatchRecord, position: Position) -> None:
        """Do nothing, since the workers fill such a step: only they may open the user's files."""

    def _fillers_needed(self, step: Step) -> int:
        if self.padding == "short":
            return int(_is_empty(step.ids).all())
        return super()._fillers_needed(step)

    def _steps(self, epoch: int, start: int, bookmark: Any) -> Iterator[Step]:
        for step in super()._steps(epoch, start, bookmark):
            ids = step.ids.copy()
            ids[np.flatnonzero(ids == PADDING)[: len(step.fillers)]] = step.fillers
            yield step._replace(chunks=[Chunk(ids)], fillers=())

    def _unpack(self, block: Block) -> dict[int, Any]:
        return {0: block}

    def _take_batch(
        self, step: Step, window: dict[int, Any], fillers: list[tuple[int, Any]]
    ) -> BatchRecord:
        block = window.pop(0)
        record: BatchRecord = block.arrays["record"]
        record.batch = to_device(record.batch, self.device)
        record.ids = np.where(np.isin(step.ids, block.ids), step.ids, PADDING).ravel()
        real = record.ids[record.ids != PADDING]
        record.samples = record.counters["cost"] = len(real)
        record.row_ids = padded(real, len(block.ids))
        if isinstance(record.batch, MutableMapping) and "sample_id" not in record.batch:
            ids = record.row_ids if self.padding == "mask" else block.ids
            record.batch["sample_id"] = torch.tensor(ids)
        return record


@dataclass
class NativeBatcher(_SampleBatcher):
    """Takes batches in the order of a DALI reader that shards and shuffles by itself."""

    backend: NativeReader
    sharding: Sharding
    _skipped_by_epoch: Counter[int] = field(default_factory=Counter, init=False)

    @property
    def steps(self) -> int:
        return self.backend.steps

    def next_epoch(self, end: Position) -> Position:
        return Position(end.epoch + 1, 0, end.bookmark)  # the reader runs on from there

    def _records(self, epoch: int, start: int, bookmark: Any) -> Generator[BatchRecord, None, None]:
        intake = BlockIntake(self)
        self._skipped_by_epoch[epoch] = 0
        for block, next_bookmark in self.backend.batches(epoch, start, bookmark):
            intake.admit(block)
            usage.count("samples_read", len(block.ids))
            bad = np.isin(block.ids, list(block.failures))
            self._skipped_by_epoch[epoch] += int(bad.sum())
            block.ids[bad] = PADDING
            samples = [None if id_ == PADDING else sample for id_, sample in block.samples()]
            record = self._collate(block.ids, samples, None, self.device)
            record.bookmark = next_bookmark
            yield intake.charge(record)

    def read_alone(self, ids: Ids, epoch: int, step: int) -> BatchRecord | None:
        return self._read_again(ids, None, epoch)

    def _filler(self, position: Position) -> BatchRecord | None:
        sharding, (epoch, step, _) = self.sharding, position
        draws = uniform(np.arange(_FILLER_TRIES), "fill", sharding.seed, epoch, sharding.rank, step)
        ids = (draws * self.workload.catalog.size).astype(np.int64).tolist()
        return self._first_readable(ids, Step(np.full(sharding.batch_size, PADDING), []), epoch)

    def epoch_counts(self, epoch: int) -> EpochCounts:
        return EpochCounts(skipped=self._skipped_by_epoch[epoch])
