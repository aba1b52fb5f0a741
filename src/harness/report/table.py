"""A comparison as a table: its columns, and how the terminal and the CSV file show them.

The page and W&B use the same columns.
"""

import csv
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from harness.report.comparison import Comparison
from harness.report.formatting import (
    command_of,
    duration_text,
    error_line,
    figure,
    ratio_interval,
    setting_text,
    size_text,
    times,
)
from harness.report.runs import Run
from harness.report.terminal import console, plain, printable
from harness.storage.atomic import replacing

_percent = "{:.0%}".format

_WIDEST = 100
_NARROWEST = 72  # a narrower terminal wraps the table's lines itself
_GAP = 3  # between two columns
_ROOM_FOR_LABELS = 40  # further columns are dropped before labels get less than this
_NARROWEST_LABELS = 12
_VERDICT_STYLES = {"best": "bold green", "same": "green", "undecided": "yellow"}

_OMITTED_IF_EMPTY = ("work", "place", "samples_per_s", "low", "high")


@dataclass(frozen=True)
class Column:
    """One fact about each run."""

    key: str  # its header in the CSV file
    title: str  # its header in the terminal and on the page
    value: Callable[[Run], Any]
    show: Callable[[Any], str] = str
    numeric: bool = False

    def text(self, run: Run) -> str:
        value = self.value(run)
        return "" if value is None else self.show(value)


def setting_column(key: str) -> Column:
    return Column(key, key, lambda r: setting_text(r.settings[key]) if key in r.settings else None)


def _metric_column(key: str, title: str, show: Callable[[Any], str] = figure) -> Column:
    return Column(key, title, lambda run: getattr(run.result.metrics, key), show, numeric=True)


def _audit_verdict(run: Run) -> str | None:
    audit = run.result.audit
    return audit.verdict if run.rate.mean or audit.delivered or run.failed_audit else None


# The most useful come first, because a narrow terminal drops them from the end.
_DETAIL_COLUMNS = (
    Column("wait_share", "waiting", lambda run: run.wait_share, _percent, numeric=True),
    Column("audit", "audit", _audit_verdict),
    Column("bottleneck", "bottleneck", lambda run: run.result.details.bottleneck),
    _metric_column("utilization", "fed", _percent),
    _metric_column("cpu_ms_per_sample", "CPU ms"),
    _metric_column("peak_pss_mb", "peak MB"),
    _metric_column("mb_per_s", "MB/s"),
    _metric_column("padding_share", "padding", _percent),
    Column("idle_share", "idle", lambda run: run.result.metrics.idle_share or None, _percent, True),
)


def _layout_column(key: str, title: str, show: Callable[[Any], str]) -> Column:
    return Column(
        f"layout_{key}",
        title,
        lambda run: getattr(run.result.details.layout, key, None) or None,
        show,
        True,
    )


def _psnr_db(run: Run) -> float | None:
    """Return the PSNR of a run's layout, which is infinite if it loses nothing."""
    if (layout := run.result.details.layout) is None:
        return None
    return math.inf if layout.psnr_db is None else layout.psnr_db


def _psnr_text(psnr_db: float) -> str:
    return "lossless" if psnr_db == math.inf else f"{psnr_db:.1f} dB"


LAYOUT_COLUMNS = (
    _layout_column("bytes", "size", size_text),
    _layout_column("build_s", "build", duration_text),
    Column("layout_psnr_db", "PSNR", _psnr_db, _psnr_text, numeric=True),
    Column(
        "payback_epochs",
        "pays after",
        lambda r: r.payback_epochs,
        lambda n: f"{figure(n)} epochs",
        True,
    ),
)


def detail_columns(runs: list[Run]) -> list[Column]:
    """Return the columns that follow the verdict, without those that none of these runs has."""
    has_copy = any(getattr(run.result.details.layout, "folder", None) for run in runs)
    columns = (*LAYOUT_COLUMNS, *_DETAIL_COLUMNS) if has_copy else _DETAIL_COLUMNS
    return [c for c in columns if any(c.value(run) is not None for run in runs)]


def rate_text(run: Run) -> str:
    return figure(run.rate.mean) if run.rate.mean else ""


def ratio_text(run: Run) -> str:
    return times(run.ratio.value) if run.ratio else ""


def ratio_interval_text(run: Run) -> str:
    """Write the ratio's 95% interval. The best run has none, because its ratio is exactly 1."""
    if run.place == 1 or run.ratio is None or run.ratio.low is None or run.ratio.high is None:
        return ""
    return ratio_interval(run.ratio.low, run.ratio.high)


def verdict_text(run: Run) -> str:
    """Return the run's verdict, or the reason why it has none."""
    return run.verdict or run.why_not_ranked or ""


def full_name(run: Run) -> str:
    """Return the label with the run's folder, which tells it from the runs of other work too."""
    folder = f"(run {run.name})"
    return run.label if run.label.endswith(folder) else f"{run.label} {folder}"


def audit_failures(run: Run) -> list[str]:
    """Return the messages of the findings that failed a run's audit."""
    return [found.message for found in run.result.audit.findings if found.severity == "failure"]


def print_comparison(comparison: Comparison) -> None:
    """Print a table for each kind of work, then the cautions, and last the answer."""
    out = console()
    width = max(min(out.width, _WIDEST), _NARROWEST) if out.is_terminal else _WIDEST
    out.width = width
    several = len(comparison.groups) > 1
    sections = [
        (f"Work {number}: {group.title}" if several else "", group.runs, group.unit)
        for number, group in enumerate(comparison.groups, 1)
    ]
    if comparison.unmeasured:
        sections.append(("Not measured", comparison.unmeasured, "rate"))
    for title, runs, unit in sections:
        out.print()
        if title:
            out.print(plain(title, "bold"), soft_wrap=False, overflow="fold")
        out.print(_table(runs, unit, width), soft_wrap=False, crop=False)
    out.print()
    for line in _closing_lines(comparison):
        out.print(line)


def _table(runs: list[Run], unit: str, width: int) -> Table:
    """Lay out runs in this width. Labels wrap, and figures are never cut."""
    essential = [
        Column("samples_per_s", unit, rate_text, numeric=True),
        Column("ratio", "ratio (95%)", _ratio_with_interval),
        Column("verdict", "verdict", verdict_text),
    ]
    columns = [column for column in essential if any(map(column.text, runs))]
    longest_label = max(cell_len(printable(text)) for text in ["name", *(r.label for r in runs)])

    def room_beside(shown: list[Column]) -> int:
        return width - sum(_GAP + _width_of(column, runs) for column in shown)

    for column in detail_columns(runs):
        if room_beside([*columns, column]) < min(longest_label, _ROOM_FOR_LABELS):
            break
        columns.append(column)

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    label_width = min(longest_label, max(room_beside(columns), _NARROWEST_LABELS))
    table.add_column("name", max_width=label_width, overflow="fold")
    for column in columns:
        table.add_column(
            plain(column.title), justify="right" if column.numeric else "left", no_wrap=True
        )
    for run in runs:
        verdict_style = _VERDICT_STYLES.get(verdict_text(run), "")
        cells = [plain(c.text(run), verdict_style if c.key == "verdict" else "") for c in columns]
        row_style = "red" if run.failed_audit else "bold" if run.place == 1 else ""
        table.add_row(plain(run.label), *cells, style=row_style)
    return table


def _width_of(column: Column, runs: list[Run]) -> int:
    return max(cell_len(printable(text)) for text in [column.title, *map(column.text, runs)])


def _ratio_with_interval(run: Run) -> str:
    interval = ratio_interval_text(run)
    return f"{ratio_text(run)} ({interval})" if interval else ratio_text(run)


def _closing_lines(comparison: Comparison) -> Iterator[Text]:
    """Yield what follows the tables. These lines are not wrapped, so a command can be pasted."""
    for run in comparison.runs:
        if reason := error_line(run.result.error or ""):
            yield plain(f"{full_name(run)}, {run.why_not_ranked}: {reason}", "dim")
    for run in comparison.failed_audits:
        yield plain(" ".join([f"{full_name(run)} failed its audit.", *audit_failures(run)]), "red")
    for problem in comparison.problems:
        yield plain(f"Passed over: {problem}", "yellow")
    for caveat in comparison.caveats:
        yield plain(caveat, "yellow")

    groups = comparison.groups
    prefixes = [f"Work {n}: " for n in range(1, len(groups) + 1)] if len(groups) > 1 else [""]
    for prefix, group in zip(prefixes, groups, strict=False):
        for sentence in group.layouts:
            yield plain(prefix + sentence)
        for caution in [*group.doubts, *group.cautions]:
            yield plain(prefix + caution, "yellow")
    for prefix, group in zip(prefixes, groups, strict=False):
        if group.more_repeats:
            yield plain(f"{prefix}To settle what is undecided, add repeats:")
            yield plain(f"  {group.more_repeats}")
    for prefix, answer in zip(prefixes, comparison.answers, strict=True):
        yield plain(prefix.replace(":", ",") + answer, "bold")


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
            **{column.key: _finite(column.value(run)) for column in columns},
            "error": run.result.error,
            "warnings": " ".join(run.result.warnings),
            "command": command_of(run.result),
        }
        for run in runs
    ]
    omitted = {key for key in _OMITTED_IF_EMPTY if all(row[key] is None for row in rows)}
    return [{key: value for key, value in row.items() if key not in omitted} for row in rows]


def _finite(value: Any) -> Any:
    """Leave out infinity, which neither JSON nor a spreadsheet can hold."""
    return None if value == math.inf else value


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
