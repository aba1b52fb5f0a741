"""The table of runs: its columns, and printing it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.measure import Measurement
from rich.table import Table

from harness.report.comparison import Comparison
from harness.report.formatting import figure, setting_text
from harness.report.runs import Run
from harness.report.terminal import console, plain


@dataclass(frozen=True)
class Column:
    """One column, as the terminal, the page and the CSV file share it."""

    key: str  # its header in the CSV file
    title: str
    value: Callable[[Run], Any]
    show: Callable[[Any], str] = str
    numeric: bool = False

    def text(self, run: Run) -> str:
        value = self.value(run)
        return "" if value is None else self.show(value)


def columns_of(comparison: Comparison) -> list[Column]:
    """Return a column for each setting that differs, and each figure that some run has."""

    def setting(key: str) -> Column:
        return Column(
            key, key, lambda r: setting_text(r.settings[key]) if key in r.settings else None
        )

    def metric(key: str, title: str, show: Callable[[Any], str] = figure) -> Column:
        return Column(key, title, lambda run: getattr(run.result.metrics, key), show, True)

    works = {id(run): number for number, g in enumerate(comparison.groups, 1) for run in g.runs}
    percent = "{:.0%}".format
    columns = [
        Column(
            "work", "work", lambda run: works.get(id(run)) if len(comparison.groups) > 1 else None
        ),
        Column("place", "#", lambda run: run.place, numeric=True),
        Column("run", "run", lambda run: run.name),
        *map(setting, comparison.differing),
        Column("samples_per_s", "samples/s", lambda run: run.rate.mean, figure, True),
        Column("low", "low", lambda run: run.rate.low, figure, True),
        Column("high", "high", lambda run: run.rate.high, figure, True),
        Column(
            "share_of_best", "of best", lambda run: run.ratio and run.ratio.value, percent, True
        ),
        metric("mb_per_s", "MB/s"),
        metric("utilization", "fed", percent),
        metric("padding_share", "padding", percent),
        Column(
            "idle_share", "idle", lambda run: run.result.metrics.idle_share or None, percent, True
        ),
        metric("cpu_ms_per_sample", "CPU ms"),
        metric("peak_pss_mb", "MB"),
        Column(
            "audit",
            "audit",
            lambda run: (
                run.result.audit.verdict if run.rate.mean or run.result.audit.delivered else None
            ),
        ),
        Column("bottleneck", "limit", lambda run: run.result.details.bottleneck),
        Column("outcome", "outcome", lambda run: run.outcome),
    ]
    runs = comparison.runs
    return [column for column in columns if any(column.value(run) is not None for run in runs)]


def print_comparison(comparison: Comparison) -> None:
    out, columns = console(), columns_of(comparison)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(plain(column.title), justify="right" if column.numeric else "left")
    for run in comparison.runs:
        style = "bold" if run.place == 1 else "" if run.place else "dim"
        table.add_row(*(plain(column.text(run)) for column in columns), style=style)
    # A narrow terminal may wrap the lines, but no figure is ever cut.
    out.width = max(out.width, Measurement.get(out, out.options.update_width(10**4), table).maximum)
    out.print(table)
    for run in comparison.unmeasured:
        if reason := " ".join((run.result.error or "").split()):
            out.print(plain(f"Run {run.name}, {run.outcome}: {reason}", "dim"))
    for problem in comparison.problems:
        out.print(plain(f"Passed over: {problem}", "yellow"))
    for caveat in comparison.caveats:
        out.print(plain(caveat, "yellow"))
    several = len(comparison.groups) > 1
    for number, answer in enumerate(comparison.answers, 1):
        out.print(plain(f"Work {number}, {answer}" if several else answer, "bold"))
