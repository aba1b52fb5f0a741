"""Read a text file's bytes as numbered pieces, each of a fixed size on disk."""

import zlib
from collections.abc import Iterator
from typing import BinaryIO, Protocol

GZIP_MAGIC = b"\x1f\x8b"
_TAIL_BYTES = 1 << 12  # a piece's last line most likely ends this soon after the piece
_GZIP_FORMAT = 16 + zlib.MAX_WBITS


class DamageError(Exception):
    """The rest of a file can't be read. The message says why."""


class Pieces(Protocol):
    """A file whose bytes can be read from the start of any piece."""

    def starting_at(self, number: int) -> Iterator[bytes]:
        """Yield that piece whole, and then all that follows it, in parts of any size."""


class PlainPieces:
    """The pieces of an uncompressed file, which had `size` bytes when it was indexed."""

    def __init__(self, file: BinaryIO, piece_bytes: int, size: int = 0) -> None:
        self._file = file
        self._piece_bytes = piece_bytes
        self._size = size

    def starting_at(self, number: int) -> Iterator[bytes]:
        size = self._piece_bytes
        self._file.seek(number * size)
        data = self._read(size + _TAIL_BYTES)  # together, to make one request to a server
        yield data[:size]
        yield data[size:]
        yield from iter(lambda: self._read(size), b"")

    def _read(self, count: int) -> bytes:
        data = self._file.read(count)
        if len(data) < count and self._file.tell() < self._size:
            raise EOFError
        return data


class GzipPieces:
    """The pieces of a gzip file. Each is what `piece_bytes` of the file inflate to.

    Reading in order is cheap. Skipping ahead inflates all that is skipped, and going back starts
    over. A piece holds whole code units of the text's encoding, which take `unit_bytes` each.
    """

    def __init__(self, file: BinaryIO, piece_bytes: int, unit_bytes: int = 1) -> None:
        self._file = file
        self._piece_bytes = piece_bytes
        self._unit_bytes = unit_bytes
        self._restart()

    def _restart(self) -> None:
        self._file.seek(0)
        self._inflater = zlib.decompressobj(_GZIP_FORMAT)
        self._next_piece = 0
        self._partial_unit = b""
        # Finishing a piece's last line inflates the next piece, which will soon be asked for.
        self._kept: dict[int, bytes | None] = {}
        self._damage: str | None = None

    def starting_at(self, number: int) -> Iterator[bytes]:
        if number < self._next_piece and number not in self._kept:
            self._restart()
        self._kept = {kept: data for kept, data in self._kept.items() if kept >= number}
        while True:
            while self._next_piece <= number:
                data = self._inflate_next()
                if self._next_piece == number:
                    self._kept[number] = data
                self._next_piece += 1
            data = self._kept[number]
            if data is None:
                return
            yield data
            number += 1

    def _inflate_next(self) -> bytes | None:
        """Return the next piece, or None at the end of the file."""
        if self._damage:
            raise DamageError(self._damage)
        compressed = self._file.read(self._piece_bytes)
        if not compressed:
            if self._inflater.eof:
                return None
            self._damage = "is cut short"
            raise DamageError(self._damage)
        data = self._partial_unit
        try:
            while compressed:
                if self._inflater.eof:  # gzip files may be joined, or padded with zeros
                    compressed = compressed.lstrip(b"\0")
                    if not compressed:
                        break
                    self._inflater = zlib.decompressobj(_GZIP_FORMAT)
                data += self._inflater.decompress(compressed)
                compressed = self._inflater.unused_data
        except zlib.error as error:
            self._damage = f"is damaged ({error})"
            raise DamageError(self._damage) from None
        end = len(data) - len(data) % self._unit_bytes
        self._partial_unit = data[end:]
        return data[:end]
