"""Read the raw records of a JSON array, a JSON Lines or Parquet file, or a saved dataset."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as parquet

from harness.loading.data.saved_dataset import is_saved_dataset, load_saved, local_split
from harness.loading.workload import IndexContext, Remark
from harness.storage.listing import is_single_file
from harness.storage.location import Location
from harness.storage.text import open_text, read_json_array
from harness.system.errors import InputError

MAX_LINE_CHARACTERS = 64 * 10**6
_BATCH_ROWS = 256
_ROWS_TO_COMPARE = 10_000


class RowError(Exception):
    """A row can't be used. The message says why, and is worded to follow the row's name."""

    def __init__(self, why: str, remedy: str = "") -> None:
        super().__init__(f"{why}. {remedy}" if remedy else why)
        self.why = why


def as_text(value: Any) -> str:
    """Return a string or number as text, refusing the lone surrogates that bad bytes become."""
    if not isinstance(value, str | int | float):
        kind = type(value).__name__
        found = {"NoneType": "nothing", "dict": "an object"}.get(kind, f"a {kind}")
        raise RowError(f"has {found} where text should be")
    try:
        return str(value).encode().decode()
    except UnicodeError:
        raise RowError("is not valid UTF-8", "Save the file as UTF-8.") from None


def read_records(path: Location, context: IndexContext) -> Iterator[tuple[Any, int | None]]:
    """Yield each record with its line number, which is None if the format has no lines.

    A record that can't be parsed is yielded as a RowError. The format is detected from the
    content, since a .json file often holds JSON Lines.
    """
    if not is_single_file(path):
        yield from _table_records(path, _saved_batches(path, context))
        return
    with open_text(path) as file:
        beginning = file.tell()  # past any byte-order mark
        start = file.read(4096).lstrip()
        file.seek(beginning)
        if start.startswith("PAR1"):
            yield from _table_records(path, _parquet_batches(path))
        elif start.startswith("["):
            yield from ((record, None) for record in read_json_array(path))
        else:
            yield from _json_lines(file)


def _json_lines(file: TextIO) -> Iterator[tuple[Any, int]]:
    parts = iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")
    for number, line in enumerate(parts, 1):
        if len(line) == MAX_LINE_CHARACTERS and not line.endswith("\n"):
            for rest in parts:  # skip to the end of the line
                if rest.endswith("\n"):
                    break
            why = f"is longer than the limit of {MAX_LINE_CHARACTERS:,} characters"
            yield RowError(why), number
            continue
        text = line.lstrip("\ufeff").strip()  # joined files have byte-order marks in the middle
        if text:
            yield _parse_line(text), number


def _parse_line(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        return RowError(f"is not JSON ({error.msg}, column {error.colno})")
    except (RecursionError, ValueError):
        return RowError("nests too deeply, or holds an absurd number")


def _table_records(path: Location, batches: Iterator[Any]) -> Iterator[tuple[Any, None]]:
    try:
        for batch in batches:
            yield from ((_without_nulls(record), None) for record in batch.to_pylist())
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged: {error}. Write it again.") from None


def _without_nulls(value: Any) -> Any:
    """Drop the keys that a table gave an object only because another row's object has them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parquet_batches(path: Location) -> Iterator[Any]:
    with path.open("rb") as file:
        yield from parquet.ParquetFile(file).iter_batches(_BATCH_ROWS, use_threads=False)


def _saved_batches(path: Location, context: IndexContext) -> Iterator[Any]:
    if not is_saved_dataset(path):
        raise InputError(
            f"{path} is a folder, but no saved dataset. Name a JSON, JSON Lines or Parquet file, "
            "or a mix file that lists several."
        )
    yield from load_saved(local_split(path, context)).iter(_BATCH_ROWS)


def clashing_columns(paths: Sequence[Location], context: IndexContext) -> Remark:
    """Find the columns whose type differs between files or rows, in each file's first rows."""
    examples: dict[str, dict[str, str]] = defaultdict(dict)  # column -> type -> a file that has it
    for path in paths:
        for record, _ in islice(read_records(path, context), _ROWS_TO_COMPARE):
            if not isinstance(record, dict):
                continue
            for column, value in record.items():
                if value is not None:
                    examples[column].setdefault(_type_name(value), path.name)
    clashes = [
        f"{column}: " + ", ".join(f"{kind} in {name}" for kind, name in types.items())
        for column, types in examples.items()
        if len(types) > 1
    ]
    what = "of the columns have clashing types, which we read but `datasets` may refuse"
    return Remark(what, clashes)


def _type_name(value: Any) -> str:
    if isinstance(value, list):
        return f"a list of {type(value[0]).__name__}" if value else "an empty list"
    return type(value).__name__
