"""GPUs as NVML sees them: it answers in milliseconds, and starts no CUDA context."""

from collections.abc import Collection
from functools import cache
from typing import Any

import pynvml


@cache
def _handles() -> list[Any]:
    try:
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def gpu_names() -> list[str]:
    return [pynvml.nvmlDeviceGetName(handle) for handle in _handles()]


def gpu_memory_bytes(pids: Collection[int]) -> int | None:
    """Return these processes' GPU memory, DALI's included, or None if NVML doesn't list them."""
    try:
        used = [
            process.usedGpuMemory
            for handle in _handles()
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            if process.pid in pids and process.usedGpuMemory is not None
        ]
    except pynvml.NVMLError:
        return None
    return sum(used) if used else None
