"""The machine's GPUs, and their faults.

NVML describes them, since it answers in milliseconds and starts no CUDA context. DALI and torch
raise the same exception types for a GPU's faults as for bad data, so those are told by their text.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import pynvml

from harness.system.errors import HarnessError, UnsupportedError

_FAULTS: tuple[tuple[str, type[HarnessError], str], ...] = (
    (
        r"libnvcuvid\.so",
        UnsupportedError,
        "This machine lacks libnvcuvid, the driver's library for decoding video on the GPU. Start "
        "a container with NVIDIA_DRIVER_CAPABILITIES=compute,utility,video. Outside one, install "
        "the driver's decode package, such as libnvidia-decode. Or use backend=torch_loader.",
    ),
    (
        r"libcuda\.so|(load|initialize) CUDA driver|[Ii]nsufficient ?[Dd]river|cudaErrorNoDevice"
        r"|CUDA_ERROR_NO_DEVICE|DriverMismatch|DRIVER_MISMATCH|NVIDIA driver on your system"
        r"|pipeline while CUDA is not available|libnvidia-ml\.so|CUDA driver is a stub library",
        UnsupportedError,
        "This machine's NVIDIA driver is missing, or is too old for the installed torch or DALI. "
        "Check it with nvidia-smi, and install or update it. Start a container with --gpus. To run "
        "on the CPU, use backend=torch_loader or backend=dali_cpu with device=cpu.",
    ),
    (
        r"dlopen lib\S+ failed|requires nvImageCodec at minimum|check nvImageCodec version",
        UnsupportedError,
        "A library that DALI needs is missing or too old. Install the harness again with its dali "
        "or dali-cuda13 extra, or use backend=torch_loader.",
    ),
    (
        r"Cannot re-initialize CUDA in forked subprocess",
        UnsupportedError,
        "A forked worker can't use the GPU. Keep the dataset on the CPU, or start the workers by "
        "spawning them, as backend.start_method=spawn does.",
    ),
    (
        r"CUDA (error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
        r"|CUDA allocation failed|Can't allocate \d+ bytes on device|ALLOCATOR_FAILURE",
        HarnessError,
        "The GPU ran out of memory. Lower batch_size, backend.workers or backend.prefetch, or stop "
        "the other programs that nvidia-smi lists.",
    ),
    (
        r"CUDA (runtime|[Dd]river) API error|CUDA error: |nvml error \(",
        HarnessError,
        "The GPU or its driver failed. Check it with nvidia-smi, and try another GPU or "
        "backend=torch_loader.",
    ),
)


@cache
def _handles() -> list[Any]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    return _answers(pynvml.nvmlDeviceGetHandleByIndex, range(count))


def _answers(ask: Callable[[Any], Any], gpus: Iterable[Any]) -> list[Any]:
    """Ask NVML about each GPU, and leave out those that it refuses, such as another job's."""
    answers = []
    for gpu in gpus:
        with suppress(pynvml.NVMLError):
            answers.append(ask(gpu))
    return answers


def gpu_names() -> list[str]:
    return _answers(pynvml.nvmlDeviceGetName, _handles())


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
    for handle in _handles():
        with suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetUUID(handle).endswith(uuid):  # torch leaves out "GPU-"
                return int(pynvml.nvmlDeviceGetDecoderUtilization(handle)[0])
    return None


def gpu_memory_bytes(pids: Collection[int]) -> int | None:
    """Return these processes' GPU memory, DALI's included, or None if NVML doesn't list them."""
    used = [
        process.usedGpuMemory
        for processes in _answers(pynvml.nvmlDeviceGetComputeRunningProcesses, _handles())
        for process in processes
        if process.pid in pids and process.usedGpuMemory is not None
    ]
    return sum(used) if used else None


def raise_if_gpu_fault(error: BaseException) -> None:
    """Raise an error that gives the remedy, if the machine caused this one.

    Call it before blaming a file, since `data.on_error=skip` would otherwise skip all the data.
    """
    for pattern, kind, explanation in _FAULTS:
        if line := re.search(f"(?m)^.*(?:{pattern}).*$", str(error)):
            raise kind(f"{explanation} The error was: {line[0].strip()[:300]}") from error


@contextmanager
def explaining_gpu_faults() -> Iterator[None]:
    """Apply `raise_if_gpu_fault` to what the block raises. Other errors pass unchanged."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        raise_if_gpu_fault(error)
        raise
