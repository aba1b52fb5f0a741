"""Columns that clash between a mix's files or rows, for `task=scan`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

from harness.loading.data.zoe_mix.records import read_records
from harness.loading.workload import IndexContext, Remark
from harness.storage.location import Location

_SAMPLED_ROWS = 10_000


def mix_remarks(paths: Sequence[Location], context: IndexContext) -> dict[str, Remark]:
    """From the first rows of each file."""
    types: dict[str, dict[str, str]] = defaultdict(dict)  # by column: each type, and a file with it
    for path in paths:
        for record, _ in islice(read_records(path, context), _SAMPLED_ROWS):
            for column, value in record.items() if isinstance(record, dict) else ():
                if value is not None:
                    types[column].setdefault(_type_of(value), path.name)
    clashes = [
        f"{column}: " + ", ".join(f"{kind} in {name}" for kind, name in own.items())
        for column, own in types.items()
        if len(own) > 1
    ]
    what = "of the columns have clashing types, which we read but `datasets` may refuse"
    return {"clashing_columns": Remark(what, clashes)}


def _type_of(value: Any) -> str:
    if isinstance(value, list):
        return f"a list of {type(value[0]).__name__}" if value else "an empty list"
    return type(value).__name__
