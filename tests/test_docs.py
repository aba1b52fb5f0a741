"""The manual's commands compose, its Python runs, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from harness.config.compose import compose, register_launchers

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
TEXT = "\n".join(text for _, text in sorted(PAGES.items()))


@pytest.mark.parametrize("arguments", re.findall(r"-m harness ([^`\n]*=[^`\n]*)", TEXT))
def test_a_command_names_real_settings(arguments):
    register_launchers()
    overrides = [word.partition(",")[0] for word in shlex.split(arguments)]
    assert compose([word for word in overrides if word != "--multirun"]).task.name


@pytest.mark.parametrize("code", re.findall(r"(?s)```python\n(.*?)```", TEXT), ids=lambda _: "")
def test_a_python_example_runs(code, h264):
    names = {}
    exec(code.replace("/videos", str(h264)), names)
    assert names["clips"].shape[1:] == (4, 224, 224, 3)
    assert names["state"]["version"] == 1


def test_links_lead_to_files():
    links = [
        path.parent / link
        for path, text in PAGES.items()
        for link in re.findall(r"\]\(([\w./]+)", text)
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
