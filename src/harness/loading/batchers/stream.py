"""Cutting a stream's pieces into batches.

A rank's pieces form fixed windows, whose samples are shuffled together. A position is a window
and an offset in it, so resuming reads that window again and nothing before it.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from harness.loading.backends.interface import Backend
from harness.loading.batchers.base import Batcher, Delivery, Intake
from harness.loading.batchers.sampled import with_ids
from harness.loading.plan import Chunk, Ids
from harness.loading.samplers.listed import padded
from harness.loading.samplers.pieces import PiecePlan
from harness.loading.workload import Block, StreamWorkload
from harness.system import usage
from harness.system.errors import InputError

_Part = tuple[Ids, dict[str, Any], dict[str, int]]  # ids, their arrays, the bookmark after them


@dataclass
class StreamBatcher(Batcher):
    workload: StreamWorkload
    plan: PiecePlan
    backend: Backend
    found: dict[int, int] = field(default_factory=dict)  # the samples read so far, by epoch

    @property
    def steps(self) -> int | None:
        return self.plan.steps

    def deliveries(self, epoch: int, start: int, bookmark: Any) -> Generator[Delivery, None, None]:
        sharding, steps = self.plan.sharding, self.plan.steps
        bookmark = _checked(bookmark) if start else {"window": 0, "offset": 0}
        pieces = self.plan.pieces(epoch)[bookmark["window"] * self.plan.window :]
        intake, step = Intake(self), start
        chunks = (Chunk(pieces[at : at + 1], None, epoch) for at in range(len(pieces)))
        with closing(self.backend.blocks(chunks)) as blocks:
            parts = self._parts(map(intake.admit, blocks), epoch, start, **bookmark)
            for batch in self._batches(parts):
                if step == steps or (sharding.drop_last and _size(batch) < sharding.batch_size):
                    break
                bookmark, step = batch[-1][2], step + 1
                yield self._deliver(intake, batch, bookmark)
        if steps is not None and sharding.world_size > 1:
            for _ in range(step, steps):
                yield self._deliver(intake, [], bookmark)

    def padding(self, bookmark: Any) -> Delivery:
        """For a rank that has run dry while others have not."""
        start = {"window": 0, "offset": 0}
        return self._deliver(Intake(self), [], bookmark or start)

    def owed(self, epoch: int) -> int:
        """The samples that this rank should have delivered in an epoch that it read whole."""
        sharding, quota, steps = self.plan.sharding, self.plan.quota, self.plan.steps
        samples = self.found.get(epoch, 0)
        if quota is not None and steps is not None:
            samples = min(samples, quota, steps * sharding.batch_size)
        return samples - samples % sharding.batch_size if sharding.drop_last else samples

    def _parts(
        self, blocks: Iterator[Block], epoch: int, start: int, window: int, offset: int
    ) -> Iterator[_Part]:
        """Samples in their final order, in parts that end where a batch or a window does."""
        size, length, quota = self.plan.sharding.batch_size, self.plan.window, self.plan.quota
        done, upcoming = start * size, list[Block]()
        self.found[epoch] = 0
        while quota is None or done < quota:
            upcoming += islice(blocks, length - len(upcoming))
            if not upcoming:
                return
            with usage.stage("main_collate"):
                pool, upcoming = self.workload.pool(upcoming), []
                order = self.plan.sample_order(len(pool.ids), epoch, window)
            usage.count("samples_read", len(order))
            self.found[epoch] += len(order)
            is_last = quota is not None and done + len(order) - offset >= quota
            end = offset + quota - done if quota is not None and is_last else len(order)
            while offset < end:
                rows = order[offset : min(end, offset + size - done % size)]
                offset, done = offset + len(rows), done + len(rows)
                with usage.stage("main_collate"):
                    arrays = pool.take(rows)
                yield pool.ids[rows], arrays, {"window": window, "offset": offset}
                if not is_last:  # the next window comes in as this one goes out, so no worker idles
                    upcoming += islice(blocks, max(0, length * offset // end - len(upcoming)))
            window, offset = window + 1, 0

    def _batches(self, parts: Iterator[_Part]) -> Iterator[list[_Part]]:
        batch: list[_Part] = []
        for part in parts:
            batch.append(part)
            if _size(batch) == self.plan.sharding.batch_size:
                yield batch
                batch = []
        if batch:
            yield batch

    def _deliver(self, intake: Intake, parts: list[_Part], bookmark: Any) -> Delivery:
        size = self.plan.sharding.batch_size
        with usage.stage("main_collate"):
            ids = padded(np.concatenate([np.empty(0, np.int64), *(p[0] for p in parts)]), size)
            batch, counters = self.workload.join([part[1] for part in parts], size, self.device)
        return intake.deliver(with_ids(batch, ids), ids, counters, bookmark)


def _size(parts: list[_Part]) -> int:
    return sum(len(part[0]) for part in parts)


def _checked(bookmark: Any) -> dict[str, int]:
    keys = ("window", "offset")
    if not isinstance(bookmark, dict) or not all(
        isinstance(bookmark.get(key), int) and bookmark[key] >= 0 for key in keys
    ):
        raise InputError("This loader state is damaged. Pass what state_dict() returned.")
    return {key: bookmark[key] for key in keys}
