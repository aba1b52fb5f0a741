"""Turning Hydra's and OmegaConf's exceptions into short messages with a remedy."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from harness.system.errors import InputError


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
