"""A seekable file over ranged requests."""

import io
from collections import deque
from collections.abc import Callable
from typing import Any, BinaryIO

from harness.system import usage

_FIRST_BYTES, _NEXT_BYTES, _MOST_BYTES = 1 << 15, 1 << 18, 1 << 22
_KEPT_RANGES = 4  # a demuxer goes back and forth between a header and the data


class RangedFile(io.RawIOBase):
    """Fetches little after a seek, and more and more while reading goes straight on.

    `fetch` takes an offset and a length, and gives those bytes and the size of the whole.
    """

    def __init__(self, fetch: Callable[[int, int], tuple[bytes, int]]) -> None:
        self._fetch, self._position = fetch, 0
        self._size: int | None = None
        self._ranges: deque[tuple[int, bytes]] = deque(maxlen=_KEPT_RANGES)

    def buffered(self) -> BinaryIO:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self._size is None:
            self._range_at(0, 1)
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view, done = memoryview(buffer).cast("B"), 0
        while done < len(view) and (self._size is None or self._position < self._size):
            start, data = self._range_at(self._position, len(view) - done)
            part = memoryview(data)[self._position - start :][: len(view) - done]
            if not part:
                break
            view[done : done + len(part)] = part
            done += len(part)
            self._position += len(part)
        usage.count("bytes_used", done)
        return done

    def _range_at(self, position: int, wanted: int) -> tuple[int, bytes]:
        ahead = _FIRST_BYTES
        for start, data in self._ranges:
            if start <= position < start + len(data):
                return start, data
            if position == start + len(data):
                ahead = min(max(_NEXT_BYTES, 2 * len(data)), _MOST_BYTES)
        try:
            data, self._size = self._fetch(position, max(wanted, ahead))
        except EOFError:
            return position, b""
        usage.count("bytes_fetched", len(data))
        self._ranges.append((position, data))
        return position, data
