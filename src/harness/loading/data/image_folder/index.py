"""The index of an image folder, its images' headers, and generated sample photographs."""

import heapq
import os
import zlib
from collections.abc import Iterator, Set
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa

from harness.loading.data.bdd_video.samples import scene
from harness.loading.data.image_folder.config import ImageFolderConfig
from harness.loading.data.indexing import FileIndex, Row, index_schema, name_array, versions_of
from harness.loading.data.labels import top_folders
from harness.loading.data.pictures import cached_checksums
from harness.loading.media.image import EXTENSIONS, is_plain, probe_opened
from harness.loading.media.source import MediaError, open_source
from harness.loading.plan import Integers, Locality
from harness.loading.shuffle import subset
from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder, digest
from harness.storage.listing import Listing, data_root, list_files
from harness.storage.location import Location, file_key
from harness.storage.tables import cached_table

_VERSION = 5
HASHED_FILES = 16
_TAIL_BYTES = 1024
# The runs decide the order of an epoch, so changing these would invalidate stored loader states.
_RUN, LONGEST_RUN, _STRETCHES = 32, 1024, 24
# Names are bytes: not all are UTF-8. `files` counts all of them, chosen or not. Only the first row
# has `folders`, which are all those at the top of the data. `checksum` is of a file's first bytes.
# Only a few files have one, and it is -1 if the file could not be read.
_SCHEMA = pa.schema(
    {
        "name": pa.binary(),
        "size": pa.int64(),
        "mtime": pa.int64(),
        "checksum": pa.int64(),
        "files": pa.int64(),
        "folders": pa.list_(pa.binary()),
    }
)
_HEADERS = index_schema(dict.fromkeys(("plain", "turned", "alpha"), pa.bool_()))


def index_images(
    path: Location,
    config: ImageFolderConfig,
    context: IndexContext,
    only: Set[str] | None,
    known: Listing | None = None,
) -> pa.Table:
    """Return a row for each loose image whose `file_key` is in `only`, or that the limit picks.

    `known` is the listing of `path`, if the caller has it.
    """

    @cache
    def listed() -> tuple[list[str], list[str], list[tuple[int, int]]]:
        """Return all names, the chosen names, and the versions of the chosen files."""
        context.progress.update("Listing images", 0, None)
        listing = known or list_files(path, EXTENSIONS)
        if only is None:
            chosen = subset(len(listing.names), config.limit, context.seed).tolist()
            names = [listing.names[number] for number in chosen]
        else:
            names = [name for name in listing.names if file_key(name) in only]
        return list(listing.names), names, list(map(listing.version, names))

    @cache
    def checksums() -> dict[str, int]:
        """Return the checksums of a few files, which their names alone pick."""
        _, names, versions = listed()
        hashed = heapq.nsmallest(
            HASHED_FILES, range(len(names)), key=lambda n: zlib.crc32(os.fsencode(names[n]))
        )
        chosen = [names[n] for n in hashed]
        entry = _entry("checksums", path, config, context, only)
        values = cached_checksums(
            entry, data_root(path), name_array(chosen), [versions[n] for n in hashed], context
        )
        return dict(zip(chosen, values, strict=True))

    def build() -> Iterator[pa.RecordBatch]:
        all_names, names, versions = listed()
        folders = list(map(os.fsencode, top_folders(all_names)))
        columns = {
            "name": list(map(os.fsencode, names)),
            "size": [size for size, _ in versions],
            "mtime": [mtime for _, mtime in versions],
            "checksum": list(map(checksums().get, names)),
            "files": [len(all_names)] * len(names),
            "folders": [None if row else folders for row in range(len(names))],
        }
        yield pa.RecordBatch.from_pydict(columns, _SCHEMA)

    entry = _entry("index", path, config, context, only)
    return cached_table(entry, _SCHEMA, lambda: digest(listed(), checksums()), build, context)


def runs_in_shards(shards: Integers, groups: Integers | None) -> Locality:
    """Cut members, which are in stored order, into runs that are each fetched in one read.

    `shards` has each member's shard, and `groups` its row group if the shards are Parquet files.
    """
    is_first = np.append(True, shards[1:] != shards[:-1])
    if groups is not None:
        is_first[1:] |= groups[1:] != groups[:-1]
    starts = np.flatnonzero(is_first)
    lengths = np.diff(starts, append=len(shards))
    # Reading any row costs its whole row group, so only one too large for the window is cut.
    counts = np.maximum(1, lengths // _RUN) if groups is None else -(-lengths // LONGEST_RUN)
    part = np.repeat(np.arange(len(starts)), counts)
    within = np.arange(len(part)) - (np.cumsum(counts) - counts)[part]
    bounds = np.append(starts[part] + lengths[part] * within // counts[part], len(shards))
    # `chunked` spreads each source evenly over an epoch. With equal stretches of the data as the
    # sources, each window draws on all of it, even if that is one tar that is sorted by class.
    return Locality(bounds, np.arange(len(part)) * min(_STRETCHES, len(part)) // len(part))


def vet_images(
    root: Location,
    index: pa.Table,
    config: ImageFolderConfig,
    context: IndexContext,
    only: Set[str] | None,
) -> pa.Table:
    """Return a row for each image of the index, which says whether DALI may decode it.

    This reads only an image's first and last bytes. Without it, DALI would decode a decompression
    bomb, and fill a file that is cut short with grey.
    """
    names = index["name"].combine_chunks()

    def path(file: int) -> Location:
        return root / os.fsdecode(names[file].as_py())

    return FileIndex(
        _entry("headers", root, config, context, only),
        _HEADERS,
        context,
        "Checking images",
        read=lambda file: _header(path(file)),
        location=path,
    ).update(names, versions_of(index))


def _entry(
    kind: str,
    path: Location,
    config: ImageFolderConfig,
    context: IndexContext,
    only: Set[str] | None,
) -> Path:
    subset_key = None if config.limit is None else (config.limit, context.seed)
    name = digest(str(path.resolve()), config.path, subset_key, only and sorted(only))
    return context.cache_dir / "image_folder" / f"{kind}-v{_VERSION}-{name}.arrow"


def _header(path: Location) -> Row:
    try:
        with open_source(path) as file:
            info = probe_opened(file)
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return {
                "plain": is_plain(file.read(), info),
                "turned": bool(info.orientation),
                "alpha": info.has_alpha,
            }
    except MediaError as error:
        return {"plain": False, "turned": False, "alpha": False, "error": str(error)}


_CLASSES = ("dawn", "day", "dusk", "night")
_SCENES, _COPIES = 16, 16


def sample_images(context: IndexContext) -> Path:
    """Return the folder of sample images, generating it on first use."""

    def fill(folder: Path) -> None:
        for number in range(_SCENES):
            context.progress.update("Generating sample images", number, _SCENES)
            label = number % len(_CLASSES)
            data = photograph(number, light=1 - label / 5)
            (folder / _CLASSES[label]).mkdir(exist_ok=True)
            for copy in range(_COPIES):
                (folder / _CLASSES[label] / f"{number:02}-{copy:02}.jpg").write_bytes(data)

    return cached_folder(context.cache_dir / "image_folder" / "samples-v1", fill, context.progress)


def photograph(seed: int, light: float = 1) -> bytes:
    """Return a generated JPEG. `light` scales its brightness."""
    pixels = cv2.convertScaleAbs(scene(np.random.default_rng(seed))[..., ::-1], alpha=light)
    large = cv2.resize(pixels, (1920, 1440))
    return cv2.imencode(".jpg", large, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
