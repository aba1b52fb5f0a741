"""Where data lies: on a mounted file system, or in S3."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeAlias

from harness.storage.s3_client import Access
from harness.storage.s3_path import SCHEME, S3Path, held
from harness.system.errors import InputError

Location: TypeAlias = Path | S3Path


def locate(name: str, access: Access, folder: Location | None = None) -> Location:
    """What a user means by this name. A relative one starts at `folder`, else where we run."""
    if name[: len(SCHEME)].lower() == SCHEME:
        bucket, _, key = name[len(SCHEME) :].partition("/")
        return S3Path(bucket, key.rstrip("/"), access)
    if isinstance(folder, S3Path) and not name.startswith(("/", "~/")):
        return S3Path(folder.bucket, posixpath.normpath((folder / name).key), access)
    path = Path(os.path.expanduser(name))
    return folder / path if isinstance(folder, Path) else path.absolute()


def require_path(path: Location, key: str = "data.path") -> None:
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
    """Each object, in order, with up to `data.concurrency` requests in flight."""

    def fetch(path: S3Path) -> bytes | OSError:
        try:
            return path.read_bytes()
        except OSError as error:
            return error

    return _pool(os.getpid(), paths[0].access.concurrency).map(fetch, paths) if paths else iter(())


@contextmanager
def fetched(sources: Iterable[object]) -> Iterator[None]:
    """Fetch those of these that are in S3 all at once, and read them from memory in this block."""
    paths = list({path: None for path in sources if isinstance(path, S3Path) and path not in held})
    held.update(list(zip(paths, fetch_all(paths), strict=True)))
    try:
        yield
    finally:
        for path in paths:
            held.pop(path, None)


@cache
def _pool(pid: int, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "harness-fetch")
