"""GPUs as NVML sees them: it answers in milliseconds, and starts no CUDA context."""

import os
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


def gpus_are_hidden() -> bool:
    """Say whether CUDA_VISIBLE_DEVICES hides every GPU from CUDA. NVML still lists them."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest version of CUDA that the driver supports, or None without a driver."""
    try:
        number = pynvml.nvmlSystemGetCudaDriverVersion() if _handles() else 0
    except pynvml.NVMLError:
        return None
    return (number // 1000, number % 1000 // 10) if number else None


def why_gpu_is_unusable(torch_cuda: str | None) -> str | None:
    """Explain why a torch that was built for this CUDA version sees none of the machine's GPUs.

    Return None where that is as intended: there are none, they are hidden, or it is a CPU build.
    """
    if torch_cuda is None or gpus_are_hidden() or not gpu_names():
        return None
    driver = driver_cuda_version()
    if driver and driver[0] < int(torch_cuda.partition(".")[0]):
        return (
            f"torch can't use this machine's GPU: it was built for CUDA {torch_cuda}, and the "
            f"driver supports only CUDA {driver[0]}.{driver[1]}. Update the NVIDIA driver, or "
            f"install a build of torch for CUDA {driver[0]}."
        )
    return (
        "torch can't use this machine's GPU, though the driver lists it. Check "
        "CUDA_VISIBLE_DEVICES, and that a container has the driver's compute capability."
    )


def decoder_percent(uuid: str) -> int | None:
    """Return how busy a GPU's video decoders were just now, or None if NVML can't say."""
    try:
        for handle in _handles():
            if pynvml.nvmlDeviceGetUUID(handle).endswith(uuid):  # torch leaves out "GPU-"
                return int(pynvml.nvmlDeviceGetDecoderUtilization(handle)[0])
    except pynvml.NVMLError:
        return None
    return None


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
