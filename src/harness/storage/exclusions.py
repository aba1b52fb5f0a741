"""The list of files, rows and lines that `task=scan` writes and `data.exclude` reads."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from harness.storage.atomic import replacing
from harness.storage.location import Location
from harness.storage.text import read_lines
from harness.system.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

_HEADER = "# For data.exclude. Each entry follows the reason for it.\n"
_ROW_ENTRY = re.compile(r"(?s)(.*) row (\d+)")


class Exclusions(frozenset[str]):
    """The files, rows and lines that the user wants left out.

    An entry names a file by its full path, as messages do, or by its name in the data's folder.
    """

    def drop_files(self, index: pa.Table, root: Location | None = None) -> pa.Table:
        """Return an index, which has a row for each file, without the excluded files.

        Its `name` column holds each file's name under `root`. With no `root`, its `path` column
        holds the full paths.
        """
        if not self or not len(index):
            return index
        names = [os.fsdecode(name) for name in index["name"].to_pylist()]
        if root is None:
            paths = [os.fsdecode(path) for path in index["path"].to_pylist()]
        else:
            folder = str(root).rstrip("/")
            paths = [f"{folder}/{name}" for name in names]
        return index.filter([self.isdisjoint(pair) for pair in zip(names, paths, strict=True)])

    def rows_of(self, path: Location) -> set[int]:
        """Return the numbers of this file's excluded rows."""
        return self._rows_by_file.get(str(path), set()) | self._rows_by_file.get(path.name, set())

    @cached_property
    def _rows_by_file(self) -> dict[str, set[int]]:
        rows = defaultdict(set)
        for entry in self:
            if match := _ROW_ENTRY.fullmatch(entry):
                rows[match[1]].add(int(match[2]))
        return rows


def read_exclusions(path: Location) -> Exclusions:
    lines = (line.strip() for line in read_lines(path))
    entries = (line for line in lines if line and not line.startswith("#"))
    try:
        return Exclusions(_unquote(entry) for entry in entries)
    except ValueError as error:
        raise InputError(f"{path}: an entry in quotes must be a JSON string ({error}).") from None


def write_exclusions(path: Path, reasons: Mapping[str, str], earlier: Iterable[str]) -> None:
    """Write the `earlier` entries and the new ones, each under a comment that gives its reason."""
    entries = dict.fromkeys(sorted(earlier), "was excluded already") | dict(reasons)
    lines = (f"# {' '.join(why.split())}\n{_quote(entry)}\n" for entry, why in entries.items())
    with replacing(path) as draft:
        draft.write_text(_HEADER + "".join(lines), "utf-8", errors="backslashreplace")


def _quote(entry: str) -> str:
    """Return the entry as a JSON string if it would not survive as a plain line."""
    is_plain = entry.isprintable() and entry == entry.strip() and entry[0] not in '#"'
    return entry if is_plain else json.dumps(entry)


def _unquote(line: str) -> str:
    return str(json.loads(line)) if line.startswith('"') else line
