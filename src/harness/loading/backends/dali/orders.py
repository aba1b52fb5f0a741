"""Telling DALI's workers what to read.

DALI gives its callback nothing but an iteration number. A ring in shared memory maps that number
to a run, so the workers outlive an epoch and hold no plan. A spawned worker imports this module,
so it leaves torch alone.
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

_SLOT_BYTES = 1 << 24  # the file is sparse, so room costs nothing


class OrderRing:
    def __init__(self, slots: int) -> None:
        self._slots, self._written = slots, 0
        self._file = os.memfd_create("harness-orders")
        self._path = f"/proc/{os.getpid()}/fd/{self._file}"

    def append(self, run: Chunk | None) -> None:
        fields = run and (run.ids.tolist(), run.shape, run.epoch)
        order = json.dumps([self._written, fields]) + "\n"
        os.pwrite(self._file, order.encode(), self._written % self._slots * _SLOT_BYTES)
        self._written += 1

    def get(self, number: int) -> Chunk | None:
        with open(self._path, "rb") as ring:
            ring.seek(number % self._slots * _SLOT_BYTES)
            written, run = json.loads(ring.readline() or "[null, null]")
        if written != number:
            raise RuntimeError(f"DALI asked for run {number} out of turn")
        if run is None:
            return None
        ids, shape, epoch = run
        return Chunk(np.array(ids, np.int64), shape and tuple(shape), epoch)

    def close(self) -> None:
        os.close(self._file)


@dataclass(frozen=True)
class ReadOrder:
    """The callback. Its outputs, each a batch of one, are a header and then each field.

    All are flat bytes, since DALI allows no output to change its type or its number of axes.
    """

    reader: Reader
    ring: OrderRing

    def __call__(self, batch_info: Any) -> list[list[Any]]:
        prepare_worker(self.reader)  # DALI has no hook for a worker's start
        run = self.ring.get(batch_info.iteration)
        block = read_chunk(self.reader, run) if run else Block.ragged({}, {})
        plain = {name: a for name, a in block.arrays.items() if isinstance(a, np.ndarray)}
        layouts = {name: (array.dtype.str, array.shape) for name, array in plain.items()}
        rest = {name: value for name, value in block.arrays.items() if name not in plain}
        header = np.frombuffer(pickle.dumps((block._replace(arrays=rest), layouts)), np.uint8)
        arrays = [plain.get(name, np.empty(0)) for name in self.reader.fields]
        return [[array.ravel().view(np.uint8)] for array in (header, *arrays)]


def unpack(
    outputs: list[NDArray[np.uint8]], fields: tuple[str, ...]
) -> tuple[Block, dict[str, NDArray[Any]]]:
    """The block in the callback's outputs, and apart from it its arrays, as views of them."""
    block, layouts = pickle.loads(outputs[0].data)
    flat = dict(zip(fields, outputs[1:], strict=True))
    return block, {
        name: flat[name].view(dtype).reshape(shape) for name, (dtype, shape) in layouts.items()
    }
