"""Unpack zstd and CSV files into plain text files in the cache.

Neither can be read in pieces where it lies. A CSV record may span lines, and pyarrow does not
tell which text a given part of a zstd file inflates to.
"""

import csv
import gzip
import io
import json
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pyarrow as pa

from harness.loading.data.pinyin_stream.config import PinyinConfig
from harness.loading.data.pinyin_stream.lines import (
    MAX_LINE_BYTES,
    NoFieldError,
    choose_field,
    require_encoding,
)
from harness.loading.data.pinyin_stream.pieces import GZIP_MAGIC, DamageError
from harness.storage.atomic import naming_full_disk, replacing

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_DELIMITERS = {"csv": ",", "tsv": "\t"}
_HEAD_BYTES = 1 << 16


def needs_unpacking(head: bytes, name: str) -> bool:
    return _is_zstd(head, name) or is_table(name)


def is_table(name: str) -> bool:
    return _delimiter(name) is not None


def unpacked_name(name: str) -> str:
    """Return a file name that tells the format of this file's unpacked copy."""
    return f"{name}.jsonl" if is_table(name) else name.lower().removesuffix(".zst")


def decompressed(file: BinaryIO, name: str) -> Any:
    """Return a stream of what a zstd or gzip file holds, or any other file itself, at its start."""
    file.seek(0)
    head = file.read(len(_ZSTD_MAGIC))
    file.seek(0)
    if _is_zstd(head, name):
        return pa.CompressedInputStream(file, "zstd")
    return gzip.GzipFile(fileobj=file) if head.startswith(GZIP_MAGIC) else file


def table_header(text: TextIO, name: str, field: str | None) -> tuple[list[str], str]:
    """Read a table's first line, and return its column names and its delimiter.

    Spreadsheets save a .csv file with other delimiters too, so the first that gives `field` wins.
    """
    line = text.readline().lstrip("\ufeff")
    usual = _delimiter(name) or ","
    headers = {each: next(csv.reader([line], delimiter=each)) for each in usual + ",;\t|"}
    for delimiter, header in headers.items():
        with suppress(NoFieldError):
            choose_field(header, field)
            return header, delimiter
    return headers[usual], usual


def unpack(file: BinaryIO, name: str, copy: Path, config: PinyinConfig) -> None:
    """Write the file's text to `copy`. A CSV file becomes JSON Lines in UTF-8."""
    stream = decompressed(file, name)
    with naming_full_disk(copy.parent):
        copy.parent.mkdir(parents=True, exist_ok=True)
        with replacing(copy) as draft, draft.open("wb") as output:
            try:
                if is_table(name):
                    _write_column(io.BufferedReader(stream, _HEAD_BYTES), name, output, config)
                else:
                    shutil.copyfileobj(stream, output, 1 << 22)
            except (csv.Error, EOFError, zlib.error) as error:
                raise DamageError(f"is damaged ({error})") from None


def _write_column(
    table: io.BufferedReader, name: str, output: BinaryIO, config: PinyinConfig
) -> None:
    """Write a line of JSON for each record of a CSV file, with only the text's column."""
    encoding = require_encoding(table.peek(_HEAD_BYTES), config.encoding)
    # A bad byte is passed on, so that only its record is bad.
    text = io.TextIOWrapper(table, encoding, "surrogateescape", newline="")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    header, delimiter = table_header(text, name, config.text_field)
    field = choose_field(header, config.text_field)
    column = header.index(field)
    output.write(b"\n")  # in place of the header, so that each record keeps its number
    records = csv.reader(text, delimiter=delimiter, strict=True)
    for number, record in enumerate(records, 2):
        if any(map(str.strip, record[len(header) :])):
            raise DamageError(
                f"has more cells in record {number} than in its header (put its text in quotes)"
            )
        # A record that is too short is written without the field, and reported when it is read.
        row = {field: record[column]} if column < len(record) else {}
        line = json.dumps(row, ensure_ascii=False) if record else ""
        output.write(f"{line}\n".encode(errors="surrogatepass"))


def _is_zstd(head: bytes, name: str) -> bool:
    return head.startswith(_ZSTD_MAGIC) or name.lower().endswith(".zst")


def _delimiter(name: str) -> str | None:
    """Return the delimiter of a CSV or TSV file of this name, and None for any other file."""
    stem, _, extension = name.lower().removesuffix(".zst").removesuffix(".gz").rpartition(".")
    return _DELIMITERS.get(extension) if stem else None
