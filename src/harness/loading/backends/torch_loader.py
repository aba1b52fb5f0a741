"""`backend=torch_loader`: torch's DataLoader, with a chunk as its unit of work."""

import os
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from harness.loading.backends.config import TorchConfig
from harness.loading.backends.interface import Backend, Resources
from harness.loading.backends.shared_buffers import Receiver, Sender
from harness.loading.backends.workers import (
    prepare_worker,
    read_chunk,
    require_shared_memory,
    start_method,
)
from harness.loading.block_memory import allocating
from harness.loading.plan import Chunk
from harness.loading.workload import Block, Workload
from harness.system import usage
from harness.system.notes import Notes
from harness.system.torch_internals import stop_workers

_SMALL_BYTES = 1 << 15  # a smaller array goes through the pipe, which is cheaper than sharing it
# Blocks wait for their batches in the workers' buffers, up to these limits. Later ones are copied.
_MOST_HELD_BYTES, _MOST_HELD_BUFFERS = 256 * 10**6, 96
_MOST_RANKS = 8  # that share a node's shared memory


class TorchLoader(Backend):
    """A backend whose DataLoader takes a chunk for an index, and returns a block for an item."""

    def __init__(self, config: TorchConfig, workload: Workload, resources: Resources) -> None:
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
            pin_memory=config.pin_memory is not False and self._device.type == "cuda",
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
