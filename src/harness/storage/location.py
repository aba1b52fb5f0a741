"""A `Location` is a local path, an S3 path or a shard's member: resolving and fetching them."""

import os
import posixpath
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from harness.storage.containers.path import ContainerPath, fetch_members
from harness.storage.containers.patterns import split_pattern
from harness.storage.s3_client import Access, request_pool
from harness.storage.s3_path import SCHEME, S3Path, prefetched
from harness.system.errors import InputError

Location: TypeAlias = Path | S3Path | ContainerPath


def file_key(name: str) -> str:
    """Return a file's name in the form that all ways of typing it share."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


def stored_in(path: Location) -> Path | S3Path:
    """Return the real file or folder behind a location. For a member, that is its shard."""
    return path.shard if isinstance(path, ContainerPath) else path


def locate(name: str, access: Access, folder: Location | None = None) -> Location:
    """Return the location that a user means by this name.

    A relative name starts at `folder`, or at the working directory if there is none.
    """
    if name[: len(SCHEME)].lower() == SCHEME:
        bucket, _, key = name[len(SCHEME) :].partition("/")
        return S3Path(bucket, key.rstrip("/"), access)
    if isinstance(folder, ContainerPath):
        folder = folder.base
    if isinstance(folder, S3Path) and not name.startswith(("/", "~/")):
        return S3Path(folder.bucket, posixpath.normpath((folder / name).key), access)
    path = Path(os.path.expanduser(name))
    return folder / path if isinstance(folder, Path) else path.absolute()


def require_path(path: Location, may_be_pattern: bool = True) -> None:
    """Raise an InputError that names `data.path` unless there is data at `path`.

    Of a pattern, only the folder must exist.
    """
    path = stored_in(path)
    if may_be_pattern and (pattern := split_pattern(path)):
        path = pattern[0]
    try:
        if isinstance(path, Path):
            path.stat()
        else:
            _require_objects(path)
    except OSError as error:
        raise InputError(
            f"data.path: can't open {path}: {error.strerror}. Give the path of the "
            "data, or leave data.path out to use generated samples."
        ) from None


def _require_objects(path: S3Path) -> None:
    # A listing comes first, since its refusal says why and that of a HEAD request doesn't.
    try:
        if path.is_dir():
            return
    except PermissionError:
        if not path.key:
            raise
    path.stat()


def fetch_all(paths: Sequence[Location]) -> Iterator[bytes | OSError]:
    """Yield each file's bytes or error, in order.

    Members of one listing that lie side by side share a read. In S3, `data.concurrency` requests
    are in flight.
    """

    def fetch(path: Location) -> bytes | OSError:
        try:
            return path.read_bytes()
        except OSError as error:
            return error

    members = [path for path in paths if isinstance(path, ContainerPath)]
    if len(members) == len(paths):
        return fetch_members(members)
    if isinstance(paths[0], S3Path):
        return request_pool(paths[0].access).map(fetch, paths)
    return map(fetch, paths)


@contextmanager
def fetched(sources: Iterable[object]) -> Iterator[None]:
    """Fetch the `sources` that lie in S3 concurrently, and keep them in memory in this block."""
    candidates = (each for each in sources if isinstance(each, S3Path | ContainerPath))
    distinct = dict.fromkeys(each for each in candidates if isinstance(stored_in(each), S3Path))
    paths = [path for path in distinct if path not in prefetched]
    prefetched.update(list(zip(paths, fetch_all(paths), strict=True)))
    try:
        yield
    finally:
        for path in paths:
            prefetched.pop(path, None)
