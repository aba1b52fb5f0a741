"""The settings of the backends. Their defaults are in conf/backend/."""

import multiprocessing
import sys
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from harness.loading.component import ComponentConfig
from harness.system.errors import UnsupportedError, require_at_least, require_one_of
from harness.system.gpus import gpu_names, gpus_are_hidden

OUT_OF_ORDER_WARNING = (
    "With in_order=False, the order of batches depends on timing. A seeded run is not repeatable, "
    "outputs don't line up with the sampler's order, and resuming within an epoch may repeat or "
    "skip samples."
)


@dataclass
class BackendConfig(ComponentConfig):
    """The settings of any backend. `build(workload, resources)` returns the backend."""

    workers: int | None  # None means this rank's share of the usable cores
    prefetch: int | None  # chunks in flight for each worker
    memory_mb: int  # bounds the samples in memory; prefetch is lowered to fit
    start_method: str  # of worker processes: one of multiprocessing's, or "auto"

    def __post_init__(self) -> None:
        require_at_least("backend.workers", self.workers, 0)
        require_at_least("backend.prefetch", self.prefetch, 1)
        require_at_least("backend.memory_mb", self.memory_mb, 1)
        methods = ("auto", *multiprocessing.get_all_start_methods())
        require_one_of("backend.start_method", self.start_method, methods)

    @property
    def needs_gpu(self) -> bool:
        return False

    def check_machine(self) -> None:
        """Raise if this backend can't run here. It takes milliseconds, and precedes indexing."""


@dataclass
class TorchConfig(BackendConfig):
    """The settings of `backend=torch_loader`."""

    # None leaves a user's DataLoader as it is. The built-in loader then pins, and starts new
    # workers for each epoch, so that they see what the training loop changed in its dataset.
    pin_memory: bool | None
    persistent: bool | None  # workers outlive an epoch
    threads: int | None  # in each of a worker's thread pools
    in_order: bool | None  # DataLoader's argument; the built-in loader refuses False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least("backend.threads", self.threads, 1)


@dataclass
class DaliConfig(BackendConfig):
    """The settings of `backend=dali_cpu` and `backend=dali_gpu`."""

    device: str  # where DALI's operators run; it must agree with the name

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least("backend.workers", self.workers, 1)
        require_one_of("backend.device", self.device, (self.name.removeprefix("dali_"),))

    @property
    def needs_gpu(self) -> bool:
        return self.device == "gpu"

    def check_machine(self) -> None:
        if sys.platform != "linux":
            raise UnsupportedError("DALI runs only on Linux. Use backend=torch_loader.")
        if self.needs_gpu and (not gpu_names() or gpus_are_hidden()):
            raise UnsupportedError(
                f"backend={self.name} needs an NVIDIA GPU, and this machine has none with a "
                "working driver, or CUDA_VISIBLE_DEVICES hides it. Check that with nvidia-smi, or "
                "use backend=dali_cpu to run DALI on the CPU."
            )
        if dali_version() is None:
            raise UnsupportedError(
                f"backend={self.name} needs DALI, which is not installed. Install the harness "
                "with its dali or dali-cuda13 extra, or use backend=torch_loader."
            )


def dali_version() -> str | None:
    """Return the version of DALI without importing it, or None if it is not installed."""
    for cuda in ("120", "130"):
        try:
            return version(f"nvidia-dali-cuda{cuda}")
        except PackageNotFoundError:
            continue
    return None
