"""The batcher for streams, whose samples are known only once they are read.

A rank's pieces form fixed windows, whose samples are shuffled together. A position is a window
and an offset in it, so resuming reads that window again and nothing before it.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np

from harness.loading.backends.interface import Backend
from harness.loading.batchers.base import Batcher, BlockIntake, record_of
from harness.loading.plan import Chunk, Ids
from harness.loading.record import BatchRecord, EpochCounts
from harness.loading.resizing import earlier_shapes, resized_stream_position
from harness.loading.samplers.listed import padded
from harness.loading.samplers.pieces import PiecePlan, Window
from harness.loading.shuffle import uniform
from harness.loading.state import DAMAGED, RESIZED, Position, SavedState
from harness.loading.workload import Block, Pool, StreamWorkload
from harness.system import usage
from harness.system.errors import InputError, UnsupportedError

_Part = tuple[Ids, dict[str, Any], dict[str, Any]]  # ids, their arrays, the bookmark after them


@dataclass
class StreamBatcher(Batcher):
    """Reads one rank's pieces window by window, and cuts each window's samples into batches."""

    workload: StreamWorkload
    plan: PiecePlan
    backend: Backend
    _read_by_epoch: dict[int, int] = field(default_factory=dict, init=False)  # samples
    _spare: tuple[int, Pool | None] | None = field(default=None, init=False)  # an epoch's fillers

    @property
    def steps(self) -> int | None:
        return self.plan.steps

    def resized(self, states: Sequence[SavedState]) -> Position:
        position = resized_stream_position(states)
        if position.bookmark and self.steps is not None:
            raise UnsupportedError(
                "A stream under data.max_samples can be resized only between epochs, since its "
                "limit is dealt out by rank. Start a new epoch with set_epoch()."
            )
        return position

    def _records(self, epoch: int, start: int, bookmark: Any) -> Generator[BatchRecord, None, None]:
        sharding, steps = self.plan.sharding, self.plan.steps
        bookmark = _checked(bookmark if start else _at_start(bookmark))
        earlier = earlier_shapes(bookmark)
        drops_last = sharding.drop_last and not earlier  # a remainder is owed in full
        try:
            windows = self.plan.windows(epoch, earlier)[bookmark["window"] :]
        except (TypeError, ValueError):
            raise InputError(DAMAGED) from None
        intake, step = BlockIntake(self), start
        chunks = (Chunk(piece, None, epoch) for w in windows for piece in w.pieces[:, None])
        with closing(self.backend.blocks(chunks)) as blocks:
            parts = self._parts(map(intake.admit, blocks), windows, epoch, start, bookmark)
            for batch in self._batches(parts):
                if step == steps or (drops_last and _size(batch) < sharding.batch_size):
                    break
                bookmark, step = batch[-1][2], step + 1
                yield self._record(intake, batch, bookmark)
        if steps is not None and sharding.world_size > 1:
            for _ in range(step, steps):
                yield self._record(intake, [], bookmark)

    def empty_step(self, position: Position) -> BatchRecord:
        """Return a step with no sample, for a rank that ran out of text before the others."""
        bookmark = position.bookmark if position.step else _at_start(position.bookmark)
        return self._record(BlockIntake(self), [], bookmark)

    def _filler(self, position: Position) -> BatchRecord | None:
        if self._spare is None or self._spare[0] != position.epoch:
            self._spare = position.epoch, self._first_pool(position.epoch)
        if (pool := self._spare[1]) is None:
            return None
        sharding = self.plan.sharding
        count = 1 if self.padding == "short" else sharding.batch_size
        draws = uniform(np.arange(count), "fill", sharding.seed, sharding.rank, position.step)
        rows = (draws * len(pool.ids)).astype(np.int64)
        return self._join([(pool.ids[rows], pool.take(rows), {})])

    def _first_pool(self, epoch: int) -> Pool | None:
        """Read the first piece that has any samples: this rank's, or else any."""
        for piece in chain(self.plan.pieces(epoch), range(self.workload.catalog.size)):
            block = self._read_here(Chunk(np.array([piece]), None, epoch), self.device)
            if len((pool := self.workload.pool([block])).ids):
                return pool
        return None

    def epoch_counts(self, epoch: int) -> EpochCounts:
        sharding, quota, steps = self.plan.sharding, self.plan.quota, self.plan.steps
        samples = self._read_by_epoch.get(epoch, 0)
        if quota is not None and steps is not None:
            samples = min(samples, quota, steps * sharding.batch_size)
        return EpochCounts(
            owed=samples - samples % sharding.batch_size if sharding.drop_last else samples
        )

    def _parts(
        self,
        blocks: Iterator[Block],
        windows: Sequence[Window],
        epoch: int,
        start: int,
        bookmark: dict[str, Any],
    ) -> Iterator[_Part]:
        """Yield samples in their final order, in parts that end where a batch or a window does."""
        size, quota = self.plan.sharding.batch_size, self.plan.quota
        done, upcoming, offset = start * size, list[Block](), bookmark["offset"]
        self._read_by_epoch[epoch] = 0
        lengths = [len(window.pieces) for window in windows]
        following = zip(windows, [*lengths[1:], 0], strict=False)
        for number, (window, next_length) in enumerate(following, bookmark["window"]):
            if quota is not None and done >= quota:
                return
            upcoming += islice(blocks, len(window.pieces) - len(upcoming))
            with usage.stage("main_collate"):
                pool, upcoming = self.workload.pool(upcoming), []
                order = self.plan.sample_order(len(pool.ids), epoch, window)
            usage.count("samples_read", len(order))
            self._read_by_epoch[epoch] += len(order)
            offset = max(offset, window.offset)
            is_last = quota is not None and done + len(order) - offset >= quota
            end = offset + quota - done if quota is not None and is_last else len(order)
            while offset < end:
                rows = order[offset : min(end, offset + size - done % size)]
                offset, done = offset + len(rows), done + len(rows)
                with usage.stage("main_collate"):
                    arrays = pool.take(rows)
                yield pool.ids[rows], arrays, bookmark | {"window": number, "offset": offset}
                if not is_last:  # the next window comes in as this one goes out, so no worker idles
                    upcoming += islice(blocks, max(0, next_length * offset // end - len(upcoming)))
            offset = 0

    def _batches(self, parts: Iterator[_Part]) -> Iterator[list[_Part]]:
        batch: list[_Part] = []
        for part in parts:
            batch.append(part)
            if _size(batch) == self.plan.sharding.batch_size:
                yield batch
                batch = []
        if batch:
            yield batch

    def _record(self, intake: BlockIntake, parts: list[_Part], bookmark: Any) -> BatchRecord:
        with usage.stage("main_collate"):
            record = self._join(parts)
        record.bookmark = bookmark
        return intake.charge(record)

    def _join(self, parts: list[_Part]) -> BatchRecord:
        """Return the batch of these parts, with `padding` applied to the slots that they leave."""
        real, size = _size(parts), self.plan.sharding.batch_size
        ids = padded(np.concatenate([np.empty(0, np.int64), *(part[0] for part in parts)]), size)
        rows = max(1, real) if self.padding == "short" else size
        batch, counters = self.workload.join([part[1] for part in parts], rows, self.device)
        batch_ids = ids[:rows]
        if self.padding == "repeat" and 0 < real < size:
            order = np.arange(size) % real
            batch = {name: tensor[order.tolist()] for name, tensor in batch.items()}
            batch_ids = ids[order]
        return record_of(batch, batch_ids, counters, ids, ids[:rows])


def _size(parts: list[_Part]) -> int:
    return sum(len(part[0]) for part in parts)


def _at_start(bookmark: Any) -> dict[str, Any]:
    """Return the bookmark of a rank that has taken no step, with any resizings that it had."""
    earlier = earlier_shapes(bookmark)
    return {"window": 0, "offset": 0} | ({RESIZED: earlier} if earlier else {})


def _checked(bookmark: Any) -> dict[str, Any]:
    if not isinstance(bookmark, dict) or not all(
        isinstance(bookmark.get(key), int) and bookmark[key] >= 0 for key in ("window", "offset")
    ):
        raise InputError(DAMAGED)
    return bookmark
