"""The list that `task=scan` writes and `data.exclude` takes: a file, row or line on each line."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from harness.storage.atomic import replacing
from harness.storage.location import Location
from harness.storage.text import read_lines
from harness.system.errors import InputError

_HEADER = "# For data.exclude. Each entry follows the reason for it.\n"
_PART = re.compile(r"(?s)(.*) row (\d+)")


class Exclusions(frozenset[str]):
    """Entries are as messages name them, or start at the data's folder."""

    def has(self, root: Location, name: str) -> bool:
        return name in self or f"{str(root).rstrip('/')}/{name}" in self

    def rows_of(self, path: Location) -> set[int]:
        parts = filter(None, map(_PART.fullmatch, self))
        return {int(own[2]) for own in parts if own[1] in (str(path), path.name)}


def read_exclusions(path: Location) -> Exclusions:
    entries = (line.strip() for line in read_lines(path))
    try:
        return Exclusions(
            json.loads(own) if own[0] == '"' else own for own in entries if own and own[0] != "#"
        )
    except ValueError as error:
        raise InputError(f"{path}: an entry in quotes must be a JSON string ({error}).") from None


def write_exclusions(path: Path, reasons: Mapping[str, str], earlier: Iterable[str]) -> None:
    entries = dict.fromkeys(sorted(earlier), "was excluded already") | dict(reasons)
    lines = (f"# {' '.join(why.split())}\n{_written(own)}\n" for own, why in entries.items())
    with replacing(path) as draft:
        draft.write_text(_HEADER + "".join(lines), "utf-8", errors="backslashreplace")


def _written(entry: str) -> str:
    is_plain = entry.isprintable() and entry == entry.strip() and entry[0] not in '#"'
    return entry if is_plain else json.dumps(entry)
