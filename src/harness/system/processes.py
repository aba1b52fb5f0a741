"""Trees of processes: starting one, measuring its CPU time and memory, and ending all of it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def kill(processes: Collection[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    # Bounded, since a process stuck in a network file system can't die.
    deadline = time.monotonic() + 5
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


class ProcessGroup:
    """A module run in a session of its own, so that Ctrl-C reaches only its supervisor."""

    def __init__(
        self, module: str, arguments: list[str], log: Path, env: Mapping[str, str]
    ) -> None:
        with log.open("wb") as output:
            self._root = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
                start_new_session=True,
            )

    def wait(self, seconds: float) -> int | None:
        """Return the exit code, or None if the root process does not end within this time."""
        with suppress(subprocess.TimeoutExpired):
            return self._root.wait(seconds)
        return None

    def end(self, leaders: Iterable[int]) -> None:
        """Kill every process, and the groups that `leaders` head, which may have been orphaned."""
        processes = process_tree(self._root.pid) if self._root.poll() is None else []
        if hasattr(os, "killpg"):
            groups = {self._root.pid, *leaders} - {0}
            for process in psutil.process_iter():
                with suppress(OSError):
                    if os.getpgid(process.pid) in groups:
                        processes.append(process)
            for group in groups:  # catches a worker forked since we looked
                with suppress(OSError):
                    os.killpg(group, signal.SIGKILL)
        kill(processes)
        self.wait(1)


def process_tree(pid: int) -> list[psutil.Process]:
    if not pid:  # not started yet; to psutil, 0 may be the parent of everything
        return []
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def tree_cpu_seconds() -> float:
    """Return the CPU time of this process and its descendants, including those that have ended."""
    total = 0.0
    for process in process_tree(os.getpid()):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def memory_bytes(pids: Iterable[int], proc: Path = Path("/proc")) -> int | None:
    """Return PSS, which counts a shared page once, plus shared memory; None if there is no PSS.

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
