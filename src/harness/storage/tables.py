"""Arrow tables in the cache. Each file ends in a checksum, and a damaged one counts as missing.

Most are built whole by `cached_table`, and memory-mapped by every process that reads them. Such a
table is never replaced: each version has a file of its own, and a small pointer file names the
latest. A table that is updated often goes through `read_table` and `save_table`, and is not mapped.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from harness.storage.atomic import drafting, publish, replacing
from harness.storage.cache import CacheContext, load_or_build
from harness.storage.leases import hold, remove_unused

_CHECKSUM_BYTES = 8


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
        trusted = latest_table(entry, schema)
        if trusted is not None:
            return trusted
    current_version = version()

    def load() -> pa.Table | None:
        table = latest_table(entry, schema)
        return table if table is not None and table_version(table) == current_version else None

    def write() -> pa.Table:
        return publish_table(entry, schema.with_metadata({"version": current_version}), build())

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


def table_file(table: pa.Table) -> Path:
    """Return the file that a table is mapped from, for `map_table` in a worker."""
    return Path(os.fsdecode(table.schema.metadata[b"file"]))


def has_table(entry: Path) -> bool:
    """Say whether a version of this entry has been published."""
    return _pointer(entry).exists()


def forget_table(entry: Path) -> None:
    """Leave `entry` without a latest version. Its files stay for those who read them."""
    if has_table(entry):  # else the cache may be read-only
        _pointer(entry).unlink(missing_ok=True)


def publish_table(entry: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> pa.Table:
    """Write a new version of `entry`, make it the latest, and return it mapped."""
    with drafting(entry) as draft:
        checksum = _write(draft, schema, batches)
        # Jobs that build the same table share one file, unless the file of that name is damaged.
        for attempt in count():
            file = entry.with_suffix(f".{checksum.hex()}-{attempt}.arrow")
            hold(file.parent, [file])
            if publish(draft, file) or _is_intact(file):
                break
    with replacing(_pointer(entry)) as draft:
        draft.write_text(file.name)
    _remove_other_versions(entry, file)
    return map_table(file)


def latest_table(entry: Path, schema: pa.Schema) -> pa.Table | None:
    """Map the latest version of `entry`, unless it is missing, damaged or of another schema."""
    with suppress(OSError, ValueError, pa.ArrowException):
        file = entry.with_name(_pointer(entry).read_text())
        hold(file.parent, [file])
        if _is_intact(file) and (table := map_table(file)).schema.equals(schema):
            _remove_other_versions(entry, file)
            return table
    return None


def map_table(file: Path) -> pa.Table:
    """Memory-map one version of a table, whose checksum this process or its parent has checked."""
    table = pa.ipc.open_stream(pa.memory_map(str(file))).read_all()
    metadata = (table.schema.metadata or {}) | {b"file": os.fsencode(file)}
    return table.replace_schema_metadata(metadata)


def read_table(entry: Path, schema: pa.Schema) -> pa.Table:
    """Return the table that `save_table` wrote, or an empty one if it is missing or damaged.

    It is read, not mapped: on a shared file system another job may replace the file at any time.
    """
    with suppress(OSError, pa.ArrowException):
        data = memoryview(entry.read_bytes())
        if xxhash.xxh3_64_digest(data[:-_CHECKSUM_BYTES]) == data[-_CHECKSUM_BYTES:]:
            table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
            if table.schema.equals(schema):
                return table
    return schema.empty_table()


def save_table(entry: Path, table: pa.Table) -> None:
    """Replace the file at `entry` with this table, atomically."""
    with replacing(entry) as draft:
        _write(draft, table.schema, table.to_batches())


def _pointer(entry: Path) -> Path:
    return entry.with_suffix(".latest")


def _remove_other_versions(entry: Path, latest: Path) -> None:
    versions = entry.parent.glob(f"{entry.stem}.*.arrow")
    remove_unused(entry.parent, (file for file in versions if file != latest))


def _write(file: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> bytes:
    """Write an Arrow stream and then its checksum, which is returned."""
    with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    checksum, _ = _checksum(file, file.stat().st_size)
    with file.open("ab") as end:
        end.write(checksum)
    return checksum


def _is_intact(file: Path) -> bool:
    """Say whether a published file has the checksum that ends it and that its name holds."""
    try:
        checksum, rest = _checksum(file, file.stat().st_size - _CHECKSUM_BYTES)
    except OSError:
        return False
    return checksum == rest and checksum.hex() in file.name


def _checksum(file: Path, size: int) -> tuple[bytes, bytes]:
    """Return the checksum of a file's first `size` bytes, and the bytes that follow them."""
    state = xxhash.xxh3_64()
    with file.open("rb") as source:  # mapped pages would count as the process's memory
        while size > 0 and (block := source.read(min(size, 1 << 20))):
            state.update(block)
            size -= len(block)
        return state.digest(), source.read(_CHECKSUM_BYTES)
