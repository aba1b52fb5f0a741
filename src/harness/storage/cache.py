"""The cache folder, and building its entries.

Locks only save repeated work. Some shared file systems have none, or keep them within a node, so
every entry must come out right when several processes build it at once.
"""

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

from harness.storage.atomic import draft_path, naming_full_disk
from harness.storage.leases import remove_unused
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

    Where locks work, one process builds `entry` and the others then load its work. Loading takes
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
def locked(entry: Path, progress: Progress, waits: bool = True) -> Iterator[bool]:
    """Hold the entry's lock, if the file system has locks. It is released if this process dies.

    Yield whether to go ahead, which is False only if another process has it and not `waits`.
    """
    lock = filelock.FileLock(entry.with_name(entry.name + ".lock"))
    is_free = True
    try:
        _make_marked_folder(entry.parent)
        _require_locks(entry.parent)
        try:
            lock.acquire(timeout=1 if waits else 0)
        except filelock.Timeout:
            if is_free := waits:
                progress.note(f"Waiting for another process to finish {entry}")
                lock.acquire()
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise InputError(
                f"cache_dir: can't write to {entry.parent}: {error}. "
                "Set cache_dir or HARNESS_CACHE_DIR to a writable folder."
            ) from None
    try:
        yield is_free
    finally:
        lock.release()


def cached_folder(folder: Path, fill: Callable[[Path], None], progress: Progress) -> Path:
    """Return `folder`, after calling `fill` on a draft of it unless an earlier call has completed.

    After an exception, the next `fill` finds what this one had written.
    """

    def build() -> Path:
        draft, paused = draft_path(folder), folder.with_name(f".{folder.name}.part")
        try:
            paused.rename(draft)  # only one process can succeed
        except OSError:
            draft.mkdir()
        try:
            fill(draft)
            _publish_folder(draft, folder)
        except BaseException:
            with suppress(OSError):
                draft.rename(paused)
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        remove_unused(folder.parent)
        return folder

    return load_or_build(folder, lambda: folder if is_complete(folder) else None, build, progress)


def _publish_folder(draft: Path, folder: Path) -> None:
    """Make the draft the complete `folder`, unless another process has been faster."""
    (draft / _COMPLETE_MARKER).touch()
    try:
        draft.rename(folder)
    except OSError:
        if not is_complete(folder):  # it exists, but nobody reads it yet
            (draft / _COMPLETE_MARKER).unlink()
            shutil.copytree(draft, folder, copy_function=os.replace, dirs_exist_ok=True)
            (folder / _COMPLETE_MARKER).touch()


def is_complete(folder: Path) -> bool:
    """Return whether `cached_folder` has finished filling this folder."""
    return (folder / _COMPLETE_MARKER).exists()


def download(file: BinaryIO, destination: Path) -> None:
    """Copy an open file to `destination`, and close it."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with file, destination.open("wb") as copy:
        shutil.copyfileobj(file, copy, 1 << 22)
