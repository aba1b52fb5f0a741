"""Composing a config from overrides, and turning it into plain dataclasses."""

import copy
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from harness.config.mistakes import explained
from harness.config.quoting import quote_paths
from harness.config.schema import Config, register_schemas
from harness.loading.backends.config import BackendConfig, DaliConfig
from harness.system.errors import require_one_of
from harness.system.shipped import shipped_folder


def register_launchers() -> None:
    """launchers/ stands beside conf/, where Hydra would not find it as the `launcher` group."""
    for path in shipped_folder("launchers").glob("*.yaml"):
        node = yaml.safe_load(path.read_text("utf-8"))
        ConfigStore.instance().store(path.stem, node, group="launcher", package="_global_")


def compose_node(overrides: Sequence[str]) -> DictConfig:
    # Hydra's public compose() goes through a global that a host program may be using.
    register_schemas()
    loader = ConfigLoaderImpl(create_config_search_path(str(shipped_folder("conf"))))
    with explained():
        composed = loader.load_configuration(
            "config", quote_paths(overrides, sweeping=False), RunMode.RUN, from_shell=False
        )
    return without_hydra(composed)


def compose(overrides: Sequence[str]) -> Config:
    return to_settings(compose_node(overrides))


def without_hydra(composed: DictConfig) -> DictConfig:
    task_part = copy.deepcopy(composed)
    with read_write(task_part), open_dict(task_part):
        del task_part["hydra"]
    return task_part


def resolved(composed: DictConfig) -> dict[str, Any]:
    with explained():
        return cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))


def to_settings(composed: DictConfig) -> Config:
    with explained():
        settings = OmegaConf.to_object(composed)
    assert isinstance(settings, Config)
    return settings


def drop_unknown_keys(settings: Any, prefix: str = "") -> list[str]:
    """Remove what `+key=value` added, and name it. Nothing reads it, and it may be a secret."""
    known, dropped = {field.name for field in fields(settings)}, []
    for key, value in list(vars(settings).items()):
        if key not in known:
            delattr(settings, key)
            dropped.append(prefix + key)
        elif is_dataclass(value):
            dropped += drop_unknown_keys(value, f"{prefix}{key}.")
    return dropped


def backend_named(key: str, name: str, like: BackendConfig) -> BackendConfig:
    """That backend, with the settings that all backends share taken from `like`."""
    require_one_of(
        key, name, sorted(path.stem for path in shipped_folder("conf").glob("backend/*"))
    )
    backend = compose([f"backend={name}"]).backend
    workers = like.workers or (None if isinstance(backend, DaliConfig) else like.workers)
    shared = {key: getattr(like, key) for key in ("prefetch", "memory_mb", "start_method")}
    return replace(backend, workers=workers, **shared)
