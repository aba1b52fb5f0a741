"""Arrow tables in the cache.

Most are built whole by `cached_table`, and memory-mapped by every process that reads them. An
index that is updated file by file goes through `read_table` and `save_table` instead.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from harness.storage.atomic import replacing
from harness.storage.cache import CacheContext, load_or_build

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def cached_table(
    entry: Path,
    schema: pa.Schema,
    version: Callable[[], str],
    build: Callable[[], Iterable[pa.RecordBatch]],
    context: CacheContext,
    outdated: Callable[[pa.Table], bool] = lambda table: False,
) -> pa.Table:
    """Return the table at `entry`, building it unless it was made from this version of its sources.

    `outdated` can reject a table whose version matches: a file that the table calls bad may have
    been repaired. Neither it nor `version` is called for a table that `context` trusts.
    """
    if not context.refresh:
        trusted = _map_if_valid(entry, schema)
        if trusted is not None:
            return trusted
    current_version = version()

    def load() -> pa.Table | None:
        table = _map_if_valid(entry, schema)
        return table if table is not None and table_version(table) == current_version else None

    def write() -> pa.Table:
        versioned = schema.with_metadata({"version": current_version})
        with replacing(entry) as draft, pa.OSFile(str(draft), "wb") as sink:
            with pa.ipc.new_stream(sink, versioned) as writer:
                for batch in build():
                    writer.write_batch(batch)
        return map_table(entry)

    # `outdated` is asked only about a table from before this call, not one that we waited for.
    existing = load()
    if existing is None:
        return load_or_build(entry, load, write, context.progress)
    if outdated(existing):
        return load_or_build(entry, lambda: None, write, context.progress)
    return existing


def values_by_row(column: pa.ChunkedArray) -> dict[int, str]:
    """Return the values of a column that is mostly null, by row number."""
    if column.null_count == len(column):
        return {}
    rows = pc.indices_nonzero(column.is_valid())
    return dict(zip(rows.to_pylist(), column.drop_null().to_pylist(), strict=True))


def table_version(table: pa.Table) -> str:
    """Return the version of the sources that `cached_table` built this table from."""
    return str((table.schema.metadata or {}).get(b"version", b"").decode())


def map_table(entry: Path) -> pa.Table:
    """Memory-map a table that `cached_table` wrote, or raise if it is not whole."""
    file = pa.memory_map(str(entry))
    table = pa.ipc.open_stream(file).read_all()
    # Arrow takes a cut between two batches, or a run of zeros, for the end of the stream.
    if file.tell() != file.size() or file.read_at(8, file.size() - 8) != _END_OF_STREAM:
        raise pa.ArrowInvalid(f"{entry} is cut short")
    table.validate()
    return table


def _map_if_valid(entry: Path, schema: pa.Schema) -> pa.Table | None:
    try:
        table = map_table(entry)
    except (OSError, pa.ArrowException):
        return None  # missing or damaged
    return table if table.schema.equals(schema) else None


def read_table(entry: Path, schema: pa.Schema) -> pa.Table:
    """Return the table that `save_table` wrote, or an empty one if it is missing or damaged.

    It is read, not mapped: on a shared file system another job may replace the file at any time.
    """
    try:
        table = pa.ipc.open_file(pa.py_buffer(entry.read_bytes())).read_all()
        table.validate(full=True)
    except (OSError, pa.ArrowException):
        return schema.empty_table()
    return table if table.schema.equals(schema) else schema.empty_table()


def save_table(entry: Path, table: pa.Table) -> None:
    """Replace the file at `entry` with this table, atomically."""
    with replacing(entry) as draft, pa.OSFile(str(draft), "wb") as sink:
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
