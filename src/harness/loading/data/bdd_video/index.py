"""The frame index of a folder of videos: one Arrow file in the cache, with a row for each video.

Probing reads every packet of a video, so the index is refreshed file by file, never rebuilt whole.
"""

import os
import time
from collections.abc import Sequence, Set
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.indexing import in_parallel
from harness.loading.media.source import MediaError
from harness.loading.media.video_file import read_timeline
from harness.loading.media.video_probe import probe_video
from harness.loading.plan import Ids
from harness.loading.shuffle import subset
from harness.loading.workload import IndexContext
from harness.storage.cache import digest, load_or_build
from harness.storage.listing import Listing, data_root, file_key, list_files
from harness.storage.location import Location
from harness.storage.tables import read_table, save_table
from harness.system.progress import tracked

# A file with one of these is read or is a bad file, so some formats that FFmpeg lacks are here too.
EXTENSIONS = (
    *(".mov", ".mp4", ".m4v", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".m2t", ".mpg"),
    *(".mpeg", ".m1v", ".m2v", ".vob", ".flv", ".f4v", ".wmv", ".asf", ".3gp", ".3g2", ".ogv"),
    *(".ogm", ".mxf", ".dv", ".qt", ".divx", ".rm", ".rmvb", ".wtv", ".gif", ".nut", ".ivf"),
    *(".y4m", ".yuv", ".h264", ".264", ".h265", ".265", ".hevc", ".obu", ".mjpeg", ".mjpg"),
    *(".braw", ".r3d"),
)
_VERSION = 4
_SAVE_EVERY_S = 15

# The columns that hold a VideoInfo.
INFO_FIELDS = {
    "frames": pa.int64(),
    "height": pa.int32(),
    "width": pa.int32(),
    "pixel_rows": pa.int32(),
    "pixel_columns": pa.int32(),
    "fps": pa.float64(),
    "stream": pa.int32(),
    "codec": pa.string(),
    "orientation": pa.int8(),
    "reorder_depth": pa.int8(),
    "key_numbers": pa.list_(pa.int32()),
    "key_stamps": pa.list_(pa.int64()),
    "stamps": pa.string(),
    "from_start": pa.bool_(),
    "setup_packets": pa.list_(pa.int32()),
    "variable_rate": pa.bool_(),
    "steady": pa.bool_(),
    "plain_colour": pa.bool_(),
    "colorspace": pa.int16(),
    "transfer": pa.int16(),
    "plain_layout": pa.bool_(),
    "header_frames": pa.int64(),
    "checksum": pa.int64(),
}
# A file that is listed but not probed has its name alone. Names are bytes: not all are UTF-8.
_FILE_FIELDS = {"name": pa.binary(), "size": pa.int64(), "mtime": pa.int64(), "error": pa.string()}
# `timeline` is a compressed Timeline, or empty if the rate is constant. Finding it may take a pass
# over the whole file, so it is null until a run needs it.
_SCHEMA = pa.schema(_FILE_FIELDS | INFO_FIELDS | {"timeline": pa.binary()})


def index_videos(
    path: Location,
    limit: int | None,
    context: IndexContext,
    only: Set[str] | None = None,
    timed: bool = False,
) -> tuple[Location, pa.Table, pa.Array]:
    """Return the root folder, the rows of the chosen videos, and the names of all.

    The chosen are those whose `file_key` is in `only` or, without that, those that `limit` picks.
    With `timed`, their rows have a `timeline`.
    """

    def choose(names: Sequence[str | bytes]) -> Ids:
        if only is None:
            return subset(len(names), limit, context.seed)
        return np.flatnonzero([file_key(os.fsdecode(name)) in only for name in names])

    key = digest(str(path.resolve()))
    entry = context.cache_dir / "bdd_video" / f"index-v{_VERSION}-{key}.arrow"
    if not context.refresh:
        trusted = read_table(entry, _SCHEMA)
        if len(trusted):
            names = trusted["name"]
            rows = _take(trusted, choose(names if only is None else names.to_pylist()))
            if not rows["size"].null_count and not (timed and _lacks_timeline(rows).any()):
                return data_root(path), rows, names

    context.progress.update("Listing videos", 0, None)
    listing = list_files(path, EXTENSIONS)
    chosen = choose(listing.names)
    if not len(chosen):
        return listing.root, _SCHEMA.empty_table(), pa.array([])
    table = _refresh(entry, listing, chosen, timed, context)
    return listing.root, _take(table, chosen), table["name"]


def _refresh(
    entry: Path, listing: Listing, chosen: Ids, timed: bool, context: IndexContext
) -> pa.Table:
    """Return the index with a row for each listed file, and with the `chosen` rows up to date."""
    names = pa.array([os.fsencode(name) for name in listing.names], pa.binary())
    versions = np.array([listing.version(listing.names[row]) for row in chosen.tolist()])
    stored = _SCHEMA.empty_table()  # what `load` last read, for `update` to start from

    def load() -> pa.Table | None:
        nonlocal stored
        stored = read_table(entry, _SCHEMA)
        if _has_names(stored, names) and not len(_stale_rows(stored, chosen, versions, timed)):
            return stored
        return None

    def update() -> pa.Table:
        table = _align(stored, names)
        stale = [listing.names[row] for row in _stale_rows(table, chosen, versions, timed)]
        return _probe_and_save(entry, table, listing, stale, timed, context)

    return load_or_build(entry, load, update, context.progress)


def _take(table: pa.Table, rows: Ids) -> pa.Table:
    return table if len(rows) == len(table) else table.take(rows)


def _stale_rows(table: pa.Table, chosen: Ids, versions: Ids, timed: bool) -> Ids:
    """Return the chosen rows whose files are new, changed or bad, or lack a needed timeline.

    Bad files are tried again because a permission or a mount may have been fixed.
    """
    stored = np.stack([table[key].fill_null(-1).to_numpy() for key in ("size", "mtime")], axis=1)
    changed = (stored[chosen] != versions).any(axis=1)
    if timed:
        changed |= _lacks_timeline(table)[chosen]
    stale: Ids = chosen[changed | table["error"].is_valid().to_numpy()[chosen]]
    return stale


def _lacks_timeline(table: pa.Table) -> Any:
    return pc.and_(table["timeline"].is_null(), table["error"].is_null()).to_numpy()


def _has_names(table: pa.Table, names: pa.Array) -> bool:
    return bool(table["name"].equals(pa.chunked_array([names])))


def _align(table: pa.Table, names: pa.Array) -> pa.Table:
    """Return a row for each name: the first that the table has for it, else an empty one."""
    if _has_names(table, names):
        return table
    rows = pc.index_in(names, value_set=table["name"].combine_chunks())
    return table.take(rows).set_column(0, "name", names).combine_chunks()


def _probe_and_save(
    entry: Path,
    table: pa.Table,
    listing: Listing,
    names: list[str],
    timed: bool,
    context: IndexContext,
) -> pa.Table:
    """Probe these files into the table, saving as we go so that an interrupted run loses little."""
    unsaved: list[dict[str, Any]] = []

    def save() -> pa.Table:
        merged = pa.concat_tables([pa.Table.from_pylist(unsaved, _SCHEMA), table])
        merged = _align(merged, table["name"].combine_chunks())
        save_table(entry, merged)
        unsaved.clear()
        return merged

    saved_at = time.monotonic()
    rows = in_parallel(
        partial(_probe, listing, timed),
        names,
        lambda name: str(listing.root / name),
        holds_gil=isinstance(listing.root, Path),  # from S3, the time goes to waiting
        near=listing.root,
    )
    try:
        for row in tracked(
            rows, len(names), "Indexing videos", context.progress, " It can resume."
        ):
            unsaved.append(row)
            if time.monotonic() - saved_at > _SAVE_EVERY_S:
                table = save()
                saved_at = time.monotonic()
    finally:
        table = save()
    return table


def _probe(listing: Listing, timed: bool, name: str) -> dict[str, Any]:
    """Return a file's row of the index. A bad file's row holds its `error`."""
    size, mtime = listing.version(name)
    row = {"name": os.fsencode(name), "size": size, "mtime": mtime}
    try:
        info = probe_video(listing.root / name)
        if timed:
            timeline = read_timeline(listing.root / name, info)
            row["timeline"] = timeline.to_bytes() if timeline else b""
        return row | vars(info)
    except MediaError as error:
        return row | {"error": str(error)}
