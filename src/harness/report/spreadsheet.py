"""The table of runs as a CSV file."""

import csv
from pathlib import Path
from typing import Any

from harness.report.comparison import Comparison
from harness.report.formatting import command_of
from harness.report.table import columns_of
from harness.report.terminal import printable
from harness.storage.atomic import replacing


def write_csv(comparison: Comparison, path: Path) -> None:
    columns = columns_of(comparison)
    rows: list[list[Any]] = [[*(column.key for column in columns), "error", "warnings", "command"]]
    for run in comparison.runs:
        texts = [run.result.error, " ".join(run.result.warnings), command_of(run.result)]
        rows.append([*(column.value(run) for column in columns), *texts])
    # The byte-order mark is how Excel knows that it is UTF-8.
    with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([map(_cell, row) for row in rows])


def _cell(value: Any) -> Any:
    """Make a value safe for a spreadsheet, which would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
