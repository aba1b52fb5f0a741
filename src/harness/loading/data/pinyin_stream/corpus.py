"""A corpus as numbered pieces, and reading the documents of one."""

import os
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet

from harness.loading.data.pinyin_stream import hub
from harness.loading.data.pinyin_stream.chunks import DamageError, GzipChunks, PlainChunks
from harness.loading.data.pinyin_stream.config import PinyinConfig
from harness.loading.data.pinyin_stream.lines import (
    LineError,
    document_in,
    line_breaks,
    owned_lines,
    text_of,
)
from harness.loading.data.saved_dataset import load_saved
from harness.loading.plan import Ids
from harness.storage.location import locate

# These shape the pieces, and so every stored checkpoint.
_LEAST_BYTES, _MOST_BYTES, _LEAST_PIECES = 1 << 11, 1 << 15, 64
_MOST_ROWS = 1024

_OPEN_SOURCES = 24
_COUNTED_BYTES = 1 << 28  # further in, counting lines to name a bad one would take too long


class Documents(NamedTuple):
    texts: list[str]  # one for each line or row of the piece; empty if it is bad
    flaws: dict[str, str]


class Corpus:
    def __init__(self, sources: pa.Table, config: PinyinConfig) -> None:
        self.sources, self.config = sources, config
        kinds = sources["kind"].to_numpy()
        sizes, rows, text_bytes = (
            sources[key].fill_null(0).to_numpy() for key in ("size", "rows", "text_bytes")
        )
        tabular = np.isin(kinds, ("parquet", "saved"))
        # A small corpus has small pieces, so that it still serves many workers.
        total = int(np.where(tabular, text_bytes, sizes).sum())
        self.piece_bytes = min(max(total // _LEAST_PIECES // 4 * 4, _LEAST_BYTES), _MOST_BYTES)
        self.strides: Ids = np.where(  # the rows or stored bytes of a piece
            tabular,
            (rows * self.piece_bytes // text_bytes.clip(1)).clip(1, _MOST_ROWS),
            np.where(kinds == "gzip", self.piece_bytes // 2, self.piece_bytes),
        )
        pieces = -(-np.where(tabular, rows, sizes) // self.strides)
        self.bounds: Ids = np.concatenate([[0], np.cumsum(pieces)])
        self.forward_only = np.isin(kinds, ("gzip", "parquet"))

    def locate(self, piece: int) -> tuple[int, int]:
        """Its source, and its number there."""
        source = int(np.searchsorted(self.bounds, piece, side="right")) - 1
        return source, piece - int(self.bounds[source])

    def path(self, source: int) -> str:
        return os.fsdecode(self.sources["path"][source].as_py())

    def location(self, source: int) -> Any:
        if (path := self.path(source)).startswith(hub.SCHEME):
            return hub.HubFile(path, self.sources["size"][source].as_py())
        return locate(path, self.config.access)


class CorpusReader:
    """Keeps files open where it left them, so it serves one thread of one process."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._open: OrderedDict[int, _TextFile | _Table] = OrderedDict()

    def documents(self, piece: int) -> Documents:
        source, number = self._corpus.locate(piece)
        texts: list[str] = []
        flaws, path = {}, self._corpus.path(source)
        try:
            opened = self._opened(source)
            for at, text in enumerate(opened.documents(number)):
                if isinstance(text, LineError):
                    flaws[f"{path} {opened.place(number, at)}"] = str(text)
                texts.append("" if isinstance(text, LineError) else text)
        except DamageError as error:
            flaws[path] = str(error)
        except (OSError, pa.ArrowException) as error:
            self._open.pop(source, None)
            flaws[path] = f"can't be read ({getattr(error, 'strerror', None) or error})"
        return Documents(texts, flaws)

    def first_line(self, piece: int) -> int:
        source, number = self._corpus.locate(piece)
        return self._opened(source).first_line(number)

    def _opened(self, source: int) -> "_TextFile | _Table":
        if source not in self._open:
            row = self._corpus.sources.slice(source, 1).to_pylist()[0]
            kind = _TextFile if row["kind"] in ("lines", "gzip") else _Table
            stride, field = int(self._corpus.strides[source]), self._corpus.config.text_field
            self._open[source] = kind(self._corpus.location(source), row, stride, field)
            if len(self._open) > _OPEN_SOURCES:
                self._open.popitem(last=False)
        self._open.move_to_end(source)
        return self._open[source]


class _TextFile:
    def __init__(self, location: Any, row: dict[str, Any], stride: int, field: str | None) -> None:
        self._location, self._row, self._stride, self._field = location, row, stride, field
        self._chunks = self._new_chunks() if row["kind"] == "gzip" else None
        self._counter: GzipChunks | PlainChunks | None = None
        self._breaks_before = [0]

    def _new_chunks(self) -> GzipChunks | PlainChunks:
        file = self._location.open("rb")
        if self._row["kind"] == "gzip":
            return GzipChunks(file, self._stride, len("\n".encode(self._row["encoding"])))
        return PlainChunks(file, self._stride)

    def documents(self, number: int) -> Iterator[str | LineError]:
        encoding = self._row["encoding"]
        for line in owned_lines(self._chunks or self._new_chunks(), number, encoding):
            try:
                yield document_in(line, encoding, self._row["is_json"], self._field)
            except LineError as error:
                yield error

    def first_line(self, number: int) -> int:
        self._counter = self._counter or self._new_chunks()
        for counted in range(len(self._breaks_before) - 1, number):
            chunk = next(self._counter.starting_at(counted), b"")
            breaks = len(line_breaks(chunk, self._row["encoding"]))
            self._breaks_before.append(self._breaks_before[-1] + breaks)
        return self._breaks_before[number] + 1 + (number > 0)

    def place(self, number: int, at: int) -> str:
        if number * self._stride > _COUNTED_BYTES:
            return f"line {at + 1} of those after byte {number * self._stride}"
        return f"line {self.first_line(number) + at}"


class _Table:
    """A saved dataset, or one row group of a Parquet file, which is read a page at a time."""

    def __init__(self, location: Any, row: dict[str, Any], stride: int, field: str | None) -> None:
        self._location, self._row, self._stride = location, row, stride
        self._saved = load_saved(location) if row["kind"] == "saved" else None
        self._batches: Iterator[Any] = iter(())
        self._next: int | None = None

    def documents(self, number: int) -> Iterator[str | LineError]:
        if self._saved is not None:
            rows = self._saved[number * self._stride : (number + 1) * self._stride]
        else:
            rows = self._batch(number)
        for value in rows[self._row["field"]]:
            try:
                yield text_of(value.as_py())
            except UnicodeError:
                yield LineError("is not valid UTF-8")
            except LineError as error:
                yield error

    def _batch(self, number: int) -> Any:
        if self._next is None or number < self._next:
            file = parquet.ParquetFile(
                self._location.open("rb"), buffer_size=1 << 20, pre_buffer=False
            )
            group, field = self._row["group"], self._row["field"]
            self._batches = file.iter_batches(self._stride, [group], [field], use_threads=False)
            self._next = 0
        for _ in range(number - self._next):
            next(self._batches)
        self._next = number + 1
        return next(self._batches)

    def first_line(self, number: int) -> int:
        return int(self._row["first_row"]) + number * self._stride + 1

    def place(self, number: int, at: int) -> str:
        return f"line {self.first_line(number) + at}"
