"""`backend=torch_loader`: torch's DataLoader, with a chunk as its unit of work."""

from collections import deque
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from harness.loading.backends.config import TorchConfig
from harness.loading.backends.interface import Backend, Resources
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


class TorchLoader(Backend):
    """A backend whose DataLoader takes a chunk for an index, and returns a block for an item."""

    def __init__(self, config: TorchConfig, workload: Workload, resources: Resources) -> None:
        require_shared_memory(resources)
        self.notes = Notes({"decoder": workload.decoder})
        self._device = resources.device
        self._host_fields = workload.host_fields
        self._sampler = _ChunkSampler()
        worker_buffers = (resources.prefetch + 1) * len(workload.fields)
        # While we hold a worker's buffer, torch need not map it again.
        self._mapped: deque[torch.Tensor] = deque(maxlen=resources.workers * worker_buffers)
        worker_options: dict[str, Any] = {
            "prefetch_factor": resources.prefetch,
            "persistent_workers": config.persistent,
            "worker_init_fn": partial(prepare_worker, workload, config.threads),
            "multiprocessing_context": start_method(config.start_method),
        }
        self._loader = _QuietLoader(
            _ChunkDataset(workload, resources.prefetch + 1 if resources.workers else 0),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            num_workers=resources.workers,
            pin_memory=config.pin_memory and self._device.type == "cuda",
            generator=torch.Generator(),  # or each epoch would draw from the model's generator
            **(worker_options if resources.workers else {}),
        )
        # This starts the workers from the caller's thread, with nothing to do yet.
        self._persistent_iterator = iter(self._loader) if config.persistent else None

    def blocks(self, chunks: Iterator[Chunk]) -> Generator[Block, None, None]:
        self._sampler.chunks = chunks
        for block in self._loader:
            with usage.stage("main_transfer"):
                arrays = {name: self._copy_out(name, array) for name, array in block.arrays.items()}
            yield block._replace(arrays=arrays)

    def _copy_out(self, name: str, array: Any) -> Any:
        """Copy an array out of a worker's buffer, to the device unless it stays on the CPU.

        The worker will reuse its buffer long before the block has left the shuffle window.
        """
        if isinstance(array, np.ndarray):
            array = torch.from_numpy(array)
        if not isinstance(array, torch.Tensor):
            return array
        if self._device.type != "cpu" and name not in self._host_fields:
            return array.to(self._device, non_blocking=True)
        if not array.is_shared():
            return array
        self._mapped.append(array)
        # NumPy asks for huge pages, which makes its copy several times cheaper than torch's.
        return torch.from_numpy(array.numpy().copy())

    def close(self) -> None:
        stop_workers(self._persistent_iterator)
        self._mapped.clear()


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
    """Reads chunks into shared buffers, which it uses in rotation.

    Fresh shared memory for each chunk would cost a page fault for every 4 kB, on both sides. A
    worker is never more than `prefetch` chunks ahead of the one being copied out, so one more
    buffer than that, for each field, is enough. With no `buffers`, nothing is shared.
    """

    def __init__(self, workload: Workload, buffers: int) -> None:
        self._workload, self._count = workload, buffers
        self._buffers: dict[str | None, deque[torch.Tensor | None]] = {}

    def __getitem__(self, chunk: Chunk) -> Block:
        lent: list[torch.Tensor] = []  # to the reader, which then needs no copy

        def lend(size: int) -> NDArray[np.uint8]:
            lent.append(self._next_buffer(None, size))
            return lent[0].numpy()

        with allocating(lend if self._count else None):
            block = read_chunk(self._workload, chunk)
        arrays = dict(block.arrays)
        for name, array in block.arrays.items():
            if not isinstance(array, np.ndarray) or not self._count or array.nbytes < _SMALL_BYTES:
                continue
            tensor = torch.from_numpy(array)
            is_lent = lent and tensor.is_contiguous() and tensor.data_ptr() == lent[0].data_ptr()
            buffer = lent[0][: array.nbytes] if is_lent else self._next_buffer(name, array.nbytes)
            arrays[name] = buffer.view(tensor.dtype).view(array.shape)
            if not is_lent:
                arrays[name].copy_(tensor)
        return block._replace(arrays=arrays)

    def _next_buffer(self, field: str | None, size: int) -> torch.Tensor:
        buffers = self._buffers.setdefault(field, deque([None] * self._count))
        buffer = buffers.popleft()
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.uint8).share_memory_()
        buffers.append(buffer)
        return buffer[:size]
