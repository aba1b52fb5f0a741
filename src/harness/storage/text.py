"""Reading the text files that people write, however their editor saved them."""

import codecs
import io
import json
from typing import Any, TextIO

import yaml

from harness.storage.location import Location
from harness.system.errors import InputError

MAX_JSON_BYTES = 4 * 10**9  # a JSON array is parsed whole
MAX_LIST_BYTES = 10**9
MAX_YAML_BYTES = 10**6


def open_text(path: Location) -> TextIO:
    """UTF-8, or UTF-16 with its mark. A byte that is neither becomes a lone surrogate."""
    try:
        raw = path.open("rb")
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        raw.seek(0)
    except OSError as error:
        raise InputError(f"Can't open {path}: {error.strerror}. Check the path.") from None
    if wide:
        return io.TextIOWrapper(raw, "utf-16", errors="replace")
    return io.TextIOWrapper(raw, "utf-8-sig", errors="surrogateescape")


def _read_whole(path: Location, limit: int, remedy: str) -> str:
    with open_text(path) as file:
        if path.stat().st_size > limit:
            raise InputError(f"{path} is over the limit of {limit // 10**6:,} MB. {remedy}")
        return file.read()


def read_lines(path: Location) -> list[str]:
    return _read_whole(path, MAX_LIST_BYTES, "Check that it is the right file.").split("\n")


def read_json_array(path: Location) -> list[Any]:
    text = _read_whole(path, MAX_JSON_BYTES, "Split it into several files.")
    try:
        records = json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path} {where}: {error.msg}. Repair the JSON there.") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{path} nests too deeply, or holds an absurd number. Repair it."
        ) from None
    if not isinstance(records, list):
        raise InputError(f"{path} must hold a JSON array of records.")
    return records


class _StrictLoader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} stands twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Location) -> Any:
    text = _read_whole(path, MAX_YAML_BYTES, "Check that it is the right file.")
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}. Repair the YAML there.") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise InputError(
            f"{path} is not YAML in UTF-8, or nests too deeply. Save it again."
        ) from None
