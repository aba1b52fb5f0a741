"""The folder that holds all that we cache, and taking turns to write there."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import filelock
import platformdirs

from harness.system.errors import InputError
from harness.system.progress import Progress

_WHOLE = ".whole"


@dataclass(frozen=True)
class CacheContext:
    """Where a cache entry is kept, and how it is built."""

    cache_dir: Path
    progress: Progress
    refresh: bool  # False trusts the entry: this run has already checked it against its sources


def digest(*parts: object) -> str:
    """Return a short hash of plain values, to name a cache entry or a version of some data."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def cache_folder(configured: str | None) -> Path:
    chosen = configured or os.environ.get("HARNESS_CACHE_DIR")
    return Path(chosen or platformdirs.user_cache_dir("harness")).expanduser().absolute()


@contextmanager
def building(entry: Path, progress: Progress) -> Iterator[None]:
    """Be the only process that builds this entry. The lock ends with its holder."""
    lock = filelock.FileLock(entry.with_name(entry.name + ".lock"))
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            progress.note(f"Waiting for another process to finish {entry}")
            lock.acquire()
    except (OSError, NotImplementedError) as error:
        raise InputError(
            f"cache_dir: can't write to {entry.parent}: {error}. "
            "Set cache_dir or HARNESS_CACHE_DIR to a writable folder that supports file locks."
        ) from None
    try:
        yield
    finally:
        lock.release()


def cached_folder(folder: Path, fill: Callable[[Path], None], progress: Progress) -> Path:
    """A folder that `fill` has filled, once."""
    if not is_whole(folder):
        with building(folder, progress):
            if not is_whole(folder):  # whoever held the lock may have done the work
                folder.mkdir(exist_ok=True)
                fill(folder)
                (folder / _WHOLE).touch()
    return folder


def is_whole(folder: Path) -> bool:
    return (folder / _WHOLE).exists()


def download(file: BinaryIO, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    with file, destination.open("wb") as copy:
        shutil.copyfileobj(file, copy, 1 << 22)
