"""Atomic writes: a reader sees the old file or the new one, never a part."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.system.errors import HarnessError


def draft_path(path: Path) -> Path:
    """Return a hidden name beside `path` that no other writer, on any node, will use."""
    return path.with_name(f".{uuid.uuid4().hex}{path.suffix}.part")


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a path at which to write a draft of `path`. It is removed after the block."""
    draft = draft_path(path)
    try:
        with naming_full_disk(path.parent):
            yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` if the block succeeds."""
    with drafting(path) as draft:
        yield draft
        _sync(draft)
        draft.replace(path)


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` unless another writer has been faster."""
    with drafting(path) as draft:
        yield draft
        publish(draft, path)


def publish(draft: Path, path: Path) -> bool:
    """Give a finished draft the name `path`, or return False if that is taken.

    An existing file is never replaced, since another node may be reading it.
    """
    _sync(draft)
    try:
        os.link(draft, path)  # unlike a rename, this fails if the name exists, also on NFS
    except OSError:
        if os.path.lexists(path):
            return False
        draft.rename(path)  # the file system has no hard links
    return True


def _sync(file: Path) -> None:
    with file.open("rb+") as written:
        os.fsync(written.fileno())


@contextmanager
def naming_full_disk(folder: Path) -> Iterator[None]:
    """Turn a lack of space, which the system reports without a path, into an error that has one."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise HarnessError(
            f"Can't write to {folder}: {os.strerror(error.errno)}. Free some space there, or "
            "choose another folder with cache_dir or hydra.run.dir."
        ) from None
