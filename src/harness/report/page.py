"""The comparison as one HTML file that needs no network.

The template writes the answers, the menus and the table. The scripts draw the charts and the
panels from `_page_data`, where all text is worded, so that they only place it.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any

from harness.report import cause_rows, table
from harness.report.comparison import Comparison, Group
from harness.report.doubts import doubts_of
from harness.report.formatting import (
    command_of,
    counted,
    error_line,
    figure,
    interval,
    machine_facts,
    ratio_interval,
    setting_text,
    unit_of,
)
from harness.report.html import render, write_html
from harness.report.runs import Run, differing, is_workers_key, pairs
from harness.report.shareable import shareable_comparison
from harness.report.summary import page_rows
from harness.report.table import (
    LAYOUT_COLUMNS,
    Column,
    detail_columns,
    full_name,
    rate_text,
    ratio_interval_text,
    ratio_text,
    setting_column,
    verdict_text,
)
from harness.report.terminal import printable
from harness.results.result import Result

_SCRIPTS = ("shared.js", "plots.js", "charts.js", "table.js", "panels.js", "navigation.js")
_WIDEST_COLUMN = 48
_MOST_NAMED = 2  # of the datasets and of the machines, above the headline

_CHARTED_METRICS = {"cpu_ms_per_sample", "peak_pss_mb", "wait_p50_ms", "wait_p99_ms"}


def write_page(comparison: Comparison, path: Path) -> None:
    write_html(render_page(comparison), path)


def render_page(comparison: Comparison) -> str:
    comparison = shareable_comparison(comparison)  # a page is made to be passed on
    runs = comparison.runs
    details, settings = detail_columns(runs), list(map(setting_column, _setting_keys(comparison)))
    verdict = Column("verdict", "verdict", verdict_text)
    filterable = [verdict, *details, *settings]
    return render(
        "report.html.jinja",
        styles=["report.css"],
        scripts=_SCRIPTS,
        comparison=comparison,
        subject=_subject(runs),
        columns=[*details, *settings],
        menus=_menus([column for column in filterable if not column.numeric], runs),
        data=_page_data(comparison, filterable),
        wording=table,
        counted=counted,
        error_line=error_line,
        remarks_on=_remarks_on,
        width_of=_width_on_phone,
        printable=printable,
    )


def _subject(runs: Sequence[Run]) -> list[str]:
    """Name the data, the machine, the date and the folder of these runs."""

    def few(names: Iterable[object], noun: str) -> str:
        distinct = list(dict.fromkeys(str(name) for name in names if name))
        return ", ".join(distinct) if len(distinct) <= _MOST_NAMED else counted(len(distinct), noun)

    are_scripts = all(run.settings.get("data.command") for run in runs)
    days = sorted({run.result.started[:10] for run in runs})
    folder = PurePath(os.path.commonpath([run.folder for run in runs] or [Path()]))
    parts = [
        few(map(_data_name, runs), "script" if are_scripts else "dataset"),
        few((run.result.env.get("host") for run in runs), "machine"),
        " to ".join(dict.fromkeys(days[:1] + days[-1:])),
        str(PurePath(*folder.parts[-2:])),
    ]
    return [part for part in parts if part]


def _data_name(run: Run) -> str | None:
    """Name a run's workload and its folder, or the file of the user's that loads the data."""
    settings = run.settings
    if target := settings.get("data.target"):
        return PurePath(str(target).rpartition(":")[0] or str(target)).name
    if command := settings.get("data.command"):
        scripts = (word for word in str(command).split() if word.endswith((".py", ".sh")))
        return PurePath(next(scripts, str(command).partition(" ")[0])).name
    path = settings.get("data.path")
    where = "sample data" if run.result.details.sample_data else PurePath(str(path or "")).name
    return f"{settings.get('data')} ({where})" if where else settings.get("data")


def _remarks_on(run: Run) -> list[str]:
    """Return the small print under a run's name."""
    findings, warnings = run.result.audit.findings, run.result.warnings
    remarks = [f"run {run.name}"] if full_name(run) != run.label else []
    if run.verdict == "slower" and run.verdict_in_sweep == "undecided":
        remarks.append("undecided in its own sweep")
    remarks += [doubt.name for doubt in doubts_of(run)]
    remarks += [counted(len(findings), "finding")] if findings else []
    return [*remarks, counted(len(warnings), "warning")] if warnings else remarks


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
        lines, colours = _line_keys(group.ranked), _colour_keys(group.runs)
        runs += [
            _describe(run, columns, number) | _chart_point(run, lines, colours)
            for run in group.runs
        ]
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
        "amounts": _amounts(run),
        "settings": {key: setting_text(value) for key, value in run.settings.items()},
        "machine": machine_facts(result),
        "started": result.started,
    }


def _line_keys(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Return, for each axis, the settings in which the runs on one line along it must agree."""
    keys = [key for key in differing([run.settings for run in runs]) if key != "measure.repeats"]
    return {
        "workers": [key for key in keys if not _follows_workers(key, runs)],
        "ranks": [key for key in keys if key not in ("ranks", "nodes")],
        "started": keys,
    }


def _follows_workers(key: str, runs: Sequence[Run]) -> bool:
    """Say whether a setting is the number of workers under another name, or follows from it."""
    seen = {(run.result.details.workers, setting_text(run.settings.get(key))) for run in runs}
    if all(text == str(workers) for workers, text in seen):
        return True
    return is_workers_key(key) and len(seen) == len({workers for workers, _ in seen})


def _colour_keys(runs: Sequence[Run]) -> list[str]:
    varying = differing([run.settings for run in runs])
    return [key for key in ("backend", "data.layout") if key in varying] or ["backend"]


def _chart_point(run: Run, lines: dict[str, list[str]], colours: list[str]) -> dict[str, Any]:
    result, layout = run.result, run.result.details.layout
    series = ", ".join(str(run.settings[key]) for key in colours if run.settings.get(key))
    lead = run.ratio.inverse() if run.ratio else None
    return {
        "rate": run.rate.model_dump(include={"mean", "low", "high"}),
        "ratio": run.ratio and run.ratio.value,
        "bestsLead": lead and lead.low and lead.high and ratio_interval(lead.low, lead.high),
        "waitShare": run.wait_share,
        "series": series or result.details.loader or "your loader",  # which has no backend
        "workers": result.details.workers,
        "ranks": result.world_size,
        "lines": {axis: pairs(run, keys) for axis, keys in lines.items()},
        "metrics": result.metrics.model_dump(include=_CHARTED_METRICS)
        | {"size_mb": layout.bytes / 1e6 if layout else None},
        "stages": _stage_times(result),
        "timeline": result.trials[0].timeline.model_dump() if result.trials else None,
    }


def _stage_times(result: Result) -> dict[str, float]:
    stage_ms = result.details.diagnosis.stage_ms if result.details.diagnosis else {}
    return {stage: ms for stage, ms in stage_ms.items() if math.isfinite(ms) and ms > 0}


def _quantities(run: Run) -> dict[str, tuple[float, str]]:
    """Return the figures that can be divided by another run's, each with its text."""
    result, metrics = run.result, run.result.metrics

    def in_unit(unit: str) -> Callable[[float], str]:
        return lambda value: f"{figure(value)} {unit}"

    percent, stages = "{:.1%}".format, _stage_times(result)
    quantities: dict[str, tuple[float | None, Callable[[float], str]]] = {
        "rate": (run.rate.mean, in_unit(f"{unit_of(result)}/s")),
        "waiting": (run.wait_share, percent),
        **{column.title: (column.value(run), column.show) for column in LAYOUT_COLUMNS},
        **{f"{stage} time": (ms, in_unit("ms")) for stage, ms in stages.items()},
        "step fed": (None if result.details.watch else metrics.utilization, percent),
        "CPU time": (metrics.cpu_ms_per_sample, in_unit("ms")),
        "peak memory": (metrics.peak_pss_mb, in_unit("MB")),
        "peak GPU memory": (metrics.peak_gpu_mb, in_unit("MB")),
        "median wait": (metrics.wait_p50_ms, in_unit("ms")),
        "p99 wait": (metrics.wait_p99_ms, in_unit("ms")),
        "first batch": (metrics.first_batch_s, in_unit("s")),
    }
    return {
        name: (value, show(value))
        for name, (value, show) in quantities.items()
        if value is not None
    }


def _amounts(run: Run) -> dict[str, float]:
    numbers = {name: value for name, (value, _) in _quantities(run).items()}
    numbers |= {"ratio to the best": run.ratio.value} if run.ratio else {}
    return {name: float(f"{value:.4g}") for name, value in numbers.items() if math.isfinite(value)}


def _figures(run: Run) -> dict[str, str]:
    """Return the figures that two runs are compared by, side by side."""
    result = run.result
    texts = {name: text for name, (_, text) in _quantities(run).items()}

    def with_interval(value: str, span: str) -> str:
        return f"{value} ({span})" if span else value

    figures = {
        "rate": with_interval(texts.pop("rate", ""), interval(run.rate)),
        "ratio to the best": with_interval(ratio_text(run), ratio_interval_text(run)),
        "verdict": verdict_text(run),
        "repeats": str(len(result.trials) or ""),
        "audit": result.audit.verdict,
        "bottleneck": result.details.bottleneck,
        **texts,
        **{f"shape of {key}": shape for key, shape in (result.details.batch_shapes or {}).items()},
    }
    return {name: text for name, text in figures.items() if text}
