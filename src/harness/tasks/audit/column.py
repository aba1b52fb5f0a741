"""A long list of integers that lives in a temporary file, so that an audit needs little memory."""

import os
import tempfile
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from harness.loading.plan import Ids

_BUFFERED_VALUES = 1 << 14
_VALUE_BYTES = 8


@cache
def _temporary_file(pid: int) -> Any:
    """Return the file that all of a process's columns share: each rank's log has several."""
    return tempfile.TemporaryFile(prefix="harness-audit-", buffering=0)


class Column:
    """An append-only list of int64 values, of which only the latest are in memory."""

    def __init__(self, values: ArrayLike = ()) -> None:
        self._extents: list[tuple[int, int]] = []  # each one's offset in the file, and its values
        self._buffer = bytearray()
        self._length = 0
        self.extend(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.load(),)

    def __len__(self) -> int:
        return self._length

    def extend(self, values: ArrayLike) -> None:
        array = np.asarray(values, np.int64).ravel()
        self._length += len(array)
        for first in range(0, len(array), _BUFFERED_VALUES):
            self._buffer += array[first : first + _BUFFERED_VALUES].tobytes()
            if len(self._buffer) >= _VALUE_BYTES * _BUFFERED_VALUES:
                self._flush()

    def load(self, limit: int | None = None) -> Ids:
        """Return the first `limit` values, or all of them, as a new array."""
        values = np.empty(len(self) if limit is None else min(limit, len(self)), np.int64)
        self.read_into(values)
        return values

    def read_into(self, values: Ids) -> None:
        """Fill an array with the column's first values."""
        file = _temporary_file(os.getpid())
        done = 0
        for offset, count in self._extents:
            if done < len(values):
                file.seek(offset)
                done += file.readinto(values[done : done + count]) // _VALUE_BYTES
        values[done:] = np.frombuffer(self._buffer, np.int64)[: len(values) - done]

    def _flush(self) -> None:
        file = _temporary_file(os.getpid())
        self._extents.append((file.seek(0, os.SEEK_END), len(self._buffer) // _VALUE_BYTES))
        if file.write(self._buffer) != len(self._buffer):
            raise OSError("The temporary folder is full. Set TMPDIR to a larger one.")
        self._buffer = bytearray()


def concatenate(columns: Iterable[Column]) -> Ids:
    """Load columns into one array, without holding a second copy of any."""
    columns = list(columns)
    values = np.empty(sum(map(len, columns)), np.int64)
    start = 0
    for column in columns:
        column.read_into(values[start : start + len(column)])
        start += len(column)
    return values
