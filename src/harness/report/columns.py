"""The columns and the wording that the terminal's table, the page and the CSV file share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harness.report.formatting import figure, ratio_interval, setting_text, times
from harness.report.layouts import duration_text, size_text
from harness.report.runs import Run

_percent = "{:.0%}".format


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


_LAYOUT_COLUMNS = (
    _layout_column("bytes", "size", size_text),
    _layout_column("build_s", "build", duration_text),
    _layout_column("psnr_db", "PSNR", "{:.1f} dB".format),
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
    columns = (*_LAYOUT_COLUMNS, *_DETAIL_COLUMNS) if has_copy else _DETAIL_COLUMNS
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
