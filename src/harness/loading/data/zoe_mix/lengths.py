"""Measure each row's length in tokens, and cache it for each file.

Packing and balancing need all lengths. Otherwise only the rows that may be too long are measured.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from harness.loading.data.zoe_mix.layout import LABELLED, LayoutBuilder, TooLongError
from harness.loading.data.zoe_mix.mix_file import Selection
from harness.loading.data.zoe_mix.records import RowError
from harness.loading.data.zoe_mix.row_file import RowFile, row_errors, why_bad
from harness.loading.plan import Ids, Integers
from harness.loading.workload import IndexContext
from harness.storage.cache import digest
from harness.storage.parallel import in_parallel
from harness.storage.tables import cached_table
from harness.system.progress import tracked

_VERSION = 4
_ROWS_PER_TASK = 500
_EXTENT = ("frames", "height", "width")  # of a row's first visual
_NUMBERS = ("length", "trained", *_EXTENT)  # `trained` counts the labelled tokens
_SCHEMA = pa.schema(
    dict.fromkeys(_NUMBERS, pa.int32())
    | {"row": pa.int64(), "too_long": pa.bool_(), "error": pa.string()}
)


class Measurements(NamedTuple):
    """What is known of a mix's samples, with each array indexed by sample id.

    A bad row has length 0, and fails again when it is read.
    """

    lengths: Integers
    extents: Integers | None  # only when the sampler uses buckets
    files: Integers  # the number of the sample's file in the mix
    bad: dict[RowFile, pa.Table]  # the measurements of the rows that have an error


def measure(selection: Selection, builder: LayoutBuilder, context: IndexContext) -> Measurements:
    """Measure every sample of the selection."""
    size = selection.size
    lengths = np.empty(size, np.int32)
    files = np.empty(size, np.int32)
    extents = np.empty((size, 3), np.int32) if context.bucketed else None
    bad: dict[RowFile, pa.Table] = {}
    file_tables = {}
    for number, ids, rows in selection.locate(np.arange(size)):
        file = selection.files[number]
        if selection.is_limited:  # data.limit must spare the user measuring the other rows
            batches = list(_measure_rows(file, rows, builder, context))
            table = pa.Table.from_batches(batches, _SCHEMA)
        else:
            if number not in file_tables:
                file_tables[number] = measure_file(file, builder, context)
            table = file_tables[number].take(rows)
        lengths[ids] = table["length"].to_numpy()
        files[ids] = number
        if extents is not None:
            extents[ids] = np.column_stack([table[key].to_numpy() for key in _EXTENT])
        failed = table.filter(table["error"].is_valid())
        bad[file] = pa.concat_tables([bad.get(file, _SCHEMA.empty_table()), failed])
    return Measurements(lengths, extents, files, bad)


def measured_errors(table: pa.Table, only_too_long: bool = False) -> dict[int, str]:
    """Return the reason for each bad row among these measurements, by its number in the file."""
    if only_too_long:
        table = table.filter(table["too_long"])
    rows = table["row"].to_numpy()
    return {int(rows[position]): why for position, why in row_errors(table).items()}


def bad_rows(lengths: dict[RowFile, pa.Table], only_too_long: bool = False) -> dict[str, str]:
    """Return the reason for each measured row that is bad and not yet left out, by its name."""
    errors = {}
    for file, table in lengths.items():
        left_out = set(file.left_out)
        for row, why in sorted(measured_errors(table, only_too_long).items()):
            if row not in left_out:
                errors[file.row_name(row)] = why
    return errors


def measure_file(
    file: RowFile, builder: LayoutBuilder, context: IndexContext, rows: Ids | None = None
) -> pa.Table:
    """Return the cached measurements of these rows, or of all so that any ratio can use them."""
    numbers = np.arange(file.rows) if rows is None else rows
    if not len(numbers):
        return _SCHEMA.empty_table()
    which = None if len(numbers) == file.rows else xxhash.xxh3_64_hexdigest(numbers.tobytes())
    settings = builder.config.layout_settings(), builder.tokenizer.fingerprint, builder.bucketed
    name = digest(file.entry.name, str(file.media_root), settings, which)
    entry = file.entry.with_name(f"lengths-v{_VERSION}-{name}.arrow")

    def build() -> Iterator[pa.RecordBatch]:
        return _measure_rows(file, numbers, builder, context)

    def any_repaired(table: pa.Table) -> bool:
        """Measure the bad rows again, since media may have been put back or shortened."""
        failed = table.filter(table["error"].is_valid())
        again = failed["row"].to_numpy()
        has_duration = (file.media_counts("video") + file.media_counts("audio"))[again] > 0
        again = again[has_duration | ~failed["too_long"].to_numpy()]
        batches = _measure_rows(file, again, builder, context)
        return any(batch["error"].null_count for batch in batches)

    return cached_table(entry, _SCHEMA, lambda: file.version, build, context, any_repaired)


def _measure_rows(
    file: RowFile, rows: Ids, builder: LayoutBuilder, context: IndexContext
) -> Iterator[pa.RecordBatch]:
    """Measure these rows in parallel, and yield the results in their order."""

    def measure_from(start: int) -> pa.RecordBatch:
        numbers = rows[start : start + _ROWS_PER_TASK]
        results = []
        for consecutive in np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1):
            first = int(consecutive[0])
            for number, row in enumerate(file.read(first, len(consecutive)), first):
                results.append(_measure_row(file, row, builder) | {"row": number})
        return pa.RecordBatch.from_pylist(results, _SCHEMA)

    starts = range(0, len(rows), _ROWS_PER_TASK)
    if not starts:
        return
    batches = in_parallel(
        measure_from, starts, lambda start: f"{file.path} near row {rows[start]}", holds_gil=True
    )
    yield from tracked(batches, len(starts), f"Measuring {file.path.name}", context.progress)


def _measure_row(file: RowFile, row: dict[str, Any], builder: LayoutBuilder) -> dict[str, Any]:
    zeros = dict.fromkeys(_NUMBERS, 0) | {"too_long": False}
    if row["messages"] is None:  # it could not be parsed, so it is never selected
        return zeros
    try:
        layout = builder.build(file, row)
    except RowError as error:
        return zeros | {"error": why_bad(row, error), "too_long": isinstance(error, TooLongError)}
    extent = layout.visuals[0].extent if layout.visuals else (0, 0, 0)
    trained = np.count_nonzero(layout.tokens[:, 1] & LABELLED)
    numbers = len(layout.tokens), trained, *extent
    result: dict[str, Any] = dict(zip(_NUMBERS, numbers, strict=True))
    if layout.is_cut and not trained:
        limit = f"data.max_length={builder.config.max_length}"
        why = f"no token that is trained on is left after cutting the row to {limit}"
        result["error"] = why_bad(row, RowError(why, "Raise that limit."))
    return result | {"too_long": layout.is_cut}
