"""The page, as a person uses it. No test may cause an error, a dialog or a request."""

import re
import shlex
import shutil
import sys

import pytest

from harness.report.comparison import compare
from harness.report.page import write_page
from harness.results.reading import read_results
from tests.support.command import ONE_EPOCH, run
from tests.support.pages import LAPTOP, MARKUP, PHONE
from tests.support.results import (
    FAILED_AUDIT,
    SAMPLE,
    diagnosed,
    with_causes,
    write_job,
    write_layouts,
    write_mixed,
    write_result,
    write_sweep,
    write_watched_jobs,
)

pytestmark = pytest.mark.browser
RED, GREEN = "rgb(179, 38, 30)", "rgb(20, 104, 60)"
IS_ON_TOP = """nodes => nodes.every(node => {
    const box = node.getBoundingClientRect(), y = box.top + box.height / 2;
    return [box.left + 3, box.right - 3].every(x => document.elementFromPoint(x, y) === node);
})"""


def page_of(folder):
    write_page(compare(*read_results([folder])), folder / "report.html")
    return folder / "report.html"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = write_mixed(tmp_path_factory.mktemp("mixed"))
    shutil.copytree(SAMPLE.with_name("results-v1"), folder / "stored")
    return page_of(folder)


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    return page_of(write_layouts(tmp_path_factory.mktemp("day") / "layouts"))


def shown(page):
    """Return the folders of the runs in the table, from the top."""
    return page.locator("tr.run:visible a").evaluate_all("links => links.map(a => a.dataset.run)")


def row(page, name):
    return page.locator(f"tr.run:has(a[data-run='{name}'])")


def chart(page, title):
    return page.locator(f"figure:has(h3:text-matches('^{title}'))").last  # the first is unfiltered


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
    assert answers == [group.answer.headline for group in comparison.groups]
    cautions = [caution for group in comparison.groups for caution in group.cautions]
    assert all(text in page.inner_text("header") for text in cautions + comparison.caveats)

    banner = page.locator("#failed-audits")
    assert "workers=8: 96 deliveries repeated a sample." in banner.inner_text()
    assert style_of(banner, "color") == [RED]
    assert banner.bounding_box()["y"] < 500
    badges = page.locator("#runs .badge")
    colours = zip(badges.all_inner_texts(), style_of(badges, "color"), strict=True)
    assert {verdict for verdict, colour in colours if colour == GREEN} == {"best"}


@pytest.mark.parametrize(("width", "top"), [(LAPTOP, 160), (PHONE, 270)])
def test_a_short_headline_and_a_chart_are_on_the_first_screen(visit, mixed, width, top):
    page = visit(mixed, width)
    assert len(page.inner_text("h1")) < 100
    box = page.locator("#lead figure").bounding_box()
    assert box["y"] < top and box["y"] + box["height"] < 768
    assert page.locator("#lead li").count() == 6


def test_the_page_names_its_data_machine_date_and_folder(visit, tmp_path):
    facts = {"env__host": "node7", "started": "2026-03-04T05:06:07+00:00"}
    for workers in (1, 2):
        rates = [100 * workers + n for n in range(3)]
        folder = tmp_path / "day/sweep" / str(workers)
        write_job(folder, rates, workers=workers, config__data__path="/mnt/clips", **facts)
    page = visit(page_of(tmp_path))
    subject = "bdd_video (clips) · node7 · 2026-03-04 · day/sweep"
    assert page.inner_text("#subject") == f"2 runs · {subject}"
    assert page.title() == f"{page.inner_text('h1')} · {subject}"


def test_nothing_stays_light_in_dark_mode(visit, mixed):
    page = visit(mixed, fragment="#run=sweep/5&run=sweep/4")
    page.emulate_media(color_scheme="dark")
    parts = page.locator("body, #runs :is(td, th), dialog, dialog .bar, mark, select, .caution")
    for colour in set(style_of(parts, "backgroundColor")):
        scale = 1 if colour.startswith("color(") else 255
        assert max(map(float, re.findall(r"[\d.]+", colour)[:3])) / scale < 0.4, colour


def test_a_busy_machine_is_named_beside_the_answer_and_in_its_row(visit, tmp_path):
    write_job(tmp_path / "0", [100, 101, 99], warnings=["The machine was shared"])
    write_job(tmp_path / "1", [200, 202, 198], workers=2)
    page = visit(page_of(tmp_path))
    assert "Other programs took cores during run 0" in page.inner_text("header .caution")
    assert "busy machine" in row(page, "0").inner_text()


def test_a_failed_jobs_message_is_whole(visit, tmp_path):
    error = "Your files may have come from the page cache. " * 6 + "The command exited."
    write_result(tmp_path, status="failed", error=error)
    reason = visit(page_of(tmp_path)).locator(".reason")
    assert reason.evaluate("node => node.scrollHeight <= node.clientHeight")
    assert reason.inner_text().count("page cache") == 6


def test_watched_jobs_show_their_time_lost_even_after_a_crash(visit, tmp_path):
    page = visit(page_of(write_watched_jobs(tmp_path)))
    assert page.inner_text("h1") == "python crashes.py waits for data 78% of the time"
    losses = page.locator("#lead .value").all_inner_texts()
    assert [text.split() for text in losses] == [["78%", "failed"], ["40%"], ["1%"]]
    assert "78%" in row(page, "c").inner_text() and row(page, "c").locator(".rate b").inner_text()
    assert not re.search("best|None|Not measured", page.inner_text("main"))


@pytest.mark.parametrize("is_users_argument", [False, True])
def test_the_chart_of_scaling_has_every_count_of_workers(visit, tmp_path, is_users_argument):
    for workers, rate in enumerate([300, 100, 200]):
        changes = {
            "config__data": {"name": "custom", "target": "a.py:f", "args": {"workers": workers}},
            "details__as_is": True,
            "details__persistent": workers > 0,
        }
        changes = changes if is_users_argument else {}
        write_job(tmp_path / str(workers), [rate, rate + 1], workers=workers, **changes)
    scaling = chart(visit(page_of(tmp_path)), "Scaling with workers")
    assert scaling.locator(".plot .line").count() == 1
    assert scaling.locator("circle").count() == 3


def test_layouts_have_their_own_colours_and_a_chart_of_size(visit, layouts):
    page = visit(layouts)
    assert len(set(style_of(page.locator("#lead .track i"), "backgroundColor"))) == 3
    labels = chart(page, "Rate against size").locator(".dot-label").all_text_contents()
    assert labels == ["raw", "h264", "source"]
    page.click("th[data-key='layout_psnr_db'] button")
    assert shown(page) == ["2", "0", "1"]
    assert "lossless" in row(page, "2").inner_text()


def test_two_layouts_side_by_side_have_their_costs_and_their_ratio(visit, layouts):
    page = visit(layouts, fragment="#run=0&run=1")
    assert page.inner_text("#pair-ratio") == (
        "data.layout=h264 has 8.0× the rate of data.layout=source"
    )

    def line(name):
        return page.locator(f".pair tr:has(th:text-is('{name}'))")

    assert line("size").locator("td").all_inner_texts() == ["29.0 MB", "2.00 MB", "0.069×"]
    assert line("PSNR").locator("td").all_inner_texts() == ["lossless", "33.7 dB", ""]
    assert line("build").locator("td").all_inner_texts() == ["–", "9.00 s", ""]
    marks = [style_of(line(n).locator("mark"), "fontWeight") for n in ("peak memory", "CPU time")]
    assert marks == [[], ["400", "400"]]  # they differ by 1% and by 10%
    assert style_of(line("rate").locator("mark"), "fontWeight") == ["600", "600"]


def test_the_filter_takes_the_end_of_a_key_and_explains_an_unknown_one(visit, tmp_path):
    page = visit(page_of(write_sweep(tmp_path, ["torch_loader"], (1, 12, 16), [1])))
    for text, names in {"workers=1": ["0"], "ranks=1": ["2", "1", "0"], "workers=7": []}.items():
        page.fill("#filter", text)
        assert shown(page) == names and not page.is_visible("#hint")
    page.fill("#filter", "wrokers=1")
    assert re.match('No column is called "wrokers".*backend.workers', page.inner_text("#hint"))


def test_the_table_fits_a_wide_screen(visit, tmp_path):
    write_layouts(write_mixed(tmp_path) / "sweep" / "more")
    page = visit(page_of(tmp_path / "sweep"), 1920)
    assert page.evaluate("scroller.scrollWidth <= scroller.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth <= 1920")


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_no_focused_heading_hides_under_the_fixed_columns(visit, mixed, width):
    page = visit(mixed, width)
    page.locator("#runs th button").last.focus()
    for _ in range(page.locator("#runs th button:visible").count() - 1):
        page.keyboard.press("Shift+Tab")
        assert page.locator(":focus").evaluate_all(IS_ON_TOP), page.inner_text(":focus")


def test_on_a_phone_the_columns_that_scroll_have_the_whole_width(visit, mixed):
    best = row(visit(mixed, PHONE), "sweep/5")
    verdict, further = (best.locator("td").nth(n).bounding_box() for n in (3, 4))
    assert further["x"] < 20 and further["y"] >= verdict["y"] + verdict["height"] - 1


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
    for left in (0, 300, 10**5):
        page.locator("#scroller").evaluate("(node, left) => node.scrollLeft = left", left)
        assert essentials.evaluate_all(IS_ON_TOP), left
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
