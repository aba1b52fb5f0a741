"""The machine and the versions that a result was measured with."""

import os
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from harness.loading.backends.config import dali_version
from harness.system.cores import usable_cores
from harness.system.gpus import gpu_names


def describe_environment(world_size: int) -> dict[str, Any]:
    """Return the `env` of a result that is measured on this machine."""
    versions = {"python": platform.python_version(), "dali": dali_version()}
    for package in ("loader-harness", "torch", "av", "numpy"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "versions": versions,
        "host": platform.node(),
        "platform": platform.platform(),
        "cpu": _cpu_model(),
        "cores": os.cpu_count(),
        "usable_cores": usable_cores(),
        "memory_mb": psutil.virtual_memory().total // 10**6,
        "gpus": gpu_names(),
        "world_size": world_size,
    }


def _cpu_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()
