"""Composes configs faster in the tests' own process, where that was over half of the CPU time.

Hydra reads and merges the files of the chosen groups, and then applies the other overrides. Only
the first step is slow, so its result is kept for each choice of groups. Commands, and any
overrides that fail or that reach Hydra's own settings, still take the usual path.
"""

import copy
import re
from contextlib import suppress
from functools import cache

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import flag_override

from harness.config import compose
from harness.config.hydra_private import load_config
from harness.config.schema import register_schemas

_PLAIN_KEY = re.compile(r"[+~]*(?!hydra)(\w[\w.]*)=[^{]")


def cache_composed_groups():
    compose.register_schemas = cache(register_schemas)
    compose.load_config = _load_config


def _load_config(folder, overrides):
    with suppress(Exception):
        if (composed := from_cached_groups(folder, overrides)) is not None:
            return composed
    return load_config(folder, overrides)


def from_cached_groups(folder, overrides):
    """Return what `load_config` would, with an empty `hydra` node, or None if it can't be sure."""
    groups, values = [], []
    for override in overrides:
        match = _PLAIN_KEY.match(override)
        if not match or _parsed(override).is_sweep_override():
            return None
        if (folder / match[1]).is_dir() or match[1] in ConfigStore.instance().repo:
            groups.append(override)
        else:
            values.append(copy.deepcopy(_parsed(override)))
    composed = copy.deepcopy(_with_groups(folder, *groups))
    ConfigLoaderImpl._apply_overrides_to_config(values, composed)
    return composed


@cache
def _parsed(override):
    return OverridesParser.create().parse_override(override)


@cache
def _with_groups(folder, *groups):
    composed = load_config(folder, list(groups))
    with flag_override(composed, "struct", False):
        del composed["hydra"]
        composed["hydra"] = {}
    return composed
