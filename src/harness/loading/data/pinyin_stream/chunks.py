"""A file as numbered chunks of bytes. A gzip file's chunk is what a stretch of it inflates to."""

import zlib
from collections.abc import Iterator
from typing import BinaryIO, Protocol

GZIP_MAGIC = b"\x1f\x8b"
_TAIL_BYTES = 1 << 12  # where a chunk's last line most likely ends
_GZIP = 16 + zlib.MAX_WBITS


class DamageError(Exception):
    """Why the rest of a file can't be read."""


class Chunks(Protocol):
    def starting_at(self, number: int) -> Iterator[bytes]:
        """That chunk, and then all that follows it, in parts of any size."""


class PlainChunks:
    def __init__(self, file: BinaryIO, chunk_bytes: int) -> None:
        self._file, self._bytes = file, chunk_bytes

    def starting_at(self, number: int) -> Iterator[bytes]:
        self._file.seek(number * self._bytes)
        both = self._file.read(self._bytes + _TAIL_BYTES)  # one request, from a server
        yield both[: self._bytes]
        yield both[self._bytes :]
        yield from iter(lambda: self._file.read(self._bytes), b"")


class GzipChunks:
    """Going on is cheap, skipping costs inflating, and going back starts over."""

    def __init__(self, file: BinaryIO, chunk_bytes: int, unit: int = 1) -> None:
        self._file, self._bytes, self._unit = file, chunk_bytes, unit
        self._restart()

    def _restart(self) -> None:
        self._file.seek(0)
        self._inflater = zlib.decompressobj(_GZIP)
        self._next, self._odd_bytes = 0, b""
        self._kept: dict[int, bytes | None] = {}  # what was read to finish a line
        self._damage: str | None = None

    def starting_at(self, number: int) -> Iterator[bytes]:
        if number < self._next and number not in self._kept:
            self._restart()
        self._kept = {at: chunk for at, chunk in self._kept.items() if at >= number}
        while True:
            while self._next <= number:
                chunk = self._inflate()
                if self._next == number:
                    self._kept[number] = chunk
                self._next += 1
            if (kept := self._kept[number]) is None:
                return
            yield kept
            number += 1

    def _inflate(self) -> bytes | None:
        if self._damage:
            raise DamageError(self._damage)
        packed, plain = self._file.read(self._bytes), self._odd_bytes
        if not packed:
            if self._inflater.eof:
                return None
            self._damage = "is cut short"
            raise DamageError(self._damage)
        try:
            while packed:
                if self._inflater.eof:  # files that were joined, or padded with zeros
                    if not (packed := packed.lstrip(b"\0")):
                        break
                    self._inflater = zlib.decompressobj(_GZIP)
                plain += self._inflater.decompress(packed)
                packed = self._inflater.unused_data
        except zlib.error as error:
            self._damage = f"is damaged ({error})"
            raise DamageError(self._damage) from None
        whole = len(plain) - len(plain) % self._unit  # of the encoding's code units
        self._odd_bytes = plain[whole:]
        return plain[:whole]
