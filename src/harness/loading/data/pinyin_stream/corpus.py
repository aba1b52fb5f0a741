"""Divide a corpus into numbered pieces, and read the documents of a piece.

`data.exclude` may name documents as `FILE line N`. A piece does not know its line numbers, which
takes counting from the start of its file. So the lines are looked up once, and their positions are
cached.
"""

import math
import os
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet

from harness.loading.data.pinyin_stream import hub
from harness.loading.data.pinyin_stream.config import PinyinConfig
from harness.loading.data.pinyin_stream.lines import (
    DamageError,
    GzipPieces,
    LineError,
    PlainPieces,
    document_in,
    line_breaks,
    lines_of_piece,
    text_of,
)
from harness.loading.data.saved_dataset import load_saved
from harness.loading.plan import Ids
from harness.loading.workload import IndexContext
from harness.storage.cache import digest
from harness.storage.location import locate
from harness.storage.tables import cached_table
from harness.system.errors import InputError
from harness.system.progress import tracked

# These decide where pieces start, which every stored loader state depends on.
_MIN_PIECE_BYTES = 1 << 11
_MAX_PIECE_BYTES = 1 << 15
_MAX_PIECE_ROWS = 1024
_MIN_PIECES = 64  # a small corpus has small pieces, so that it still serves many workers

_MAX_OPEN_SOURCES = 24
_MAX_COUNTED_BYTES = 1 << 28  # further in, counting lines to name a bad one would take too long


class Documents(NamedTuple):
    """The documents of one piece."""

    texts: list[str]  # one for each line or row of the piece; empty if it is bad
    flaws: dict[str, str]  # the reason for each bad line or file, by its name


class Corpus:
    """The sources of a corpus, each divided into pieces.

    A source is a row of the index: a text file, a saved dataset or a Parquet row group. Source s
    holds the pieces from `bounds[s]` up to `bounds[s + 1]`, and each of them takes `strides[s]`
    rows of a table, or stored bytes of a text file.
    """

    def __init__(self, sources: pa.Table, config: PinyinConfig, cache_dir: Path) -> None:
        self._cache_dir = cache_dir
        self.sources = sources
        self.config = config
        kinds = sources["kind"].to_numpy()
        sizes, rows, text_bytes = (
            sources[key].fill_null(0).to_numpy() for key in ("size", "rows", "text_bytes")
        )
        is_table = np.isin(kinds, ("parquet", "saved"))
        total_bytes = int(np.where(is_table, text_bytes, sizes).sum())
        piece_bytes = total_bytes // _MIN_PIECES // 4 * 4  # whole code units, even of UTF-32
        self.piece_bytes = min(max(piece_bytes, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)

        piece_rows = (rows * self.piece_bytes // text_bytes.clip(1)).clip(1, _MAX_PIECE_ROWS)
        stored_bytes = np.where(kinds == "gzip", self.piece_bytes // 2, self.piece_bytes)
        self.strides: Ids = np.where(is_table, piece_rows, stored_bytes)
        pieces = -(-np.where(is_table, rows, sizes) // self.strides)  # rounded up
        self.bounds: Ids = np.concatenate([[0], np.cumsum(pieces)])
        self.forward_only = np.isin(kinds, ("gzip", "parquet"))

    def locate(self, piece: int) -> tuple[int, int]:
        """Return the piece's source, and its number within that source."""
        source = int(np.searchsorted(self.bounds, piece, side="right")) - 1
        return source, piece - int(self.bounds[source])

    def path(self, source: int) -> str:
        return os.fsdecode(self.sources["path"][source].as_py())

    def location(self, source: int) -> Any:
        """Return where the source is read from: a local path, an S3 path or a HubFile."""
        if copy := self.sources["copy"][source].as_py():
            return Path(os.fsdecode(copy))
        path = self.path(source)
        if path.startswith(hub.SCHEME):
            size = self.sources["size"][source].as_py()
            if self.forward_only[source]:
                return hub.HubFile(path, size, first_bytes=hub.STREAMED_BYTES)
            return hub.HubFile(path, size, cache_dir=self._cache_dir)
        return locate(path, self.config.access)


class CorpusReader:
    """Reads pieces of a corpus.

    It keeps files open at their last position, so it can serve only one thread of one process.
    """

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._open_sources: OrderedDict[int, _TextSource | _TableSource] = OrderedDict()

    def documents(self, piece: int) -> Documents:
        """Return the piece's documents. Bad lines and files are reported in it, not raised."""
        source, number = self._corpus.locate(piece)
        path = self._corpus.path(source)
        texts: list[str] = []
        flaws = {}
        try:
            opened = self._open(source)
            for offset, document in enumerate(opened.documents(number)):
                if isinstance(document, LineError):
                    flaws[f"{path} {opened.line_name(number, offset)}"] = str(document)
                    texts.append("")
                else:
                    texts.append(document)
        except EOFError:
            raise InputError(
                f"{path} has become shorter since it was indexed. Leave the data as it is while a "
                "job reads it, and start the job again."
            ) from None
        except DamageError as error:
            flaws[path] = str(error)
        except (OSError, pa.ArrowException) as error:
            self._open_sources.pop(source, None)
            flaws[path] = f"can't be read ({getattr(error, 'strerror', None) or error})"
        return Documents(texts, flaws)

    def first_line(self, piece: int) -> int:
        """Return the line number of the piece's first document in its file, counting from 1."""
        source, number = self._corpus.locate(piece)
        return self._open(source).first_line(number)

    def find_lines(self, source: int, lines: Collection[int]) -> Iterator[tuple[int, int]]:
        """Yield the piece, and the position in it, of each of these lines that holds text.

        The source is read only as far as the last of them.
        """
        pending = sorted(lines, reverse=True)
        first, end = self._corpus.bounds[source : source + 2].tolist()
        for piece in range(first, end):
            if not pending:
                return
            start = self.first_line(piece)
            try:
                stop = self.first_line(piece + 1) if piece + 1 < end else math.inf
            except DamageError:
                return  # reading reports it, and nothing after it is delivered
            positions = []
            while pending and pending[-1] < stop:
                positions.append(pending.pop() - start)
            if any(position >= 0 for position in positions):
                texts = self.documents(piece).texts
                yield from ((piece, n) for n in positions if 0 <= n < len(texts) and texts[n])

    def _open(self, source: int) -> "_TextSource | _TableSource":
        """Return the source's reader, closing the least recently used one if too many are open."""
        corpus = self._corpus
        if source not in self._open_sources:
            (info,) = corpus.sources.slice(source, 1).to_pylist()
            location = corpus.location(source)
            stride = int(corpus.strides[source])
            if info["kind"] in ("lines", "gzip"):
                field = corpus.config.text_field
                self._open_sources[source] = _TextSource(location, info, stride, field)
            else:
                self._open_sources[source] = _TableSource(location, info, stride)
            if len(self._open_sources) > _MAX_OPEN_SOURCES:
                self._open_sources.popitem(last=False)
        self._open_sources.move_to_end(source)
        return self._open_sources[source]


class _TextSource:
    """A plain or gzip file with a document on each line. `info` is its row of the index."""

    def __init__(self, location: Any, info: dict[str, Any], stride: int, field: str | None) -> None:
        self._location = location
        self._is_gzip = info["kind"] == "gzip"
        self._size = info["size"]
        self._is_json = info["is_json"]
        self._encoding = info["encoding"]
        self._stride = stride
        self._field = field
        # Only a gzip file stays open, because it would have to be inflated again from its start.
        self._gzip_pieces = self._open() if self._is_gzip else None
        # Lines are counted through a second handle, which leaves the first at its position.
        self._counting_pieces: GzipPieces | PlainPieces | None = None
        self._breaks_before = [0]  # for each piece counted so far

    def _open(self) -> GzipPieces | PlainPieces:
        file = self._location.open("rb")
        if self._is_gzip:
            return GzipPieces(file, self._stride, len("\n".encode(self._encoding)))
        return PlainPieces(file, self._stride, self._size)

    def documents(self, number: int) -> Iterator[str | LineError]:
        for line in lines_of_piece(self._gzip_pieces or self._open(), number, self._encoding):
            try:
                yield document_in(line, self._encoding, self._is_json, self._field)
            except LineError as error:
                yield error

    def first_line(self, number: int) -> int:
        if self._counting_pieces is None:
            self._counting_pieces = self._open()
        for earlier in range(len(self._breaks_before) - 1, number):
            data = next(self._counting_pieces.starting_at(earlier), b"")
            breaks = len(line_breaks(data, self._encoding))
            self._breaks_before.append(self._breaks_before[-1] + breaks)
        if number == 0:
            return 1
        # The line in which the piece starts belongs to an earlier piece.
        return self._breaks_before[number] + 2

    def line_name(self, number: int, offset: int) -> str:
        if number * self._stride > _MAX_COUNTED_BYTES:
            return f"line {offset + 1} of those after byte {number * self._stride}"
        return f"line {self.first_line(number) + offset}"


class _TableSource:
    """A saved dataset, or one row group of a Parquet file. `info` is its row of the index."""

    def __init__(self, location: Any, info: dict[str, Any], stride: int) -> None:
        self._location = location
        self._info = info
        self._stride = stride
        self._saved = load_saved(location) if info["kind"] == "saved" else None
        self._batches: Iterator[Any] = iter(())
        self._next_batch: int | None = None

    def documents(self, number: int) -> Iterator[str | LineError]:
        if self._saved is not None:
            rows = self._saved[number * self._stride : (number + 1) * self._stride]
        else:
            rows = self._parquet_batch(number)
        for value in rows[self._info["field"]]:
            try:
                yield text_of(value.as_py())
            except UnicodeError:
                yield LineError("is not valid UTF-8")
            except LineError as error:
                yield error

    def _parquet_batch(self, number: int) -> Any:
        """Return a piece's rows. The row group is read a page at a time, and only forwards."""
        if self._next_batch is None or number < self._next_batch:
            file = parquet.ParquetFile(
                self._location.open("rb"), buffer_size=1 << 20, pre_buffer=False
            )
            group, field = self._info["group"], self._info["field"]
            self._batches = file.iter_batches(self._stride, [group], [field], use_threads=False)
            self._next_batch = 0
        for _ in range(number - self._next_batch):
            next(self._batches)
        self._next_batch = number + 1
        return next(self._batches)

    def first_line(self, number: int) -> int:
        return int(self._info["first_row"]) + number * self._stride + 1

    def line_name(self, number: int, offset: int) -> str:
        return f"line {self.first_line(number) + offset}"


_SCHEMA = pa.schema({"piece": pa.int64(), "position": pa.int64()})


def excluded_documents(
    corpus: Corpus, index_version: str, context: IndexContext
) -> dict[int, list[int]]:
    """Return, by piece, the positions of the excluded lines that hold text and are not bad."""
    if not corpus.config.exclude:
        return {}
    lines_of = cache(lambda path: sorted(corpus.config.excluded().parts_of(path, "line", None)))
    paths = [corpus.path(source) for source in range(len(corpus.sources))]
    wanted = {source: lines_of(path) for source, path in enumerate(paths) if lines_of(path)}
    if not wanted:
        return {}

    def build() -> Iterator[pa.RecordBatch]:
        reader = CorpusReader(corpus)
        for source in tracked(iter(wanted), len(wanted), "Finding lines", context.progress):
            try:
                found = list(reader.find_lines(source, wanted[source]))
            except (OSError, EOFError) as error:
                raise InputError(
                    f"Can't find the excluded lines of {paths[source]} ({error}). Make the file "
                    "readable, or exclude all of it."
                ) from None
            rows = [{"piece": piece, "position": position} for piece, position in found]
            yield pa.RecordBatch.from_pylist(rows, _SCHEMA)

    settings = corpus.config.text_field, corpus.config.encoding
    name = digest(paths, settings, wanted)
    entry = context.cache_dir / "pinyin_stream" / f"excluded-v1-{name}.arrow"
    positions = defaultdict(list)
    for row in cached_table(entry, _SCHEMA, lambda: index_version, build, context).to_pylist():
        positions[row["piece"]].append(row["position"])
    return dict(positions)
