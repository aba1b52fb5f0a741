"""The records of a file, as they are: a JSON array, JSON Lines, Parquet, or a saved dataset."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as parquet

from harness.loading.data.saved_dataset import is_saved_dataset, load_saved, local_split
from harness.loading.workload import IndexContext
from harness.storage.listing import is_single_file
from harness.storage.location import Location
from harness.storage.text import open_text, read_json_array
from harness.system.errors import InputError

MAX_LINE = 64 * 10**6
_BATCH = 256


class RowError(Exception):
    """Why a row can't be used."""


def read_records(path: Location, context: IndexContext) -> Iterator[tuple[Any, int | None]]:
    """Each record, or a RowError in its place; and its line, if the format has lines.

    The format is told from the content, since .json is often JSON Lines.
    """
    if not is_single_file(path):
        yield from _table_records(path, _saved_batches(path, context))
        return
    with open_text(path) as file:
        start = file.read(4096).lstrip()
        file.seek(0)
        if start.startswith("PAR1"):
            yield from _table_records(path, _parquet_batches(path))
        elif start.startswith("["):
            yield from ((record, None) for record in read_json_array(path))
        else:
            yield from _json_lines(file)


def _json_lines(file: TextIO) -> Iterator[tuple[Any, int]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        record: Any
        if len(line) == MAX_LINE and not line.endswith("\n"):
            while (rest := file.readline(MAX_LINE)) and not rest.endswith("\n"):
                pass
            record = RowError(f"is longer than the limit of {MAX_LINE:,} characters")
        elif line := line.lstrip("\ufeff").strip():  # joined files have a mark in mid-file
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                record = RowError(f"is not JSON ({error.msg}, column {error.colno})")
            except (RecursionError, ValueError):
                record = RowError("nests too deeply, or holds an absurd number")
        else:
            continue
        yield record, number


def _table_records(path: Location, batches: Iterator[Any]) -> Iterator[tuple[Any, None]]:
    try:
        for batch in batches:
            yield from ((record, None) for record in batch.to_pylist())
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged: {error}. Write it again.") from None


def _parquet_batches(path: Location) -> Iterator[Any]:
    with path.open("rb") as file:
        yield from parquet.ParquetFile(file).iter_batches(_BATCH, use_threads=False)


def _saved_batches(path: Location, context: IndexContext) -> Iterator[Any]:
    if not is_saved_dataset(path):
        raise InputError(
            f"{path} is a folder, but no saved dataset. Name a JSON, JSON Lines or Parquet file, "
            "or a mix file that lists several."
        )
    yield from load_saved(local_split(path, context)).iter(_BATCH)
