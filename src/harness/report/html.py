"""Render a page as one HTML file that needs no network.

A page's template extends `assets/base.html.jinja`, which brings the theme, the Copy button's
script and a policy that forbids every request. Templates escape all text.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from harness.storage.atomic import replacing

PAGE_FILE = "report.html"
_ASSETS = Path(__file__).with_name("assets")


def render(
    template: str, *, styles: Sequence[str] = (), scripts: Sequence[str] = (), **values: Any
) -> str:
    """Fill a template of `assets/` with `values`, and embed the named styles and scripts."""
    return (
        _templates()
        .get_template(template)
        .render(
            styles=[_asset(name) for name in ("theme.css", *styles)],
            scripts=[_asset(name) for name in ("copy.js", *scripts)],
            **values,
        )
    )


def write_html(page: str, path: Path) -> None:
    """Replace the file in one step, so that a browser never reads half a page."""
    with replacing(path) as draft:
        draft.write_text(page, "utf-8", errors="backslashreplace")


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # and keys stay in order
    return templates
