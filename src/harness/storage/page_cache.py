"""Loading files into the kernel's page cache, evicting them, and checking that it worked."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil

CAN_EVICT = hasattr(os, "posix_fadvise")
_CHECKED_FILES = 200
_REMOTE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "fuse", "weka", "9p")


def preload(path: Path) -> None:
    """Read the whole file, so that the kernel caches it."""
    if path.is_file():  # a row may name a pipe or a device, which has no end
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 22):
                pass


def evict(path: Path) -> None:
    """Advise the kernel to drop the file's pages. It may not: see `resident_share`."""
    if not path.is_file():
        return
    with path.open("rb", buffering=0) as file:
        if _resident_pages(path)[0]:
            os.fdatasync(file.fileno())  # pages not yet written out would stay
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def resident_share(paths: Sequence[Path]) -> float | None:
    """Return the fraction of the data that is in the page cache, or None if that is unknown.

    It is estimated from an evenly spaced sample of the files.
    """
    every = math.ceil(len(paths) / _CHECKED_FILES)
    sample = [path for path in paths[::every] if os.path.isfile(path)]
    if sys.platform != "linux" or not sample or not all(map(_may_inspect, sample)):
        return None
    resident, pages = np.sum([_resident_pages(path) for path in sample], axis=0)
    return float(resident / pages) if pages else None


def is_remote(path: Path) -> bool:
    """Return whether the file is on a network file system, whose server has its own cache."""
    real = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_REMOTE_SYSTEMS)


def _may_inspect(path: Path) -> bool:
    # To anyone who neither owns a file nor may write to it, mincore says that all is resident.
    return os.geteuid() in (0, path.stat().st_uid) or os.access(path, os.W_OK)


def _resident_pages(path: Path) -> tuple[int, int]:
    """Return how many of the file's pages are cached, and how many it has."""
    try:
        mapped = np.memmap(path, mode="r")
    except (OSError, ValueError):
        return 0, 0
    flags = np.zeros(math.ceil(len(mapped) / mmap.PAGESIZE), np.uint8)
    if ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(len(mapped)), flags.ctypes):
        return 0, 0
    return int((flags & 1).sum()), len(flags)
