"""Read a text file as numbered pieces of a fixed size on disk, and find the lines of each piece.

A line belongs to the piece that holds the line break before it, and the first line to the first
piece. So every line belongs to exactly one piece, which finds it without looking back.
"""

import json
import re
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, BinaryIO, Protocol

import numpy as np

from harness.storage.text import detect_encoding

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


MAX_LINE_BYTES = 16 * 10**6
_TOO_LONG = f"is longer than the limit of {MAX_LINE_BYTES // 10**6} MB for a document"
_DEFAULT_FIELDS = ("content", "text")
_HANGUL = re.compile("[\uac00-\ud7a3]")
_MIN_DISTINCT_LETTERS = 8  # with fewer, Chinese text may pass for Korean by chance


class LineError(Exception):
    """A line or row gives no document. The message says why."""


class NoFieldError(LineError):
    """A record or table lacks the field that should hold its text."""


def require_encoding(head: bytes, configured: str | None) -> str:
    """Return the encoding of a file that starts with these bytes, or raise LineError."""
    encoding = detect_encoding(head, configured)
    if encoding is None:
        raise LineError(
            "is not detected as UTF-8, UTF-16 or GB18030 (set data.encoding to its encoding)"
        )
    if encoding == "gb18030" and not configured and _is_korean(head):
        raise LineError("looks like EUC-KR, not GB18030 (set data.encoding to its encoding)")
    return encoding


def _is_korean(head: bytes) -> bool:
    """Recognise EUC-KR text, which also decodes as GB18030, into wrong characters."""

    letters = [c for c in head.decode("euc_kr", "ignore") if c.isalpha() and not c.isascii()]
    # Read as EUC-KR, about six in ten Chinese characters become Hangul. Korean also has spaces.
    hangul = _HANGUL.findall("".join(letters))
    is_spaced = head.count(b" ") > len(hangul) / 10
    is_varied = len(set(hangul)) >= _MIN_DISTINCT_LETTERS
    return is_spaced and is_varied and len(hangul) > 0.9 * len(letters)


def line_breaks(data: bytes, encoding: str) -> list[int]:
    """Return the byte offset of each line break.

    It compares whole code units, since in UTF-16 the byte 0x0A is also part of other characters.
    """
    newline = "\n".encode(encoding)
    unit_bytes = len(newline)
    units = np.frombuffer(data, f"u{unit_bytes}", len(data) // unit_bytes)
    offsets = np.flatnonzero(units == np.frombuffer(newline, units.dtype)) * unit_bytes
    return list(offsets.tolist())


def lines_of_piece(pieces: Pieces, number: int, encoding: str) -> Iterator[bytes | None]:
    """Yield the lines that belong to a piece, with None in place of one that is too long."""
    unit_bytes = len("\n".encode(encoding))
    parts = pieces.starting_at(number)
    piece = next(parts, b"")
    breaks = line_breaks(piece, encoding)
    if number == 0:
        breaks.insert(0, -unit_bytes)  # as if a line break came just before the file
    if not breaks:
        return
    for before, after in pairwise(breaks):
        yield piece[before + unit_bytes : after]

    last_line = bytearray(piece[breaks[-1] + unit_bytes :])  # it ends beyond the piece
    for part in parts:
        ends = line_breaks(part, encoding)
        last_line += part[: ends[0]] if ends else part
        if ends or len(last_line) > MAX_LINE_BYTES:
            break
    yield bytes(last_line) if len(last_line) <= MAX_LINE_BYTES else None


def document_in(line: bytes | None, encoding: str, is_json: bool, field: str | None) -> str:
    """Return the text of a line from `lines_of_piece`, or raise LineError."""
    if line is None:
        raise LineError(_TOO_LONG)
    try:
        text = line.decode(encoding).lstrip("\ufeff").rstrip("\r")
    except UnicodeError:
        raise LineError(f"is not {encoding} (if the file isn't, set data.encoding)") from None
    if not is_json or not text.strip():
        return text
    try:
        record = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        if "}\r{" in text:
            raise LineError("holds records that end in CR alone (save it with LF)") from None
        raise LineError(f"is not JSON ({error.msg}, column {error.colno})") from None
    except (RecursionError, ValueError):
        raise LineError("nests too deeply, or holds an absurd number") from None
    if not isinstance(record, dict):
        raise LineError("is not a JSON object")
    return text_of(record[choose_field(list(record), field)])


def choose_field(names: list[str], configured: str | None) -> str:
    """Return which of these names holds the text, preferring an exact match to one of any case."""
    wanted = (configured,) if configured else _DEFAULT_FIELDS
    for field in wanted:
        if field in names:
            return field
        for name in names:
            if name.strip().lower() == field.lower():
                return name
    raise NoFieldError(
        f"has no field {' or '.join(wanted)}, only: {', '.join(names)[:200]} (set data.text_field)"
    )


def text_of(value: Any) -> str:
    """Return a field's value as a document, or raise LineError. Null is an empty document."""
    if value is not None and not isinstance(value, str):
        raise LineError(f"has a {type(value).__name__} where its text should be")
    if value and len(value) > MAX_LINE_BYTES:
        raise LineError(_TOO_LONG)
    return value or ""
