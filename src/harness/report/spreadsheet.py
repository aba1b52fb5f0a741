"""The ranking as rows of plain values, and as a CSV file. docs/reference/report.md describes it."""

import csv
from pathlib import Path
from typing import Any

from harness.report.columns import detail_columns, setting_column
from harness.report.comparison import Comparison
from harness.report.formatting import command_of
from harness.report.terminal import printable
from harness.storage.atomic import replacing

_OMITTED_IF_EMPTY = ("work", "place", "samples_per_s", "low", "high")


def ranking_rows(comparison: Comparison) -> list[dict[str, Any]]:
    """Return one row for each run, in the order of the ranking.

    All rows have the same keys. A column holds either text or numbers, and None where it is empty.
    """
    runs, groups = comparison.runs, comparison.groups
    columns = [*map(setting_column, comparison.differing), *detail_columns(runs)]
    work_numbers = {run: number for number, group in enumerate(groups, 1) for run in group.runs}
    rows: list[dict[str, Any]] = [
        {
            "work": work_numbers.get(run) if len(groups) > 1 else None,
            "place": run.place,
            "run": run.name,
            "label": run.label,
            "samples_per_s": run.rate.mean,
            "low": run.rate.low,
            "high": run.rate.high,
            "ratio": run.ratio.value if run.ratio else None,
            "ratio_low": run.ratio.low if run.ratio else None,
            "ratio_high": run.ratio.high if run.ratio else None,
            "verdict": run.verdict,
            "not_ranked": run.why_not_ranked,
            **{column.key: column.value(run) for column in columns},
            "error": run.result.error,
            "warnings": " ".join(run.result.warnings),
            "command": command_of(run.result),
        }
        for run in runs
    ]
    omitted = {key for key in _OMITTED_IF_EMPTY if all(row[key] is None for row in rows)}
    return [{key: value for key, value in row.items() if key not in omitted} for row in rows]


def write_csv(comparison: Comparison, path: Path) -> None:
    rows = ranking_rows(comparison)
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    # The byte-order mark is how Excel knows that it is UTF-8.
    with replacing(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([map(_cell, line) for line in lines])


def _cell(value: Any) -> Any:
    """Make a value safe for a spreadsheet, which would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
