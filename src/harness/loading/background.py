"""Cutting batches on a thread of their own, while the caller trains on the last one."""

import math
import queue
import time
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext, suppress
from functools import cache, partial

import torch

from harness.loading.backends.workers import is_worker_death, worker_died
from harness.loading.batch_tree import leaves_of_type
from harness.loading.record import BatchRecord
from harness.system.errors import InputError
from harness.system.gpus import explaining_gpu_faults, raise_if_gpu_fault
from harness.system.threads import StoppableThread

READY_BATCHES = 2  # one in the queue, and one cut and waiting to enter it
_POLL_S = 0.1
_CHECK_S = 1


@cache
def _loading_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream for all epochs: torch reuses freed memory only on the same stream."""
    return torch.cuda.Stream(device)


class BackgroundThread:
    """Runs a batcher a little ahead of the caller, and on a GPU in a separate CUDA stream."""

    def __init__(
        self,
        records: Generator[BatchRecord, None, None],
        device: torch.device,
        check_workers: Callable[[], None],
    ) -> None:
        self._device, self._check_workers = device, check_workers
        self._ready: queue.Queue[BatchRecord | BaseException | None] = queue.Queue(
            READY_BATCHES - 1
        )
        self._thread = StoppableThread("harness-batches", partial(self._produce, records))
        self._stopping = self._thread.stopping
        self._thread.start()

    def take(self) -> BatchRecord | None:
        """Return the next batch once it is complete on its device, or None at the end."""
        try:
            item = self._wait_for_item()
            if isinstance(item, BaseException):
                raise item
        except (RuntimeError, MemoryError) as error:
            if is_worker_death(error):
                raise worker_died(error) from error
            raise_if_gpu_fault(error)
            raise
        if item is not None and self._device.type == "cuda":
            for tensor in leaves_of_type(torch.Tensor, item.batch):
                # Made on our stream: it must not be reused under the caller.
                if tensor.is_cuda:
                    tensor.record_stream(torch.cuda.current_stream(self._device))
        return item

    def stop(self, timeout_s: float | None = None) -> None:
        """Let the batch in hand finish, and end the thread."""
        if not self._thread.is_alive():  # as at exit, when `queue` may already be torn down
            return
        self._stopping.set()
        with suppress(queue.Empty):
            self._ready.get_nowait()
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        while self._thread.is_alive() and (left_s := deadline - time.monotonic()) > 0:
            self._thread.join(min(left_s, _CHECK_S))
            if self._thread.is_alive() and timeout_s is None:
                self._check_workers()

    def _wait_for_item(self) -> BatchRecord | BaseException | None:
        while True:
            try:
                return self._ready.get(timeout=_CHECK_S)
            except queue.Empty:
                if self._stopping.is_set():
                    raise InputError(
                        "This iteration is over: the loader was stopped, or Python is exiting."
                    ) from None
                self._check_workers()

    def _produce(self, records: Generator[BatchRecord, None, None]) -> None:
        try:
            stream = None
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
                stream = _loading_stream(self._device)
            with closing(records), torch.cuda.stream(stream) if stream else nullcontext():
                for record in records:
                    if stream:
                        stream.synchronize()
                    if not self._offer(record):
                        return
            self._offer(None)
        except BaseException as error:
            self._offer(error)

    def _offer(self, item: BatchRecord | BaseException | None) -> bool:
        """Queue an item when there is room, and say whether to go on."""
        while not self._stopping.is_set():
            with suppress(queue.Full):
                self._ready.put(item, timeout=_POLL_S)
                return not self._stopping.is_set()
        return False


class InForeground:
    """Stands in for a `BackgroundThread` where reading seeds the caller's global generators."""

    def __init__(self, records: Generator[BatchRecord, None, None]) -> None:
        self._records = records

    @explaining_gpu_faults()
    def take(self) -> BatchRecord | None:
        return next(self._records, None)

    def stop(self, timeout_s: float | None = None) -> None:
        self._records.close()
