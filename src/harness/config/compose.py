"""Composing a config from overrides, and turning it into plain dataclasses."""

import copy
import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, cast

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from harness.config.error_messages import as_input_errors
from harness.config.hydra_private import load_config
from harness.config.quoting import quote_paths
from harness.config.schema import Config, register_schemas
from harness.loading.backends.config import BackendConfig, DaliConfig
from harness.system.errors import InputError, require_one_of
from harness.system.shipped import shipped_folder


def register_launchers() -> None:
    """Make the files in launchers/ the `launcher` group. Hydra looks only inside conf/."""
    for path in shipped_folder("launchers").glob("*.yaml"):
        node = yaml.safe_load(path.read_text("utf-8"))
        ConfigStore.instance().store(path.stem, node, group="launcher", package="_global_")


def compose(overrides: Sequence[str]) -> Config:
    """Return the checked settings that these command-line overrides give."""
    return to_settings(compose_node(overrides))


def compose_node(overrides: Sequence[str]) -> DictConfig:
    """Return the config that these overrides give, before its values are resolved or checked."""
    register_schemas()
    with as_input_errors():
        composed = load_config(shipped_folder("conf"), quote_paths(overrides, sweeping=False))
    return without_hydra(composed)


def without_hydra(composed: DictConfig) -> DictConfig:
    """Return a copy of the config without Hydra's own settings."""
    task_part = copy.deepcopy(composed)
    with read_write(task_part), open_dict(task_part):
        del task_part["hydra"]
    return task_part


def resolved(composed: DictConfig) -> dict[str, Any]:
    """Return the config as plain dicts and lists, with every `${...}` filled in."""
    with as_input_errors():
        return cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))


def to_settings(composed: DictConfig) -> Config:
    """Return the config as dataclasses, which check their values as they are made."""
    with as_input_errors():
        settings = OmegaConf.to_object(composed)
    assert isinstance(settings, Config)
    return settings


def drop_unknown_keys(settings: Any, prefix: str = "") -> list[str]:
    """Remove the keys that `+key=value` added, and return their names.

    Nothing reads them, and one may hold a secret.
    """
    known = {field.name for field in fields(settings)}
    dropped = []
    for key, value in list(vars(settings).items()):
        if key not in known:
            delattr(settings, key)
            dropped.append(prefix + key)
        elif is_dataclass(value):
            dropped += drop_unknown_keys(value, f"{prefix}{key}.")
    return dropped


def refuse_unread_keys(settings: Config, composed: DictConfig) -> None:
    """Refuse a key that `+key=value` added, unless a `${...}` in the config refers to it."""
    text = OmegaConf.to_yaml(composed)
    for key in drop_unknown_keys(settings):
        if not re.search(rf"\$\{{[^}}]*\b{re.escape(key.rpartition('.')[2])}\b", text):
            raise InputError(
                f"{key} is not a setting, so nothing would read it. Leave it out, or drop the + "
                "to see the nearest key."
            )


def backend_named(key: str, name: str, like: BackendConfig) -> BackendConfig:
    """Return the config of a backend, with the settings that all backends share taken from `like`.

    `key` is the setting that named it, for the message if there is no such backend.
    """
    choices = sorted(path.stem for path in shipped_folder("conf").glob("backend/*"))
    require_one_of(key, name, choices)
    backend = compose([f"backend={name}"]).backend
    workers = like.workers
    if workers == 0 and isinstance(backend, DaliConfig):
        workers = None  # DALI can't run without any, so it gets the default
    shared = {field: getattr(like, field) for field in ("prefetch", "memory_mb", "start_method")}
    return replace(backend, workers=workers, **shared)
