"""Letting people type paths as they are.

Hydra's grammar refuses `=`, brackets, `~`, `#` and anything but ASCII in an unquoted value, and
reads `2024_01` as a number.
"""

import os
from collections.abc import Sequence

from hydra.core.override_parser.types import Quote, QuotedString

_INPUT_PATHS = (
    "data.path",
    "data.media_root",
    "measure.step",
    "data.target",
    "data.collate",
    "data.exclude",
    "data.tokenizer",
    "data.vocabulary",
    "data.mean_path",
    "data.std_path",
    "cache_dir",
    "baseline",
)
_OUTPUT_PATHS = ("hydra.run.dir", "hydra.sweep.dir", "report.out", "scan.out")
_PATH_LISTS = ("report.runs",)


def quote_paths(overrides: Sequence[str], sweeping: bool) -> list[str]:
    """Where there may be several, a comma separates paths, unless the whole value names one."""
    quoted = []
    for override in overrides:
        key, equals, value = override.partition("=")
        name = key.lstrip("+")
        paths = name in _INPUT_PATHS + _OUTPUT_PATHS + _PATH_LISTS
        if equals and paths and not value.lstrip("[").startswith(("'", '"')):
            whole = os.path.exists(os.path.expanduser(value))
            bracketed = value.startswith("[") and value.endswith("]")
            if (name in _PATH_LISTS or bracketed) and not whole:
                items = value[1:-1] if bracketed else value
                value = f"[{','.join(quote(item.strip()) for item in items.split(','))}]"
            elif name in _INPUT_PATHS and sweeping and not whole:
                value = ",".join(map(quote, value.split(",")))
            else:
                value = quote(os.path.expanduser(value) if name in _OUTPUT_PATHS else value)
        quoted.append(key + equals + value)
    return quoted


def quote(path: str) -> str:
    return path if path == "null" else QuotedString(path, Quote.single).with_quotes()
