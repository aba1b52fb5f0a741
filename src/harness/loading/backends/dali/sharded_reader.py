"""`sampler=native`: DALI's own reader, with its own sharding and shuffling."""

import base64
from collections.abc import Generator, Iterator
from typing import Any, Protocol

from harness.loading.backends.config import DaliConfig
from harness.loading.backends.dali.pipeline import (
    MiscountError,
    build_reader,
    cause_of,
    tensors_of,
    time_graphs,
)
from harness.loading.backends.interface import NativeReader, Resources
from harness.loading.plan import PADDING, Chunk, Sharding
from harness.loading.workload import Block, DaliGraph, Workload
from harness.system.errors import InputError, UnsupportedError
from harness.system.trace import trace_reading

_REMEDY = "Use sampler=chunked, which names a bad file and can skip it."


class OrderSettings(Protocol):
    """The settings of `sampler=native` that DALI's reader takes."""

    shuffle: bool
    stick_to_shard: bool


class ShardedReader(NativeReader):
    """A backend that reads one shard in each epoch, in the order that DALI chooses.

    One pipeline lasts for as long as epochs follow one another, as in DALI's own iterators. A
    bookmark holds DALI's checkpoint, and the epoch for which that pipeline was built. The
    checkpoint names the graph's operators, so stored states fit only the same graph.
    """

    def __init__(
        self,
        order: OrderSettings,
        config: DaliConfig,
        workload: Workload,
        resources: Resources,
        sharding: Sharding,
    ) -> None:
        graphs = workload.dali_graphs(config.device, sharded=True)
        if isinstance(graphs, str):
            raise UnsupportedError(
                f"sampler=native needs DALI's own reader, but {graphs}. Use sampler=chunked."
            )
        self.notes, self.reader_name = graphs.notes, graphs.reader_name
        self.reads_with_dali, self.uses_nvdec = True, graphs.uses_nvdec
        self._graphs = graphs
        self._order = order
        self._resources = resources
        self._sharding = sharding
        self._gpu = resources.device.index if config.needs_gpu else None
        self._samples = self._graph(epoch=0).samples
        self.steps = sharding.steps(self._samples)
        if self._samples < sharding.world_size or not self.steps:
            raise UnsupportedError(
                f"DALI can't shard {self._samples} samples into batches for {sharding.world_size} "
                "ranks. Use sampler=chunked and drop_last=false."
            )
        self._pipeline: Any = None
        self._first_epoch = 0  # the epoch for which the pipeline was built
        self._position: tuple[int, int] | None = None  # its next epoch and step, if we know them
        self._build(first_epoch=0)

    def batches(
        self, epoch: int, start: int, bookmark: Any
    ) -> Generator[tuple[Block, Any], None, None]:
        try:
            if bookmark is None:
                if not self._is_at(epoch, 0, first_epoch=epoch):
                    self._build(epoch)
            elif not self._is_at(epoch, start, bookmark["first_epoch"]):
                self._build(bookmark["first_epoch"], base64.b64decode(bookmark["checkpoint"]))
            yield from self._read(epoch, start)
        except RuntimeError as error:
            raise InputError(f"DALI's reader failed: {cause_of(error)}. {_REMEDY}") from error

    def _is_at(self, epoch: int, step: int, first_epoch: int) -> bool:
        """Say whether the pipeline was built for `first_epoch`, and will give this step next."""
        return self._position == (epoch, step) and self._first_epoch == first_epoch

    def _build(self, first_epoch: int, checkpoint: bytes | None = None) -> None:
        """Replace the pipeline with one that starts at `first_epoch`, or at a checkpoint."""
        self._pipeline = None  # frees the old one's memory first
        self._position = None
        trace_reading("every file of data.path")  # so that a long build is not taken for a stall
        try:
            self._pipeline = build_reader(
                self._graph(first_epoch),
                self._gpu,
                batch_size=self._sharding.batch_size,
                num_threads=max(self._resources.workers, self._graphs.least_threads or 1),
                prefetch_queue_depth=self._resources.prefetch,
                enable_checkpointing=True,
                checkpoint=checkpoint,
            )
        except MiscountError as error:
            raise InputError(f"DALI passed over some data: {error}. {_REMEDY}") from None
        finally:
            trace_reading("")
        self._first_epoch = first_epoch
        if not checkpoint:
            self._position = first_epoch, 0

    def _graph(self, epoch: int) -> DaliGraph:
        return self._graphs.sharded(
            {
                "shard_id": self._shard(epoch),
                "num_shards": self._sharding.world_size,
                "random_shuffle": self._order.shuffle,
                "stick_to_shard": self._order.stick_to_shard,
                "pad_last_batch": True,
                "seed": self._sharding.seed + epoch,
            }
        )

    def _shard(self, epoch: int) -> int:
        """Return the shard that this rank reads. DALI moves on by one in each epoch, or sticks."""
        moves = 0 if self._order.stick_to_shard else epoch
        return (self._sharding.rank + moves) % self._sharding.world_size

    def _read(self, epoch: int, start: int) -> Generator[tuple[Block, Any], None, None]:
        size, shards = self._sharding.batch_size, self._sharding.world_size
        shard = self._shard(epoch)
        shard_samples = self._samples * (shard + 1) // shards - self._samples * shard // shards
        padded_steps = -(-self._samples // self._sharding.slots)
        for step in range(start, self.steps):
            outputs = tensors_of(self._pipeline.run(), self._resources.device, self._graphs.ragged)
            block = self._graphs.block(outputs)
            # DALI pads a shard by repeating its last sample.
            block.ids[max(0, shard_samples - step * size) :] = PADDING
            self._position = epoch, step + 1
            if step + 1 == self.steps:
                # DALI's epoch still has the short batch that drop_last leaves out.
                for _ in range(padded_steps - self.steps):
                    self._pipeline.run()
                self._position = epoch + 1, 0
            checkpoint = base64.b64encode(self._pipeline.checkpoint()).decode()
            yield block, {"first_epoch": self._first_epoch, "checkpoint": checkpoint}

    def stage_ms(self, chunks: Iterator[Chunk]) -> dict[str, float]:
        return time_graphs(self._graphs, chunks, self._gpu)

    def close(self) -> None:
        self._pipeline = None
