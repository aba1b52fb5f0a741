"""CPU time and memory of a process and all its descendants."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil


def process_tree(pid: int) -> list[psutil.Process]:
    if not pid:  # not started yet; to psutil, 0 may be the parent of everything
        return []
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def tree_cpu_seconds() -> float:
    """Of this process and its descendants, those that have ended included."""
    total = 0.0
    for process in process_tree(os.getpid()):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def memory_bytes(pids: Iterable[int], proc: Path = Path("/proc")) -> int | None:
    """PSS, which counts a shared page once, plus shared memory. None where there is no PSS.

    A block on its way between processes is mapped by neither, so it is in no one's PSS. It is
    found through its open descriptor.
    """
    pss = mapped = 0
    shared_files: dict[tuple[int, int], int] = {}
    for pid in pids:
        with suppress(OSError):
            for line in (proc / f"{pid}/smaps_rollup").read_text().splitlines():
                name, value = line.split()[:2]
                pss += 1024 * int(value) if name == "Pss:" else 0
                mapped += 1024 * int(value) if name == "Pss_Shmem:" else 0
            for descriptor in os.scandir(proc / f"{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(descriptor).startswith(("/dev/shm/", "/memfd:")):
                        status = descriptor.stat()
                        shared_files[status.st_dev, status.st_ino] = 512 * status.st_blocks
    return pss + max(0, sum(shared_files.values()) - mapped) if pss else None
