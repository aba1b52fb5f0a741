"""Find the lines that belong to a piece of a text file, and the document in each line.

A line belongs to the piece that holds the line break before it, and the first line to the first
piece. So every line belongs to exactly one piece, which finds it without looking back.
"""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from harness.loading.data.pinyin_stream.pieces import Pieces
from harness.storage.text import detect_encoding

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
