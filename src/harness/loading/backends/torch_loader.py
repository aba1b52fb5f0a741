"""`backend=torch_loader`: torch's DataLoader, with a chunk as its unit of work.

Arrays leave the workers through reusable shared-memory buffers. Fresh shared memory for each chunk
would cost a page fault for every 4 kB on both sides, and sending its file descriptor takes longer
than reading a raw clip. So a buffer is sent once. Its first byte says whether it is in use: the
worker sets that, and the receiver clears it when the last tensor that shows the buffer is gone.
"""

import os
import uuid
import weakref
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, get_worker_info

from harness.loading.backends.config import TorchConfig
from harness.loading.backends.interface import Backend, Resources
from harness.loading.backends.workers import (
    prepare_worker,
    read_chunk,
    require_shared_memory,
    start_method,
)
from harness.loading.plan import Chunk
from harness.loading.workload import Block, Workload, allocating
from harness.system import usage
from harness.system.errors import UnsupportedError
from harness.system.notes import Notes
from harness.system.torch_internals import stop_workers

_HEADER_BYTES = 64  # keeps the array aligned

_Key = tuple[int, int]  # a worker's number, and the number of one of its buffers
_receivers: "weakref.WeakValueDictionary[str, Receiver]" = weakref.WeakValueDictionary()


class Receiver:
    """The loader's side, which keeps the workers' buffers mapped."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self.buffers: dict[_Key, torch.Tensor] = {}
        self.in_use: dict[_Key, int] = {}  # the bytes of each buffer that a tensor shows
        _receivers[self.name] = self


@dataclass
class _Buffer:
    number: int
    tensor: torch.Tensor
    bytes: NDArray[np.uint8]  # the same memory
    was_sent: bool = False


@dataclass
class _Message:
    """Becomes a tensor in the loader's process when it is unpickled there."""

    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self.arguments


class Sender:
    """A worker's side. For each chunk, call `lend` at most once, and then `send`."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver.name
        self._buffers: list[_Buffer] = []
        self._lent: _Buffer | None = None

    def lend(self, size: int) -> NDArray[np.uint8]:
        """Return memory to decode into. An array that starts there is sent without a copy."""
        self._lent = self._take(size)
        return self._lent.bytes[_HEADER_BYTES:][:size]

    def send(self, arrays: dict[str, NDArray[Any]], worker: int) -> dict[str, _Message]:
        messages = {}
        for name, array in arrays.items():
            buffer = self._lent
            start = buffer and buffer.bytes.ctypes.data + _HEADER_BYTES
            if buffer and array.ctypes.data == start and array.flags.c_contiguous:
                self._lent = None
            else:
                buffer = self._take(array.nbytes)
                np.ndarray(array.shape, array.dtype, buffer.bytes, _HEADER_BYTES)[...] = array
            new = None if buffer.was_sent else buffer.tensor
            key, buffer.was_sent = (worker, buffer.number), True
            messages[name] = _Message((self._receiver, key, new, array.shape, array.dtype.str))
        if self._lent:
            self._lent.bytes[0], self._lent = 0, None
        return messages

    def _take(self, size: int) -> _Buffer:
        """Return the smallest free buffer that is large enough, or else a new one."""
        size += _HEADER_BYTES
        free = sorted((b for b in self._buffers if not b.bytes[0]), key=lambda b: len(b.bytes))
        buffer = next((buffer for buffer in free if len(buffer.bytes) >= size), None)
        if buffer is None:
            tensor = torch.empty(size, dtype=torch.uint8).share_memory_()
            number = free[-1].number if free else len(self._buffers)  # it replaces a smaller one
            buffer = _Buffer(number, tensor, tensor.numpy())
            self._buffers[number : number + 1] = [buffer]
        buffer.bytes[0] = 1
        return buffer


def _receive(
    name: str, key: _Key, new: torch.Tensor | None, shape: tuple[int, ...], dtype: str
) -> torch.Tensor | None:
    receiver = _receivers.get(name)
    if receiver is None:  # the loader is gone, and nobody will look
        return None
    if new is not None:
        receiver.buffers[key] = new
    memory = receiver.buffers[key].numpy()
    array: NDArray[Any] = np.ndarray(shape, dtype, memory, _HEADER_BYTES)
    receiver.in_use[key] = array.nbytes
    # The tensor's storage holds `array`, so this waits for every view of the tensor too.
    weakref.finalize(array, _release, receiver.in_use, key, memory, os.getpid())
    return torch.from_numpy(array)


def _release(in_use: dict[_Key, int], key: _Key, memory: NDArray[np.uint8], pid: int) -> None:
    if os.getpid() == pid:  # a forked process drops only its own copy of the tensor
        in_use.pop(key, None)
        memory[0] = 0


_SMALL_BYTES = 1 << 15  # a smaller array goes through the pipe, which is cheaper than sharing it
# Blocks wait for their batches in the workers' buffers, up to these limits. Later ones are copied.
_MOST_HELD_BYTES, _MOST_HELD_BUFFERS = 256 * 10**6, 96
_MOST_RANKS = 8  # that share a node's shared memory


class TorchLoader(Backend):
    """A backend whose DataLoader takes a chunk for an index, and returns a block for an item."""

    def __init__(self, config: TorchConfig, workload: Workload, resources: Resources) -> None:
        if config.in_order is False:
            raise UnsupportedError(
                "backend.in_order=false is for a DataLoader of your own. The built-in loader "
                "always keeps its order, so raise backend.prefetch to hide slow samples."
            )
        spare_bytes = require_shared_memory(resources)
        self.notes = Notes({"decoder": workload.decoder})
        self._device = resources.device
        self._host_fields = workload.host_fields
        self._sampler = _ChunkSampler()
        self._receiver = Receiver()
        self._most_held_bytes = min(_MOST_HELD_BYTES, spare_bytes // _MOST_RANKS)
        worker_options: dict[str, Any] = {
            "prefetch_factor": resources.prefetch,
            "persistent_workers": True,  # so that they can be started before their chunks are known
            "worker_init_fn": partial(prepare_worker, workload, config.threads),
            "multiprocessing_context": start_method(config.start_method),
        }
        self._new_loader = partial(
            _QuietLoader,
            _ChunkDataset(workload, Sender(self._receiver)),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            num_workers=resources.workers,
            pin_memory=config.pin_memory is not False and self._device.type != "cpu",
            generator=torch.Generator(),  # or each epoch would draw from the model's generator
            **(worker_options if resources.workers else {}),
        )
        self._is_persistent = config.persistent
        self._running: tuple[DataLoader[Block], Any] | None = None  # a loader and its iterator
        if config.persistent:
            self.start_workers()

    def start_workers(self) -> None:
        if self._running is None:
            self._sampler.chunks = iter(())
            loader = self._new_loader()
            # The pin thread takes the current GPU, and would otherwise hold memory on GPU 0.
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
                self._running = loader, iter(loader)

    def blocks(self, chunks: Iterator[Chunk]) -> Generator[Block, None, None]:
        self.start_workers()
        assert self._running is not None
        self._sampler.chunks = chunks
        try:
            for block in self._running[0]:
                with usage.stage("main_transfer"):
                    arrays = {name: self._deliver(name, a) for name, a in block.arrays.items()}
                block = block._replace(arrays=arrays)  # lets go of a buffer that was copied
                yield block
        finally:
            if not self._is_persistent:
                self.close()

    def _deliver(self, name: str, array: Any) -> Any:
        """Return an array as a tensor, on the device unless it stays on the CPU."""
        stays = self._device.type == "cpu" or name in self._host_fields
        if isinstance(array, np.ndarray):
            array = torch.from_numpy(array)
        elif isinstance(array, torch.Tensor) and stays and self._holds_too_much():
            # NumPy asks for huge pages, which makes its copy several times cheaper than torch's.
            array = torch.from_numpy(array.numpy().copy())
        if isinstance(array, torch.Tensor) and not stays:
            return array.to(self._device, non_blocking=True)
        return array

    def _holds_too_much(self) -> bool:
        """Say whether a long shuffle window has begun to fill the shared memory."""
        sizes = list(self._receiver.in_use.values())
        return len(sizes) > _MOST_HELD_BUFFERS or sum(sizes) > self._most_held_bytes

    def close(self) -> None:
        if self._running:
            stop_workers(self._running[1])
        self._running = None
        self._receiver.buffers.clear()


class _QuietLoader(DataLoader[Block]):
    """A DataLoader that doesn't warn of more workers than cores. Slow storage can call for that."""

    def check_worker_number_rationality(self) -> None:
        pass


class _ChunkSampler:
    """A torch sampler whose chunks can be replaced while the workers live on."""

    def __init__(self) -> None:
        self.chunks: Iterator[Chunk] = iter(())

    def __iter__(self) -> Iterator[Chunk]:
        return self.chunks


def _unchanged(block: Any) -> Any:
    return block


class _ChunkDataset(Dataset[Block]):
    def __init__(self, workload: Workload, sender: Sender) -> None:
        self._workload, self._sender = workload, sender
        self._loaders_pid = os.getpid()

    def __getitem__(self, chunk: Chunk) -> Block:
        worker = get_worker_info()
        if worker is None or os.getpid() == self._loaders_pid:
            return read_chunk(self._workload, chunk)
        with allocating(self._sender.lend):
            block = read_chunk(self._workload, chunk)
        arrays = {name: a for name, a in block.arrays.items() if isinstance(a, np.ndarray)}
        large = {name: array for name, array in arrays.items() if array.nbytes >= _SMALL_BYTES}
        # The queue pickles later, on its own thread, when a lent buffer may be in use again.
        small = {name: array.copy() for name, array in arrays.items() if name not in large}
        return block._replace(arrays=block.arrays | small | self._sender.send(large, worker.id))
