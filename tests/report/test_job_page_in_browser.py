"""A job's page, as a person uses it. No test may cause an error, a dialog or a request."""

import pytest

from harness.report.job_page import write_job_page
from harness.results.reading import read_result
from tests.compatibility.samples import FORMATS
from tests.support.pages import LAPTOP, MARKUP, PHONE
from tests.support.results import write_slow_job

pytestmark = pytest.mark.browser


def pasted(page):
    """Return what is on the clipboard, by pasting it into a new text box."""
    page.evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
    page.keyboard.press("ControlOrMeta+V")
    return page.evaluate("document.activeElement.value")


def page_of(path, folder=None):
    page = (folder or path.parent) / "report.html"
    write_job_page(read_result(path), path.parent, page)
    return page


def overflows(page, width):
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    return page.evaluate("document.documentElement.scrollWidth") > width


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_the_first_screen_has_the_loss_the_cure_and_the_findings(visit, tmp_path, width):
    path = write_slow_job(tmp_path, status="failed", error="The command exited with status 1.")
    page = visit(page_of(path), width)
    assert page.title().startswith("watch · python train.py · 20")
    assert page.inner_text("h1") == "78% of the loop went to waiting for data"
    assert "pass with 2 warnings" in page.inner_text("header")
    parts = "h1, #ending, #cure .copy, #findings .notice"
    bottoms = page.locator(parts).evaluate_all("a => a.map(e => e.getBoundingClientRect().bottom)")
    assert len(bottoms) == 5 and bottoms == sorted(bottoms) and bottoms[-1] < 768
    assert str(tmp_path) in page.inner_text(".facts") and not overflows(page, width)


def test_the_cure_and_the_next_command_can_be_copied(visit, tmp_path):
    page = visit(page_of(write_slow_job(tmp_path, cwd="/my -- project")))
    copied = []
    for section in ("#cure", "#next"):
        page.click(f"{section} .copy")
        page.wait_for_selector(f"{section} button:text('Copied')")
        copied.append(pasted(page))
    assert copied[0] == 'DataLoader(..., num_workers=4, "cpu")'
    assert copied[1].startswith("cd '/my -- project' && python -m harness task=tune measure.step")
    assert copied[1].endswith(" --")


def test_the_charts_put_things_where_they_belong(visit, tmp_path):
    page = visit(page_of(write_slow_job(tmp_path)))

    def span(part, whole):
        inner, outer = (page.locator(each).first.bounding_box() for each in (part, whole))
        left, width = inner["x"] - outer["x"], inner["width"]
        return pytest.approx((left / outer["width"], width / outer["width"]), abs=0.03)

    assert span(".track i", ".track") == (0, 0.58)
    assert span("rect.stall", ".plot") == (0.5, 0.25)
    assert [row.locator("path").count() for row in page.locator(".waits").all()] == [0, 1]
    assert span(".waits path", ".waits") == (0.5, 0.25)
    assert "uint8[4, 3, 8, 8]" in page.inner_text("#batches")
    callee = "#flame :text('convert')"
    for width, shown in ((0.75, 2), (0.45, 3)):  # zoomed in on its caller, and out again
        page.click("#flame :text('pictures.py:31')")
        assert span(callee, "#flame") == (0, width)
        assert page.locator("#flame button:visible").count() == shown


def test_dark_mode_has_light_text_on_a_dark_page(visit, tmp_path):
    page = visit(page_of(write_slow_job(tmp_path)))
    red = "(e, name) => parseInt(getComputedStyle(e)[name].slice(4))"
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        for part in map(page.locator, ("body", "#cure", "#findings .notice >> nth=0")):
            lead = part.evaluate(red, "color") - part.evaluate(red, "backgroundColor")
            assert (lead if scheme == "dark" else -lead) > 150


def test_hostile_text_stays_text(visit, tmp_path):
    text = f"\"'></title>{MARKUP}{'W' * 200}\x1b"
    changes = {
        "env__host": text,
        "cwd": text,
        "config__data__path": text,
        "details__transforms": [{"name": text, "ms": 1}],
        "details__call_tree": [{"depth": 0, "function": text, "file": "a", "line": 1, "ms": 1}],
    }
    page = visit(page_of(write_slow_job(tmp_path, **changes)), PHONE)
    page.click("#flame button")
    for part in (".facts", "#times", "#chosen-call", "#next"):
        assert MARKUP in page.inner_text(part)
    assert page.locator("img").count() == 0 and not overflows(page, PHONE)


@pytest.mark.parametrize("name", ["audit-fail", "bench", "failed", "scan", "tune"])
def test_a_stored_result_fits_a_phone(visit, tmp_path, name):
    page = visit(page_of(FORMATS / "results-v1" / name / "result.json", tmp_path), PHONE)
    assert "None" not in page.inner_text("body") and not overflows(page, PHONE)
