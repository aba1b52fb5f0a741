"""What the page's scripts know about each run. All text is worded here, so they only place it."""

import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from harness.report.columns import (
    Column,
    rate_text,
    ratio_interval_text,
    ratio_text,
    verdict_text,
)
from harness.report.comparison import Comparison, Group
from harness.report.formatting import command_of, figure, interval, setting_text, unit_of
from harness.report.runs import Run, differing, pairs
from harness.report.summary import summary_rows
from harness.report.terminal import printable
from harness.results.result import Result

# Runs that differ in nothing but an axis's settings make one line along that axis.
_AXES = {"workers": ("backend.workers",), "ranks": ("ranks", "nodes"), "started": ()}
_CHARTED_METRICS = {"cpu_ms_per_sample", "peak_pss_mb", "wait_p50_ms", "wait_p99_ms"}
_MACHINE_KEYS = ("host", "cpu", "usable_cores", "memory_mb", "gpus", "platform")


def page_data(comparison: Comparison, columns: Sequence[Column]) -> dict[str, Any]:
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
    return {
        "name": printable(run.name),  # it goes into links, which can't hold every character
        "label": run.label,
        "work": work,
        "place": run.place,
        "verdict": verdict_text(run),
        "rateText": rate_text(run),
        "fields": {c.title: printable(text) for c in columns if (text := c.text(run))},
        "error": result.error,
        "summary": summary_rows(result),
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
