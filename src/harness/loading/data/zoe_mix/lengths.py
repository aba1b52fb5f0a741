"""Each row's length in tokens, indexed once for each file, when packing or balancing needs it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.parallel import in_parallel
from harness.loading.data.zoe_mix.layout import Layouts
from harness.loading.data.zoe_mix.records import RowError
from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.data.zoe_mix.selection import Selection
from harness.loading.plan import Ids, Integers
from harness.loading.workload import IndexContext
from harness.storage.cache import digest
from harness.storage.tables import cached_table
from harness.system.progress import tracked

_VERSION = 1
_CHUNK = 500
_NUMBERS = ("length", "frames", "height", "width")  # the last three are of its first visual
_SCHEMA = pa.schema(dict.fromkeys(_NUMBERS, pa.int32()) | {"error": pa.string()})


class Measured(NamedTuple):
    """By sample id. A bad row has length 0; it fails again when it is read."""

    lengths: Integers
    extents: Integers | None
    files: Integers
    errors: dict[str, str]


def measure(selection: Selection, layouts: Layouts, context: IndexContext) -> Measured:
    size = selection.size
    lengths, files = np.empty(size, np.int32), np.empty(size, np.int32)
    extents = np.empty((size, 3), np.int32) if context.bucketed else None
    errors, tables = {}, {}
    for number, ids, rows in selection.locate(np.arange(size)):
        file = selection.files[number]
        if size < selection.total:  # data.limit must spare the user indexing the rest
            table = pa.Table.from_batches(
                list(_measure_rows(file, rows, layouts, context)), _SCHEMA
            )
        else:
            if number not in tables:
                tables[number] = _file_table(file, layouts, context)
            table = tables[number].take(rows)
        lengths[ids], files[ids] = table["length"].to_numpy(), number
        if extents is not None:
            extents[ids] = np.column_stack([table[key].to_numpy() for key in _NUMBERS[1:]])
        for at in _bad_rows(table).tolist():
            errors[f"{file.path} row {rows[at]}"] = table["error"][at].as_py()
    return Measured(lengths, extents, files, errors)


def bad_rows(selection: Selection, layouts: Layouts, context: IndexContext) -> dict[str, str]:
    """Among all rows of the mix's files: leaving one out draws another in."""
    if selection.size < selection.total:
        return measure(selection, layouts, context).errors
    errors = {}
    for file in dict.fromkeys(selection.files):
        table = _file_table(file, layouts, context)
        for row in np.setdiff1d(_bad_rows(table), file.left_out).astype(int).tolist():
            errors[f"{file.path} row {row}"] = table["error"][row].as_py()
    return errors


def _bad_rows(table: pa.Table) -> Ids:
    rows: Ids = pc.indices_nonzero(table["error"].is_valid()).to_numpy().astype(np.int64)
    return rows


def _file_table(file: RowFile, layouts: Layouts, context: IndexContext) -> pa.Table:
    """All of the file's rows, so that a change of ratio indexes nothing."""
    settings = layouts.config.layout_settings(), layouts.tokenizer.fingerprint, layouts.bucketed
    name = digest(file.entry.name, str(file.media_root), settings)
    entry = file.entry.with_name(f"lengths-v{_VERSION}-{name}.arrow")

    def build() -> Iterator[pa.RecordBatch]:
        return _measure_rows(file, np.arange(file.rows), layouts, context)

    def mended(table: pa.Table) -> bool:
        """The user may have put back media that was missing."""
        again = _measure_rows(file, _bad_rows(table), layouts, context)
        return any(batch["error"].null_count for batch in again)

    return cached_table(entry, _SCHEMA, lambda: file.version, build, context, mended)


def _measure_rows(
    file: RowFile, rows: Ids, layouts: Layouts, context: IndexContext
) -> Iterator[pa.RecordBatch]:
    def measure_row(row: dict[str, Any]) -> dict[str, Any]:
        nothing = dict.fromkeys(_NUMBERS, 0)
        try:
            layout = None if row["error"] else layouts.of(file, row)
        except RowError as error:
            return nothing | {"error": str(error).encode(errors="replace").decode()}
        if layout is None:  # never selected
            return nothing
        extent = layout.visuals[0].extent if layout.visuals else (0, 0, 0)
        return dict(zip(_NUMBERS, (len(layout.tokens), *extent), strict=True))

    def measure_chunk(first: int) -> pa.RecordBatch:
        stretches = np.split(
            chunk := rows[first : first + _CHUNK], np.flatnonzero(np.diff(chunk) != 1) + 1
        )
        measured = [
            measure_row(row) for own in stretches for row in file.read(int(own[0]), len(own))
        ]
        return pa.RecordBatch.from_pylist(measured, _SCHEMA)

    if firsts := range(0, len(rows), _CHUNK):
        batches = in_parallel(
            measure_chunk,
            firsts,
            lambda first: f"{file.path} near row {rows[first]}",
            holds_gil=True,
        )
        yield from tracked(batches, len(firsts), f"Measuring {file.path.name}", context.progress)
