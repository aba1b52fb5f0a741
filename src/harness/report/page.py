"""The comparison as one HTML file that needs no network."""

from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import jinja2

from harness.report.columns import Column, detail_columns, setting_column
from harness.report.comparison import Comparison, Group
from harness.report.formatting import command_of, counted
from harness.report.runs import Run, differing, pairs
from harness.report.summary import summary_rows
from harness.storage.atomic import replacing

_ASSETS = Path(__file__).with_name("assets")
_AXES = {"workers": ("backend.workers",), "ranks": ("ranks", "nodes")}


def write_page(comparison: Comparison, path: Path) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    # Only Plotly's script is needed, and importing its Python half is slow.
    plotly = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
    page = templates.get_template("report.html.jinja").render(
        comparison=comparison,
        columns=[
            Column("run", "run", lambda run: run.name),
            *map(setting_column, comparison.differing),
            *detail_columns(comparison.runs),
        ],
        charted=[_chart_data(group) for group in comparison.groups],
        plotly=plotly.read_text("utf-8"),
        style=(_ASSETS / "report.css").read_text("utf-8"),
        scripts=[(_ASSETS / name).read_text("utf-8") for name in ("charts.js", "table.js")],
        command_of=command_of,
        summary_rows=summary_rows,
        counted=counted,
    )
    with replacing(path) as draft:
        draft.write_text(page, "utf-8", errors="backslashreplace")


def _chart_data(group: Group) -> dict[str, Any]:
    """Return what the charts draw. Runs that failed their audit are only in the table."""
    keys = differing([run.settings for run in group.ranked])
    return {"unit": group.unit, "runs": [_point(run, keys) for run in group.ranked]}


def _point(run: Run, keys: list[str]) -> dict[str, Any]:
    result = run.result
    return {
        "name": run.name,
        "label": run.label,
        "best": run.verdict in ("best", "same"),
        "workers": result.details.workers,
        "ranks": result.env.get("world_size"),
        # Runs that differ in nothing but an axis's settings make one line along it.
        "series": {
            axis: pairs(run, [key for key in keys if key not in axis_keys])
            for axis, axis_keys in _AXES.items()
        },
        "metrics": result.metrics.model_dump(),
        "timeline": result.trials[0].timeline.model_dump() if result.trials else None,
    }
