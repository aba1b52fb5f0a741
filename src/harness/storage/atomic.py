"""Atomic writes: a reader sees the old file or the new one, never a part."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.system.errors import HarnessError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` if the block succeeds."""
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}.part")
    try:
        with naming_full_disk(path.parent):
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
