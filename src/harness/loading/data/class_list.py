"""Reading the file of classes that `data.classes` names.

It has a name on each line, with or without its number, or is JSON. It is read in one layout, and
refused if that is unclear.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from harness.loading.data.label_json import cell, is_json, json_table, read_json
from harness.loading.data.label_text import (
    LABEL_COLUMNS,
    MOST_TITLE_LINES,
    SEPARATORS,
    Lines,
    clean_name,
    content_lines,
    is_number,
    plain_number,
    words_in,
)
from harness.storage.location import Location
from harness.storage.text import split_cells
from harness.system.errors import InputError

_NUMBER_COLUMNS = frozenset(["id", "idx", "index", "ind", "number", "num", "no"])
_CLASS_HEADER = {
    *LABEL_COLUMNS,
    *_NUMBER_COLUMNS,
    *["name", "names", "labels", "classes", "categories", "classname"],
}


class ClassList(NamedTuple):
    """The classes that `data.classes` gives."""

    numbers: dict[str, int]  # by name
    is_numbered: bool = False  # the numbers are the file's own, and not the order of its lines
    differs_from_lines: bool = False  # some class's number is not the position of its line


def classes_in_order(names: list[str], where: object = "data.classes") -> ClassList:
    if not names or len(set(names)) < len(names):
        raise InputError(f"{where} must name each class once, in the order of their labels.")
    return ClassList({name: number for number, name in enumerate(names)})


def read_class_file(path: Location, labels: Collection[str]) -> ClassList:
    """Read a class file. The `labels` that the data has tell a name from a header or a number."""
    if is_json(path):
        return _classes_of_json(path, read_json(path), labels)
    lines = [(n, clean_name(path, n, line)) for n, line in content_lines(path)]
    names = [line.strip(" \t,;|").strip('"') for _, line in lines]

    def is_header(at: int) -> bool:
        words = set(words_in(names[at]))
        is_table = any(separator in names[at] for separator in SEPARATORS)
        if not (words & _CLASS_HEADER if is_table else words and words <= _CLASS_HEADER):
            return False
        if any(map(is_number, words)) or any(name in labels for name in names[: at + 1]):
            return False
        if is_table:  # "tench, Tinca tinca" is a name, and "id,name" a header
            cells = re.split(r"[\t,;|]", names[at])
            return any(cell and set(words_in(cell)) <= _CLASS_HEADER for cell in cells) and at < 4
        # Further down, "label" may be a class. A title is set off by an empty row, or is a phrase.
        return at == 0 or (at < 4 and (lines[at][0] > lines[at - 1][0] + 1 or " " in names[0]))

    first = next((at + 1 for at in range(min(len(names), 4)) if is_header(at)), 0)
    header, lines, names = lines[first - 1][1] if first else "", lines[first:], names[first:]
    are_names = bool(labels) and set(labels) <= set(names)
    numbered = None if are_names else _numbered_classes(path, header, lines, labels)
    if numbered is None and not are_names:
        numbered = _described_classes(path, names, labels)
    if numbered is None:
        return classes_in_order(names, path)._replace(differs_from_lines=bool(first))
    return numbered


def _described_classes(
    path: Location, lines: list[str], labels: Collection[str]
) -> ClassList | None:
    """Return the classes of lines such as `n01440764 tench, Tinca tinca`, if labels use the codes.

    A code has a letter and a digit, so that the label `tiger` is not taken for `tiger shark`.
    """
    rows = [re.split(r'"?[\s,;|:]+"?', line, maxsplit=2) for line in lines]
    codes = [row[0] for row in rows]
    is_code = re.compile(r"(?=.*\d).*[^\W\d]").match
    if set(codes).isdisjoint(labels) or not all(map(is_code, codes)):
        return None
    if all(len(row) > 1 and is_number(row[1]) for row in rows):
        return _with_numbers(path, codes, [row[1] for row in rows])
    return classes_in_order(codes, path)


def _with_numbers(
    path: Location, names: list[str], numbers: Sequence[str], lines: Sequence[int] = ()
) -> ClassList:
    """Pair the names with their numbers. An error names the line, if `lines` are given."""
    by_name: dict[str, int] = {}
    taken = set()
    for at, (name, number) in enumerate(zip(names, numbers, strict=True)):
        if not name or not is_number(number) or name in by_name or int(number) in taken:
            where = f"{path} has the class {name[:80]} with the number {number[:80]}"
            if lines:
                where = f"{path}, line {lines[at]}"
            raise InputError(f"{where}: each class needs a name and a number of its own.")
        by_name[name] = int(number)
        taken.add(int(number))
    return ClassList(by_name, is_numbered=True)


def _classes_of_json(
    path: Location, value: list[Any] | dict[str, Any], labels: Collection[str]
) -> ClassList:
    """Return the classes of an array of names or records, or of a map between names and numbers."""
    header: list[str] = []
    if isinstance(value, dict) and not any(isinstance(each, dict) for each in value.values()):
        rows = [
            list(map(cell, [key, *each] if isinstance(each, list) else [key, each]))
            for key, each in value.items()
        ]
    else:
        header, *rows = json_table(path, value)
    if len(set(map(len, rows))) == 1:
        columns = [
            [clean_name(path, n, plain_number(text), "record") for n, text in enumerate(column, 1)]
            for column in zip(*rows, strict=True)
        ]
        words = [set(words_in(name)) for name in header or [""] * len(columns)]
        numeric = [at for at, c in enumerate(columns) if 2 * sum(map(is_number, c)) > len(c)]
        named = [at for at in range(len(columns)) if at not in numeric]
        numbers = {tuple(columns[at]) for at in numeric if words[at] <= _CLASS_HEADER}
        if len(columns) == 1:
            return classes_in_order(columns[0], path)
        if named and len(numbers) < 2:
            used = {at: sum(name in labels for name in columns[at]) for at in named}
            best = max(named, key=lambda at: (used[at], "name" in words[at]))
            if numbers:
                return _with_numbers(path, columns[best], numbers.pop())
            if isinstance(value, list):  # the order of a map's keys means nothing
                return classes_in_order(columns[best], path)
    raise InputError(
        f"{path} doesn't give each class one name and one number. Write an array of names in the "
        'order of their labels, or a map such as {"cat": 0, "dog": 1}.'
    )


def _numbered_classes(
    path: Location, header: str, lines: Lines, labels: Collection[str]
) -> ClassList | None:
    """Return the classes of a file with several columns, or None if it has only names."""
    for separator in (*SEPARATORS, " "):
        rows = [(n, _class_cells(line, separator)) for n, line in lines]
        columns = [words_in(cell) for cell in split_cells(header, separator)]
        if len(columns) < 2:
            columns = []
            titles = next((at for at, (_, cells) in enumerate(rows) if _has_number(cells)), 0)
            if titles > min(MOST_TITLE_LINES, len(rows) - titles):
                continue
            if titles and not {"0", "1"}.intersection(rows[titles][1]):
                continue
            rows = rows[titles:]
            if 2 * sum(_has_number(cells) for _, cells in rows) <= len(rows):
                continue
        if not rows or len(rows[0][1]) < 2:
            continue
        first = rows[0][1]
        words = [set(each) for each in [*columns, *[[]] * len(first)]]
        numeric = [at for at, cell in enumerate(first) if is_number(cell)]
        texts = [at for at, cell in enumerate(first) if cell and at not in numeric]
        if not texts:
            continue
        cells_of = [[*cells, *[""] * len(first)] for _, cells in rows]
        name_column = max(
            texts,
            key=lambda at: (sum(c[at] in labels for c in cells_of), "name" in words[at]),
        )
        names = [cells[name_column] for cells in cells_of]
        numeric = [at for at in numeric if words[at] <= _CLASS_HEADER]  # and not a count
        numeric = [at for at in numeric if words[at]] or numeric
        if not numeric:
            return classes_in_order(names, path)
        found = {tuple(cells[at] for cells in cells_of) for at in numeric}
        numbers = min(found)
        # The names "Boeing 737" and "type 1" end in a number too.
        if separator == " " and numeric[0] > name_column:
            is_used = not {"0", "1", *labels}.isdisjoint(numbers)
            if len(set(names)) < len(names) or not is_used:
                continue
        if len(found) > 1:
            raise InputError(f"{path} has several columns of numbers. Keep only the labels' one.")
        return _with_numbers(path, names, numbers, [line for line, _ in rows])
    return None


def _class_cells(line: str, separator: str) -> list[str]:
    """Split a class file's line. Spaces part only a number at either end from the name."""
    if separator == " ":
        line = line.strip('\t,;|"')
        match = re.fullmatch(r"(\d+)(?::\s*|[.)]?\s+)(.+)", line)
        match = match or re.fullmatch(r"(.+?):?\s+(\d+)", line)
        return [cell.strip("\"'") for cell in match.groups()] if match else [line]
    return list(map(plain_number, split_cells(line, separator)))


def _has_number(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(map(is_number, cells))
