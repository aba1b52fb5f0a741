"""The comparison as one HTML file that needs no network.

The template writes the answers, the menus and the table. The scripts draw the charts and the
panels from `_page_data`, where all text is worded, so that they only place it.
"""

import math
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path, PurePath
from typing import Any

import jinja2

from harness.report import cause_rows, table
from harness.report.comparison import Comparison, Group
from harness.report.formatting import command_of, counted, figure, interval, setting_text, unit_of
from harness.report.runs import Run, differing, pairs
from harness.report.shareable import shareable_comparison
from harness.report.summary import page_rows
from harness.report.table import (
    Column,
    detail_columns,
    rate_text,
    ratio_interval_text,
    ratio_text,
    setting_column,
    verdict_text,
)
from harness.report.terminal import printable
from harness.results.result import Result
from harness.storage.atomic import replacing

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("shared.js", "plots.js", "charts.js", "table.js", "panels.js", "navigation.js")
_WIDEST_COLUMN = 48

# Runs that differ in nothing but an axis's settings make one line along that axis.
_AXES = {"workers": ("backend.workers",), "ranks": ("ranks", "nodes"), "started": ()}
_CHARTED_METRICS = {"cpu_ms_per_sample", "peak_pss_mb", "wait_p50_ms", "wait_p99_ms"}
_MACHINE_KEYS = ("host", "cpu", "usable_cores", "memory_mb", "gpus", "platform")


def write_page(comparison: Comparison, path: Path) -> None:
    page = render_page(comparison)
    with replacing(path) as draft:
        draft.write_text(page, "utf-8", errors="backslashreplace")


def render_page(comparison: Comparison) -> str:
    comparison = shareable_comparison(comparison)  # a page is made to be passed on
    runs = comparison.runs
    details, settings = detail_columns(runs), list(map(setting_column, _setting_keys(comparison)))
    verdict = Column("verdict", "verdict", verdict_text)
    filterable = [verdict, *details, *settings]
    return _template().render(
        comparison=comparison,
        columns=[*details, *settings],
        menus=_menus([column for column in filterable if not column.numeric], runs),
        data=_page_data(comparison, filterable),
        style=(_ASSETS / "report.css").read_text("utf-8"),
        scripts=[(_ASSETS / name).read_text("utf-8") for name in _SCRIPTS],
        wording=table,
        counted=counted,
        width_of=_width_on_phone,
        printable=printable,
    )


@cache
def _template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # and keys stay in order
    return templates.get_template("report.html.jinja")


def _setting_keys(comparison: Comparison) -> list[str]:
    """Return the settings that differ, starting with those that differ within one kind of work."""
    within_work = [
        key for group in comparison.groups for key in differing([r.settings for r in group.runs])
    ]
    return list(dict.fromkeys([*within_work, *comparison.differing]))


def _width_on_phone(column: Column, runs: list[Run]) -> int:
    """Return a column's width in characters. On a phone, rows can't agree on one themselves."""
    longest = max(map(len, [column.title, *map(column.text, runs)]))
    return min(longest + 3, _WIDEST_COLUMN)


def _menus(menu_columns: Iterable[Column], runs: list[Run]) -> dict[str, list[str]]:
    """Return the values to choose from under each column's title."""
    return {
        column.title: sorted({printable(column.text(run)) for run in runs} - {""}, key=_by_numbers)
        for column in menu_columns
    }


def _by_numbers(text: str) -> list[Any]:
    """Return a sort key that puts "2" before "10"."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _page_data(comparison: Comparison, columns: Sequence[Column]) -> dict[str, Any]:
    """Describe the runs in the table's order. `columns` are those that the filter can name."""
    runs = []
    for number, group in enumerate(comparison.groups):
        keys = differing([run.settings for run in group.ranked])
        runs += [_describe(run, columns, number) | _chart_point(run, keys) for run in group.runs]
    runs += [_describe(run, columns, None) for run in comparison.unmeasured]
    return {"works": list(map(_describe_work, comparison.groups)), "runs": runs}


def _describe_work(group: Group) -> dict[str, str]:
    return {"title": group.title, "unit": group.unit}


def _describe(run: Run, columns: Sequence[Column], work: int | None) -> dict[str, Any]:
    result = run.result
    if run.advice:
        result = result.model_copy(deep=True)
        assert result.details.diagnosis
        result.details.diagnosis.advice = run.advice
        for cause in result.details.causes or []:
            if cause.cause == "few_workers":  # what the sweep measured beats an estimate
                cause.message, cause.gain, cause.code = run.advice, None, None
    summary, further = page_rows(result)
    return {
        "name": printable(run.name),  # it goes into links, which can't hold every character
        "label": run.label,
        "work": work,
        "place": run.place,
        "verdict": verdict_text(run),
        "rateText": rate_text(run),
        "fields": {c.title: printable(text) for c in columns if (text := c.text(run))},
        "error": result.error,
        "summary": summary,
        "tables": [each._asdict() for each in cause_rows.tables(result)],
        "further": further,
        "warnings": result.warnings,
        "command": command_of(result),
        "figures": _figures(run),
        "settings": {key: setting_text(value) for key, value in run.settings.items()},
        "machine": _machine(result),
        "started": result.started,
    }


def _chart_point(run: Run, differing_keys: list[str]) -> dict[str, Any]:
    result = run.result
    keys = [key for key in differing_keys if key != "measure.repeats"]
    target = PurePath(str(run.settings.get("data.target"))).name
    return {
        "rate": run.rate.model_dump(include={"mean", "low", "high"}),
        "backend": str(run.settings.get("backend", target)),  # a user's loader may have none
        "workers": result.details.workers,
        "ranks": result.world_size,
        "lines": {
            axis: pairs(run, [key for key in keys if key not in axis_keys])
            for axis, axis_keys in _AXES.items()
        },
        "metrics": result.metrics.model_dump(include=_CHARTED_METRICS),
        "stages": _stage_times(result),
        "timeline": result.trials[0].timeline.model_dump() if result.trials else None,
    }


def _stage_times(result: Result) -> dict[str, float]:
    stage_ms = result.details.diagnosis.stage_ms if result.details.diagnosis else {}
    return {stage: ms for stage, ms in stage_ms.items() if math.isfinite(ms) and ms > 0}


def _figures(run: Run) -> dict[str, str]:
    """Return the figures that two runs are compared by, side by side."""
    result, metrics = run.result, run.result.metrics

    def amount(value: float | None, unit: str) -> str:
        return "" if value is None else f"{figure(value)} {unit}"

    def with_interval(value: str, span: str) -> str:
        return f"{value} ({span})" if span else value

    figures = {
        "rate": with_interval(amount(run.rate.mean, f"{unit_of(result)}/s"), interval(run.rate)),
        "ratio to the best": with_interval(ratio_text(run), ratio_interval_text(run)),
        "verdict": verdict_text(run),
        "repeats": str(len(result.trials) or ""),
        "audit": result.audit.verdict,
        "bottleneck": result.details.bottleneck,
        **{f"{stage} time": amount(ms, "ms") for stage, ms in _stage_times(result).items()},
        "step fed": "" if metrics.utilization is None else f"{metrics.utilization:.1%}",
        "CPU time": amount(metrics.cpu_ms_per_sample, "ms"),
        "peak memory": amount(metrics.peak_pss_mb, "MB"),
        "peak GPU memory": amount(metrics.peak_gpu_mb, "MB"),
        "median wait": amount(metrics.wait_p50_ms, "ms"),
        "p99 wait": amount(metrics.wait_p99_ms, "ms"),
        "first batch": amount(metrics.first_batch_s, "s"),
        **{f"shape of {key}": shape for key, shape in (result.details.batch_shapes or {}).items()},
    }
    return {name: text for name, text in figures.items() if text}


def _machine(result: Result) -> dict[str, str]:
    """Return the hardware and the versions of packages that a run had."""
    versions = result.env.get("versions")
    facts = {key: result.env.get(key) for key in _MACHINE_KEYS}
    facts |= versions if isinstance(versions, dict) else {}
    return {
        key: ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        for key, value in facts.items()
        if value
    }
