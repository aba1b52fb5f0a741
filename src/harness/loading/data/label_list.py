"""Reading a list of files and their labels: a CSV file, or Kinetics' `path label` lines."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterator
from itertools import islice

from harness.storage.listing import file_key
from harness.storage.location import Location
from harness.storage.text import read_lines
from harness.system.errors import InputError

_SEPARATORS = ("\t", ",", ";", "|")
_LABEL_COLUMNS = ("label", "class", "category", "target", "action", "y")
_MOST_TITLE_LINES = 20
_LONGEST_LINE = 10_000


def read_label_list(path: Location, root: Location, extensions: Collection[str]) -> dict[str, str]:
    """Return the label of each file, by its `file_key` under `root`.

    The first line that names a file with one of these extensions shows how the list is laid out.
    """
    lines = [(n, line.strip("\r ")) for n, line in enumerate(read_lines(path), 1)]
    lines = [(n, line) for n, line in lines if line.strip(' \t,;|"') and line[0] != "#"]
    for number, line in lines:
        if len(line) > _LONGEST_LINE or "\0" in line:
            raise InputError(f"{path}, line {number}: this is no list of files. Save it as CSV.")
    labels: dict[str, str] = {}
    prefix = file_key(str(root)) + "/"
    for number, name, label in _rows(path, lines, tuple(extensions)):
        if not label:
            raise InputError(f"{path}, line {number}: {name} has no label. Add one after it.")
        if any(0xD800 <= ord(character) <= 0xDFFF for character in label):
            raise InputError(f"{path}, line {number}: this is not UTF-8. Save it as CSV UTF-8.")
        label = unicodedata.normalize("NFC", re.sub(r"^(\d+)[.,]0+$", r"\1", label))
        key = file_key(name).removeprefix(prefix)
        if labels.setdefault(key, label) != label:
            raise InputError(
                f"{path}, line {number}: {name} is labelled {label} here, and {labels[key]} on an "
                "earlier line. Remove one of them."
            )
    return labels


def _rows(
    path: Location, lines: list[tuple[int, str]], extensions: tuple[str, ...]
) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, file and label of each row."""

    def is_file(cell: str) -> bool:
        return cell.lower().endswith(extensions)

    endings = "|".join(map(re.escape, extensions))
    spaced = re.compile(rf'"?(.*?(?:{endings}))"?(?:\s+(.*))?', re.IGNORECASE)
    for first, (_, line) in enumerate(islice(lines, _MOST_TITLE_LINES)):
        for separator in _SEPARATORS:
            cells = _cells(line, separator)
            if len(cells) > 1 and any(map(is_file, cells)):
                header = _cells(lines[first - 1][1], separator) if first else []
                file_column = next(at for at, cell in enumerate(cells) if is_file(cell))
                label_column = _label_column(path, header, cells, file_column)
                for number, row in lines[first:]:
                    cells = [*_cells(row, separator), *[""] * max(file_column, label_column)]
                    if not is_file(cells[file_column]):
                        raise _no_file(path, number, extensions)
                    yield number, cells[file_column], cells[label_column]
                return
        if spaced.fullmatch(line):
            for number, row in lines[first:]:
                if not (match := spaced.fullmatch(row)):
                    raise _no_file(path, number, extensions)
                label = (match[2] or "").strip('" \t')
                if re.fullmatch(r"\d+(\s+\d+)+", label):
                    raise InputError(
                        f"{path}, line {number}: several numbers follow the file. Keep only its "
                        "label, or use a CSV file with a `label` column."
                    )
                yield number, match[1], label
            return
    raise InputError(
        f"{path} names no {', '.join(extensions)} file in its first lines. Each row needs a file's "
        "path, with its extension, and then its label."
    )


def _cells(line: str, separator: str) -> list[str]:
    (cells,) = csv.reader([line.replace("\r", " ")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in cells]


def _label_column(path: Location, header: list[str], cells: list[str], file_column: int) -> int:
    names = [re.sub(r"[\W_]+", " ", name.lower()).strip() for name in header]
    others = [at for at in range(max(len(names), len(cells))) if at != file_column]
    named = [at for at in others if at < len(names)]
    exact = [at for word in _LABEL_COLUMNS for at in named if names[at] == word]
    similar = [at for at in named if set(names[at].split()) & {*_LABEL_COLUMNS, "labels"}]
    filled = [at for at in others if at < len(cells) and cells[at]]
    for candidates in (exact[:1], similar, filled, others):
        if len(candidates) == 1:
            return candidates[0]
    raise InputError(
        f"{path} has several columns, and it is unclear which holds the labels. Give it a header "
        "in which that column is named `label`."
    )


def _no_file(path: Location, number: int, extensions: tuple[str, ...]) -> InputError:
    return InputError(
        f"{path}, line {number}: it names no {', '.join(extensions)} file. Repair or remove it."
    )
