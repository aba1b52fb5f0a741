"""The frame index of a set of videos: one Arrow file in the cache, with a row for each video.

Probing reads every packet of a video, so the index is refreshed file by file, never rebuilt whole.
"""

import os
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.indexing import (
    FileIndex,
    Row,
    index_schema,
    name_array,
    take_rows,
    versions_of,
)
from harness.loading.data.members import Members
from harness.loading.media.source import MediaError
from harness.loading.media.video_file import read_timeline
from harness.loading.media.video_probe import probe_video
from harness.loading.plan import Ids
from harness.loading.shuffle import subset
from harness.loading.workload import IndexContext
from harness.storage.cache import digest
from harness.storage.listing import Listing, data_root, list_files
from harness.storage.location import Location, file_key, stored_in
from harness.storage.tables import read_table

# A file with one of these is read or is a bad file, so some formats that FFmpeg lacks are here too.
EXTENSIONS = (
    *(".mov", ".mp4", ".m4v", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".m2t", ".mpg"),
    *(".mpeg", ".m1v", ".m2v", ".vob", ".flv", ".f4v", ".wmv", ".asf", ".3gp", ".3g2", ".ogv"),
    *(".ogm", ".mxf", ".dv", ".qt", ".divx", ".rm", ".rmvb", ".wtv", ".gif", ".nut", ".ivf"),
    *(".y4m", ".yuv", ".h264", ".264", ".h265", ".265", ".hevc", ".obu", ".mjpeg", ".mjpg"),
    *(".braw", ".r3d"),
)
_VERSION = 4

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
# `timeline` is a compressed Timeline, or empty if the rate is constant. Finding it may take a pass
# over the whole file, so it is null until a run needs it.
_SCHEMA = index_schema(INFO_FIELDS | {"timeline": pa.binary()})


def index_videos(
    path: Location,
    limit: int | None,
    context: IndexContext,
    only: Set[str] | None = None,
    timed: bool = False,
    listing: Listing | None = None,
) -> tuple[Location, pa.Table, pa.Array]:
    """Index loose videos. Return the root folder, the rows of the chosen, and the names of all.

    The chosen are those whose `file_key` is in `only` or, without that, those that `limit` picks.
    With `timed`, their rows have a `timeline`. `listing` is that of `path`, if the caller has it.
    """

    def choose(names: Sequence[str | bytes]) -> Ids:
        if only is None:
            return subset(len(names), limit, context.seed)
        return np.flatnonzero([file_key(os.fsdecode(name)) in only for name in names])

    entry = _entry(context, str(path.resolve()))
    if not context.refresh:
        trusted = read_table(entry, _SCHEMA)
        if len(trusted):
            names = trusted["name"]
            rows = take_rows(trusted, choose(names if only is None else names.to_pylist()))
            if not rows["size"].null_count and not (timed and _lacks_timeline(rows).any()):
                return data_root(path), rows, names

    context.progress.update("Listing videos", 0, None)
    listing = listing or list_files(path, EXTENSIONS)
    chosen = choose(listing.names)
    if not len(chosen):
        return listing.root, _SCHEMA.empty_table(), pa.array([])
    versions = [listing.version(listing.names[file]) for file in chosen.tolist()]
    index = _file_index(entry, listing.root, listing.names, context, timed)
    table = index.update(name_array(listing.names), versions, chosen)
    return listing.root, take_rows(table, chosen), table["name"]


def index_members(
    path: Location, members: Members, column: str | None, context: IndexContext, timed: bool
) -> pa.Table:
    """Index the videos in shards. Return a row for each of `members.files`, with its `row`.

    `column` is `data.media_column`, which decides what a Parquet row's name stands for.
    """
    root, files = members.root, members.files
    rows = files["row"].to_numpy()
    versions = versions_of(files)
    entry = _entry(context, str(path.resolve()), "shards", column)
    index = _file_index(entry, root, root.index, context, timed)
    table = index.update(root.index.names.combine_chunks(), versions, rows)
    return take_rows(table, rows).append_column("row", files["row"])


def _entry(context: IndexContext, *key: object) -> Path:
    return context.cache_dir / "bdd_video" / f"index-v{_VERSION}-{digest(*key)}.arrow"


def _file_index(
    entry: Path, root: Location, names: Sequence[str], context: IndexContext, timed: bool
) -> FileIndex:
    return FileIndex(
        entry,
        _SCHEMA,
        context,
        "Indexing videos",
        read=lambda file: _probe(root / names[file], timed),
        location=lambda file: root / names[file],
        is_incomplete=_lacks_timeline if timed else None,
        holds_gil=isinstance(stored_in(root), Path),  # from S3, the time goes to waiting
    )


def _lacks_timeline(table: pa.Table) -> Any:
    return pc.and_(table["timeline"].is_null(), table["error"].is_null()).to_numpy()


def _probe(path: Location, timed: bool) -> Row:
    """Return a video's columns of the index, or a bad file's `error`."""
    try:
        info = probe_video(path)
        if not timed:
            return dict(vars(info))
        timeline = read_timeline(path, info)
    except MediaError as error:
        return {"error": str(error)}
    return vars(info) | {"timeline": timeline.to_bytes() if timeline else b""}
