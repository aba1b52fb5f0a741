"""What a run was measured with: its settings, its machine, and the work that these define."""

import json
import os
import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil
import yaml

from harness.loading.backends.config import dali_version
from harness.results.result import Result
from harness.system.cores import usable_cores
from harness.system.gpus import gpu_names
from harness.system.shipped import shipped_folder

HARDWARE = ("cpu", "usable_cores", "gpus")  # the keys of `env` that describe the machine

_NOT_IN_RESULT = ("resume", "parallel", "wandb", "report")
# How a run was started, stored or judged does not change what it measured.
_INCIDENTAL = (
    *_NOT_IN_RESULT,
    "cache_dir",
    "audit",
    "watch",
    "scan",
    "tune",
    "profile",
    "baseline",
    "baseline_tolerance",
)
# These change where or how the data is read, and not which samples come out.
_HOW_IT_IS_READ = (
    "data.path",
    "data.generated",
    "data.on_error",
    "data.concurrency",
    "data.anonymous",
    "data.requester_pays",
    "data.exclude",
    "data.id_key",
    "data.rebuild",
    "data.layout",
    "data.dali_reader",
    "data.read_ahead",
    "data.dont_use_mmap",
    "data.prefetch_queue_depth",
)
_LOADER_VERSION = (
    "data.target",
    "data.command",
    "data.args",
    "data.pick",
    "data.per_batch",
    "data.collate",
    "data.set_epoch",
)
_MOST_SHAPES = 3


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a config's values by the dotted keys that users type.

    The choice of a group is therefore under `backend`, and not `backend.name`.
    """
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        elif key == "name" and prefix.count(".") == 1:
            flat[prefix.removesuffix(".")] = value
        elif key != "_target_" or prefix.count(".") > 1:  # a deeper one is the user's own
            flat[prefix + key] = value
    return flat


def measured_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the flattened settings that can change what a run measures."""
    settings = flatten({key: value for key, value in config.items() if key not in _INCIDENTAL})
    for key in ("measure.max_repeats", "slurm.wait"):
        settings.pop(key, None)
    return settings


def job_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the flattened settings that can change a job's result, which identify it in a sweep.

    Every setting counts unless it is known not to, so a new one can't be forgotten.
    """
    settings = flatten({key: value for key, value in config.items() if key not in _NOT_IN_RESULT})
    settings.pop("slurm.wait", None)
    return settings


def launched_ranks(result: Result) -> int | None:
    """Return the world size if torchrun or srun chose it, so that the config doesn't show it."""
    is_configured = result.config.get("ranks", 1) != 1 or result.config.get("nodes", 1) != 1
    return result.world_size if result.world_size > 1 and not is_configured else None


def work_of(result: Result, any_version: bool = False) -> dict[str, str]:
    """Describe the work that a run did. Two rates can be compared only if this is equal.

    The data is known by its fingerprint, not its path, so that two copies of it on different
    storage compare. A data key that was added after the result was written counts as its default.
    `any_version` leaves out which version of a user's loader ran, and with what arguments.
    """
    settings = flatten(result.config)
    settings = _data_defaults().get(str(settings.get("data")), {}) | settings
    if settings.get("data.too_long", "") is None:  # a stored null meant the value of on_error
        settings["data.too_long"] = settings["data.on_error"]
    work = {
        key: value
        for key, value in settings.items()
        if key.partition(".")[0] == "data" and key not in _HOW_IT_IS_READ
    }
    if any_version:
        work = {key: value for key, value in work.items() if not key.startswith(_LOADER_VERSION)}
    work["measure.step_ms"] = settings.get("measure.step_ms")  # a step caps the rate
    work["measure.step"] = settings.get("measure.step")
    if settings.get("task") == "watch":  # and so does the script's own
        work["task"] = "watch"
    work["sampler.buckets"] = settings.get("sampler.buckets")  # they set the shapes
    work["files"] = result.details.data_fingerprint or settings.get("data.path")
    return {key: _as_text(value) for key, value in sorted(work.items())}


def shape_change(first: Result, second: Result, first_name: str, second_name: str) -> str | None:
    """Say how two runs' first batches differ in fields, shapes or types, or return None."""
    one, other = first.details.batch_shapes, second.details.batch_shapes
    if one is None or other is None or one == other:
        return None
    changes = [
        f"{key} is {one.get(key, 'absent')} in {first_name} and {other.get(key, 'absent')} in "
        f"{second_name}"
        for key in one | other
        if one.get(key) != other.get(key)
    ]
    if len(changes) > _MOST_SHAPES:
        changes[_MOST_SHAPES:] = [f"{len(changes) - _MOST_SHAPES} more fields differ"]
    return f"The batches have other shapes, so the work may differ: {'; '.join(changes)}."


def _as_text(value: Any) -> str:
    """Write a value as JSON. A config file may say 1 where a result says 1.0, so both give "1"."""
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


@cache
def _data_defaults() -> dict[str, dict[str, Any]]:
    """Return the default of each `data.` key, for each workload.

    The files are read as plain YAML, because Hydra is not available to this layer. A default
    that depends on another key is therefore left out.
    """
    defaults = {}
    for path in shipped_folder("conf").glob("data/*.yaml"):
        content = yaml.safe_load(path.read_text("utf-8"))
        content.pop("defaults", None)  # Hydra's list of files to include
        settings = flatten({"data": content.get("data", content)})
        defaults[path.stem] = {k: v for k, v in settings.items() if "${" not in str(v)}
    return defaults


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
