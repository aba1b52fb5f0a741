"""The frame index of a folder of videos: one Arrow file in the cache, a row for each video."""

import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.parallel import in_parallel
from harness.loading.media.source import MediaError
from harness.loading.media.video_probe import probe_video
from harness.loading.plan import Ids
from harness.loading.shuffle import subset
from harness.loading.workload import IndexContext
from harness.storage.atomic import replacing
from harness.storage.cache import building, digest
from harness.storage.listing import Listing, is_single_file, list_files
from harness.storage.location import Location
from harness.system.progress import tracked

EXTENSIONS = (".mov", ".mp4", ".m4v", ".mkv", ".webm", ".avi", ".ts", ".mts")
_VERSION = 2
_SAVE_EVERY_S = 15

INFO_FIELDS = {
    "frames": pa.int64(),
    "height": pa.int32(),
    "width": pa.int32(),
    "fps": pa.float64(),
    "stream": pa.int32(),
    "codec": pa.string(),
    "orientation": pa.int8(),
    "reorder_depth": pa.int8(),
    "key_numbers": pa.list_(pa.int32()),
    "key_stamps": pa.list_(pa.int64()),
    "stamps": pa.string(),
    "variable_rate": pa.bool_(),
    "plain_colour": pa.bool_(),
    "plain_layout": pa.bool_(),
    "header_frames": pa.int64(),
}
# A file that is listed but not probed has its name alone. Names are bytes: not all are UTF-8.
_FILE_FIELDS = {"name": pa.binary(), "size": pa.int64(), "mtime": pa.int64(), "error": pa.string()}
_SCHEMA = pa.schema(_FILE_FIELDS | INFO_FIELDS)


def index_videos(
    path: Location, limit: int | None, context: IndexContext
) -> tuple[Location, pa.Table, int]:
    """The folder, the rows of the chosen videos under it, and how many videos it holds."""
    entry = (
        context.cache_dir / "bdd_video" / f"index-v{_VERSION}-{digest(str(path.resolve()))}.arrow"
    )
    known = _load(entry)
    if not context.refresh and len(known):
        rows = _take(known, subset(len(known), limit, context.seed))
        if not rows["size"].null_count:
            return path.parent if is_single_file(path) else path, rows, len(known)

    context.progress.update("Listing videos", 0, None)
    listing = list_files(path, EXTENSIONS)
    root, listed = listing.root, listing.names
    names = pa.array([os.fsencode(name) for name in listed], pa.binary())
    chosen = subset(len(names), limit, context.seed)
    versions = np.array([listing.version(listed[i]) for i in chosen.tolist()])
    table = _align(known, names)
    if table is not known or len(_stale(table, chosen, versions)):
        with building(entry, context.progress):
            table = _align(_load(entry), names)  # whoever held the lock may have done the work
            stale = _stale(table, chosen, versions)
            table = _update(entry, table, listing, [listed[i] for i in stale], context)
    return root, _take(table, chosen), len(names)


def _take(table: pa.Table, rows: Ids) -> pa.Table:
    return table if len(rows) == len(table) else table.take(rows)


def _stale(table: pa.Table, chosen: Ids, versions: Ids) -> Ids:
    """Rows to probe. Bad files are among them: a permission or a mount may have been fixed."""
    known = np.stack([table[key].fill_null(-1).to_numpy() for key in ("size", "mtime")], axis=1)
    changed = (known[chosen] != versions).any(axis=1)
    stale: Ids = chosen[changed | table["error"].is_valid().to_numpy()[chosen]]
    return stale


def _align(table: pa.Table, names: pa.Array) -> pa.Table:
    """A row for each name: the first that the table has for it, else an empty one."""
    if table["name"].equals(pa.chunked_array([names])):
        return table
    rows = pc.index_in(names, value_set=table["name"].combine_chunks())
    return table.take(rows).set_column(0, "name", names).combine_chunks()


def _load(entry: Path) -> pa.Table:
    try:
        # Read, not mapped: on a shared file system another job may replace the file.
        table = pa.ipc.open_file(pa.py_buffer(entry.read_bytes())).read_all()
        table.validate(full=True)
    except (OSError, pa.ArrowException):
        return _SCHEMA.empty_table()  # missing or damaged, and rebuilt either way
    return table if table.schema == _SCHEMA else _SCHEMA.empty_table()


def _update(
    entry: Path, table: pa.Table, listing: Listing, names: list[str], context: IndexContext
) -> pa.Table:
    """Probe these files, saving as we go, so that an interrupted run loses little."""
    fresh: list[dict[str, Any]] = []

    def save() -> pa.Table:
        merged = pa.concat_tables([pa.Table.from_pylist(fresh, _SCHEMA), table])
        merged = _align(merged, table["name"].combine_chunks())
        with replacing(entry) as draft, pa.OSFile(str(draft), "wb") as sink:
            with pa.ipc.new_file(sink, _SCHEMA) as writer:
                writer.write_table(merged)
        fresh.clear()
        return merged

    saved = time.monotonic()
    # FFmpeg releases the GIL, so threads will do.
    rows = in_parallel(
        partial(_probe, listing), names, lambda name: str(listing.root / name), near=listing.root
    )
    try:
        for row in tracked(
            rows, len(names), "Indexing videos", context.progress, " It can resume."
        ):
            fresh.append(row)
            if time.monotonic() - saved > _SAVE_EVERY_S:
                table, saved = save(), time.monotonic()
    finally:
        table = save()
    return table


def _probe(listing: Listing, name: str) -> dict[str, Any]:
    size, mtime = listing.version(name)
    row = {"name": os.fsencode(name), "size": size, "mtime": mtime}
    try:
        return row | vars(probe_video(listing.root / name))
    except MediaError as error:
        return row | {"error": str(error)}
