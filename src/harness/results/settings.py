"""What a run was measured with: its settings, its machine, and the work that these define."""

import hashlib
import json
import os
import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil
import yaml

from harness.loading.backends.config import dali_version
from harness.results.command import script_of
from harness.results.result import Result
from harness.system.gpus import gpu_names
from harness.system.resources import usable_cores
from harness.system.shipped import shipped_folder

HARDWARE = ("cpu", "usable_cores", "gpus")  # the keys of `env` that describe the machine

# A resumed sweep may change these, so they are no part of a job's key.
JOB_LIMITS = ("measure.timeout_s", "slurm.minutes", "measure.max_repeats", "measure.repeats")

# What `data.rebuild` gives a user's DataLoader.
REBUILT_SETTINGS = tuple(
    f"backend.{name}"
    for name in ("workers", "prefetch", "persistent", "pin_memory", "threads", "in_order")
)

_GROUPS = ("task", "data", "sampler", "backend")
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
    "data.label_field",
    "data.media_column",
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


def is_loader_setting(key: str) -> bool:
    """Say whether a key sets up the built-in loader, so that a user's ready one ignores it."""
    return key.partition(".")[0] in ("sampler", "backend", "batch_size", "drop_last")


def job_key(settings: dict[str, Any], overrides: Iterable[str], world_size: int) -> str:
    """Return a hash of all that can change a job's result, which identifies the job in a sweep.

    `settings` is its flattened config, and `world_size` that of the torchrun or srun that started
    the sweep. Every setting counts unless it is known not to, so a new one can't be forgotten.
    Settings at their defaults are left out, so a release that adds one changes no job's key.
    """
    defaults = {key: _as_text(value) for key, value in default_settings(settings).items()}
    chosen = {
        key: _as_text(value)
        for key, value in settings.items()
        if key.partition(".")[0] not in _NOT_IN_RESULT
        and key not in (*JOB_LIMITS, "slurm.wait")
        and _as_text(value) != defaults.get(key)
    }
    has_own_ranks = (
        settings.get("task") == "watch"
        or "slurm.minutes" in settings
        or (settings.get("ranks", 1), settings.get("nodes", 1)) != (1, 1)
    )
    variables = sorted({each.lstrip("+") for each in overrides if "hydra.job.env_set" in each})
    identity = json.dumps([chosen, variables, 1 if has_own_ranks else world_size], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def keys_of(overrides: Iterable[str]) -> set[str]:
    """Return the keys that these overrides set, add or delete."""
    return {override.lstrip("+~").partition("=")[0] for override in overrides}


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
    for key, value in default_settings(settings).items():
        if key.startswith("data.") and "${" not in str(value):
            settings.setdefault(key, value)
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
        if "data.command" in work:
            work["data.command"] = script_of(result)
    work["sampler.buckets"] = settings.get("sampler.buckets")  # they set the shapes
    work["files"] = result.details.data_fingerprint or settings.get("data.path")
    return {key: _as_text(value) for key, value in sorted(work.items())}


def works_of(results: Sequence[Result], any_version: bool = False) -> list[dict[str, str]]:
    """Return each run's `work_of`, in which a folder and its shards count as the same data.

    They share a content fingerprint. A result that has none takes that of another with its data.
    """
    contents = {
        result.details.data_fingerprint: result.details.content_fingerprint
        for result in results
        if result.details.content_fingerprint
    }
    works = [work_of(result, any_version) for result in results]
    for result, work in zip(results, works, strict=True):
        if content := contents.get(result.details.data_fingerprint):
            work["files"] = _as_text(content)
            # It covers the labels, wherever they were read from.
            work |= dict.fromkeys(work.keys() & {"data.labels", "data.classes"}, _as_text(None))
    return works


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


def default_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return each key's default, under the task, data, sampler and backend of these settings.

    The files are read as plain YAML, because Hydra is not available to this layer. A default that
    depends on another key is therefore left as its `${...}`.
    """
    defaults = {"slurm": None} | _file_defaults("config")
    for group in _GROUPS:
        defaults |= _file_defaults(f"{group}/{settings.get(group)}")
    return {key: value for key, value in defaults.items() if key not in _GROUPS}


@cache
def _file_defaults(name: str) -> dict[str, Any]:
    """Return the settings in a file of conf/, such as "data/motion", or none if it is not ours."""
    conf, group = shipped_folder("conf"), name.rpartition("/")[0]
    path = conf / f"{name}.yaml"
    if path not in [*conf.glob("*.yaml"), *conf.glob("*/*.yaml")]:  # a result may hold any name
        return {}
    text = path.read_text("utf-8")
    content = yaml.safe_load(text)
    content.pop("hydra", None)
    included: dict[str, Any] = {}
    for entry in content.pop("defaults", ()):  # Hydra's list of files to include
        if isinstance(entry, str):
            included |= _file_defaults(f"{group}/{entry}")
    is_global = not group or "@package _global_" in text
    return included | flatten(content if is_global else {group: content})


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
