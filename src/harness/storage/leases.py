"""Removing old cache files without harming the jobs that still read them.

On NFS, deleting or replacing a file kills the processes on other nodes that have it mapped. So a
mapped file never changes: a new version gets a new name (`atomic.publish`). Its readers hold a
lease, a small file that lists what they use, and renew it for as long as they live. An outdated
file is removed only when it is old and no recent lease names it. None of this needs a lock.

The data files are not touched instead, since a new modification time makes NFS clients drop their
cached pages.
"""

import os
import shutil
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from harness.storage.atomic import replacing

KEPT_S = 3 * 24 * 3600  # outlasts a suspended job, and any difference between the nodes' clocks
_RENEWED_EVERY_S = 3600
_LEASES = ".leases"

_held: dict[Path, bytes] = {}  # the text of each of this process's leases
_renewing_pid: int | None = None  # a forked child has no thread of its parent's


def hold(folder: Path, files: Iterable[Path]) -> None:
    """Keep these files of `folder` from removal while this process lives, if it may write there."""
    global _renewing_pid
    text = "\n".join(sorted(file.name for file in files)).encode()
    # A user's processes that read the same files share a lease. Another user couldn't renew it.
    name = xxhash.xxh3_64_hexdigest(text, os.getuid() if hasattr(os, "getuid") else 0)
    lease = folder / _LEASES / name
    _held[lease] = text
    _renew(lease, text)
    if _renewing_pid != os.getpid():
        _renewing_pid = os.getpid()
        threading.Thread(target=_keep_renewing, name="harness-leases", daemon=True).start()


def renew_all() -> None:
    """Renew every lease that this process holds."""
    for lease, text in _held.copy().items():
        _renew(lease, text)


def _keep_renewing() -> None:
    never = threading.Event()
    while not never.wait(_RENEWED_EVERY_S):
        renew_all()


def _renew(lease: Path, text: bytes) -> None:
    with suppress(Exception):  # a read-only or full cache can still be read
        if not lease.exists():
            lease.parent.mkdir(exist_ok=True)
            with replacing(lease) as draft:
                draft.write_bytes(text)
        elif _age_s(lease) > _RENEWED_EVERY_S / 2:
            os.utime(lease)


def remove_unused(folder: Path, outdated: Iterable[Path] = ()) -> None:
    """Remove the `outdated` files and abandoned drafts in `folder` that nobody has used of late."""
    with suppress(OSError):  # if a lease can't be read, what it protects is not known
        old = [path for path in (*outdated, *folder.glob(".*.part")) if _is_old(path)]
        leased = _leased_names(folder) if old else set()
        for path in old:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name not in leased:
                path.unlink(missing_ok=True)


def _leased_names(folder: Path) -> set[str]:
    """Return the names in the folder's recent leases, and remove the expired ones."""
    names: set[str] = set()
    for lease in [*(folder / _LEASES).iterdir()] if (folder / _LEASES).exists() else []:
        if _is_old(lease):
            lease.unlink(missing_ok=True)
        elif lease.suffix != ".part":
            names.update(lease.read_text(errors="replace").splitlines())
    return names


def _is_old(path: Path) -> bool:
    """Say whether a file, or all that is in a folder, was last written over `KEPT_S` ago."""
    try:
        return _age_s(path) > KEPT_S and (not path.is_dir() or all(map(_is_old, path.iterdir())))
    except FileNotFoundError:  # another process has finished or removed it
        return False


def _age_s(path: Path) -> float:
    return time.time() - path.stat().st_mtime
