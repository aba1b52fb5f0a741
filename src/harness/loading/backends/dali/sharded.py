"""DALI's own sharding and shuffling: `sampler=native`."""

import base64
from collections.abc import Generator, Iterator
from typing import Any

from harness.loading.backends.config import DaliConfig
from harness.loading.backends.dali.pipeline import (
    MiscountError,
    build_reader,
    cause_of,
    next_tensors,
)
from harness.loading.backends.dali.stage_times import time_graphs
from harness.loading.backends.interface import NativeReader, Resources
from harness.loading.plan import PADDING, Chunk, Sharding
from harness.loading.samplers.config import NativeConfig
from harness.loading.workload import Block, DaliGraph, Workload
from harness.system.errors import InputError, UnsupportedError

_REMEDY = "Use sampler=chunked, which names a bad file and can skip it."


class ShardedReader(NativeReader):
    """One pipeline for as long as epochs follow one another, as in DALI's own iterators."""

    def __init__(
        self,
        order: NativeConfig,
        config: DaliConfig,
        workload: Workload,
        resources: Resources,
        share: Sharding,
    ) -> None:
        graphs = workload.dali_graphs(config.device, sharded=True)
        if isinstance(graphs, str):
            raise UnsupportedError(
                f"sampler=native needs DALI's own reader, but {graphs}. Use sampler=chunked."
            )
        self.notes = graphs.notes
        self._graphs, self._resources, self._share = graphs, resources, share
        self._gpu = resources.device.index if config.needs_gpu else None
        self._shuffle, self._stick = order.shuffle, order.stick_to_shard
        self._samples = self.graph(epoch=0).samples
        self.steps = share.steps(self._samples)
        if self._samples < share.world_size or not self.steps:
            raise UnsupportedError(
                f"DALI can't shard {self._samples} samples into batches for {share.world_size} "
                "ranks. Use sampler=chunked and drop_last=false."
            )
        self._build(first_epoch=0)

    def graph(self, epoch: int) -> DaliGraph:
        return self._graphs.sharded(
            {
                "shard_id": self._shard(epoch),
                "num_shards": self._share.world_size,
                "random_shuffle": self._shuffle,
                "stick_to_shard": self._stick,
                "pad_last_batch": True,
                "seed": self._share.seed + epoch,
            }
        )

    def _shard(self, epoch: int) -> int:
        return (self._share.rank + (0 if self._stick else epoch)) % self._share.world_size

    def _build(self, first_epoch: int, checkpoint: bytes | None = None) -> None:
        self._pipeline, self._next = None, None
        try:
            self._pipeline = build_reader(
                self.graph(first_epoch),
                self._gpu,
                batch_size=self._share.batch_size,
                num_threads=max(self._resources.workers, self._graphs.least_threads or 1),
                prefetch_queue_depth=self._resources.prefetch,
                enable_checkpointing=True,
                checkpoint=checkpoint,
            )
        except MiscountError as error:
            raise InputError(f"DALI passed over some data: {error}. {_REMEDY}") from None
        self._first_epoch = first_epoch
        self._next = None if checkpoint else (first_epoch, 0)

    def batches(
        self, epoch: int, start: int, bookmark: Any
    ) -> Generator[tuple[Block, Any], None, None]:
        try:
            if bookmark is not None and not self._is_at(epoch, start, bookmark):
                self._build(bookmark["first_epoch"], base64.b64decode(bookmark["checkpoint"]))
            elif bookmark is None and (self._next, self._first_epoch) != ((epoch, 0), epoch):
                self._build(epoch)
            yield from self._read(epoch, start)
        except RuntimeError as error:
            raise InputError(f"DALI's reader failed: {cause_of(error)}. {_REMEDY}") from error

    def _is_at(self, epoch: int, step: int, bookmark: Any) -> bool:
        return self._next == (epoch, step) and self._first_epoch == bookmark["first_epoch"]

    def _read(self, epoch: int, start: int) -> Generator[tuple[Block, Any], None, None]:
        assert self._pipeline is not None
        size, shards, shard = self._share.batch_size, self._share.world_size, self._shard(epoch)
        real = self._samples * (shard + 1) // shards - self._samples * shard // shards
        padded_steps = -(-self._samples // (size * shards))
        for step in range(start, self.steps):
            block = self._graphs.block(
                next_tensors(self._pipeline, self._resources.device, self._graphs.ragged)
            )
            block.ids[max(0, real - step * size) :] = PADDING  # DALI repeats the last sample
            self._next = (epoch, step + 1)
            if step + 1 == self.steps:
                for _ in range(padded_steps - self.steps):  # under drop_last
                    self._pipeline.run()
                self._next = (epoch + 1, 0)
            checkpoint = base64.b64encode(self._pipeline.checkpoint()).decode()
            yield block, {"first_epoch": self._first_epoch, "checkpoint": checkpoint}

    def stage_ms(self, runs: Iterator[Chunk]) -> dict[str, float]:
        return time_graphs(self._graphs, (run.ids for run in runs), self._gpu)

    def close(self) -> None:
        self._pipeline = None
