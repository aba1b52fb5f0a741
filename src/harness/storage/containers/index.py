"""The cached index of a set of shards.

Each shard is scanned once, into a cache entry of its own. These are then copied into one Arrow
file, with a record batch for each shard, which every process memory-maps.
"""

from __future__ import annotations

import json
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, overload
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from harness.storage.cache import CacheContext, digest, load_or_build
from harness.storage.containers.shard import Damaged, Extent, Scan, Shard, Wanted, is_format
from harness.storage.containers.tar import scan_tar
from harness.storage.containers.zip import scan_zip
from harness.storage.parallel import STALL_S, in_parallel
from harness.storage.s3_path import S3Path
from harness.storage.tables import (
    latest_table,
    map_table,
    publish_table,
    read_table,
    save_table,
    table_file,
)
from harness.system.errors import InputError

_VERSION = 4
_SLOWEST_SCAN = 1e6  # bytes a second; a scan that is slower has stalled
# Names are bytes: not all are UTF-8. `by_name` lists a shard's rows in the order of their names.
_SCHEMA = pa.schema(
    {
        "name": pa.binary(),
        "inner_name": pa.binary(),
        "label": pa.string(),
        "by_name": pa.int32(),
        "offset": pa.int64(),
        "size": pa.int64(),
        "span": pa.int64(),
        "method": pa.uint8(),
        "crc": pa.uint32(),
        "group": pa.int32(),
    }
)

# By the name of its file. Paths as keys can no longer be compared while Python exits.
_opened: WeakValueDictionary[str, ShardIndex] = WeakValueDictionary()


class _Rows:
    """One shard's rows as plain buffers, which are much faster to index than Arrow's arrays."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        _, ends, text = batch["name"].buffers()
        self._ends, self._text = memoryview(ends).cast("B").cast("i"), memoryview(text)
        self.by_name = batch["by_name"].to_numpy().data
        self._extents = [batch[key].to_numpy().data for key in Extent._fields]

    def name(self, row: int) -> bytes:
        return self._text[self._ends[row] : self._ends[row + 1]].tobytes()

    def extent(self, row: int) -> Extent:
        return Extent._make([column[row] for column in self._extents])


class ShardIndex(Sequence[str]):
    """The names of all members, by shard and then in stored order, and arrays that describe them.

    `bad` says what could not be indexed, by name. Nothing in it has a row.
    """

    def __init__(self, base: Path | S3Path, table: pa.Table) -> None:
        facts = _facts(table)
        self._file, self._table, self.base = table_file(table), table, base
        self.version: str = facts["version"]
        self.bad: dict[str, str] = facts["bad"]
        self.class_names: list[str] | None = facts["class_names"]
        self.empty_folders: list[str] = facts["empty_folders"]  # in some shard, by inner name
        self.unused_label: str | None = facts["unused_label"]
        self.shards = [Shard(name, base / name, *rest) for name, *rest in facts["shards"]]
        self.columns: list[str | None] = facts["columns"]  # of each Parquet shard's media
        self._numbers = {shard.name: number for number, shard in enumerate(self.shards)}
        self._counts: list[int] = facts["counts"]
        self._starts = list(accumulate(self._counts, initial=0))
        filled = (number for number, count in enumerate(self._counts) if count)
        self._batches = dict(zip(filled, table.to_batches(), strict=True))
        self._viewed: dict[int, _Rows] = {}
        _opened[str(self._file)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._file, self.base)

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, row: int) -> str: ...
    @overload
    def __getitem__(self, row: slice) -> list[str]: ...
    def __getitem__(self, row: int | slice) -> str | list[str]:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        shard, within = self._place(range(len(self))[row])
        return os.fsdecode(self._rows(shard).name(within))

    def __iter__(self) -> Iterator[str]:
        for batch in self._batches.values():
            yield from map(os.fsdecode, batch["name"].to_pylist())

    @property
    def names(self) -> pa.ChunkedArray:
        return self._table["name"]

    @property
    def inner_names(self) -> pa.ChunkedArray:
        """The names without their shards'."""
        return self._table["inner_name"]

    @property
    def labels(self) -> pa.ChunkedArray:
        """The text of the label that is stored with each member, or null."""
        return self._table["label"]

    @cached_property
    def shard_numbers(self) -> NDArray[np.int32]:
        return np.repeat(np.arange(len(self.shards), dtype=np.int32), self._counts)

    @property
    def mtimes(self) -> NDArray[np.int64]:
        """The modification time of each member's shard."""
        return np.repeat(np.array([shard.mtime for shard in self.shards], np.int64), self._counts)

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        return np.asarray(self._table["offset"].to_numpy())

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        return np.asarray(self._table["size"].to_numpy())

    @cached_property
    def groups(self) -> NDArray[np.int32]:
        """Each member's row group in its Parquet file, or 0."""
        return np.asarray(self._table["group"].to_numpy())

    def extent(self, row: int) -> tuple[int, Extent]:
        """Return the number of a member's shard, and its place there."""
        shard, within = self._place(row)
        return shard, self._rows(shard).extent(within)

    def shard_of(self, name: str) -> int | None:
        """Return the number of the shard that this name starts with."""
        starts = accumulate(name.split("/"), "{}/{}".format)
        return next((self._numbers[start] for start in starts if start in self._numbers), None)

    def find(self, name: str) -> int | None:
        """Return the row of the member that has this name."""
        row = self._first_from(name)
        return row if row is not None and self[row] == name else None

    def has_folder(self, name: str) -> bool:
        """Say whether this names a shard, a folder of shards, or a folder in a shard."""
        if self.shard_of(name) is None:
            return any(shard.name.startswith(f"{name}/") for shard in self.shards)
        row = self._first_from(f"{name}/")
        return name in self._numbers or (row is not None and self[row].startswith(f"{name}/"))

    def _first_from(self, name: str) -> int | None:
        """Return the row of the first member in the same shard that does not sort before `name`."""
        shard = self.shard_of(name)
        if shard is None or shard not in self._batches:
            return None
        rows = self._rows(shard)
        at = bisect_left(rows.by_name, os.fsencode(name), key=rows.name)
        return self._starts[shard] + rows.by_name[at] if at < len(rows.by_name) else None

    def _rows(self, shard: int) -> _Rows:
        if shard not in self._viewed:
            self._viewed[shard] = _Rows(self._batches[shard])
        return self._viewed[shard]

    def _place(self, row: int) -> tuple[int, int]:
        shard = bisect_right(self._starts, row) - 1
        return shard, row - self._starts[shard]


def _reopen(file: Path, base: Path | S3Path) -> ShardIndex:
    if (index := _opened.get(str(file))) is not None and index.base == base:
        return index
    try:
        return ShardIndex(base, map_table(file))
    except OSError:
        raise InputError(f"The index of {base} was removed in this run. Run again.") from None


def index_entry(path: Path | S3Path, wanted: Wanted, context: CacheContext) -> Path:
    """Return where the index of the shards that `path` names is cached."""
    name = digest(str(path.resolve()), str(path), wanted)
    return context.cache_dir / "containers" / f"index-v{_VERSION}-{name}.arrow"


def trusted_index(entry: Path, path: Path | S3Path) -> ShardIndex | None:
    """Return the cached index of the shards that `path` names, without looking at them."""
    table = latest_table(entry, _SCHEMA)
    if table is None:
        return None
    while len(str(path)) > _facts(table)["base_length"]:
        path = path.parent
    return ShardIndex(path, table)


def index_shards(
    entry: Path, base: Path | S3Path, shards: list[Shard], wanted: Wanted, context: CacheContext
) -> ShardIndex:
    """Return the index of these shards, after scanning those that are new or have changed."""
    version = digest([(shard.name, shard.size, shard.mtime) for shard in shards], wanted)

    def load() -> pa.Table | None:
        table = _if_version(latest_table(entry, _SCHEMA), version)
        return None if table is None or _facts(table)["retry"] else table

    def build() -> pa.Table:
        return _build(entry, version, base, shards, wanted, context)

    return ShardIndex(base, load_or_build(entry, load, build, context.progress))


def _build(
    entry: Path,
    version: str,
    base: Path | S3Path,
    shards: list[Shard],
    wanted: Wanted,
    context: CacheContext,
) -> pa.Table:
    def part(shard: Shard) -> Path:
        name = digest(str(shard.location.resolve()), wanted)
        return entry.with_name(f"shard-v{_VERSION}-{name}.arrow")

    def scan(shard: Shard) -> dict[str, Any]:
        return _facts(_update_part(part(shard), shard, wanted))

    def batches() -> Iterator[pa.RecordBatch]:
        for shard, facts in zip(shards, scanned, strict=True):
            if facts["count"]:
                table = _update_part(part(shard), shard, wanted)
                if _facts(table) != facts:
                    raise InputError(f"{shard.location} changed while it was indexed. Run again.")
                yield _named_under(shard.name, table.to_batches()[0])

    scanned: list[dict[str, Any]] = []
    context.progress.update("Indexing shards", 0, len(shards))
    for facts in in_parallel(
        scan,
        shards,
        lambda shard: str(shard.location),
        holds_gil=not any(each.is_remote or is_format(each, ".parquet") for each in shards),
        near=shards[0].location,
        stall_s=STALL_S + max(shard.size for shard in shards) / _SLOWEST_SCAN,
    ):
        scanned.append(facts)
        context.progress.update("Indexing shards", len(scanned), len(shards))
    pairs = list(zip(shards, scanned, strict=True))
    filled = [(shard, facts["class_names"]) for shard, facts in pairs if facts["count"]]
    for shard, class_names in filled:
        if class_names != filled[0][1]:
            raise InputError(
                f"data.path: {shard.location} and {filled[0][0].location} list different class "
                "names, so their labels don't agree. Give a pattern that picks one dataset's files."
            )
    whole = {
        "version": version,
        "base_length": len(str(base)),  # its name is a prefix of the path's, which names the entry
        "shards": [(shard.name, shard.size, shard.mtime) for shard in shards],
        "counts": [facts["count"] for facts in scanned],
        "columns": [facts["column"] for facts in scanned],
        "class_names": filled[0][1] if filled else None,
        "empty_folders": sorted({name for facts in scanned for name in facts["empty_folders"]}),
        "unused_label": next(filter(None, (facts["unused_label"] for facts in scanned)), None),
        "retry": any(facts["retry"] for facts in scanned),
        "bad": {
            f"{shard.name}/{name}" if name else shard.name: why
            for shard, facts in pairs
            for name, why in facts["bad"].items()
        },
    }
    return publish_table(entry, _schema_with(whole), batches())


def _update_part(entry: Path, shard: Shard, wanted: Wanted) -> pa.Table:
    """Return a shard's own table, after scanning the shard unless its entry is current."""
    version = digest(shard.size, shard.mtime)
    if (table := _if_version(read_table(entry, _SCHEMA), version)) is not None:
        return table
    retry = False
    try:
        scan = _scan(shard, wanted)
    except OSError as error:
        retry = not isinstance(error, Damaged)  # the file may come back, with the same version
        is_missing = isinstance(error, FileNotFoundError)
        scan = Scan(bad={"": "is missing" if is_missing else f"can't be read ({error.strerror})"})
    facts = {
        "version": version,
        "count": len(scan.members),
        "column": scan.column,
        "class_names": scan.class_names,
        "empty_folders": scan.empty_folders,
        "unused_label": scan.unused_label,
        "bad": scan.bad,
        "retry": retry,
    }
    table = pa.Table.from_batches([_batch(scan)] if scan.members else [], _schema_with(facts))
    if not retry:
        save_table(entry, table)
    return table


def _scan(shard: Shard, wanted: Wanted) -> Scan:
    if not shard.size:
        shard.location.stat()  # raises if that is because it can't be read
        raise Damaged("it is empty")
    if is_format(shard, ".parquet"):
        from harness.storage.containers.parquet import scan_parquet  # slow to import

        return scan_parquet(shard, wanted)
    return scan_zip(shard, wanted) if is_format(shard, ".zip") else scan_tar(shard, wanted)


def _batch(scan: Scan) -> pa.RecordBatch:
    ordered = sorted(scan.members, key=lambda name: scan.members[name].offset)
    names = list(map(os.fsencode, ordered))
    extents = zip(*(scan.members[name] for name in ordered), strict=True)
    columns = {
        "name": [None] * len(names),  # depends on the folder from which the shard is seen
        "inner_name": names,
        "label": list(map(scan.labels.get, ordered)),
        "by_name": sorted(range(len(names)), key=names.__getitem__),
        **dict(zip(Extent._fields, extents, strict=True)),
    }
    return pa.RecordBatch.from_pydict(columns, _SCHEMA)


def _named_under(folder: str, batch: pa.RecordBatch) -> pa.RecordBatch:
    names = pc.binary_join_element_wise(os.fsencode(folder), batch["inner_name"], b"/")
    return pa.RecordBatch.from_arrays([names, *batch.columns[1:]], schema=_SCHEMA)


def _schema_with(facts: dict[str, Any]) -> pa.Schema:
    return _SCHEMA.with_metadata({"facts": json.dumps(facts)})


def _facts(table: pa.Table) -> dict[str, Any]:
    return dict(json.loads(table.schema.metadata[b"facts"]))


def _if_version(table: pa.Table | None, version: str) -> pa.Table | None:
    """Return the table if one was found, and it is of this version."""
    is_found = table is not None and table.schema.metadata
    return table if is_found and _facts(table)["version"] == version else None
