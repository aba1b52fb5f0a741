"""Reading the two kinds of text file that give labels: a list of files, and a list of classes.

A list of files is a CSV file, or has Kinetics' `path label` lines. A class file has a name on each
line, with or without its number. Each file is read in one layout, and refused if that is unclear.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from harness.storage.listing import file_key, name_extensions
from harness.storage.location import Location
from harness.storage.text import read_lines, split_cells
from harness.system.errors import InputError

SPLIT_WORDS = {
    "train", "training", "trainval", "val", "valid", "validation", "dev", "test", "testing", "eval",
    "evaluation", "holdout",
}  # fmt: skip
_SEPARATORS = ("\t", ",", ";", "|")
_LABEL_COLUMNS = ("label", "class", "category", "target", "action", "y")
# A column with one of these words in its name holds something other than labels.
_OTHER_COLUMNS = SPLIT_WORDS | {
    "split", "set", "subset", "fold", "partition", "phase", "usage", "width", "height", "size",
    "bytes", "frames", "length", "duration", "fps", "start", "end", "time", "timestamp", "date",
    "box", "boxes", "bbox", "bboxes", "mask", "caption", "text", "description", "prompt", "url",
    "hash", "md5", "weight", "score", "confidence", "count", "unnamed",
}  # fmt: skip
# The name of a column that identifies the row. Others, such as `person_id`, may well be labels.
_ROW_ID = re.compile(r"(image|img|video|clip|file|sample|row)?(id|idx|index|uid|uuid)")
_NUMBER_COLUMNS = frozenset(["id", "idx", "index", "ind", "number", "num", "no"])
_CLASS_HEADER = {
    *_LABEL_COLUMNS,
    *_NUMBER_COLUMNS,
    *["name", "names", "labels", "classes", "categories", "classname"],
}
_DECIMAL = r"-?\d+(?:\.\d+)?"
# A bracketed list, several numbers, a name followed by a box, or names joined by a separator.
_SEVERAL_VALUES = re.compile(
    rf"[\[({{].*[\])}}]|{_DECIMAL}(?:[\s,]+{_DECIMAL})+|.*(?:[\s,]+{_DECIMAL}){{4}}|.*(?:[;|\t]|,\S).*"
)
_MOST_TITLE_LINES = 20
_LEAST_ROWS_TO_REPEAT = 20  # in a list this long, some class has two files
_LONGEST_LINE = 10_000

Lines = list[tuple[int, str]]  # with their numbers


class Row(NamedTuple):
    label: str
    line: int


class LabelList(NamedTuple):
    """A list of files and their labels."""

    path: Location
    rows: dict[str, Row]  # by each file's `file_key` under the data's root
    is_named: bool  # a header says which column holds the labels

    def require_single_labels(self, classes: Collection[str], extensions: Collection[str]) -> None:
        """Refuse cells that hold something other than one label, unless they are in `classes`."""
        lines = {row.label: row.line for row in reversed(self.rows.values())}
        doubtful = {label: line for label, line in lines.items() if label not in classes}
        remedy = "If it is the name of a class, list the classes in data.classes."
        for label, line in sorted(doubtful.items(), key=lambda item: item[1]):
            parts = re.split(r",?\s+", label)
            if _SEVERAL_VALUES.fullmatch(label) or (len(parts) > 1 and lines.keys() >= set(parts)):
                raise InputError(
                    f"{self.path}, line {line}: {label[:80]} is several numbers or labels. Keep "
                    f"one label for each file, in a column named `label`. {remedy}"
                )
        if self.is_named or not doubtful:
            return
        if all(SPLIT_WORDS.intersection(_words(label)) for label in lines):
            what = "splits"
        elif all(label.lower().endswith(tuple(extensions)) for label in lines):
            what = "files"
        elif len(lines) == len(self.rows) >= _LEAST_ROWS_TO_REPEAT and not any(
            map(is_number, lines)
        ):
            what = "another text for each file"
        else:
            return
        raise InputError(
            f"{self.path} seems to have {what} in the place of labels, such as "
            f"{min(doubtful)[:80]}. Give it a header, and a column of labels named `label`."
        )


def is_number(label: str) -> bool:
    return label.isascii() and label.isdecimal() and len(label) <= 18


def read_label_list(path: Location, root: Location, extensions: Collection[str]) -> LabelList:
    """Read a list of files under `root` and their labels.

    The first line that names a file with one of these extensions shows how the list is laid out.
    """
    rows: dict[str, Row] = {}
    prefix = file_key(str(root)) + "/"
    cells, is_named = _files_and_labels(path, _lines(path, comment="#"), tuple(extensions))
    for number, name, label in cells:
        if not label:
            raise InputError(f"{path}, line {number}: {name} has no label. Add one after it.")
        label = _clean(path, number, _plain_number(label))
        earlier = rows.setdefault(file_key(name).removeprefix(prefix), Row(label, number))
        if earlier.label != label:
            raise InputError(
                f"{path}, line {number}: {name} is labelled {label} here, and {earlier.label} on "
                "an earlier line. Remove one of them."
            )
    return LabelList(path, rows, is_named)


def _lines(path: Location, comment: str) -> Lines:
    """Return the lines that are neither empty rows nor comments."""
    lines = [(n, line.strip("\r ")) for n, line in enumerate(read_lines(path), 1)]
    for number, line in lines:
        if len(line) > _LONGEST_LINE or "\0" in line:
            raise InputError(f"{path}, line {number}: this is no list. Save it as CSV.")
    skipped = re.compile(rf'{comment}|sep=.$|[ \t,;|"]*$')
    return [(n, line) for n, line in lines if not skipped.match(line)]


def _clean(path: Location, number: int, name: str) -> str:
    if not name.isascii() and any(0xD800 <= ord(character) <= 0xDFFF for character in name):
        raise InputError(f"{path}, line {number}: this is not UTF-8. Save it as CSV UTF-8.")
    return unicodedata.normalize("NFC", name)


def _plain_number(text: str) -> str:
    """Return a whole number saved as `+2`, `2,0` or `2.0e+00` as `2`, or else the text."""
    if not is_number(text) and re.fullmatch(r"[-+]?\d{1,18}([.,]0+|(\.\d+)?[eE]\+\d\d?)?", text):
        value = Decimal(text.replace(",", "."))
        if value == int(value):
            return str(int(value))
    return text


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def _files_and_labels(
    path: Location, lines: Lines, extensions: tuple[str, ...]
) -> tuple[Iterator[tuple[int, str, str]], bool]:
    """Return each row's line number, file and label, and whether a header names the labels."""
    endings = "|".join(map(re.escape, extensions))
    spaced = re.compile(rf'"?(.*?(?:{endings}))"?(?:\s+(.*))?', re.IGNORECASE)

    def is_file(cell: str) -> bool:
        return cell.lower().endswith(extensions)

    def no_file(number: int) -> InputError:
        return InputError(
            f"{path}, line {number}: it names no {name_extensions(extensions)} file. Repair or "
            "remove it."
        )

    def table_rows(
        rows: Lines,
        separator: str,
        file_column: int,
        label_column: int,
        unused: set[int],
        width: int,
    ) -> Iterator[tuple[int, str, str]]:
        for number, row in rows:
            cells = [*split_cells(row, separator), *[""] * width]
            if not is_file(cells[file_column]):
                raise no_file(number)
            if extra := next(filter(None, [*cells[width:], *(cells[at] for at in unused)]), None):
                raise InputError(
                    f"{path}, line {number}: {extra[:80]} is a cell too many. A file takes one "
                    "label. If its label holds the separator, put it in quotes."
                )
            yield number, cells[file_column], cells[label_column]

    def spaced_rows(rows: Lines) -> Iterator[tuple[int, str, str]]:
        for number, row in rows:
            if not (match := spaced.fullmatch(row)):
                raise no_file(number)
            yield number, match[1], (match[2] or "").strip('" \t')

    for first, (_, line) in enumerate(islice(lines, _MOST_TITLE_LINES)):
        above = lines[first - 1][1] if first else ""
        for separator in _SEPARATORS:
            cells = split_cells(line, separator)
            if len(cells) > 1 and any(map(is_file, cells)):
                file_column = next(at for at, cell in enumerate(cells) if is_file(cell))
                header = split_cells(above, separator)
                header = header if any(header[1:]) else []  # else it is a title
                column, unused, is_named = _label_column(path, header, cells, file_column)
                width = max(len(header), len(cells))
                rows = lines[first:]
                return table_rows(rows, separator, file_column, column, unused, width), is_named
        if spaced.fullmatch(line):
            return spaced_rows(lines[first:]), False
    raise InputError(
        f"{path} names no {name_extensions(extensions)} file in its first lines. Each row needs a "
        "file's path, with its extension, and then its label."
    )


def _label_column(
    path: Location, header: list[str], cells: list[str], file_column: int
) -> tuple[int, set[int], bool]:
    """Return the column of labels, the columns that must be empty, and whether it is named.

    A value in a column that has no name, or one such as `label2`, would be a second label.
    """
    others = [at for at in range(max(len(header), len(cells))) if at != file_column]
    words = {at: _words(header[at]) if at < len(header) else [] for at in others}
    filled = [at for at in others if at < len(cells) and cells[at]]
    possible = [at for at in others if not _OTHER_COLUMNS.intersection(words[at])]
    possible = [at for at in possible if not _ROW_ID.fullmatch("".join(words[at]))]
    possible = [at for at in possible if words[at] or at or not header]  # not pandas' row numbers
    exact = [at for word in _LABEL_COLUMNS for at in others if words[at] == [word]]
    similar = [at for at in possible if {*_LABEL_COLUMNS, "labels"}.intersection(words[at])]
    only_ones = [ats for ats in (filled, others) if set(ats) <= set(possible)]
    for candidates in (exact[:1], similar, *only_ones):
        if len(candidates) == 1:
            (column,) = candidates
            second = re.compile(rf"(second|secondary|extra)?{''.join(words[column])}\d*")
            unused = {
                at
                for at in others
                if at != column
                and (second.fullmatch("".join(words[at])) or (at > column and not words[at]))
            }
            return column, unused, bool(exact or similar)
    if len(others) == 1:
        name = header[others[0]] or "without a name"
        raise InputError(
            f"{path} has no column of labels, only the column {name}. Add one named `label`."
        )
    raise InputError(
        f"{path} has several columns, and it is unclear which holds the labels. Give it a header "
        "in which that column is named `label`."
    )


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
    lines = [(n, _clean(path, n, line)) for n, line in _lines(path, comment="# ")]
    names = [line.strip(" \t,;|").strip('"') for _, line in lines]

    def is_header(at: int) -> bool:
        words = set(_words(names[at]))
        is_table = any(separator in names[at] for separator in _SEPARATORS)
        if not (words & _CLASS_HEADER if is_table else words and words <= _CLASS_HEADER):
            return False
        if any(map(is_number, words)) or any(name in labels for name in names[: at + 1]):
            return False
        if is_table:  # "tench, Tinca tinca" is a name, and "id,name" a header
            cells = re.split(r"[\t,;|]", names[at])
            return any(cell and set(_words(cell)) <= _CLASS_HEADER for cell in cells) and at < 4
        # Further down, "label" may be a class. A title is set off by an empty row, or is a phrase.
        return at == 0 or (at < 4 and (lines[at][0] > lines[at - 1][0] + 1 or " " in names[0]))

    first = next((at + 1 for at in range(min(len(names), 4)) if is_header(at)), 0)
    header, lines, names = lines[first - 1][1] if first else "", lines[first:], names[first:]
    are_names = bool(labels) and set(labels) <= set(names)
    numbered = None if are_names else _numbered_classes(path, header, lines, labels)
    if numbered is None:
        return classes_in_order(names, path)._replace(differs_from_lines=bool(first))
    return numbered


def _numbered_classes(
    path: Location, header: str, lines: Lines, labels: Collection[str]
) -> ClassList | None:
    """Return the classes of a file with several columns, or None if it has only names."""
    for separator in (*_SEPARATORS, " "):
        rows = [(n, _class_cells(line, separator)) for n, line in lines]
        columns = [_words(cell) for cell in split_cells(header, separator)]
        if len(columns) < 2:
            columns = []
            titles = next((at for at, (_, cells) in enumerate(rows) if _has_number(cells)), 0)
            if titles > min(_MOST_TITLE_LINES, len(rows) - titles):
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
        by_name: dict[str, int] = {}
        taken = set()
        for (line, _), name, number in zip(rows, names, numbers, strict=True):
            if not name or not is_number(number) or name in by_name or int(number) in taken:
                raise InputError(
                    f"{path}, line {line}: each class needs a name and a number of its own."
                )
            by_name[name] = int(number)
            taken.add(int(number))
        return ClassList(by_name, is_numbered=True)
    return None


def _class_cells(line: str, separator: str) -> list[str]:
    """Split a class file's line. Spaces part only a number at either end from the name."""
    if separator == " ":
        line = line.strip('\t,;|"')
        match = re.fullmatch(r"(\d+)(?::\s*|[.)]?\s+)(.+)", line)
        match = match or re.fullmatch(r"(.+?):?\s+(\d+)", line)
        return [cell.strip("\"'") for cell in match.groups()] if match else [line]
    return list(map(_plain_number, split_cells(line, separator)))


def _has_number(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(map(is_number, cells))
