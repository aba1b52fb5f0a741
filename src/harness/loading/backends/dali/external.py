"""The workload's Python read path, run by DALI's worker processes behind `external_source`."""

from collections import deque
from collections.abc import Generator, Iterator

import numpy as np
import torch
from nvidia.dali import backend, fn

from harness.loading.backends.config import DaliConfig
from harness.loading.backends.dali.orders import OrderRing, ReadOrder, unpack
from harness.loading.backends.dali.pipeline import cause_of, define_pipeline
from harness.loading.backends.interface import Backend, Resources
from harness.loading.backends.workers import require_shared_memory, start_method, worker_died
from harness.loading.plan import Chunk
from harness.loading.workload import Block, Reader
from harness.system import usage
from harness.system.notes import Notes

_OUTPUT_QUEUE = 1


class ExternalSource(Backend):
    """One pipeline for all epochs. It never ends: with no run to read, it gets blank orders."""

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
        # DALI asks for orders on its own schedule, so we write each well before it can.
        self._lead = in_flight + _OUTPUT_QUEUE + 2
        self._ring = OrderRing(self._lead + 1)
        self._unread: deque[bool] = deque()  # for each order not yet received: is it live?
        source = ReadOrder(reader, self._ring)
        self._pipeline = define_pipeline(
            lambda: tuple(
                fn.external_source(
                    source,
                    num_outputs=1 + len(self._fields),
                    batch=True,
                    batch_info=True,
                    parallel=True,
                    prefetch_queue_depth=in_flight,
                    bytes_per_sample_hint=1 << 16,
                )
            ),
            batch_size=1,
            num_threads=1,
            prefetch_queue_depth=_OUTPUT_QUEUE,
            py_num_workers=resources.workers,
            py_start_method=start_method(config.start_method, not backend.IsDriverInitialized()),
        )
        self._pipeline.start_py_workers()
        self._pipeline.build()

    def blocks(self, runs: Iterator[Chunk]) -> Generator[Block, None, None]:
        self._unread = deque([False] * len(self._unread))  # what an earlier call left
        ended = False
        while True:
            while len(self._unread) < self._lead:
                run = next(runs, None)
                ended = run is None
                self._ring.append(run)
                self._unread.append(run is not None)
            if ended and not any(self._unread):
                return
            block = self._receive()
            if self._unread.popleft():
                yield block

    def _receive(self) -> Block:
        try:
            outputs = self._pipeline.run()
        except RuntimeError as error:
            raise worker_died(cause_of(error)) from error
        with usage.stage("main_transfer"):
            block, views = unpack([np.asarray(output[0]) for output in outputs], self._fields)
            # Copied, so that DALI gets its buffers back.
            arrays = {k: torch.from_numpy(v.copy()).to(self._devices[k]) for k, v in views.items()}
        return block._replace(arrays=block.arrays | arrays)

    def close(self) -> None:
        # DALI has no public way to stop its workers short of garbage collection.
        self._pipeline._py_pool.close()
        self._pipeline._shutdown()
        self._ring.close()
