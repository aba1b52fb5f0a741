"""The list of files, rows and lines that `task=scan` writes and `data.exclude` reads."""

from __future__ import annotations

import json
import os
import re
import shutil
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from harness.storage.atomic import replacing
from harness.storage.cache import digest
from harness.storage.containers.path import ContainerPath
from harness.storage.location import Location, file_key
from harness.storage.outputs import EXCLUSIONS_HEADER
from harness.storage.text import detect_encoding, read_lines, split_cells
from harness.system.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

_SCANNED = re.compile(r"(?m)^# (.*) \[scan (\w{6})\]\r?\n(.*?)\r?(?:\n|\Z)")
_PART = re.compile(r"(?si)(.*?),? +(row|line) +(\d{1,18})(?:\s*[:,;\t].*|\s+#.*)?")
_SEPARATORS = "\t,;|"
_EXTENSION = r"\.(?:(?=\d?[a-z])\w{3,7}|ts|gz|xz|pt)"
_LOOKS_LIKE_ENTRY = re.compile(rf"(?i)(?:{_EXTENSION}|[/\\*]| (?:row|line) +\d+)$")
_FILE_COLUMN = re.compile(r"(?i)(?:(?:file|image|img|video)[ _]?)?(?:path|name|file)?")
_ALREADY = "was excluded already"
# In quotes, the backslash of a Windows path such as "cat\n1.jpg" reads as a JSON escape.
_UNESCAPE = str.maketrans({"\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})
_LONGEST_LINE = 100_000
_MOST_TITLE_LINES = _MOST_COLUMNS = 20
_MOST_NAMED = 5
_MOST_ASKED = 20  # entries to look for in S3


class Entry(NamedTuple):
    """One line of the list."""

    text: str
    line: int


class Exclusions:
    """The files, folders, rows and lines that the user wants left out.

    An entry names a file by its full path, as messages do, or by its name in the data's folder.
    This remembers which entries have matched, so that `check_matches` can name the others.
    """

    def __init__(self, entries: Sequence[Entry] = (), path: Location | None = None) -> None:
        self.entries, self._path = entries, path
        self._texts = {entry.text for entry in entries}
        self._matched: set[int] = set()  # by line
        self._near_misses: dict[int, str] = {}  # by line, a file that the entry may have meant
        # The entries for parts of files, by the file's last name in lower case.
        self._parts: dict[str, list[tuple[Entry, str, str, int]]] = defaultdict(list)
        for entry in entries:
            if match := _PART.fullmatch(entry.text):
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
        roots = _prefixes(root) if root else []
        # If the data has a folder of that name itself, an entry means that folder.
        roots = [each for each in roots if not _named(each.partition("/")[0] + "/", ordered)]
        unmatched = []
        for entry in self.entries:
            spellings = _spellings(entry.text, roots)
            if named := next(filter(None, (_named(name, ordered) for name in spellings)), None):
                found.update(named)
                self._matched.add(entry.line)
            elif not _PART.fullmatch(entry.text):
                unmatched.append(entry)

        if unmatched and isinstance(root, ContainerPath):
            unmatched = self._match_inside_shards(unmatched, ordered, root, found)
        by_lower_case = defaultdict(list)
        for name in ordered if unmatched else ():
            by_lower_case[name.lower()].append(name)
        lower_case = sorted(by_lower_case)
        for number, entry in enumerate(unmatched):
            for name in _spellings(entry.text, roots):
                may_ask = isinstance(root, Path | ContainerPath) or number < _MOST_ASKED
                if root and may_ask and _exists(root, name):  # `data.limit` has left it out
                    self._matched.add(entry.line)
                    break
                if named := _named(name.lower(), lower_case):
                    found.update(each for lower in named for each in by_lower_case[lower])
                    self._matched.add(entry.line)
                    break
        self._note_near_misses([e for e in unmatched if e.line not in self._matched], ordered)
        return found

    def _match_inside_shards(
        self, entries: list[Entry], names: list[str], root: ContainerPath, found: set[str]
    ) -> list[Entry]:
        """Add the members that entries name without a shard to `found`. Return the other entries.

        A list that was made for a folder then holds for the shards that were packed from it.
        """
        by_inner_name = defaultdict(list)
        for name in names:
            if (shard := root.index.shard_of(name)) is not None:
                by_inner_name[name[len(root.index.shards[shard].name) + 1 :]].append(name)
        ordered, others = sorted(by_inner_name), []
        for entry in entries:
            matches = (_named(name, ordered) for name in _spellings(entry.text, []))
            if named := next(filter(None, matches), None):
                found.update(name for inner in named for name in by_inner_name[inner])
                self._matched.add(entry.line)
            else:
                others.append(entry)
        return others

    def _note_near_misses(self, entries: list[Entry], names: list[str]) -> None:
        """Find the entries that name a file or folder only in part, or with more text after it."""
        lines = {}
        for entry in entries:
            first_cell = re.split(f"[{_SEPARATORS}]", entry.text)[0].strip()
            text = first_cell if _LOOKS_LIKE_ENTRY.search(first_cell) else entry.text
            if not os.path.isabs(text) or text != entry.text:
                lines[file_key(text).lower()] = entry.line
        for name in names if lines else ():
            lower = name.lower()
            for part in (lower, os.path.splitext(lower)[0], *lower.split("/"), Path(lower).stem):
                if part in lines:
                    self._near_misses.setdefault(lines[part], name)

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

    def check_matches(self) -> list[str]:
        """Return a warning about the entries that match nothing, such as those of deleted files.

        Raise if one of them nearly matches a file, which would be read against the user's wish.
        """
        unmatched = [entry for entry in self.entries if entry.line not in self._matched]
        advice = "Give the path of each file or folder from data.path on, alone on its line."
        for entry in unmatched:
            if meant := self._near_misses.get(entry.line):
                raise InputError(
                    f"{self._path}, line {entry.line}: {entry.text[:200]} matches nothing, but may "
                    f"be meant for {meant}. {advice}"
                )
        if not unmatched:
            return []
        named = ", ".join(f"{e.text[:200]} (line {e.line})" for e in unmatched[:_MOST_NAMED])
        more = f", and {len(unmatched) - _MOST_NAMED:,} more" * (len(unmatched) > _MOST_NAMED)
        return [f"These entries of {self._path} match nothing: {named}{more}. {advice}"]


def _prefixes(root: Location) -> list[str]:
    """Return what may stand before a name under `root`: its path, or the end of its path."""
    paths = [f"{file_key(str(each))}/".split("/") for each in (root, root.resolve())]
    return list(dict.fromkeys("/".join(p[at:]) for p in paths for at in range(len(p) - 1)))


def _spellings(text: str, roots: list[str]) -> list[str]:
    """Return the names under a root that this text may stand for. A folder's ends in a slash."""
    folder = re.sub(r"[/\\]\**$", "", text)
    key = file_key(folder.translate(_UNESCAPE))
    keys = [folder, key, unicodedata.normalize("NFD", key), file_key(os.path.abspath(key))]
    keys += [key.removeprefix(root) for key in keys for root in roots if key.startswith(root)]
    endings = ("", "/") if folder == text else ("/",)
    return list(dict.fromkeys(key + ending for ending in endings for key in keys if key))


def _named(name: str, ordered: list[str]) -> list[str]:
    """Return the file of this name, or else the files of this folder or `*` pattern."""
    start = bisect_left(ordered, name)
    if name.endswith("/"):
        return ordered[start : bisect_left(ordered, name[:-1] + "0")]  # "0" follows "/"
    if ordered[start : start + 1] == [name]:
        return [name]
    return [each for each in ordered if fnmatchcase(each, name)] if "*" in name else []


def _exists(root: Location, name: str) -> bool:
    with suppress(OSError, ValueError):
        is_inside = not name.startswith(("/", "..", "./"))
        return is_inside and (
            (root / name).is_dir() if name[-1] == "/" else (root / name).is_file()
        )
    return False


def read_exclusions(path: Location) -> Exclusions:
    """Read a list that has an entry on each line, or a table that has a column of entries."""
    own: dict[int, str] = {}
    copied: dict[int, str] = {}  # a scan copied these from another list, whose layout they may keep
    scanned: dict[int, str] = {}  # whole lines, even below a user's table
    previous = ""
    for number, line in enumerate((line.strip("\r ") for line in read_lines(path)), 1):
        if len(line) > _LONGEST_LINE or "\0" in line:
            raise InputError(f"{path}, line {number}: this is no list of files. Save it as text.")
        # A spreadsheet may have put a comment in quotes.
        if not re.match(r'\s*#|"# |sep=.$', line) and line.strip(f'{_SEPARATORS}" '):
            if _SCANNED.match(f"{previous}\n"):
                scanned[number] = _whole_line(line)
            else:
                (copied if previous == f"# {_ALREADY}" else own)[number] = line
        previous = line
    texts = _entries(own) | _entries(copied) | scanned
    return Exclusions([Entry(texts[line], line) for line in sorted(texts) if texts[line]], path)


def _entries(lines: dict[int, str]) -> dict[int, str]:
    """Return each line's entry, under the layout in which the most entries look like paths.

    The layout never depends on which files exist, so the entry of a deleted file can't come to
    mean another. A name may hold a comma, so whole lines win a tie unless there is a clear table.
    """

    def score(texts: dict[int, str]) -> int:
        return sum(bool(_LOOKS_LIKE_ENTRY.search(text)) for text in texts.values())

    whole = {number: _whole_line(line.strip()) for number, line in lines.items()}
    best, best_rank = whole, (score(whole), 1)
    for separator in _SEPARATORS:
        if not any(separator in line for line in lines.values()):
            continue
        rows = {number: _row(line, separator) for number, line in lines.items()}
        header = next((n for n in list(rows)[:_MOST_TITLE_LINES] if _is_header(rows[n])), 0)
        names = rows.get(header, [])
        if score({n: cell for n in rows if n < header for cell in rows[n]}):
            header, names = 0, []  # it stands below entries
        rows = {number: cells for number, cells in rows.items() if number > header}
        is_clear = bool(header) or _is_clear_table(separator, rows, lines)
        for column in range(min(_MOST_COLUMNS, max(map(len, rows.values()), default=0))):
            texts = {
                number: whole[number] if len(cells) == 1 else _cell(cells, column)
                for number, cells in rows.items()
            }
            is_named = column < len(names) and _names_files(names[column])
            rank = score(texts), 2 * is_clear + is_named
            if rank > best_rank:
                best, best_rank = texts, rank
    return best


def _whole_line(line: str) -> str:
    """Return a line without its quotes and its comment. A name may itself hold a `#`."""
    if quoted := re.fullmatch(r'"((?:[^"\\]|\\.)*\\?)"(?:\s*#.*)?', line):
        with suppress(ValueError):
            return str(json.loads(f'"{quoted[1]}"'))
        return quoted[1]
    cuts = [line[: mark.start()] for mark in re.finditer(r"\s+#", line)] + [line]
    return next(filter(_LOOKS_LIKE_ENTRY.search, cuts), cuts[0])


def _row(line: str, separator: str) -> list[str]:
    """Return a line's cells, up to any comment. A line that is one quoted name stays whole."""
    if re.fullmatch(r'"(?:[^"\\]|\\.)*"(?:\s*#.*)?', line):
        return [line]
    line = re.split(r"\s+#\s", line)[0]
    return split_cells(line, separator) or [line]


def _cell(cells: list[str], column: int) -> str:
    cell, following, *_ = *cells[column:], "", ""
    # "a.jsonl, line 4" must not be taken for the whole of a.jsonl.
    return f"{cell} {following}" if re.match(r"(?i)(row|line) +\d", following) else cell


def _names_files(cell: str) -> bool:
    return bool(cell and _FILE_COLUMN.fullmatch(cell))


def _is_header(cells: list[str]) -> bool:
    has_entry = any(map(_LOOKS_LIKE_ENTRY.search, cells))
    return len(cells) > 1 and any(map(_names_files, cells)) and not has_entry


def _is_clear_table(separator: str, rows: dict[int, list[str]], lines: dict[int, str]) -> bool:
    """Say whether every line is split in a way that a file's name hardly ever is."""
    if any(len(cells) < 2 for cells in rows.values()):
        return False
    is_numbered = len(rows) > 1 and all(cells[0].isdecimal() for cells in rows.values())
    suffixes = [(Path(cells[0]).suffix, Path(cells[-1]).suffix) for cells in rows.values()]
    return (
        separator == "\t"
        or is_numbered
        or all(f'{separator}"' in line for line in lines.values())
        or all(first and first == last for first, last in suffixes)
    )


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

    entries = dict.fromkeys(sorted(entry.text for entry in earlier), _ALREADY)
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
    is_plain = entry.isprintable() and entry == entry.strip() and not set(entry) & set('#",;|')
    return entry if is_plain else json.dumps(entry)
