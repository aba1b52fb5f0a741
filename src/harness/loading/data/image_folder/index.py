"""The index of an image folder, its images' headers, and generated sample photographs."""

import heapq
import os
import zlib
from collections.abc import Iterator, Set
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.bdd_video.samples import scene
from harness.loading.data.image_folder.config import ImageFolderConfig
from harness.loading.data.indexing import in_parallel
from harness.loading.data.labels import top_folders
from harness.loading.media.image import EXTENSIONS, is_plain, probe_opened
from harness.loading.media.source import MediaError, open_source
from harness.loading.shuffle import subset
from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder, digest
from harness.storage.listing import data_root, file_key, list_files
from harness.storage.location import Location
from harness.storage.tables import cached_table, table_version
from harness.system.progress import tracked

_VERSION = 4
_HASHED_FILES, _HASHED_BYTES = 16, 1 << 16
_TAIL_BYTES = 1024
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
_HEADERS = pa.schema(
    {"plain": pa.bool_(), "turned": pa.bool_(), "alpha": pa.bool_(), "error": pa.string()}
)


def index_images(
    path: Location, config: ImageFolderConfig, context: IndexContext, only: Set[str] | None
) -> pa.Table:
    """Return a row for each image whose `file_key` is in `only`, or else that the limit picks."""

    @cache
    def listed() -> tuple[list[str], list[str], list[tuple[int, int]]]:
        """Return all names, the chosen names, and the versions of the chosen files."""
        context.progress.update("Listing images", 0, None)
        listing = list_files(path, EXTENSIONS)
        if only is None:
            chosen = subset(len(listing.names), config.limit, context.seed).tolist()
            names = [listing.names[number] for number in chosen]
        else:
            names = [name for name in listing.names if file_key(name) in only]
        return listing.names, names, list(map(listing.version, names))

    def checksums_of(names: list[str]) -> Iterator[int]:
        root = data_root(path)
        return in_parallel(_checksum, [root / name for name in names], str, near=root)

    def any_repaired(index: pa.Table) -> bool:
        unread = index.filter(pc.equal(index["checksum"], -1))["name"].to_pylist()
        return bool(unread) and max(checksums_of(list(map(os.fsdecode, unread)))) >= 0

    def build() -> Iterator[pa.RecordBatch]:
        all_names, names, versions = listed()
        folders = list(map(os.fsencode, top_folders(all_names)))
        hashed = heapq.nsmallest(_HASHED_FILES, names, key=lambda n: zlib.crc32(os.fsencode(n)))
        checksums = dict(zip(hashed, checksums_of(hashed), strict=True))
        columns = {
            "name": list(map(os.fsencode, names)),
            "size": [size for size, _ in versions],
            "mtime": [mtime for _, mtime in versions],
            "checksum": list(map(checksums.get, names)),
            "files": [len(all_names)] * len(names),
            "folders": [None if row else folders for row in range(len(names))],
        }
        yield pa.RecordBatch.from_pydict(columns, _SCHEMA)

    entry = _entry("index", path, config, context, only)
    return cached_table(entry, _SCHEMA, lambda: digest(listed()), build, context, any_repaired)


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

    def vet(rows: pa.Table) -> Iterator[dict[str, Any]]:
        paths = [root / os.fsdecode(name) for name in rows["name"].to_pylist()]
        headers = in_parallel(_header, paths, str, near=root)
        return tracked(headers, len(paths), "Checking images", context.progress)

    def build() -> Iterator[pa.RecordBatch]:
        yield pa.RecordBatch.from_pylist(list(vet(index)), _HEADERS)

    def any_repaired(headers: pa.Table) -> bool:
        bad = index.filter(headers["error"].is_valid())
        return any(not header.get("error") for header in vet(bad))

    entry = _entry("headers", root, config, context, only)
    return cached_table(entry, _HEADERS, lambda: table_version(index), build, context, any_repaired)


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


def _checksum(path: Location) -> int:
    try:
        with open_source(path) as file:
            return zlib.crc32(file.read(_HASHED_BYTES))
    except (MediaError, OSError):
        return -1


def _header(path: Location) -> dict[str, Any]:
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
