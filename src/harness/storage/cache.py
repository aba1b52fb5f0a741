"""The folder that holds all that we cache, and taking turns to write there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from harness.contracts.errors import InputError
from harness.contracts.progress import Progress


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
