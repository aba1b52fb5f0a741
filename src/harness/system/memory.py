"""How much memory this process may really use."""

from pathlib import Path

import psutil

from harness.system.cores import cgroup_folders, read_if_there
from harness.system.errors import InputError

# A cgroup's limit, its usage, and the part of that usage which is idle page cache: version 2, 1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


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
