"""Listing a workload's files, and telling when they have changed."""

import os
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.storage.cache import CACHE_MARKER, CacheContext
from harness.storage.containers.index import ShardIndex, index_entry, index_shards, trusted_index
from harness.storage.containers.path import ContainerPath
from harness.storage.containers.patterns import (
    COMPRESSED_TARS,
    SHARD_EXTENSIONS,
    expand,
    split_pattern,
)
from harness.storage.containers.shard import Shard, Wanted
from harness.storage.containers.tar import refuse_compressed
from harness.storage.location import Location, require_path, stored_in
from harness.storage.outputs import outputs_among
from harness.storage.parallel import in_parallel
from harness.storage.s3_path import S3Path
from harness.storage.tables import forget_table, has_table
from harness.system.errors import InputError

_PLACEHOLDER = re.compile(r"(?i)\.|(readme|notes?|empty|keep|placeholder|thumbs|desktop)(\.|$)")


class Listing(NamedTuple):
    """The files that `list_files` found."""

    root: Location
    names: Sequence[str]  # relative to the root; loose files are sorted, members in stored order
    known: Mapping[str, tuple[int, int]]  # each file's version, which only S3's listing tells

    @property
    def members(self) -> ShardIndex | None:
        """The index of the shards that hold the files, or None if they are loose."""
        return self.root.index if isinstance(self.root, ContainerPath) else None

    def version(self, name: str) -> tuple[int, int]:
        """Return the `file_version` of a listed file, without a request if S3 has told it."""
        if isinstance(self.root, Path):
            return file_version(f"{self.root}/{name}")  # several times faster than with Path
        return self.known.get(name) or file_version(self.root / name)


def name_extensions(extensions: Collection[str]) -> str:
    """Return the first of these extensions, for a message."""
    return ", ".join(list(extensions)[:10]) + " or similar" * (len(extensions) > 10)


def file_version(path: str | Location) -> tuple[int, int]:
    """Return the file's size and modification time, or zeros if it can't be read."""
    try:
        status = os.stat(path) if isinstance(path, str) else path.stat()
    except OSError:
        return 0, 0  # reading it will say why
    return status.st_size, status.st_mtime_ns


def list_files(
    path: Location,
    extensions: Collection[str],
    context: CacheContext | None = None,
    label: str | None = None,
    column: str | None = None,
) -> Listing:
    """List the files at or below `path` that have one of these extensions.

    Extensions match in any letter case. Hidden files and folders are passed over, and so are the
    harness's own outputs and cache. Links are followed, and a broken one is listed so that it gets
    reported.

    Given a `context`, `path` may be a pattern, and if it names no loose file, the members of its
    tar, zip and Parquet files are listed. `label` is the field of their `.json` members, or the
    Parquet column, that holds the labels. `column` is the Parquet column that holds the media.
    """
    path, endings = stored_in(path), tuple(extensions)
    if context is None:
        return _found(_list(path, endings), path, endings)
    wanted = Wanted(tuple(sorted(endings)), label, column)
    entry = index_entry(path, wanted, context)
    if not context.refresh and (index := trusted_index(entry, path)):
        return Listing(ContainerPath(index), index, {})

    packed = SHARD_EXTENSIONS + COMPRESSED_TARS
    if pattern := split_pattern(path):
        listing = _list_pattern(*pattern, endings + packed)
    else:
        listing = _list(path, endings + packed)
    root, names, known = _found(listing, path, endings)
    if loose := [name for name in names if not name.lower().endswith(packed)]:
        forget_table(entry)  # it must not be trusted later
        if len(loose) < len(names):
            known = {name: known[name] for name in loose if name in known}
        return Listing(root, loose, known)

    base = stored_in(root)
    for name in names:
        if name.lower().endswith(COMPRESSED_TARS):
            refuse_compressed(base / name)
    versions = in_parallel(listing.version, names, str, near=base)
    shards = [Shard(name, base / name, *at) for name, at in zip(names, versions, strict=True)]
    index = index_shards(entry, base, shards, wanted, context)
    if not index:
        bad = "".join(f" {base / name} {why}." for name, why in list(index.bad.items())[:3])
        raise InputError(
            f"data.path: {path} holds no readable {name_extensions(endings)} member, and no "
            f"Parquet column of bytes.{bad or ' Give the files that hold the data itself.'}"
        )
    return Listing(ContainerPath(index), index, {})


def has_shard_index(
    path: Location,
    extensions: Collection[str],
    context: CacheContext,
    label: str | None = None,
    column: str | None = None,
) -> bool:
    """Say whether the last `list_files` with these arguments found shards, without listing."""
    wanted = Wanted(tuple(sorted(extensions)), label, column)
    return has_table(index_entry(stored_in(path), wanted, context))


def _found(listing: Listing, path: Location, extensions: Collection[str]) -> Listing:
    """Return the listing, unless it is empty."""
    if not listing.names:
        raise InputError(
            f"data.path: {path} holds no {name_extensions(extensions) or 'data'} file, at any "
            "depth. Give the folder that holds the data."
        )
    return listing


def _list_pattern(folder: Path | S3Path, pattern: str, endings: tuple[str, ...]) -> Listing:
    require_path(folder)
    found = expand(folder, pattern)
    names = sorted(name for name in found if name.lower().endswith(endings))
    if not names:
        raise InputError(
            f"data.path: no data file or shard in {folder} matches {pattern}. Check the pattern, "
            "or give the folder."
        )
    return Listing(folder, names, {name: at for name in names if (at := found[name])})


def _list(path: Path | S3Path, endings: tuple[str, ...]) -> Listing:
    require_path(path, may_be_pattern=False)
    if is_single_file(path):
        return Listing(path.parent, [path.name], {})
    s3_versions = {}
    if isinstance(path, S3Path):
        caches = []
        for name, version in path.walk():
            if name.endswith(f"/{CACHE_MARKER}"):
                caches.append(name.removesuffix(CACHE_MARKER))
            is_hidden = "/." in f"/{name}"
            if name.lower().endswith(endings) and not is_hidden:
                s3_versions[name] = version
        cached = tuple(caches)
        names = sorted(name for name in s3_versions if not name.startswith(cached))
    else:
        names = sorted(_walk(str(path), endings))
    if outputs := outputs_among(path, names):
        names = [name for name in names if name not in outputs]
    if s3_versions and len(s3_versions) > len(names):
        s3_versions = {name: s3_versions[name] for name in names}
    return Listing(path, names, s3_versions)


def empty_folders(root: Location, filled: Collection[str]) -> list[str]:
    """Return the folders at the top of `root` that hold nothing, or only placeholder files.

    Those in `filled` are known to hold data, and are not looked into.
    """

    if isinstance(root, ContainerPath):
        return []

    def files_in(folder: Path | S3Path) -> Iterator[str]:
        if isinstance(folder, S3Path):
            return (posixpath.basename(name) for name, _ in folder.walk())
        return (name for _, _, names in os.walk(folder) for name in names)

    names = root.folders() if isinstance(root, S3Path) else next(os.walk(root))[1]
    return [
        name
        for name in set(names).difference(filled, ["", "lost+found"])
        if not name.startswith((".", "__", "@", "$"))  # such as __MACOSX and $RECYCLE.BIN
        and all(map(_PLACEHOLDER.match, files_in(root / name)))
    ]


def data_root(path: Location) -> Location:
    """Return the folder that file names start from: `path`, a file's parent, or a pattern's."""
    if pattern := split_pattern(stored_in(path)):
        return pattern[0]
    return path.parent if is_single_file(path) else path


def is_single_file(path: Location) -> bool:
    """Return whether `path` is not a folder.

    In S3 a name can be both an object and a prefix. It is then taken for the folder.
    """
    try:
        return not path.is_dir()
    except PermissionError:  # these credentials may read, but not list
        return True


def _walk(root: str, extensions: tuple[str, ...]) -> Iterator[str]:
    """Yield the names of matching files under `root`, entering each real folder only once."""
    pending = [(root, "")]
    seen = set()
    while pending:
        folder, prefix = pending.pop()
        real = os.path.realpath(folder)
        if real in seen:
            continue
        seen.add(real)
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            raise InputError(
                f"data.path: can't list {folder}: {error.strerror}. Make it a readable folder."
            ) from None
        if prefix and any(entry.name == CACHE_MARKER for entry in entries):
            continue
        subfolders = []
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                # ext4 keeps a lost+found that only root may read at the top of each volume.
                if entry.name != "lost+found":
                    subfolders.append((entry.path, f"{prefix}{entry.name}/"))
            elif entry.name.lower().endswith(extensions) and (
                entry.is_file() or not os.path.exists(entry.path)
            ):
                yield prefix + entry.name
        pending += sorted(subfolders, reverse=True)
