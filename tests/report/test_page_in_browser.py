"""The page, as a person uses it. No test may cause an error, a dialog or a request."""

import os
import shlex
import shutil
import sys

import pytest

from harness.report.comparison import compare
from harness.report.page import write_page
from harness.results.reading import read_results
from tests.support.command import ONE_EPOCH, run
from tests.support.results import (
    FAILED_AUDIT,
    SAMPLE,
    diagnosed,
    with_causes,
    write_job,
    write_mixed,
    write_result,
    write_sweep,
)

pytestmark = pytest.mark.browser
MARKUP = "<script>alert(1)<\\script><img src=x onerror=alert(2)><b>bold"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
LAPTOP, PHONE = 1366, 390
RED, GREEN = "rgb(179, 38, 30)", "rgb(20, 104, 60)"


def page_of(folder):
    write_page(compare(*read_results([folder])), folder / "report.html")
    return folder / "report.html"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = write_mixed(tmp_path_factory.mktemp("mixed"))
    shutil.copytree(SAMPLE.with_name("results-v1"), folder / "stored")
    return page_of(folder)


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


def shown(page):
    """Return the folders of the runs in the table, from the top."""
    return page.locator("tr.run:visible a").evaluate_all("links => links.map(a => a.dataset.run)")


def row(page, name):
    return page.locator(f"tr.run:has(a[data-run='{name}'])")


def chart(page, title):
    return page.locator(f"figure:has(h3:text-matches('^{title}'))")


def style_of(locator, name):
    return locator.evaluate_all(f"nodes => nodes.map(node => getComputedStyle(node).{name})")


def close_panel(page):
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "run=" not in url)


def pasted(page):
    """Return what is on the clipboard, by pasting it into the filter."""
    page.fill("#filter", "")
    page.keyboard.press("ControlOrMeta+V")
    return page.input_value("#filter")


def test_it_opens_with_the_answers_and_the_failed_audits(visit, mixed):
    page, comparison = visit(mixed), compare(*read_results([mixed.parent]))
    answers = page.locator("h1, .answer:visible").all_inner_texts()
    assert answers == [group.answer for group in comparison.groups]
    cautions = [caution for group in comparison.groups for caution in group.cautions]
    assert all(text in page.inner_text("header") for text in cautions + comparison.caveats)

    banner = page.locator("#failed-audits")
    assert "workers=8: 96 deliveries repeated a sample." in banner.inner_text()
    assert style_of(banner, "color") == [RED]
    assert banner.bounding_box()["y"] < 300
    badges = page.locator("#runs .badge")
    colours = zip(badges.all_inner_texts(), style_of(badges, "color"), strict=True)
    assert {verdict for verdict, colour in colours if colour == GREEN} == {"best"}


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_an_undecided_sweep_offers_its_command_to_copy(visit, tmp_path, has_clipboard_api):
    write_job(tmp_path / "0", [100, 120, 90], workers=1)
    write_job(tmp_path / "1", [110, 100, 95], workers=2)
    page = visit(page_of(tmp_path))
    if not has_clipboard_api:
        page.evaluate("delete Navigator.prototype.clipboard")
    page.click("header .copy")
    page.wait_for_selector("button:text('Copied')")
    assert pasted(page) == compare(*read_results([tmp_path])).groups[0].more_repeats


def test_an_invalid_rate_never_sorts_above_a_valid_one(visit, mixed):
    page = visit(mixed, fragment="#filter=sweep/")
    for jobs in ("5241306", "0314256", "5241306"):
        page.click("th[data-key='rate'] button")
        assert shown(page)[:7] == [f"sweep/{job}" for job in jobs]


def test_the_text_filter_uses_visible_names_and_not_error_messages(visit, mixed):
    page = visit(mixed)
    for text, names in {
        "DALI_cpu": ["sweep/5", "sweep/4", "sweep/3"],  # which the error of sweep/7 also names
        "backend=dali backend.workers=1": ["sweep/3", "sweep/7"],
        "bottleneck=decode backend.workers=4": ["sweep/5", "sweep/2"],
        "limit=decode backend.workers=2": ["sweep/4", "sweep/1"],
        "peak_mb=892": ["sweep/5"],
        "data.target=a.py:spins": ["loaders/1"],
        "no such run": [],
    }.items():
        page.fill("#filter", text)
        assert shown(page) == names, text
    assert page.inner_text("#count").startswith("0 of ")


def test_menus_filter_and_charts_follow_into_other_work(visit, mixed):
    page = visit(mixed)
    page.select_option("[name='backend']", "dali_cpu")
    page.select_option("[name='verdict']", "slower")
    assert shown(page) == ["sweep/4", "sweep/3"]
    assert chart(page, "Rate, in clips/s").locator("li").count() == 2
    page.click("#clear")
    page.select_option("[name='audit']", "fail")
    assert shown(page) == ["sweep/6", "stored/audit-fail"]
    page.click("#clear")
    page.select_option("[name='bottleneck']", "read")
    assert chart(page, "Rate, in images/s").locator("li").count() == 4
    assert "images/s" in row(page, "nightly/12-21").locator(".rate").inner_text()

    heights = [
        float(dot.get_attribute("cy"))
        for dot in chart(page, "Rate over time").locator("circle").all()
    ]
    assert len(heights) == 4
    assert heights[-1] == max(heights)  # the last night was the slowest


def test_a_backend_has_one_colour_and_dots_have_labels(visit, mixed):
    page = visit(mixed)
    dali, torch = style_of(chart(page, "Rate, in").locator(".track i"), "backgroundColor")[:2]
    assert dali != torch
    assert chart(page, "Rate against memory").locator(".dot-label").count() == 6
    stack = chart(page, "Stage times").locator("li >> nth=0").locator("i")
    widths = [part.bounding_box()["width"] for part in stack.all()]
    assert [8 * width / widths[1] for width in widths] == pytest.approx([3.2, 8, 2.5, 0.6], 0.02)
    page.select_option("[name='backend']", "torch_loader")
    assert set(style_of(page.locator("#charts circle"), "fill")) == {torch}
    assert style_of(chart(page, "Scaling with workers").locator(".plot .line"), "stroke") == [torch]


def test_two_runs_side_by_side_with_their_differences_marked(visit, mixed):
    page = visit(mixed)
    for name in ("sweep/5", "sweep/4"):
        row(page, name).locator(".pick").click()
    marked = {
        line.locator("th").inner_text(): line.locator("mark").all_inner_texts()
        for line in page.locator(".pair tr:has(mark)").all()
    }
    assert marked["backend.workers"] == ["4", "2"]
    assert marked["verdict"] == ["best", "slower"]
    assert not {"backend", "batch_size", "decode time"} & marked.keys()
    assert "different work" not in page.inner_text("#panel")

    other_work = visit(mixed, fragment="#run=sweep/5&run=loaders/0")
    assert "different work" in other_work.inner_text("#panel")


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_name_rate_ratio_and_verdict_stay_in_view(visit, mixed, width):
    page = visit(mixed, width)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    spins = row(page, "loaders/1")
    spins.evaluate("row => row.scrollIntoView({block: 'center'})")
    essentials = spins.locator("a, .rate b, .ratio b, .ratio small, .badge")
    assert essentials.all_inner_texts() == ["a.py:spins", "49.0", "0.18×", "0.070–0.44", "slower"]
    is_on_top = """nodes => nodes.every(node => {
        const box = node.getBoundingClientRect(), y = box.top + box.height / 2;
        return [box.left + 3, box.right - 3].every(x => document.elementFromPoint(x, y) === node);
    })"""
    for left in (0, 300, 10**5):
        page.locator("#scroller").evaluate("(node, left) => node.scrollLeft = left", left)
        assert essentials.evaluate_all(is_on_top), left
    assert page.locator("#scroller").evaluate("node => node.scrollLeft") > 300


def test_on_a_phone_charts_are_wide_and_a_swipe_scrolls_the_page(visit, mixed):
    page = visit(mixed, PHONE)
    assert all(part.bounding_box()["width"] > 330 for part in page.locator(".plot, .track").all())
    plot = page.locator(".plot >> nth=0")
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    drawing, top = plot.inner_html(), page.evaluate("scrollY")
    session = page.context.new_cdp_session(page)
    for kind, y in [("touchStart", 450), *(("touchMove", y) for y in range(430, 200, -20))]:
        session.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}]}
        )
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function("top => scrollY > top + 100", arg=top)
    assert plot.inner_html() == drawing


def test_everything_works_by_keyboard(visit, mixed):
    page = visit(mixed)

    def tab_to(selector):
        for _ in range(80):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab never reaches {selector}")

    tab_to("#filter")
    page.keyboard.type("dali_cpu")
    tab_to("[name='verdict']")
    page.keyboard.type("slower")
    tab_to("th[data-key='name'] button")
    page.keyboard.press("Enter")
    assert shown(page) == ["sweep/3", "sweep/4"]
    for _ in range(2):
        tab_to(".pick")
        page.keyboard.press("Space")
    assert page.inner_text("#panel-title") == "Two runs side by side"
    close_panel(page)
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    assert page.inner_text("#panel-title") == "backend=dali_cpu backend.workers=2"
    tab_to("#panel .copy")
    page.keyboard.press("Enter")
    page.wait_for_selector("button:text('Copied')")
    close_panel(page)
    tab_to("#work")
    assert pasted(page) == "python -m harness data.path=/videos backend=dali_cpu backend.workers=2"


def test_back_restores_the_place_and_the_filter_and_a_link_opens_its_run(visit, mixed):
    page = visit(mixed)
    page.fill("#filter", "pass")
    page.select_option("[name='verdict']", "slower")
    page.locator("#scroller").evaluate("node => node.scrollLeft = 200")
    row(page, "loaders/1").evaluate("row => row.scrollIntoView({block: 'center'})")

    def place():
        return (
            shown(page),
            page.input_value("#filter"),
            page.evaluate("[scrollY, scroller.scrollLeft]"),
        )

    before = place()
    row(page, "loaders/1").locator("a").click()
    link = page.url
    page.go_back()
    page.wait_for_selector("#panel", state="hidden")
    assert place() == before
    page.goto("about:blank")
    page.go_back()
    assert place() == before

    linked = visit(mixed, fragment=link.removeprefix(mixed.as_uri()))
    assert linked.inner_text("#panel-title") == "a.py:spins"
    linked.click("#close")
    assert shown(linked) == before[0]
    assert not linked.is_visible("#panel")


def test_users_text_stays_text(visit, tmp_path):
    closing = '"></script><!--<script>alert(3)</script>'
    names = [MARKUP, "=1+1 #&%20 数据", "__proto__", "not UTF-8 \udcff"]
    texts = {"warnings": [closing], "overrides": [closing], **diagnosed(**{MARKUP: 1.0})}
    write_result(tmp_path / names[0], config__seed=MARKUP, details__sample_unit=MARKUP, **texts)
    write_result(tmp_path / names[1], rate=50, config__seed=closing, config__backend__name=closing)
    write_result(tmp_path / names[2], config__data__size=MARKUP, **FAILED_AUDIT)
    write_result(tmp_path / names[3], status="failed", error=closing)
    path = page_of(tmp_path)
    page = visit(path)
    assert shown(page) == [*names[:3], "not UTF-8 \\udcff"]
    assert closing in chart(page, "Rate, in").inner_text()
    for number, link in enumerate(page.locator("tr.run a").all()):
        page.goto(path.as_uri() + link.get_attribute("href"))
        assert f"run {shown(page)[number]}" in page.inner_text("#panel")
        assert page.locator("img").count() == 0
    assert "alert" not in page.inner_text("#panel .error")  # it is not our wording
    close_panel(page)
    page.select_option("[name='backend']", closing)
    assert shown(page) == [names[1]]


@pytest.mark.parametrize("changes", [{}, {"status": "failed", "error": "It broke."}, FAILED_AUDIT])
def test_a_page_of_one_run(visit, tmp_path, changes):
    write_result(tmp_path, **changes)
    page = visit(page_of(tmp_path))
    page.click("tr.run a")
    assert "python -m harness" in page.inner_text("#panel")


@pytest.mark.slow
def test_a_page_of_1000_runs_filters_and_charts(visit, tmp_path):
    path = page_of(write_sweep(tmp_path, workers=range(1, 51), ranks=range(1, 11)))
    assert path.stat().st_size < 6e6
    page = visit(path)
    assert "The fastest 20 of 1,000 runs." in chart(page, "Rate, in").inner_text()
    page.fill("#filter", "dali backend.workers=5")
    assert page.inner_text("#count") == "10 of 1,000"
    assert chart(page, "Scaling with ranks").locator("circle").count() == 10


@pytest.mark.slow
def test_the_copied_command_runs_with_the_same_settings(visit, tmp_path):
    images = shutil.copytree(SAMPLE.with_name("data") / "images", tmp_path / "a $folder; 数据")
    first = run(tmp_path / "first", "data=image_folder", f"data.path='{images}'", *ONE_EPOCH)
    page = visit(page_of(first.folder))
    page.click("tr.run a")
    page.click("#panel .copy")
    page.wait_for_selector("button:text('Copied')")
    close_panel(page)
    # The shell gets the output folders as arguments, and passes them on.
    script = f'{pasted(page).replace("python", shlex.quote(sys.executable), 1)} "$@"'
    second = run(tmp_path / "second", launcher=("sh", "-c", script, "sh"))
    assert second.result["config"] == first.result["config"]


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_a_runs_panel_has_its_causes_lines_and_transforms(tmp_path, visit, width):
    changes = with_causes()
    changes["details__transforms"][2]["name"] = MARKUP
    write_result(tmp_path / "a", **changes)
    page = visit(page_of(tmp_path), width)
    page.click("tr.run a")
    assert page.locator("#panel caption").all_inner_texts() == ["Causes", "Lines", "Transforms"]
    rows = [text.split("\t") for text in page.locator(".detail tbody tr").all_inner_texts()]
    assert rows[0][:2] == ["large images", "2.5×"]
    assert rows[3] == ["pictures.py:31", "60.0", "60%", "__getitem__"]
    assert rows[-1][0] == MARKUP
    assert page.evaluate("panel.scrollWidth <= panel.clientWidth")
