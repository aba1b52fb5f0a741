"""The cores and memory that this process may really use, within its affinity and cgroup."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from harness.system.errors import InputError

# Without these, each library starts a thread for every core of the machine, in every worker.
SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# A cgroup's limit, its usage, and the part of that usage which is idle page cache: version 2, 1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def limit_threads(threads: int, limits_opencv: bool = True) -> None:
    """Limit the thread pools of torch and OpenCV, if they are loaded."""
    if "cv2" in sys.modules and limits_opencv:
        sys.modules["cv2"].setNumThreads(threads if threads > 1 else 0)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)


def limit_all_threads(threads: int) -> None:
    """Limit the thread pools of torch, OpenCV, BLAS and OpenMP, whenever they are loaded.

    `thread_limit_code` gives users the same calls.
    """
    # Importing it sets an environment variable, which a job's main process must not get.
    from threadpoolctl import threadpool_limits

    limit_threads(threads)
    threadpool_limits(threads)
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), str(threads)))


def thread_limit_code(threads: int) -> list[str]:
    """Return the lines of Python that do what `limit_all_threads` does."""
    return [
        "import os, cv2, threadpoolctl, torch",
        f"torch.set_num_threads({threads})",
        f"cv2.setNumThreads({threads if threads > 1 else 0})",
        f"threadpoolctl.threadpool_limits({threads})  # BLAS and OpenMP",
        f'os.environ["OMP_NUM_THREADS"] = "{threads}"  # for libraries that load later',
    ]


def usable_cores() -> int:
    """Return the cores in the affinity mask, limited by the cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(cores or 1, cgroup_quota())))


def cgroup_quota(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float:
    """Return the tightest quota, in cores, on this process's cgroup and its parents."""
    quota = float("inf")
    for folder in cgroup_folders("cpu", root, membership):
        version_1 = read_if_there(folder / "cpu.cfs_quota_us") + read_if_there(
            folder / "cpu.cfs_period_us"
        )
        limit = (read_if_there(folder / "cpu.max") or version_1).split()
        if len(limit) == 2 and limit[0].isdigit():
            quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def cgroup_folders(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its parents, where limits may be set."""
    for line in read_if_there(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / controllers / level for level in (group, *group.parents))


def read_if_there(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def free_memory(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """Return the bytes that are still available, within any limit of Slurm's or a container's."""
    free = int(psutil.virtual_memory().available)
    for folder in cgroup_folders("memory", root, membership):
        for limit_file, usage_file, idle_key in _CGROUP_FILES:
            limit = read_if_there(folder / limit_file).strip()
            if limit.isdigit():
                words = read_if_there(folder / "memory.stat").split()
                idle = int(dict(zip(words[::2], words[1::2], strict=False)).get(idle_key, 0))
                used = int(read_if_there(folder / usage_file) or 0) - idle
                free = min(free, max(0, int(limit) - used))
    return free


def require_memory(needed: int, what: str, remedy: str) -> None:
    """Refuse an allocation that would get the process killed. `what` names the setting at fault."""
    if needed < 10**8:  # not worth the look
        return
    free = free_memory()
    if hasattr(psutil, "RLIMIT_AS"):  # `ulimit -v`
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
            free = min(free, max(0, limit - process.memory_info().vms))
    if needed > free:
        raise InputError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are "
            f"free. {remedy}"
        )
