"""How many cores this process may really use."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

# Without these, each library starts a thread for every core of the machine, in every worker.
SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def limit_threads(threads: int, limits_opencv: bool = True) -> None:
    """Limit the thread pools of torch and OpenCV, if they are loaded."""
    if "cv2" in sys.modules and limits_opencv:
        sys.modules["cv2"].setNumThreads(threads if threads > 1 else 0)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)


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
