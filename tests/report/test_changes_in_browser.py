"""The page of a before and an after, as a person sees it."""

import pytest

from harness.report.changes_page import write_changes_page
from harness.results.changes import changes_between
from tests.support.pages import LAPTOP, MARKUP, PHONE
from tests.support.watched import DECODE, FLIP, watched

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repaired")
    kinds = ["same_order_every_epoch", "resume_mismatch", "poor_shuffle"]
    before = watched(folder, findings=kinds, dataset=MARKUP)
    lines = [(23, 2.0, DECODE), (24, 1.1, FLIP)]
    findings = ["poor_shuffle", "idle_workers"]
    after = watched(
        folder, 5, 15, hour=2, command="python fixed.py", lines=lines, findings=findings
    )
    write_changes_page(before, after, changes_between(before, after), folder / "changes.html")
    return folder / "changes.html"


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_the_first_screen_has_the_answer_and_what_weakens_it(visit, repaired, width):
    page = visit(repaired, width)
    assert page.inner_text("h1") == "Faster: 2.5× the earlier rate"
    assert "Waiting for data explains 1.88×" in page.inner_text("#certainty")
    assert page.locator(".figure .value").all_inner_texts()[:4] == [
        "640",
        "1,600",
        "60.0%",
        "25.0%",
    ]
    cautions = page.locator(".caution")
    assert "step went from 20.0 to 15.0 ms" in cautions.last.inner_text()
    assert "…" not in "".join(cautions.all_inner_texts())
    box = cautions.last.bounding_box()
    assert box["y"] + box["height"] < 768
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_findings_and_lines_show_what_changed(visit, repaired):
    page = visit(repaired)
    states, kinds = (
        page.locator(f".finding {each}").all_inner_texts() for each in (".badge", "h3")
    )
    assert list(zip(states, kinds, strict=True)) == [
        ("new", "idle_workers"),
        ("still there", "poor_shuffle"),
        ("not known", "resume_mismatch"),
        ("gone", "same_order_every_epoch"),
    ]
    assert "The later run did not check it." in page.inner_text("#findings")
    line = page.locator("#lines .time").first
    assert "fixed.py:23" in line.inner_text() and "was train.py:19" in line.inner_text()
    old, new = (bar.bounding_box()["width"] for bar in line.locator(".track span").all())
    assert old == pytest.approx(4 * new, 0.02)
    assert page.locator("#lines .faint").count() == 1
    assert MARKUP in page.inner_text("#runs")
