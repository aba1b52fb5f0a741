import multiprocessing
import sys
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from harness.loading.component import ComponentConfig
from harness.system.errors import UnsupportedError, require_at_least, require_one_of
from harness.system.gpus import gpu_names


@dataclass
class BackendConfig(ComponentConfig):
    workers: int | None
    prefetch: int
    memory_mb: int
    start_method: str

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
        """Refuse, in milliseconds and before any indexing, what can't run here."""


@dataclass
class TorchConfig(BackendConfig):
    pin_memory: bool
    persistent: bool
    threads: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least("backend.threads", self.threads, 1)


@dataclass
class DaliConfig(BackendConfig):
    device: str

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
        if self.needs_gpu and not gpu_names():
            raise UnsupportedError(
                f"backend={self.name} needs an NVIDIA GPU, and this machine has none with a "
                "working driver. Use backend=dali_cpu to run DALI on the CPU."
            )
        if dali_version() is None:
            raise UnsupportedError(
                f"backend={self.name} needs DALI, which is not installed. Install the harness "
                "with its dali or dali-cuda13 extra, or use backend=torch_loader."
            )


def dali_version() -> str | None:
    for cuda in ("120", "130"):
        try:
            return version(f"nvidia-dali-cuda{cuda}")
        except PackageNotFoundError:
            continue
    return None
