"""Indexing files: a cached table with a row for each file, filled in parallel."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from harness.loading.plan import Ids
from harness.storage.cache import CacheContext, load_or_build
from harness.storage.parallel import in_parallel
from harness.storage.tables import read_table, save_table
from harness.system.progress import tracked

Row = dict[str, Any]

_SAVE_EVERY_S = 15
# Names are bytes: not all are UTF-8. A file that is listed but not read has its name alone.
_FILE_FIELDS = {"name": pa.binary(), "size": pa.int64(), "mtime": pa.int64(), "error": pa.string()}


def index_schema(fields: dict[str, pa.DataType]) -> pa.Schema:
    """Return the schema of a `FileIndex` that stores these facts about each file."""
    return pa.schema(_FILE_FIELDS | fields)


def name_array(names: Sequence[str]) -> pa.Array:
    """Return file names as the `name` column of a `FileIndex`."""
    return pa.array(list(map(os.fsencode, names)), pa.binary())


def name_list(names: pa.Array | pa.ChunkedArray) -> list[str]:
    """Return a column of binary names as strings."""
    return list(map(os.fsdecode, names.to_pylist()))


def versions_of(files: pa.Table) -> Ids:
    """Return each file's size and modification time, which are -1 if it has not been read."""
    return np.column_stack([files[key].fill_null(-1).to_numpy() for key in ("size", "mtime")])


def take_rows(values: Any, rows: Ids) -> Any:
    """Return these ascending rows of a table or an array, without a copy if they are all."""
    return values if len(rows) == len(values) else values.take(rows)


@dataclass(frozen=True)
class FileIndex:
    """An incremental index: an Arrow file in the cache, with a row for each data file.

    A file is read when it is new, or its size or modification time has changed. Files are read in
    parallel and their rows are saved along the way, so an interrupted run loses little.

    A bad file's row has an `error`. Each run tries the bad files once more, since fixing a
    permission or a mount changes neither size nor time. If they fail as before, nothing is locked
    or written, so a complete cache may be read-only.
    """

    entry: Path
    schema: pa.Schema  # from `index_schema`
    context: CacheContext
    activity: str  # for the progress bar
    read: Callable[[int], Row]  # returns the facts of the file with this number, or its `error`
    location: Callable[[int], object]  # returns where that file is, for messages
    # Returns a mask of the rows that must be read again although their files have not changed.
    is_incomplete: Callable[[pa.Table], NDArray[np.bool_]] | None = None
    holds_gil: bool = False  # as in `in_parallel`
    stall_s: float | None = None

    def update(self, names: pa.Array, versions: ArrayLike, chosen: Ids | None = None) -> pa.Table:
        """Return the index with a row for each name, in which the `chosen` rows are up to date.

        `versions` has the size and modification time of each chosen file. By default all are.
        """
        rows = np.arange(len(names)) if chosen is None else chosen
        if not len(rows):
            return _align(self.schema.empty_table(), names)
        current = np.zeros((len(names), 2), np.int64)
        current[rows] = versions
        stored = read_table(self.entry, self.schema)
        retried = self._retry_bad_files(_align(stored, names), rows, current)

        def if_current(table: pa.Table) -> pa.Table | None:
            if retried or not _has_names(table, names):
                return None
            return None if self._is_stale(table, current)[rows].any() else table

        def load() -> pa.Table | None:
            nonlocal stored
            stored = read_table(self.entry, self.schema)  # another process may have updated it
            return if_current(stored)

        def build() -> pa.Table:
            table = self._with_rows(_align(stored, names), retried)
            stale = rows[self._is_stale(table, current)[rows]]
            return self._save_rows(table, self._read_rows(table, stale, current), len(stale))

        if if_current(stored) is not None:
            return stored
        return load_or_build(self.entry, load, build, self.context.progress)

    def _is_stale(self, table: pa.Table, versions: Ids) -> NDArray[np.bool_]:
        """Return a mask of the rows that are incomplete, or whose files are new or changed."""
        is_stale: NDArray[np.bool_] = np.any(versions_of(table) != versions, axis=1)
        return is_stale | self.is_incomplete(table) if self.is_incomplete else is_stale

    def _retry_bad_files(self, table: pa.Table, rows: Ids, versions: Ids) -> list[Row]:
        """Read the unchanged bad files again. Return their new rows, or none if nothing differs."""
        if not self.context.refresh or table["error"].null_count == len(table):
            return []
        is_bad = table["error"].is_valid().to_numpy() & ~self._is_stale(table, versions)
        bad = rows[is_bad[rows]]
        again = self._read_rows(table, bad, versions)
        retried = list(tracked(again, len(bad), self.activity, self.context.progress))
        return [] if pa.Table.from_pylist(retried, self.schema).equals(table.take(bad)) else retried

    def _read_rows(self, table: pa.Table, rows: Ids, versions: Ids) -> Iterator[Row]:
        """Read the files with these numbers in parallel, and yield their rows."""
        if not len(rows):
            return
        numbers = rows.tolist()
        facts = in_parallel(
            self.read,
            numbers,
            lambda number: str(self.location(number)),
            self.holds_gil,
            near=self.location(numbers[0]),
            stall_s=self.stall_s,
        )
        names = table["name"].take(rows).to_pylist()
        for name, (size, mtime), row in zip(names, versions[rows].tolist(), facts, strict=True):
            if row.get("error"):  # it may quote a name that is not UTF-8
                row["error"] = row["error"].encode(errors="replace").decode()
            yield row | {"name": name, "size": size, "mtime": mtime}

    def _save_rows(self, table: pa.Table, rows: Iterator[Row], count: int) -> pa.Table:
        """Put the rows into the table. Save it now and then, and also after an interruption."""
        unsaved: list[Row] = []
        saved_at = time.monotonic()
        try:
            for row in tracked(
                rows, count, self.activity, self.context.progress, " It can resume."
            ):
                unsaved.append(row)
                if time.monotonic() - saved_at > _SAVE_EVERY_S:
                    table, unsaved = self._with_rows(table, unsaved), []
                    save_table(self.entry, table)
                    saved_at = time.monotonic()
        finally:
            table = self._with_rows(table, unsaved)
            save_table(self.entry, table)
        return table

    def _with_rows(self, table: pa.Table, rows: list[Row]) -> pa.Table:
        """Return the table with these rows in place of those that have their names."""
        both = pa.concat_tables([pa.Table.from_pylist(rows, self.schema), table])
        return _align(both, table["name"].combine_chunks())


def _has_names(table: pa.Table, names: pa.Array) -> bool:
    return bool(table["name"].equals(pa.chunked_array([names])))


def _align(table: pa.Table, names: pa.Array) -> pa.Table:
    """Return a row for each name: the first that the table has for it, else an empty one."""
    if _has_names(table, names):
        return table
    rows = pc.index_in(names, value_set=table["name"].combine_chunks())
    return table.take(rows).set_column(0, "name", names).combine_chunks()
