"""The lines that belong to a chunk, and the document in each.

A chunk owns each line that follows a line break inside it, and the first chunk the first line.
So every line has one owner, which finds it without looking back.
"""

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from harness.loading.data.pinyin_stream.chunks import Chunks

MAX_LINE_BYTES = 16 * 10**6
TOO_LONG = f"is longer than the limit of {MAX_LINE_BYTES // 10**6} MB for a document"
_FIELDS = ("content", "text")


class LineError(Exception):
    """Why a line gives no document."""


class NoFieldError(LineError):
    pass


def line_breaks(data: bytes, encoding: str) -> list[int]:
    newline = "\n".encode(encoding)
    units = np.frombuffer(data, f"u{len(newline)}", len(data) // len(newline))
    return list(
        (np.flatnonzero(units == np.frombuffer(newline, units.dtype)) * len(newline)).tolist()
    )


def owned_lines(chunks: Chunks, number: int, encoding: str) -> Iterator[bytes | None]:
    """None stands for a line that is too long."""
    parts, unit = chunks.starting_at(number), len("\n".encode(encoding))
    own = next(parts, b"")
    breaks = [-unit] * (number == 0) + line_breaks(own, encoding)
    if not breaks:
        return
    for before, after in pairwise(breaks):
        yield own[before + unit : after]
    last = bytearray(own[breaks[-1] + unit :])
    for part in parts:
        ends = line_breaks(part, encoding)
        last += part[: ends[0]] if ends else part
        if ends or len(last) > MAX_LINE_BYTES:
            break
    yield bytes(last) if len(last) <= MAX_LINE_BYTES else None


def document_in(line: bytes | None, encoding: str, is_json: bool, field: str | None) -> str:
    if line is None:
        raise LineError(TOO_LONG)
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
    wanted = (configured,) if configured else _FIELDS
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
    """Null is an empty document."""
    if value is not None and not isinstance(value, str):
        raise LineError(f"has a {type(value).__name__} where its text should be")
    if value and len(value) > MAX_LINE_BYTES:
        raise LineError(TOO_LONG)
    return value or ""
