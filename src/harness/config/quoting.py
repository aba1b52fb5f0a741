"""Letting people type paths as they are.

Hydra's grammar refuses `=`, brackets, `~`, `#` and anything but ASCII in an unquoted value, and
reads `2024_01` as a number.
"""

import os
from collections.abc import Sequence

from hydra.core.override_parser.types import Quote, QuotedString

_DATA_PATHS = ("data.path", "cache_dir")
_OUTPUT_PATHS = ("hydra.run.dir", "hydra.sweep.dir")


def quote_paths(overrides: Sequence[str], sweeping: bool) -> list[str]:
    """In a sweep, a comma separates paths, unless the whole value is the name of one."""
    quoted = []
    for override in overrides:
        key, equals, value = override.partition("=")
        name = key.lstrip("+")
        if equals and name in _DATA_PATHS + _OUTPUT_PATHS and value[:1] not in ("'", '"'):
            several = (
                sweeping and name in _DATA_PATHS and not os.path.exists(os.path.expanduser(value))
            )
            value = ",".join(map(quote, value.split(",") if several else [value]))
        quoted.append(key + equals + value)
    return quoted


def quote(path: str) -> str:
    return path if path == "null" else QuotedString(path, Quote.single).with_quotes()
