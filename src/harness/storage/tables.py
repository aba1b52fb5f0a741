"""Arrow tables in the cache: built once, and memory-mapped by all who read them."""

from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow as pa

from harness.storage.atomic import replacing
from harness.storage.cache import CacheContext, building


def map_table(entry: Path) -> pa.Table:
    return pa.ipc.open_stream(pa.memory_map(str(entry))).read_all()


def cached_table(
    entry: Path,
    schema: pa.Schema,
    version: Callable[[], str],
    build: Callable[[], Iterable[pa.RecordBatch]],
    context: CacheContext,
    outdated: Callable[[pa.Table], bool] = lambda table: False,
) -> pa.Table:
    """The table at `entry`, built anew unless it was made from this version of its sources.

    `outdated` is a last look at one that was: a file that it calls bad may have been mended.
    """

    def current(wanted: str | None) -> pa.Table | None:
        try:
            table = map_table(entry)
        except (OSError, pa.ArrowException):
            return None  # missing or damaged
        fresh = wanted is None or table_version(table) == wanted
        return table if fresh and table.schema.equals(schema) else None

    if not context.refresh and (table := current(None)) is not None:
        return table
    wanted = version()
    found = current(wanted)
    if found is not None and not outdated(found):
        return found
    with building(entry, context.progress):
        # Whoever held the lock may have done the work.
        if found is not None or current(wanted) is None:
            with replacing(entry) as draft, pa.OSFile(str(draft), "wb") as sink:
                with pa.ipc.new_stream(sink, schema.with_metadata({"version": wanted})) as writer:
                    for batch in build():
                        writer.write_batch(batch)
        return map_table(entry)


def table_version(table: pa.Table) -> str:
    return str((table.schema.metadata or {}).get(b"version", b"").decode())
