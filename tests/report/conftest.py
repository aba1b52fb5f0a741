"""A browser, in which no page may cause an error, a dialog or a request."""

import os

import pytest

from tests.support.pages import LAPTOP, PHONE

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        executable = os.environ["HARNESS_TEST_BROWSER"]
        yield playwright.chromium.launch(executable_path=executable, args=QUIET)


@pytest.fixture
def visit(browser):
    """Return a function that opens a report's file."""
    trouble, pages = [], []

    def open_page(path, width=LAPTOP, fragment=""):
        touch = {"is_mobile": width == PHONE, "has_touch": width == PHONE}
        page = browser.new_page(viewport={"width": width, "height": 768}, **touch)
        pages.append(page)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: r.url.startswith(path.as_uri()) or trouble.append(r.url))
        page.goto(path.as_uri() + fragment)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert trouble == []
