"""Composing a config from overrides, and turning it into plain dataclasses.

Paths are quoted on the way in, so that users can type them as they are. Errors of Hydra and
OmegaConf become short messages with a remedy on the way out.
"""

import copy
import difflib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any, cast

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from harness.config.hydra_private import load_config
from harness.config.schema import Config, register_schemas
from harness.loading.backends.config import BackendConfig, DaliConfig
from harness.system.errors import InputError, require_one_of
from harness.system.shipped import shipped_folder

_INPUT_PATHS = (
    "data.path",
    "data.media_root",
    "measure.step",
    "data.target",
    "data.collate",
    "data.labels",
    "data.transform",
    "sampler.target",
    "data.exclude",
    "data.tokenizer",
    "data.vocabulary",
    "data.mean_path",
    "data.std_path",
    "cache_dir",
    "baseline",
    "audit.against",
)
_OUTPUT_PATHS = ("hydra.run.dir", "hydra.sweep.dir", "report.out", "scan.out")
_PATH_LISTS = ("report.runs",)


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


def quote_paths(overrides: Sequence[str], sweeping: bool) -> list[str]:
    """Quote the value of each override that sets a path, unless the user has quoted it.

    Hydra's grammar refuses `=`, brackets, `~`, `#` and anything but ASCII in an unquoted value,
    and reads `2024_01` as a number.
    """
    quoted = []
    for override in overrides:
        key, equals, value = override.partition("=")
        name = key.lstrip("+")
        is_path = name in _INPUT_PATHS + _OUTPUT_PATHS + _PATH_LISTS
        is_quoted = value.lstrip("[").startswith(("'", '"'))
        if equals and is_path and not is_quoted:
            value = _quote_value(name, value, sweeping)
        quoted.append(key + equals + value)
    return quoted


def _quote_value(key: str, value: str, sweeping: bool) -> str:
    """Quote one path or several. A comma separates them only if the whole value is no path."""
    if not os.path.exists(os.path.expanduser(value)):
        is_bracketed = value.startswith("[") and value.endswith("]")
        if is_bracketed or key in _PATH_LISTS:
            items = value[1:-1] if is_bracketed else value
            return f"[{','.join(quote(item.strip()) for item in items.split(','))}]"
        if sweeping and key in _INPUT_PATHS:
            return ",".join(map(quote, value.split(",")))
    return quote(os.path.expanduser(value) if key in _OUTPUT_PATHS else value)


def quote(text: str) -> str:
    """Quote a value for Hydra's grammar. `null` is left as it is, so that it still means None."""
    return text if text == "null" else QuotedString(text, Quote.single).with_quotes()


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Raise an InputError in place of any error of Hydra, OmegaConf or YAML in the block."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(_explain(error)) from None


def _explain(error: BaseException) -> str:
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        return (
            f"Can't parse {error.override}: write key=value, and put a value with special "
            "characters in quotes, as in \"key='a b'\"."
        )
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        return f"{group}={option} is not a choice: use one of {', '.join(error.options)}."
    if text.startswith("Ambiguous value"):
        return f"{text.splitlines()[0]}. To sweep over the values, add --multirun."
    if isinstance(error, yaml.YAMLError):
        return f"A config file is not valid YAML: {' '.join(text.split())}"

    # Hydra wraps the error of OmegaConf, which knows the key and what was wrong with it.
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return text.partition("Config search path:")[0].strip()
    typed = re.match(r"Could not override '(.+?)'", text)
    key = typed[1] if typed else str(cause.full_key)
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        return f"{key} is not a setting.{_suggestion(cause)} --help lists them all."
    return f"{key}: {str(cause).splitlines()[0].rstrip('.')}. --help shows its default."


def _suggestion(error: OmegaConfBaseException) -> str:
    """Return a sentence that names the closest real key, or "" if none is close."""
    if not is_dataclass(error.object_type):
        return ""
    names = [field.name for field in fields(error.object_type)]
    close = difflib.get_close_matches(str(error.key), names, n=1)
    prefix = str(error.full_key).removesuffix(str(error.key))
    return f" Did you mean {prefix}{close[0]}?" if close else ""
