"""The list of files, rows and lines that `task=scan` writes and `data.exclude` reads."""

from __future__ import annotations

import csv
import json
import os
import re
import shutil
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from harness.storage.atomic import replacing
from harness.storage.cache import digest
from harness.storage.listing import file_key
from harness.storage.location import Location
from harness.storage.outputs import EXCLUSIONS_HEADER
from harness.storage.text import detect_encoding, read_lines
from harness.system.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

_SCANNED = re.compile(r"(?m)^# (.*) \[scan (\w{6})\]\r?\n(.*?)\r?(?:\n|\Z)")
_PART = re.compile(r"(?si)(.*?),? +(row|line) +(\d{1,18})(?:\s*[:,;\t].*|\s+#.*)?")
_SEPARATORS = "\t,;|"
_LONGEST_LINE = 100_000
_MOST_NAMED = 5
_MOST_ASKED = 20  # entries to look for in S3


class Entry(NamedTuple):
    """One line of the list."""

    text: str
    line: int
    # What it may mean, the most literal first: a name can itself hold a comma or a `#`.
    readings: tuple[str, ...]


class Exclusions:
    """The files, folders, rows and lines that the user wants left out.

    An entry names a file by its full path, as messages do, or by its name in the data's folder.
    This remembers which entries have matched, so that `warnings` can name the others.
    """

    def __init__(self, entries: Sequence[Entry] = (), path: Location | None = None) -> None:
        self.entries, self._path = entries, path
        self._texts = {entry.text for entry in entries}
        self._matched: set[int] = set()  # by line
        # The entries for parts of files, by the file's last name in lower case.
        self._parts: dict[str, list[tuple[Entry, str, str, int]]] = defaultdict(list)
        for entry in entries:
            if match := next(filter(None, map(_PART.fullmatch, entry.readings)), None):
                key = file_key(match[1])
                part = entry, key, match[2].lower(), int(match[3])
                self._parts[key.rpartition("/")[2].lower()].append(part)

    def drop_files(self, index: pa.Table, root: Location | None = None) -> pa.Table:
        """Return an index, which has a row for each file, without the excluded files.

        Its `name` column holds each file's name under `root`. With no `root`, its `path` column
        holds the full paths.
        """
        if not self.entries or not len(index):
            return index
        names = [os.fsdecode(name) for name in index["name"].to_pylist()]
        if root is not None:
            excluded = self.files_among(names, root)
            return index.filter([name not in excluded for name in names])
        paths = [file_key(os.fsdecode(path)) for path in index["path"].to_pylist()]
        excluded = self.files_among([*names, *paths])
        return index.filter([excluded.isdisjoint(pair) for pair in zip(names, paths, strict=True)])

    def has_file(self, path: Location) -> bool:
        """Say whether the whole of this file of rows is excluded."""
        return bool(self.files_among([path.name, file_key(str(path))]))

    def files_among(self, names: Iterable[str], root: Location | None = None) -> set[str]:
        """Return those of these names under `root` that are excluded, or whose folder is."""
        if not self.entries:
            return set()
        ordered, found = sorted(names), set()
        roots = {f"{file_key(str(each))}/" for each in (root, root.resolve())} if root else set()
        unmatched = []
        for entry in self.entries:
            spellings = (name for text in entry.readings for name in _spellings(text, roots))
            if named := next(filter(None, (_named(name, ordered) for name in spellings)), None):
                found.update(named)
                self._matched.add(entry.line)
            elif not _PART.fullmatch(entry.text):
                unmatched.append(entry)

        by_lower_case = defaultdict(list)
        for name in ordered if unmatched else ():
            by_lower_case[name.lower()].append(name)
        lower_case = sorted(by_lower_case)
        for number, entry in enumerate(unmatched):
            spellings = (name for text in entry.readings for name in _spellings(text, roots))
            for name in dict.fromkeys(spellings):
                may_ask = isinstance(root, Path) or number < _MOST_ASKED
                if root and may_ask and _exists(root, name):  # `data.limit` has left it out
                    self._matched.add(entry.line)
                    break
                if named := _named(name.lower(), lower_case):
                    found.update(each for lower in named for each in by_lower_case[lower])
                    self._matched.add(entry.line)
                    break
        return found

    def parts_of(self, path: Location | str, kind: str, present: Iterable[int] | None) -> set[int]:
        """Return the numbers of a file's excluded rows or lines, of those that are `present`."""
        key = file_key(str(path)).lower()
        entries = [
            (entry, number)
            for entry, file, its_kind, number in self._parts.get(key.rpartition("/")[2], ())
            if its_kind == kind
            and (f"/{key}".endswith(f"/{file.lower()}") or os.path.abspath(file).lower() == key)
        ]
        numbers = {number for _, number in entries}
        if numbers and present is not None:
            numbers = numbers.intersection(present)
        self._matched.update(entry.line for entry, number in entries if number in numbers)
        return numbers

    def has_line(self, place: str) -> bool:
        """Say whether a bad line, named as in messages, is excluded."""
        match = _PART.fullmatch(place)
        in_file = match and int(match[3]) in self.parts_of(match[1], match[2], None)
        return bool(in_file) or place in self._texts

    def warnings(self) -> list[str]:
        """Name the entries that have matched nothing so far."""
        # A spreadsheet may have put a comment in quotes.
        unmatched = [e for e in self.entries if e.line not in self._matched and e.text[0] != "#"]
        named = ", ".join(f"{e.text[:200]} (line {e.line})" for e in unmatched[:_MOST_NAMED])
        more = f", and {len(unmatched) - _MOST_NAMED:,} more" * (len(unmatched) > _MOST_NAMED)
        advice = "Give each file's path from data.path on, and end a folder's with a slash."
        return [f"These entries of {self._path} match nothing: {named}{more}. {advice}"] * bool(
            named
        )


def _spellings(text: str, roots: set[str]) -> list[str]:
    """Return the names under a root that this text may stand for. A folder's ends in a slash."""
    ending = "/" * text.endswith(("/", "\\", "/*"))
    key = file_key(text.removesuffix("/*"))
    keys = [key, unicodedata.normalize("NFD", key), file_key(os.path.abspath(key))]
    keys += [key.removeprefix(root) for key in keys for root in roots]
    return [text, *(text.removeprefix(root) for root in roots), *(key + ending for key in keys)]


def _named(name: str, ordered: list[str]) -> list[str]:
    """Return the file of this name, or the files in the folder of this name."""
    start = bisect_left(ordered, name)
    if name.endswith("/"):
        return ordered[start : bisect_left(ordered, name[:-1] + "0")]  # "0" follows "/"
    return [name] if ordered[start : start + 1] == [name] else []


def _exists(root: Location, name: str) -> bool:
    with suppress(OSError, ValueError):
        is_inside = not name.startswith(("/", "..", "./"))
        return is_inside and (
            (root / name).is_dir() if name[-1] == "/" else (root / name).is_file()
        )
    return False


def read_exclusions(path: Location) -> Exclusions:
    entries = []
    for number, line in enumerate(map(str.strip, read_lines(path)), 1):
        if len(line) > _LONGEST_LINE or "\0" in line:
            raise InputError(f"{path}, line {number}: this is no list of files. Save it as text.")
        if not re.match(r"#|sep=.$", line) and line.strip(f'{_SEPARATORS}" '):
            readings = _readings(line)
            entries.append(Entry(readings[0], number, readings))
    return Exclusions(entries, path)


def _readings(line: str) -> tuple[str, ...]:
    """Return the line as it stands, without a comment, and as the cells of a spreadsheet's row."""
    readings = [line, re.split(r"\s+#", line)[0]]
    if line.startswith('"'):
        readings = []
        with suppress(ValueError):
            readings.append(json.JSONDecoder().raw_decode(line)[0])
    for separator in _SEPARATORS:
        (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
        # Nothing in a comment is a name, whatever commas it has.
        for cell in takewhile(lambda cell: not cell.startswith("#"), map(str.strip, cells)):
            name, *comment = re.split(r"\s+#", cell)
            readings.append(name)
            if comment:
                break
    readings = list(dict.fromkeys(filter(None, readings))) or [line]
    # "a.jsonl, line 4" must not be taken for the whole of a.jsonl.
    return tuple(filter(_PART.fullmatch, readings)) or tuple(readings)


def write_exclusions(path: Path, reasons: Mapping[str, str], earlier: Iterable[Entry]) -> None:
    """Write the `earlier` entries and the new ones, each under a comment that gives its reason.

    In a list that exists, only what an earlier scan wrote is replaced. Such a comment ends with a
    checksum of itself and its entry, so all that the user has typed or edited stays as it is. This
    raises an InputError, and changes nothing, if the list's form can't take the new entries.
    """
    path = path.resolve()  # a link stays a link
    stored = (path.read_bytes() if path.exists() else b"") or EXCLUSIONS_HEADER.encode()
    encoding = detect_encoding(stored, assumed="utf-8") or "utf-8"
    errors = "replace" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    text = stored.decode(encoding, errors)
    newline = "\r\n" if "\r\n" in text else "\n"
    kept = _SCANNED.sub(lambda old: old[0] * (old[2] != _checksum(old[1], old[3])), text)
    kept += newline * (kept[-1:] not in ("", "\n"))

    entries = dict.fromkeys(sorted(entry.text for entry in earlier), "was excluded already")
    with replacing(path) as draft:
        draft.write_bytes(kept.encode(encoding, errors))
        listed = {entry.text for entry in read_exclusions(draft).entries}
        added = {key: why for key, why in (entries | dict(reasons)).items() if key not in listed}
        lines = "".join(_scanned_entry(*item) for item in added.items()).replace("\n", newline)
        draft.write_bytes((kept + lines).encode(encoding, errors))
        if not listed <= {entry.text for entry in read_exclusions(draft).entries}:
            raise InputError(f"More lines in {path} would change how its entries are read.")
        if path.exists():
            shutil.copymode(path, draft)


def _scanned_entry(entry: str, reason: str) -> str:
    reason = " ".join(reason.split()).encode(errors="backslashreplace").decode()
    return f"# {reason} [scan {_checksum(reason, _quote(entry))}]\n{_quote(entry)}\n"


def _checksum(reason: str, line: str) -> str:
    return digest(reason, line)[:6]


def _quote(entry: str) -> str:
    """Return the entry as a JSON string if it would not survive as a plain line."""
    is_plain = entry.isprintable() and entry == entry.strip() and entry[0] not in '#"'
    return entry if is_plain else json.dumps(entry)
