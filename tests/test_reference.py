"""docs/reference.md has every key, result field, finding and exit status, each in one place."""

import re
from collections import Counter
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from harness.config.compose import compose_node, register_launchers, resolved
from harness.results.result import FINDING_KINDS, Result
from harness.results.settings import flatten
from harness.system import errors

ROOT = Path(__file__).parents[1]
REFERENCE = (ROOT / "docs/reference.md").read_text("utf-8")


def section(title):
    return re.search(rf"(?ms)^## {title}\n(.*?)^## ", REFERENCE)[1]


def first_cells(text):
    """Count the names in the first column of the tables, without their headers."""
    cells = re.findall(r"(?m)^\| (.*?) \|.*\n(?!\|---)", text)
    return Counter(name.strip("`") for cell in cells for name in cell.split(", "))


def test_every_key_has_one_row():
    register_launchers()
    keys = {"launcher", "experiment", "data.args", "sampler.args"}  # these have no value by default
    choices = [f"{file.parent.name}={file.stem}" for file in ROOT.glob("conf/*/*.yaml")]
    for choice in [*choices, "launcher=slurm_cpu"]:
        keys |= flatten(resolved(compose_node([choice]))).keys()
    assert first_cells(section("Keys")) == Counter(keys - {"slurm"})  # a section that may be null


def test_no_other_page_has_a_table_of_keys():
    pages = [page for page in ROOT.glob("docs/**/*.md") if page.name != "reference.md"]
    assert [page for page in pages if "| Default |" in page.read_text("utf-8")] == []


def names_within(annotation):
    if isinstance(annotation, type) and not get_args(annotation):
        fields = annotation.model_fields if issubclass(annotation, BaseModel) else {}
        for name, field in fields.items():
            if not field.exclude:  # or it is never stored
                yield field.alias or name
            yield from names_within(field.annotation)
    for argument in get_args(annotation):
        yield from names_within(argument)


def test_every_field_of_a_result_is_described():
    text = section("The result")
    assert {name for name in names_within(Result) if f"`{name}`" not in text} == set()
    for title, field in (("Metrics", "metrics"), ("The audit", "audit"), ("Details", "details")):
        table = re.search(rf"(?s)### {title}\n(.*?)(###|$)", text)[1]
        assert first_cells(table) == Counter(
            name
            for name, each in Result.model_fields[field].annotation.model_fields.items()
            if not each.exclude
        )


def test_every_finding_has_one_row():
    assert first_cells(section("Findings")) == Counter(list(FINDING_KINDS))


def test_every_exit_status_has_one_row():
    statuses = [0, *(value for name, value in vars(errors).items() if name.startswith("EXIT_"))]
    assert first_cells(section("Exit statuses")) == Counter(map(str, statuses))
