"""A seekable file that reads a remote object, or a member of a shard, in ranges."""

import io
from collections import deque
from collections.abc import Callable
from typing import Any, BinaryIO

from harness.system import usage

_FIRST_BYTES = 1 << 15  # fetched after a seek
_NEXT_BYTES = 1 << 18  # fetched when reading goes on from there; then doubled each time
_MAX_BYTES = 1 << 22
_KEPT_RANGES = 4  # a demuxer goes back and forth between a header and the data


class RangedFile(io.RawIOBase):
    """A file that fetches little after a seek, and ever more while reading is sequential.

    `fetch` takes an offset and a length, and returns those bytes and the whole object's size.
    At least `first_bytes` are fetched after a seek. Only the bytes of a file that `is_remote` are
    counted as used, for comparison with those fetched.
    """

    def __init__(
        self,
        fetch: Callable[[int, int], tuple[bytes, int]],
        first_bytes: int = _FIRST_BYTES,
        size: int | None = None,
        is_remote: bool = True,
    ) -> None:
        self._first_bytes = first_bytes
        self._fetch = fetch
        self._position = 0
        self._size = size
        self._is_remote = is_remote
        self._ranges: deque[tuple[int, bytes]] = deque(maxlen=_KEPT_RANGES)

    def buffered(self) -> BinaryIO:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self._size is None:
            self._range_at(0, 1)  # any answer tells the size
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size or 0}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        done = 0
        while done < len(view) and (self._size is None or self._position < self._size):
            start, data = self._range_at(self._position, len(view) - done)
            part = memoryview(data)[self._position - start :][: len(view) - done]
            if not part:
                break
            view[done : done + len(part)] = part
            done += len(part)
            self._position += len(part)
        if self._is_remote:
            usage.count("bytes_used", done)
        return done

    def _range_at(self, position: int, wanted: int) -> tuple[int, bytes]:
        """Return the start and bytes of a range that holds `position`, fetching one if needed."""
        ahead = self._first_bytes
        for start, data in self._ranges:
            if start <= position < start + len(data):
                return start, data
            if position == start + len(data):
                ahead = min(max(_NEXT_BYTES, self._first_bytes, 2 * len(data)), _MAX_BYTES)
        length = max(wanted, ahead)
        if self._size is not None:
            length = min(length, self._size - position)
        try:
            data, self._size = self._fetch(position, length)
        except EOFError:
            return position, b""
        self._ranges.append((position, data))
        return position, data
