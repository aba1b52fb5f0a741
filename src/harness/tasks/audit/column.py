"""A long list of integers that lives in a temporary file."""

import os
import tempfile
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from harness.loading.plan import Ids

_HELD = 1 << 14


@cache
def _spool(pid: int) -> Any:
    """One file for all columns, since there are several for each rank."""
    return tempfile.TemporaryFile(prefix="harness-audit-", buffering=0)


class Column:
    def __init__(self, values: ArrayLike = ()) -> None:
        self._extents: list[tuple[int, int]] = []  # offset and count
        self._held, self._length = bytearray(), 0
        self.extend(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.load(),)

    def __len__(self) -> int:
        return self._length

    def extend(self, values: ArrayLike) -> None:
        array = np.asarray(values, np.int64).ravel()
        self._length += len(array)
        for first in range(0, len(array), _HELD):
            self._held += array[first : first + _HELD].tobytes()
            if len(self._held) >= 8 * _HELD:
                spool = _spool(os.getpid())
                self._extents.append((spool.seek(0, os.SEEK_END), len(self._held) // 8))
                if spool.write(self._held) != len(self._held):
                    raise OSError("The temporary folder is full. Set TMPDIR to a larger one.")
                self._held = bytearray()

    def load(self, most: int | None = None) -> Ids:
        values = np.empty(len(self) if most is None else min(most, len(self)), np.int64)
        self._fill(values)
        return values

    def _fill(self, values: Ids) -> None:
        done, spool = 0, _spool(os.getpid())
        for offset, count in self._extents:
            if done < len(values):
                spool.seek(offset)
                done += spool.readinto(values[done : done + count]) // 8
        values[done:] = np.frombuffer(self._held, np.int64)[: len(values) - done]


def joined(columns: Iterable[Column]) -> Ids:
    own = list(columns)
    values, done = np.empty(sum(map(len, own)), np.int64), 0
    for column in own:
        column._fill(values[done : (done := done + len(column))])
    return values
