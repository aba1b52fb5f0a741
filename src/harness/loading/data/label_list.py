"""Reading a list of files and their labels.

It is a CSV or JSON file, or has `path label` lines, and names files by path or by id. It is read in
one layout, and refused if that is unclear.
"""

import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain, islice, pairwise
from typing import NamedTuple

from harness.loading.data.file_ids import FileIds, Span
from harness.loading.data.label_json import is_json, json_table, read_json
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
from harness.storage.listing import name_extensions
from harness.storage.location import Location, file_key
from harness.storage.text import split_cells
from harness.system.errors import InputError

SPLIT_WORDS = {
    "train", "training", "trainval", "val", "valid", "validation", "dev", "test", "testing", "eval",
    "evaluation", "holdout",
}  # fmt: skip
# A column with one of these words in its name holds something other than labels.
_OTHER_COLUMNS = SPLIT_WORDS | {
    "split", "set", "subset", "fold", "partition", "phase", "usage", "width", "height", "size",
    "bytes", "frames", "length", "duration", "fps", "start", "end", "time", "timestamp", "date",
    "box", "boxes", "bbox", "bboxes", "mask", "caption", "text", "description", "prompt", "url",
    "hash", "md5", "weight", "score", "confidence", "count", "unnamed",
}  # fmt: skip
# The name of a column that identifies the row. Others, such as `person_id`, may well be labels.
_ROW_ID = re.compile(r"(image|img|video|clip|file|sample|row)?(id|idx|index|uid|uuid)")
# The name of a column that may hold the files' ids, with its words joined.
_FILE_ID = re.compile(
    r"(image|img|photo|video|vid|clip|file|sample|youtube|yt)?(id|uid|uuid|key|name|path|filename)?"
)
_DECIMAL = r"-?\d+(?:\.\d+)?"
# A bracketed list, several numbers, a name followed by a box, or names joined by a separator.
_SEVERAL_VALUES = re.compile(
    rf"[\[({{].*[\])}}]|{_DECIMAL}(?:[\s,]+{_DECIMAL})+|.*(?:[\s,]+{_DECIMAL}){{4}}|.*(?:[;|\t]|,\S).*"
)
# One or more objects, each a class and its box. A number in the class's place may be a coordinate.
_OBJECTS = re.compile(rf"(?:[^\W\d]\S*(?:\s+{_DECIMAL}){{4}}(?:\s+|$))+")
_PLACEHOLDER = re.compile(r"\[[^][]*\]")
# A spreadsheet takes an id that starts with "-" for a formula, and saves it as this error.
_LOST_ID = "#NAME?"
_SAMPLED_ROWS = 100
_LEAST_ROWS_TO_REPEAT = 20  # in a list this long, some class has two files

Rows = Iterable[tuple[int, list[str]]]  # each row's number and cells


class Row(NamedTuple):
    label: str  # empty if the list has no labels
    line: int


class _Table(NamedTuple):
    """A list whose layout is known, but not yet the meaning of its other columns."""

    header: list[str]  # empty if it has none
    rows: Rows
    file_column: int
    has_ids: bool = False  # and not paths with their extensions


class LabelList(NamedTuple):
    """A list of files and their labels."""

    path: Location
    rows: dict[str, Row]  # by each file's `file_key` under the data's root
    is_named: bool  # a header says which column holds the labels
    unit: str = "line"  # what `Row.line` counts

    @property
    def has_labels(self) -> bool:
        return any(row.label for row in self.rows.values())

    def require_single_labels(self, classes: Collection[str], extensions: Collection[str]) -> None:
        """Refuse cells that hold something other than one label, unless they are in `classes`."""
        lines = {row.label: row.line for row in reversed(self.rows.values())}
        doubtful = {label: line for label, line in lines.items() if label not in classes}
        remedy = "If it is the name of a class, list the classes in data.classes."
        for label, line in sorted(doubtful.items(), key=lambda item: item[1]):
            parts = re.split(r",?\s+", label)
            if _SEVERAL_VALUES.fullmatch(label) or (len(parts) > 1 and lines.keys() >= set(parts)):
                raise InputError(
                    f"{self.path}, {self.unit} {line}: {label[:80]} is several numbers or labels. "
                    f"Keep one label for each file, in a column named `label`. {remedy}"
                )
        if self.is_named or not doubtful:
            return
        if all(SPLIT_WORDS.intersection(words_in(label)) for label in lines):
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


def read_label_list(
    path: Location,
    root: Location,
    extensions: Collection[str],
    list_names: Callable[[], Iterable[str]],
) -> LabelList:
    """Read a list of files under `root` and their labels.

    The first line that names a file with one of these extensions shows how the list is laid out.
    If none does, the list has ids, which are looked up among the names that `list_names` returns.
    """
    endings, ids = tuple(extensions), FileIds(list_names)
    unit = "record" if is_json(path) else "line"
    if is_json(path):
        table = _table_of_json(path, endings, ids)
    else:
        lines = [each for each in content_lines(path) if not _is_comment(each[1], endings, ids)]
        table = _table_of_paths(lines, endings) or _table_of_ids(path, lines, ids)
    if table is None:
        raise InputError(
            f"{path} names no {name_extensions(extensions)} file in its first {unit}s, nor the id "
            f"of one in {root}. Each row needs a file's path or its name without the extension. "
            "Name that column `id`, and check data.path."
        )
    entries, is_named = _entries(path, unit, table, endings)
    prefix = file_key(str(root)) + "/"
    keys = [file_key(name).removeprefix(prefix) for _, name, _, _ in entries]
    if table.has_ids:
        keys = _find_files(path, unit, entries, keys, ids)
    labels = _plain_labels(path, unit, entries)
    has_labels = is_named or any(labels.values())

    rows: dict[str, Row] = {}
    for key, (number, name, text, _) in zip(keys, entries, strict=True):
        label = labels[text]
        if has_labels and not label:
            raise InputError(f"{path}, {unit} {number}: {name} has no label. Add one after it.")
        earlier = rows.setdefault(key, Row(label, number))
        if earlier.label != label:
            raise InputError(
                f"{path}, {unit} {number}: {name} is labelled {label} here, and {earlier.label} in "
                f"{unit} {earlier.line}. Remove one of them."
            )
    if table.has_ids and not is_named and _counts_rows([row.label for row in rows.values()]):
        raise InputError(
            f"{path} seems to number its rows in the place of labels. Remove the numbers to take "
            "the labels from the folders or, if they are labels, add the header `id,label`."
        )
    return LabelList(path, rows, is_named, unit)


_Entry = tuple[int, str, str, Span | None]  # a row's number, file, label as written, and span


def _counts_rows(labels: list[str]) -> bool:
    """Return whether each number is higher than the last, as in ImageNet's train_cls.txt."""
    if len(labels) < _LEAST_ROWS_TO_REPEAT or not all(map(is_number, labels)):
        return False
    return all(int(a) < int(b) for a, b in pairwise(labels))


def _plain_labels(path: Location, unit: str, entries: list[_Entry]) -> dict[str, str]:
    """Return the label that each cell stands for. If all have boxes, these are dropped."""
    firsts = {text: number for number, _, text, _ in reversed(entries)}
    labels = {text: clean_name(path, n, plain_number(text), unit) for text, n in firsts.items()}
    if all(map(_OBJECTS.fullmatch, filter(None, labels.values()))):
        for text, objects in labels.items():
            classes = sorted(set(objects.split()[::5]))
            if len(classes) > 1:
                raise InputError(
                    f"{path}, {unit} {firsts[text]}: its boxes have several labels, such as "
                    f"{classes[0][:80]} and {classes[1][:80]}. Keep one label for each file."
                )
            labels[text] = "".join(classes)
    return labels


def _find_files(
    path: Location, unit: str, entries: list[_Entry], keys: list[str], ids: FileIds
) -> list[str]:
    """Return the `file_key` of each row's file, or the row's id if there is no such file."""
    files = []
    matches = ids.find(keys, (span for _, _, _, span in entries))
    for key, (number, name, _, span), found in zip(keys, entries, matches, strict=True):
        if len(found) > 1:
            raise InputError(
                f"{path}, {unit} {number}: {name} could be {found[0]} or {found[1]}. Set data.path "
                "to a folder that has only one of them, or list whole paths with their extensions."
            )
        files.append(found[0] if found else key + "".join(f"_{time:g}" for time in span or ()))
    return files


def _is_comment(line: str, extensions: tuple[str, ...], ids: FileIds) -> bool:
    """Return whether a line starts with a `#` that is no part of a file's name or id."""
    if not line.startswith("#"):
        return False
    name = re.split(r"[,;|\t]", line)[0].strip()
    if name == _LOST_ID:
        return False
    names = name, name.split()[0]
    return not any((n.rpartition(".")[0] if _is_file(n, extensions) else n) in ids for n in names)


def _is_file(text: str, extensions: tuple[str, ...]) -> bool:
    return text.lower().endswith(extensions) and not text.startswith(("http://", "https://"))


def _split(lines: Lines, separator: str) -> Rows:
    """Split lines into cells. A space parts only the first cell from the rest."""
    for number, line in lines:
        if separator == " ":
            yield number, [part.strip('" \t') for part in line.split(maxsplit=1)]
        elif '"' in line:
            yield number, split_cells(line, separator)
        else:  # several times faster
            yield number, [part.strip() for part in line.split(separator)]


def _table_of_paths(lines: Lines, extensions: tuple[str, ...]) -> _Table | None:
    """Return the table that starts at the first line with a file's path, if there is one."""
    endings = "|".join(map(re.escape, extensions))
    spaced = re.compile(rf'(?!.*https?://)"?(.*?(?:{endings}))"?(?:\s+(.*))?', re.IGNORECASE)

    def spaced_cells(line: str) -> list[str]:
        match = spaced.fullmatch(line)
        return [match[1], (match[2] or "").strip('" \t')] if match else ["", ""]

    for first, (_, line) in enumerate(islice(lines, MOST_TITLE_LINES)):
        above = lines[first - 1][1] if first else ""
        for separator in SEPARATORS:
            cells = split_cells(line, separator)
            files = [at for at, text in enumerate(cells) if _is_file(text, extensions)]
            if len(cells) > 1 and files:
                header = split_cells(above, separator)
                header = header if any(header[1:]) else []  # else it is a title
                return _Table(header, _split(lines[first:], separator), files[0])
        if spaced.fullmatch(line):
            return _Table([], ((n, spaced_cells(row)) for n, row in lines[first:]), 0)
    return None


def _table_of_ids(path: Location, lines: Lines, ids: FileIds) -> _Table | None:
    """Return the table below a header that names a column of ids, or whose rows start with ids."""
    for first, (_, line) in enumerate(islice(lines, MOST_TITLE_LINES)):
        for separator in (*SEPARATORS, " "):
            ((_, cells),) = _split([(0, line)], separator)
            if separator != " " and len(cells) < 2:
                continue
            if separator == " " and line.strip('"') in ids:  # an id may have spaces
                # A single word above it may be a missing file's id, so only phrases are titles.
                start = max((at + 1 for at in range(first) if " " in lines[at][1]), default=0)
                return _Table([], ((n, [row.strip('"')]) for n, row in lines[start:]), 0, True)
            if cells[0] in ids and not any(words_in(text) == ["label"] for text in cells):
                for number, above in _split(lines[:first], separator):
                    if any(above[1:]) or not any(cells[1:]):
                        raise InputError(
                            f"{path}, line {number}: no file has the id {above[0][:80]}, so it is "
                            "unclear whether this is a header. Start the list with a header that "
                            "names its columns `id` and `label`."
                        )
                return _Table([], _split(lines[first:], separator), 0, True)
            if any(map(_is_id_column, cells)):
                rows = partial(_split, lines[first + 1 :], separator)
                column = _id_column(path, cells, rows, ids)
                if column is not None and not _is_header_of_ids(next(iter(rows()))[1], ids):
                    return _Table(cells, rows(), column, True)
    return None


def _is_id_column(name: str) -> bool:
    words = [] if name == _LOST_ID else words_in(name)
    return bool(words) and bool(_FILE_ID.fullmatch("".join(words)))


def _is_header_of_ids(cells: list[str], ids: FileIds) -> bool:
    return any(map(_is_id_column, cells)) and not any(text in ids for text in cells)


def _id_column(
    path: Location, header: list[str], rows: Callable[[], Rows], ids: FileIds
) -> int | None:
    """Return the column that is named like ids, and holds the id of some file."""

    def texts(at: int) -> Iterable[str]:
        return (cells[at] if at < len(cells) else "" for _, cells in rows())

    named = [at for at, name in enumerate(header) if _is_id_column(name)]
    found = [at for at in named if any(text in ids for text in texts(at))]
    found[1:] = [at for at in found[1:] if list(texts(at)) != list(texts(found[0]))]
    if len(found) > 1:
        raise InputError(
            f"{path} has ids of files in both {header[found[0]]} and {header[found[1]]}. Remove "
            "the column that doesn't name each row's file."
        )
    return found[0] if found else None


def _table_of_json(path: Location, extensions: tuple[str, ...], ids: FileIds) -> _Table | None:
    header, *records = json_table(path, read_json(path))
    rows = list(enumerate(records, 1))
    for at, text in enumerate(records[0] if records else ()):
        if _is_file(text, extensions):
            return _Table(header, rows, at)
    column = _id_column(path, header or ["id"], lambda: rows, ids)
    return None if column is None else _Table(header, rows, column, True)


def _entries(
    path: Location, unit: str, table: _Table, extensions: tuple[str, ...]
) -> tuple[list[_Entry], bool]:
    """Return the rows' files and labels, and whether a header names the labels."""
    header, file_column, rows = table.header, table.file_column, iter(table.rows)
    head = list(islice(rows, _SAMPLED_ROWS))
    width = max(len(header), len(head[0][1]))
    times = _span_columns(header) if table.has_ids else []
    column, unused, is_named = _label_column(path, header, head[0][1], file_column, bool(times))
    template = _template_column(header, [cells for _, cells in head], column)
    entries: list[_Entry] = []
    padding = [""] * width
    for number, cells in chain(head, rows):
        if len(cells) < width:
            cells = cells + padding
        name = cells[file_column]
        if not (name if table.has_ids else name.lower().endswith(extensions)):
            raise InputError(
                f"{path}, {unit} {number}: it names no {name_extensions(extensions)} file. Repair "
                "or remove it."
            )
        if (unused or len(cells) > width) and (
            extra := next(filter(None, [*cells[width:], *(cells[at] for at in unused)]), None)
        ):
            raise InputError(
                f"{path}, {unit} {number}: {extra[:80]} is a cell too many. A file takes one "
                "label. If its label holds the separator, put it in quotes."
            )
        label = "" if column is None else cells[column]
        if template is not None:
            label = cells[template].replace("[", "").replace("]", "")
        span = None
        if times:
            try:
                start, end = cells[times[0]], cells[times[1]]
                span = float(start.replace(",", ".")), float(end.replace(",", "."))
            except ValueError:
                raise InputError(
                    f"{path}, {unit} {number}: the start or the end of {name[:80]} is no number. "
                    "Give both as the clip's file name has them, or remove their columns."
                ) from None
        entries.append((number, name, label, span))
    return entries, is_named


def _span_columns(header: list[str]) -> list[int]:
    """Return the columns of a clip's start and end, if there is one of each."""
    start, end = (
        [at for at, name in enumerate(header) if re.search(pattern, "".join(words_in(name)))]
        for pattern in (r"^(time)?start", r"^(time)?end")
    )
    return start + end if len(start) == len(end) == 1 else []


def _template_column(header: list[str], rows: list[list[str]], labels: int | None) -> int | None:
    """Return the column `template`, if most labels only fill in its [placeholders].

    Such labels are captions, as `lifting a cup` is of the class `Lifting [something]`.
    """
    column = next((at for at, name in enumerate(header) if words_in(name) == ["template"]), None)
    if column is None or labels is None:
        return None

    def is_filled_in(cells: list[str]) -> bool:
        if max(column, labels) >= len(cells):
            return False
        fixed, words = words_in(_PLACEHOLDER.sub(" ", cells[column])), iter(words_in(cells[labels]))
        return bool(fixed) and "[" in cells[column] and all(word in words for word in fixed)

    return column if 2 * sum(map(is_filled_in, rows)) >= len(rows) else None


def _label_column(
    path: Location, header: list[str], cells: list[str], file_column: int, has_spans: bool
) -> tuple[int | None, set[int], bool]:
    """Return the column of labels if any, the columns that must be empty, and whether it is named.

    A value in a column that has no name, or one such as `label2`, would be a second label.
    """
    others = [at for at in range(max(len(header), len(cells))) if at != file_column]
    words = {at: words_in(header[at]) if at < len(header) else [] for at in others}
    filled = [at for at in others if at < len(cells) and cells[at]]
    possible = [at for at in others if not _OTHER_COLUMNS.intersection(words[at])]
    possible = [at for at in possible if not _ROW_ID.fullmatch("".join(words[at]))]
    possible = [at for at in possible if words[at] or at or not header]  # not pandas' row numbers
    exact = [at for word in LABEL_COLUMNS for at in others if words[at] == [word]]
    similar = [at for at in possible if {*LABEL_COLUMNS, "labels"}.intersection(words[at])]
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
    if (has_spans and not possible) or not (filled or any(words.values())):
        return None, {at for at in possible if not words[at]}, False
    if len(others) == 1:
        name = header[others[0]] or "without a name"
        raise InputError(
            f"{path} has no column of labels, only the column {name}. Add one named `label`."
        )
    raise InputError(
        f"{path} has several columns, and it is unclear which holds the labels. Give it a header "
        "in which that column is named `label`."
    )
