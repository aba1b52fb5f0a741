"""Recognise a mix in a loader state of version 1. Nothing here runs for any other purpose.

Such a state knows a file only by the size of an Arrow stream of its rows and errors. It gives a
sample id to every row that parses, also to those that are bad for another reason or switched off.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from harness.loading.data.zoe_mix.records import RowError, read_records
from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.data.zoe_mix.rows import CONTENT, at_line, parse
from harness.loading.workload import IndexContext

_BATCH_ROWS = 1000
_COLUMNS = CONTENT | {"unused_media": pa.int32(), "error": pa.string()}
# The errors that the stream words in another way: a pattern of ours, and its replacement.
_WORDINGS = {
    r"placeholders?, but lists only (\d+) of the files$": r"placeholders, but names only \1",
    r"placeholders?, but lists no \w+$": "placeholders, but names only 0",
    "^has nothing where": "has a NoneType where",
    "^has an object where": "has a dict where",
}


class V1File(NamedTuple):
    """A file of conversations, as a state of version 1 knows it."""

    size: int
    shorter_rows: set[int]  # it takes their lengths without the media that have no placeholder


def read_v1_file(file: RowFile, context: IndexContext) -> V1File:
    """Read a file again, to find what stands for it in a state of version 1."""
    shorter_rows = set()

    def rows() -> Iterator[dict[str, Any]]:
        for number, (record, line) in enumerate(read_records(file.path, context)):
            try:
                _, row, left_over = parse(record)
            except RowError as error:
                why = error.why
                for pattern, replacement in _WORDINGS.items():
                    why = re.sub(pattern, replacement, why)
                yield {"error": at_line(line, why)}
                continue
            unused = sum(map(len, left_over.values()))
            if unused and file.read(number)[0]["messages"] != row["messages"]:
                shorter_rows.add(number)
            yield row | {"unused_media": unused}

    schema = pa.schema(_COLUMNS, {"version": file.version})
    sink, remaining = pa.MockOutputStream(), rows()
    with pa.ipc.new_stream(sink, schema) as writer:
        while batch := list(islice(remaining, _BATCH_ROWS)):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
    return V1File(int(sink.size()), shorter_rows)


def rows_without_ids(file: RowFile) -> set[int]:
    """Return the rows that have no id in any state of version 1: unparsed and excluded ones."""
    return {*np.flatnonzero(file.column("hash").is_null().to_numpy()).tolist(), *file.excluded}
