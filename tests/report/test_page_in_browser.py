import os
from contextlib import contextmanager

import pytest

from tests.support.command import run
from tests.support.results import write_result, write_sweep

pytestmark = pytest.mark.browser
MARKUP = "<script>alert(1)<\\script><img src=x onerror=alert(2)><b>bold"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def opened(folder):
    """The report on this folder, which must cause no error, dialog or request."""
    from playwright.sync_api import sync_playwright

    path, trouble = folder / "page.html", []
    run(folder, "task=report", f"report.runs={folder}", f"report.out={path}")
    with sync_playwright() as playwright:
        options = {"executable_path": os.environ["HARNESS_TEST_BROWSER"], "args": QUIET}
        page = playwright.chromium.launch(**options).new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: r.url == path.as_uri() or trouble.append(r.url))
        page.goto(path.as_uri())
        yield page
    assert trouble == []


def column(page, key):
    index = page.locator(f"th[data-key='{key}']").evaluate("heading => heading.cellIndex")
    return page.locator(f"tbody tr:visible td:nth-child({index + 1})").all_inner_texts()


def test_sorting_filtering_and_charts(tmp_path):
    write_sweep(tmp_path)
    write_result(tmp_path / "lost", status="timeout", error="It passed its deadline.")
    with opened(tmp_path) as page:
        assert "backend=torch_loader backend.workers=4 ranks=2 wins" in page.inner_text("h1")
        assert "It passed its deadline." in column(page, "outcome")[-1]
        assert page.locator("th[data-key='batch_size']").count() == 0
        titles = page.locator("figure:has(svg .trace) h3").all_inner_texts()
        assert len(titles) == 8
        assert {"Throughput", "Scaling with workers", "Scaling with ranks"} < set(titles)
        assert page.locator(".barlayer .point").count() == 12

        for descending in (True, False):
            page.click("th[data-key='peak_pss_mb']")
            *sizes, blank = [text.replace(",", "") for text in column(page, "peak_pss_mb")]
            assert (sizes, blank) == (sorted(sizes, key=float, reverse=descending), "")

        page.fill("#filter", "DALI backend.workers=2")
        assert (column(page, "backend"), column(page, "backend.workers")) == (
            ["dali_cpu"] * 2,
            ["2"] * 2,
        )
        assert page.locator(".barlayer .point").count() == 2
        page.click("tbody tr:visible >> nth=0")
        assert "python -m harness" in page.inner_text("details[open]")
        page.fill("#filter", "no such run")
        assert page.inner_text("#count") == "0 of 13"


def test_users_text_stays_text(tmp_path):
    closing = "</script><script>alert(3)</script>"
    write_result(
        tmp_path / MARKUP, config__data__path=MARKUP, warnings=[closing], overrides=[closing]
    )
    write_result(tmp_path / "=1+1", rate=50, config__data__path=closing)
    write_result(tmp_path / "other", config__data__size=MARKUP)
    write_result(tmp_path / "failed", status="failed", error=closing)
    with opened(tmp_path) as page:
        assert {MARKUP, "=1+1"} < set(column(page, "run"))
        assert f"data.path={MARKUP}" in page.locator(".ytick text").all_text_contents()
        assert page.locator("img").count() == 0
        page.select_option("#work", index=1)
        assert page.locator(".barlayer .point").count() == 1
