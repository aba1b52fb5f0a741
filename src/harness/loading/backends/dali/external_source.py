"""The DALI backends that run the workload's Python reader, behind `external_source`.

`ExternalSource` runs the reader in DALI's worker processes. `StagedSource` adds DALI's operators
for the work that the reader leaves undone, such as decoding images.
"""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import psutil
import torch
from nvidia.dali import backend, fn

from harness.loading.backends.config import DaliConfig
from harness.loading.backends.dali.chunk_ring import ChunkRing, ReadFromRing, unpack
from harness.loading.backends.dali.internals import abandon_pipeline, stop_pipeline, worker_pids
from harness.loading.backends.dali.pipeline import (
    cause_of,
    define_pipeline,
    time_stage,
    wait_for_copies,
)
from harness.loading.backends.interface import Backend, Resources
from harness.loading.backends.workers import require_shared_memory, start_method, worker_died
from harness.loading.plan import Chunk
from harness.loading.workload import Block, DaliStage, Reader
from harness.system import usage
from harness.system.notes import Notes
from harness.system.processes import is_alive, kill
from harness.system.trace import in_trial

_OUTPUT_QUEUE = 1


class ExternalSource(Backend):
    """A backend in which DALI only runs the workers and carries their blocks.

    One pipeline serves all epochs, and never ends: with no chunk to read, it gets blank entries.
    `reason` says why DALI's own reader is not used, and goes in the result.
    """

    def __init__(
        self, config: DaliConfig, reader: Reader, resources: Resources, reason: str
    ) -> None:
        require_shared_memory(resources)
        self.notes = Notes(
            {"decoder": reader.decoder, "decoder_reason": reason, "dali_stages": "transport only"}
        )
        self._fields = reader.fields
        self._devices = {
            name: "cpu" if name in reader.host_fields else resources.device
            for name in reader.fields
        }
        in_flight = resources.workers * resources.prefetch
        # DALI reads the ring on its own schedule, so we stay further ahead than it can ever be.
        self._lead = in_flight + _OUTPUT_QUEUE + 2
        self._ring = ChunkRing(self._lead + 1)
        # For each entry whose block has yet to arrive: does the caller want that block?
        self._wanted: deque[bool] = deque()
        callback = ReadFromRing(reader, self._ring)

        def define() -> tuple[Any, ...]:
            outputs = fn.external_source(
                callback,
                num_outputs=1 + len(reader.fields),
                batch=True,
                batch_info=True,
                parallel=True,
                prefetch_queue_depth=in_flight,
                bytes_per_sample_hint=1 << 16,
            )
            return tuple(outputs)

        may_fork = not backend.IsDriverInitialized()  # CUDA does not survive a fork
        self._pipeline = define_pipeline(
            define,
            batch_size=1,
            num_threads=1,
            prefetch_queue_depth=_OUTPUT_QUEUE,
            py_num_workers=resources.workers,
            py_start_method=start_method(config.start_method, may_fork),
        )
        self._pipeline.start_py_workers()
        self._workers = list(map(psutil.Process, worker_pids(self._pipeline)))
        self._pipeline.build()

    def blocks(self, chunks: Iterator[Chunk]) -> Generator[Block, None, None]:
        self._wanted = deque([False] * len(self._wanted))  # discard what an earlier call left
        ended = False
        while True:
            while len(self._wanted) < self._lead:
                chunk = next(chunks, None)
                ended = chunk is None
                self._ring.append(chunk)
                self._wanted.append(not ended)
            if ended and not any(self._wanted):
                return
            block = self._receive()
            if self._wanted.popleft():
                yield block

    def _receive(self) -> Block:
        """Wait for the block of the oldest entry that is in flight."""
        try:
            outputs = self._pipeline.run()
        except RuntimeError as error:
            raise worker_died(cause_of(error)) from error
        with usage.stage("main_transfer"):
            block, views = unpack([np.asarray(output[0]) for output in outputs], self._fields)
            # Copy the arrays, so that DALI gets its buffers back.
            arrays = {
                name: torch.from_numpy(view.copy()).to(self._devices[name])
                for name, view in views.items()
            }
        return block._replace(arrays=block.arrays | arrays)

    def check_workers(self) -> None:
        """DALI may wait for ever for a worker that was killed while it held one of its locks."""
        for worker in self._workers:
            if not is_alive(worker):
                raise worker_died(f"DALI's worker {worker.pid} has ended")

    def close(self) -> None:
        if all(map(is_alive, self._workers)):
            stop_pipeline(self._pipeline)
        else:  # stopping it would wait for ever too, and so would its destructor
            kill(self._workers)
            abandon_pipeline(self._pipeline)
        self._ring.close()


_MOST_ITEMS = 64  # in one batch of the second pipeline
_TIMED_ITEMS = 8

_Item = dict[str, Any]


class StagedSource(Backend):
    """A backend of two pipelines: one runs the Python reader, and one the workload's `DaliStage`.

    The second works on a flat batch of items, such as all the images of several samples. They are
    apart because all outputs of a DALI pipeline have the same number of samples.
    """

    def __init__(
        self, config: DaliConfig, stage: DaliStage, resources: Resources, reason: str
    ) -> None:
        self._stage = stage
        self._resources = resources
        self._gpu = resources.device.index if config.needs_gpu else None
        self._source = ExternalSource(config, stage.reader, resources, reason)
        self._pipeline = self._build()
        self._items_to_time: list[_Item] = []
        self._samples_seen = 0
        self._items_seen = 0
        self.reads_with_dali = True
        self.notes = self._source.notes | stage.notes

    def _build(self) -> Any:
        pipeline = define_pipeline(
            self._stage.define,
            batch_size=_MOST_ITEMS,
            num_threads=self._resources.workers,
            device_id=self._gpu,
            prefetch_queue_depth=1,
        )
        pipeline.build()
        return pipeline

    def blocks(self, chunks: Iterator[Chunk]) -> Generator[Block, None, None]:
        unfinished = self._source.blocks(chunks)
        # Take several blocks at once, so that each of DALI's threads has an item.
        while blocks := list(islice(unfinished, self._resources.workers)):
            block_samples = [dict(block.samples()) for block in blocks]
            block_items = [
                {id_: self._stage.items(sample) for id_, sample in samples.items()}
                for samples in block_samples
            ]
            items = [item for by_id in block_items for item in chain(*by_id.values())]
            results = self._process(items)
            self._record_for_timing(sum(map(len, block_items)), items, results)

            unclaimed = iter(results)
            for block, samples, items_by_id in zip(blocks, block_samples, block_items, strict=True):
                finished = {}
                failures = dict(block.failures)
                for id_, sample in samples.items():
                    sample_results = list(islice(unclaimed, len(items_by_id[id_])))
                    errors = [result for result in sample_results if isinstance(result, str)]
                    if errors:
                        failures[id_] = errors[0]
                    else:
                        with usage.stage("main_collate"):
                            finished[id_] = self._stage.finish(sample, sample_results)
                wait_for_copies(self._resources.device)
                yield block.holding(finished, failures)

    def _process(self, items: Sequence[_Item]) -> list[Any]:
        """Return, for each item, the graph's outputs or a string that says why there are none."""
        if len(items) > _MOST_ITEMS:
            return self._process(items[:_MOST_ITEMS]) + self._process(items[_MOST_ITEMS:])
        if not items:
            return []
        inputs = {name: [item[name] for item in items] for name in items[0]}
        try:
            outputs = self._pipeline.run(**inputs)
        except RuntimeError as error:
            cause = cause_of(error)
            # DALI neither names a bad item nor survives it, so try the items one at a time.
            self._pipeline = self._build()
            if len(items) == 1:
                return [f"DALI can't decode one of its images: {cause}"]
            return [result for item in items for result in self._process([item])]
        # These are views of DALI's buffers: `finish` copies what it keeps.
        return [[torch.from_dlpack(output[n]) for output in outputs] for n in range(len(items))]

    def _record_for_timing(self, samples: int, items: list[_Item], results: list[Any]) -> None:
        """Keep what `stage_ms` needs: the first good items, and how many items a sample has."""
        self._samples_seen += samples
        self._items_seen += len(items)
        if in_trial() and len(self._items_to_time) < _TIMED_ITEMS:
            pairs = zip(items, results, strict=True)
            self._items_to_time += [item for item, result in pairs if not isinstance(result, str)]

    def stage_ms(self, chunks: Iterator[Chunk]) -> dict[str, float]:
        items = self._items_to_time[:_TIMED_ITEMS]
        if not items:
            return {}
        samples = len(items) * self._samples_seen / self._items_seen
        return time_stage(self._stage, items, samples, self._gpu)

    def check_workers(self) -> None:
        self._source.check_workers()

    def close(self) -> None:
        self._source.close()
