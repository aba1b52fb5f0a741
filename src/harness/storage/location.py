"""A `Location` is a local path or an S3 path. This module resolves, checks and fetches them."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from harness.storage.s3_client import Access, request_pool
from harness.storage.s3_path import SCHEME, S3Path, prefetched
from harness.system.errors import InputError

Location: TypeAlias = Path | S3Path


def locate(name: str, access: Access, folder: Location | None = None) -> Location:
    """Return the location that a user means by this name.

    A relative name starts at `folder`, or at the working directory if there is none.
    """
    if name[: len(SCHEME)].lower() == SCHEME:
        bucket, _, key = name[len(SCHEME) :].partition("/")
        return S3Path(bucket, key.rstrip("/"), access)
    if isinstance(folder, S3Path) and not name.startswith(("/", "~/")):
        return S3Path(folder.bucket, posixpath.normpath((folder / name).key), access)
    path = Path(os.path.expanduser(name))
    return folder / path if isinstance(folder, Path) else path.absolute()


def require_path(path: Location, key: str = "data.path") -> None:
    """Raise an InputError that names the setting `key` unless there is data at `path`."""
    try:
        if isinstance(path, Path):
            path.stat()
        else:
            _require_objects(path)
    except OSError as error:
        raise InputError(
            f"{key}: can't open {path}: {error.strerror}. Give the path of the "
            f"data, or leave {key} out to use generated samples."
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


def fetch_all(paths: Sequence[S3Path]) -> Iterator[bytes | OSError]:
    """Yield each object's bytes or error, in order, with `data.concurrency` requests in flight."""

    def fetch(path: S3Path) -> bytes | OSError:
        try:
            return path.read_bytes()
        except OSError as error:
            return error

    if not paths:
        return iter(())
    return request_pool(paths[0].access).map(fetch, paths)


@contextmanager
def fetched(sources: Iterable[object]) -> Iterator[None]:
    """Fetch the S3 paths among `sources` concurrently, and serve them from memory in this block."""
    distinct = dict.fromkeys(source for source in sources if isinstance(source, S3Path))
    paths = [path for path in distinct if path not in prefetched]
    prefetched.update(list(zip(paths, fetch_all(paths), strict=True)))
    try:
        yield
    finally:
        for path in paths:
            prefetched.pop(path, None)
