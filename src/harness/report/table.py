"""Printing a comparison in the terminal: the ranked runs, what qualifies them, and the answer."""

from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from harness.report.columns import (
    Column,
    audit_failures,
    detail_columns,
    full_name,
    rate_text,
    ratio_interval_text,
    ratio_text,
    verdict_text,
)
from harness.report.comparison import Comparison
from harness.report.runs import Run
from harness.report.terminal import console, plain, printable

_WIDEST = 100
_NARROWEST = 72  # a narrower terminal wraps the table's lines itself
_GAP = 3  # between two columns
_ROOM_FOR_LABELS = 40  # further columns are dropped before labels get less than this
_NARROWEST_LABELS = 12
_VERDICT_STYLES = {"best": "bold green", "same": "green", "undecided": "yellow"}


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
    for run in comparison.unmeasured:
        if reason := " ".join((run.result.error or "").split()):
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
        for caution in group.cautions:
            yield plain(prefix + caution, "yellow")
    for prefix, group in zip(prefixes, groups, strict=False):
        if group.more_repeats:
            yield plain(f"{prefix}To settle what is undecided, add repeats:")
            yield plain(f"  {group.more_repeats}")
    for prefix, answer in zip(prefixes, comparison.answers, strict=True):
        yield plain(prefix.replace(":", ",") + answer, "bold")
