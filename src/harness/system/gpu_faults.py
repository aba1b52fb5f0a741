"""Tells a fault of the machine's GPU from a fault of the data, by the text of the error.

DALI and torch raise the same types of exception for both.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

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
        r"|pipeline while CUDA is not available",
        UnsupportedError,
        "This machine's NVIDIA driver is missing, or is too old for the installed torch or DALI. "
        "Check it with nvidia-smi, and install or update it. Start a container with --gpus. To run "
        "on the CPU, use backend=torch_loader or backend=dali_cpu with device=cpu.",
    ),
    (
        r"CUDA (error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
        r"|CUDA allocation failed|Can't allocate \d+ bytes on device|ALLOCATOR_FAILURE",
        HarnessError,
        "The GPU ran out of memory. Lower batch_size, backend.workers or backend.prefetch, or stop "
        "the other programs that nvidia-smi lists.",
    ),
    (
        r"CUDA runtime API error|CUDA error: ",
        HarnessError,
        "The GPU or its driver failed. Check it with nvidia-smi, and try another GPU or "
        "backend=torch_loader.",
    ),
)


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
