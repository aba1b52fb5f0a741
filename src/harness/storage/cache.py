"""The cache folder, and building each entry in it once, however many processes want it."""

import errno
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

import filelock
import platformdirs

from harness.storage.atomic import naming_full_disk
from harness.system.errors import InputError
from harness.system.progress import Progress

T = TypeVar("T")

CACHE_MARKER = ".harness-cache"  # an empty file, in each folder that the cache has made
_COMPLETE_MARKER = ".whole"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@dataclass(frozen=True)
class CacheContext:
    """Where a cache entry is kept, and how it is built."""

    cache_dir: Path
    progress: Progress
    refresh: bool  # False trusts the entry: this run has already checked it against its sources


def digest(*parts: object) -> str:
    """Return a short hash of plain values, to name a cache entry or a version of some data."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def require_room(folder: Path, size: float, purpose: str, other_remedy: str) -> None:
    """Refuse to start on `size` more bytes in the cache if its disk has no room for them."""
    free = shutil.disk_usage(folder).free
    if size > free:
        raise InputError(
            f"{purpose} needs about {size / 1e6:,.0f} MB more in {folder}, whose disk has "
            f"{free / 1e6:,.0f} MB free. Set cache_dir to a larger disk, or {other_remedy}."
        )


def cache_folder(configured: str | None) -> Path:
    """Return `cache_dir` if it is set, else $HARNESS_CACHE_DIR, else the user's cache folder."""
    chosen = configured or os.environ.get("HARNESS_CACHE_DIR")
    return Path(chosen or platformdirs.user_cache_dir("harness")).expanduser().absolute()


def load_or_build(
    entry: Path, load: Callable[[], T | None], build: Callable[[], T], progress: Progress
) -> T:
    """Return what `load` finds in the cache. If that is None, return what `build` makes.

    Only one process at a time builds `entry`, and the others then load its work. Loading takes
    no lock, so a complete cache may be read-only.
    """
    value = load()
    if value is not None:
        return value
    with locked(entry, progress), naming_full_disk(entry.parent):
        value = load()  # whoever held the lock may have done the work
        return build() if value is None else value


def _require_locks(folder: Path) -> None:
    """Raise an OSError if no file there can be locked. filelock before 3.21 would wait for good."""
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(dir=folder) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _make_marked_folder(folder: Path) -> None:
    """Make a folder that listings leave out. One that exists may be the user's: don't mark it."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        (folder / CACHE_MARKER).touch()


@contextmanager
def locked(entry: Path, progress: Progress) -> Iterator[None]:
    """Hold the entry's lock. The system releases it if this process dies."""
    lock = filelock.FileLock(entry.with_name(entry.name + ".lock"))
    try:
        _make_marked_folder(entry.parent)
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            _require_locks(entry.parent)
            progress.note(f"Waiting for another process to finish {entry}")
            lock.acquire()
    except (OSError, NotImplementedError) as error:
        if not isinstance(error, OSError) or error.errno in _NO_LOCKS:
            raise InputError(
                f"cache_dir: the file system of {entry.parent} has no file locks, which keep jobs "
                "from building the same entry. Set cache_dir or HARNESS_CACHE_DIR to a folder on "
                "another one, or have it mounted with locks (on Lustre, the flock option)."
            ) from None
        raise InputError(
            f"cache_dir: can't write to {entry.parent}: {error}. "
            "Set cache_dir or HARNESS_CACHE_DIR to a writable folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def cached_folder(folder: Path, fill: Callable[[Path], None], progress: Progress) -> Path:
    """Return `folder`, after calling `fill` on it unless an earlier call has completed.

    After an interruption, `fill` is called again and finds what it had written.
    """

    def build() -> Path:
        folder.mkdir(exist_ok=True)
        fill(folder)
        (folder / _COMPLETE_MARKER).touch()
        return folder

    return load_or_build(folder, lambda: folder if is_complete(folder) else None, build, progress)


def is_complete(folder: Path) -> bool:
    """Return whether `cached_folder` has finished filling this folder."""
    return (folder / _COMPLETE_MARKER).exists()


def download(file: BinaryIO, destination: Path) -> None:
    """Copy an open file to `destination`, and close it."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with file, destination.open("wb") as copy:
        shutil.copyfileobj(file, copy, 1 << 22)
