"""The comparison as one HTML file that needs no network.

The template writes the answers, the menus and the table. The scripts draw the charts and the
panels from what `page_data` gives them.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from harness.report import columns
from harness.report.columns import Column, detail_columns, setting_column, verdict_text
from harness.report.comparison import Comparison
from harness.report.formatting import counted
from harness.report.page_data import page_data
from harness.report.runs import Run, differing
from harness.report.shareable import shareable_comparison
from harness.report.terminal import printable
from harness.storage.atomic import replacing

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("shared.js", "plots.js", "charts.js", "table.js", "panels.js", "navigation.js")
_WIDEST_COLUMN = 48


def write_page(comparison: Comparison, path: Path) -> None:
    comparison = shareable_comparison(comparison)  # a page is made to be passed on
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # and keys stay in order
    runs = comparison.runs
    details, settings = detail_columns(runs), list(map(setting_column, _setting_keys(comparison)))
    verdict = Column("verdict", "verdict", verdict_text)
    filterable = [verdict, *details, *settings]
    page = templates.get_template("report.html.jinja").render(
        comparison=comparison,
        columns=[*details, *settings],
        menus=_menus([column for column in filterable if not column.numeric], runs),
        data=page_data(comparison, filterable),
        style=(_ASSETS / "report.css").read_text("utf-8"),
        scripts=[(_ASSETS / name).read_text("utf-8") for name in _SCRIPTS],
        wording=columns,
        counted=counted,
        width_of=_width_on_phone,
        printable=printable,
    )
    with replacing(path) as draft:
        draft.write_text(page, "utf-8", errors="backslashreplace")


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
