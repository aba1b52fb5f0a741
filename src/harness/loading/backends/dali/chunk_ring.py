"""How chunks get to DALI's worker processes, and how their blocks come back.

DALI tells an `external_source` callback nothing but an iteration number. A ring in shared memory
maps that number to a chunk, so the workers hold no plan and can outlive an epoch.

A spawned worker imports this module, so it must not import torch.
"""

import json
import os
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.loading.backends.workers import prepare_worker, read_chunk
from harness.loading.plan import Chunk
from harness.loading.workload import Block, Reader

_ENTRY_BYTES = 1 << 24  # the file is sparse, so room costs nothing


class ChunkRing:
    """The latest `capacity` chunks, numbered from 0, in a file in memory that workers can open.

    An entry of None asks a worker to read nothing.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._written = 0
        self._file = os.memfd_create("harness-chunks")
        self._path = f"/proc/{os.getpid()}/fd/{self._file}"

    def append(self, chunk: Chunk | None) -> None:
        fields = None if chunk is None else (chunk.ids.tolist(), chunk.shape, chunk.epoch)
        line = json.dumps([self._written, fields]) + "\n"
        os.pwrite(self._file, line.encode(), self._offset(self._written))
        self._written += 1

    def get(self, number: int) -> Chunk | None:
        """Return the entry with this number, which must have been written and not overwritten."""
        with open(self._path, "rb") as ring:
            ring.seek(self._offset(number))
            stored_number, fields = json.loads(ring.readline() or "[null, null]")
        if stored_number != number:
            raise RuntimeError(f"DALI asked for chunk {number} out of turn")
        if fields is None:
            return None
        ids, shape, epoch = fields
        return Chunk(np.array(ids, np.int64), shape and tuple(shape), epoch)

    def close(self) -> None:
        os.close(self._file)

    def _offset(self, number: int) -> int:
        return number % self._capacity * _ENTRY_BYTES


@dataclass(frozen=True)
class ReadFromRing:
    """The `external_source` callback, which reads the ring's chunk for each iteration.

    Its outputs, each a batch of one, are a header and then the array of each field. The header is
    a pickle of the rest of the block, and of those arrays' types and shapes. All are flat bytes,
    since DALI allows no output to change its type or its number of axes.
    """

    reader: Reader
    ring: ChunkRing

    def __call__(self, batch_info: Any) -> list[list[Any]]:
        prepare_worker(self.reader)  # DALI has no hook for a worker's start
        chunk = self.ring.get(batch_info.iteration)
        block = Block.ragged({}, {}) if chunk is None else read_chunk(self.reader, chunk)
        arrays = {name: a for name, a in block.arrays.items() if isinstance(a, np.ndarray)}
        objects = {name: value for name, value in block.arrays.items() if name not in arrays}
        layouts = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
        header = np.frombuffer(pickle.dumps((block._replace(arrays=objects), layouts)), np.uint8)
        fields = [arrays.get(name, np.empty(0)) for name in self.reader.fields]
        return [[output.ravel().view(np.uint8)] for output in (header, *fields)]


def unpack(
    outputs: list[NDArray[np.uint8]], fields: tuple[str, ...]
) -> tuple[Block, dict[str, NDArray[Any]]]:
    """Decode the callback's outputs into a block without its arrays, and views of those arrays."""
    block, layouts = pickle.loads(outputs[0].data)
    flat = dict(zip(fields, outputs[1:], strict=True))
    return block, {
        name: flat[name].view(dtype).reshape(shape) for name, (dtype, shape) in layouts.items()
    }
