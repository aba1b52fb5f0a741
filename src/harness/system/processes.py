"""Trees of processes: starting one, measuring its CPU time and memory, and ending all of it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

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
        with log.open("ab") as output:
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


def tree_cpu_seconds(tree: Iterable[psutil.Process] | None = None) -> float:
    """Return the CPU time of this process and its descendants, including those that have ended."""
    total = 0.0
    for process in tree or process_tree(os.getpid()):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


class CpuUse(NamedTuple):
    """What a tree of processes got of its cores over some time, and what it waited for."""

    cpu_s: float
    queued_s: float  # that its threads waited for a core
    busy_s_by_core: dict[int, float]  # with any program; empty if the system doesn't say

    def scaled(self, factor: float) -> "CpuUse":
        busy_s = {core: factor * seconds for core, seconds in self.busy_s_by_core.items()}
        return CpuUse(factor * self.cpu_s, factor * self.queued_s, busy_s)

    def with_waits_of_workers(self, queued_ns: int) -> "CpuUse":
        """Count the waits of workers that have ended, which left them only in their counters."""
        return self._replace(queued_s=max(self.queued_s, queued_ns / 1e9))


class CpuCounters(NamedTuple):
    """One reading of the counters that `CpuUse` comes from. Only Linux has more than `cpu_s`."""

    cpu_s: float
    queued_s_by_thread: dict[str, float]
    busy_s_by_core: dict[int, float]

    @classmethod
    def read(cls) -> "CpuCounters":
        """Read those of this process and its descendants."""
        tree = process_tree(os.getpid())
        return cls(tree_cpu_seconds(tree), _queued_s_by_thread(tree), _busy_s_by_core())

    def since(self, before: "CpuCounters") -> CpuUse:
        """Return the use between two readings. It lacks the waits of threads that have ended."""
        queued_s = sum(
            max(0, seconds - before.queued_s_by_thread.get(thread, 0))
            for thread, seconds in self.queued_s_by_thread.items()
        )
        busy_s = {
            core: seconds - before.busy_s_by_core.get(core, seconds)
            for core, seconds in self.busy_s_by_core.items()
        }
        return CpuUse(self.cpu_s - before.cpu_s, queued_s, busy_s)


def _queued_s_by_thread(tree: Iterable[psutil.Process]) -> dict[str, float]:
    queued_s = {}
    for process in tree:
        threads = f"/proc/{process.pid}/task"
        with suppress(OSError):
            for thread in os.listdir(threads):
                path = f"{threads}/{thread}/schedstat"
                with suppress(OSError, IndexError), open(path, "rb", 0) as figures:
                    queued_s[thread] = int(figures.read(100).split()[1]) / 1e9
    return queued_s


def _busy_s_by_core() -> dict[int, float]:
    """Return the time that programs have run on each core that this process may use."""
    with suppress(OSError, AttributeError):
        usable = {f"cpu{core}": core for core in os.sched_getaffinity(0)}
        rows = (line.split(maxsplit=4) for line in Path("/proc/stat").read_text().splitlines())
        # The first three counts are of user, nice and system time.
        return {
            usable[row[0]]: sum(map(int, row[1:4])) / os.sysconf("SC_CLK_TCK")
            for row in rows
            if row and row[0] in usable
        }
    return {}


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
