"""The workload's Python reader, run by DALI's worker processes behind `external_source`."""

from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import psutil
import torch
from nvidia.dali import backend, fn

from harness.loading.backends.config import DaliConfig
from harness.loading.backends.dali.chunk_ring import ChunkRing, ReadFromRing, unpack
from harness.loading.backends.dali.internals import abandon_pipeline, stop_pipeline, worker_pids
from harness.loading.backends.dali.pipeline import cause_of, define_pipeline
from harness.loading.backends.interface import Backend, Resources
from harness.loading.backends.workers import require_shared_memory, start_method, worker_died
from harness.loading.plan import Chunk
from harness.loading.workload import Block, Reader
from harness.system import usage
from harness.system.notes import Notes
from harness.system.processes import is_alive, kill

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
