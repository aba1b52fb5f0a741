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


def quote_paths(overrides: Sequence[str], sweeping: bool) -> list[str]:
    """Quote the value of each override that sets a path, unless the user has quoted it."""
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
