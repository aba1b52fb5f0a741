"""Which of a result's settings matter, and whether two results measured the same work."""

import json
from functools import cache
from typing import Any

import yaml

from harness.results.record import Result
from harness.system.shipped import shipped_folder

HARDWARE = ("cpu", "usable_cores", "gpus")  # of a result's `env`

# How a run was started, stored or judged does not change what it measured.
_INCIDENTAL = (
    "resume",
    "parallel",
    "cache_dir",
    "wandb",
    "report",
    "audit",
    "scan",
    "tune",
    "profile",
    "baseline",
    "baseline_tolerance",
)
_HOW_IT_IS_READ = (
    "data.path",
    "data.on_error",
    "data.concurrency",
    "data.anonymous",
    "data.exclude",
    "data.id_key",
    "data.rebuild",
    "data.dali_reader",
    "data.read_ahead",
    "data.dont_use_mmap",
    "data.prefetch_queue_depth",
)


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Settings by the keys that users type: a group's choice is `backend`, not `backend.name`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        elif key != "_target_":
            flat[prefix[:-1] if key == "name" and prefix.count(".") == 1 else prefix + key] = value
    return flat


def measured_settings(config: dict[str, Any]) -> dict[str, Any]:
    return flatten({key: value for key, value in config.items() if key not in _INCIDENTAL})


def title_parts(result: Result) -> list[str]:
    """What ran. A ready loader of the user's has no sampler or backend of ours."""
    settings = flatten(result.config)
    task, data = settings.get("task"), settings.get("data.target") or settings.get("data")
    rest = (
        [result.details["loader"]]
        if result.details.get("as_is")
        else [settings.get("sampler"), settings.get("backend")]
    )
    return list(map(str, [task] * (task not in ("bench", None)) + [data] + rest * (task != "scan")))


def launched_ranks(result: Result) -> int | None:
    """The world size, if torchrun or srun chose it and the config doesn't show it."""
    world_size, config = result.env.get("world_size"), result.config
    configured = config.get("ranks", 1) != 1 or config.get("nodes", 1) != 1
    return world_size if isinstance(world_size, int) and world_size > 1 and not configured else None


def work_of(result: Result) -> dict[str, str]:
    """Rates can be compared only where this is equal.

    The data is known by its fingerprint, not its path, so that two copies of it on different
    storage compare. A data key that was added after the result was written counts as its default.
    """
    settings = flatten(result.config)
    settings = _data_defaults().get(str(settings.get("data")), {}) | settings
    work = {
        key: value
        for key, value in settings.items()
        if key.partition(".")[0] == "data" and key not in _HOW_IT_IS_READ
    }
    work["measure.step_ms"] = settings.get("measure.step_ms")  # a step caps the rate
    work["measure.step"] = settings.get("measure.step")
    work["sampler.buckets"] = settings.get("sampler.buckets")  # they set the shapes
    work["files"] = result.details.get("data_fingerprint", settings.get("data.path"))
    return {key: _as_text(value) for key, value in sorted(work.items())}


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
