"""How the HTML pages behave in Chromium, wide and narrow: drawing, zooming, themes, the keyboard and touch."""

import re

import pytest
from pytest import approx

from tests.support.pages import LINK, MANY_PROFILES
from tests.support.paths import ROOT
from tests.support.tenant_mixes import CHAT_RULE

pytestmark = pytest.mark.browser
AXE = ROOT / ".servers/axe/node_modules/axe-core/axe.min.js"
POINTS_IN_VIEW = """chart => {
    const plot = chart.querySelector(".nsewdrag").getBoundingClientRect();
    const boxes = [...chart.querySelectorAll(".xy .point")].map(each => each.getBoundingClientRect());
    return boxes.filter(box => box.width && plot.left <= box.right && box.left <= plot.right).length }"""


def serious_faults(page):
    page.evaluate(AXE.read_text())
    found = page.evaluate("axe.run({resultTypes: ['violations']}).then(results => results.violations)")
    return [each["id"] for each in found if each["impact"] in ("serious", "critical")]


def change_theme(page):
    page.locator("#theme").press("Enter")
    page.wait_for_selector("body[data-drawn]")


def x_range(figure):
    return figure.locator(".chart").evaluate("chart => chart._fullLayout.xaxis.range")


def luminance(colour):
    """As WCAG defines it."""
    shares = [int(each) / 255 for each in re.findall(r"\d+", colour)[:3]]
    red, green, blue = (each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in shares)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_the_page_draws_offline_keeps_text_as_text_and_obeys_the_keyboard(visit, width):
    page = visit("comparison", width)
    assert page.locator(".chart").count() == page.locator(".chart:has(.scatterlayer .point)").count() == 9
    assert page.locator("img, a:not([href^='#'])").count() == 0
    assert "<img src=x" in page.locator("#answer").inner_text()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.evaluate("location.hash") == "#evidence"

    own = page.locator("details.slow .self").first
    assert not own.is_visible()
    page.locator("details.slow summary").first.click()
    assert own.is_visible()
    assert page.locator("details.slow[open] .track i").count() > 10
    assert page.evaluate("document.documentElement.scrollWidth") == width

    chart = page.locator("#p1-percentiles .chart").first
    chart.evaluate("chart => Plotly.Fx.hover(chart, [{curveNumber: 0, pointNumber: 0}])")
    assert LINK in chart.locator(".hoverlayer").text_content()
    lines = chart.locator(".scatterlayer .trace")
    before = lines.count()
    page.locator("[data-target]").first.press("Space")
    shown = lines.count()
    assert 0 < shown < before
    change_theme(page)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 25, 31)"
    assert lines.count() == shown


@pytest.mark.parametrize("kind", ["all failed", "no requests", "one request"])
def test_a_page_with_next_to_no_data_opens_and_says_how_to_get_what_it_lacks(visit, kind):
    page = visit(kind)
    assert "batch log" in page.locator("#p1-why .missing").inner_text()
    assert page.locator("#p1-rate .chart").count() == 0


@pytest.mark.parametrize("kind", ["failed gate", "tune", "capacity", "soak", "comparison", "curves", "trend"])
def test_no_page_has_a_serious_fault_of_accessibility(visit, kind):
    page = visit(kind)
    assert (serious_faults(page), page.evaluate("document.documentElement.scrollWidth")) == ([], 1280)
    page.set_viewport_size({"width": 390, "height": 800})
    change_theme(page)
    assert (serious_faults(page), page.evaluate("document.documentElement.scrollWidth")) == ([], 390)


def test_the_keyboard_shows_one_tenant_with_its_own_limit(visit):
    page = visit("tenants", 390, "dark")
    assert page.locator("#p1-t2-why").is_hidden()
    page.get_by_role("button", name="chat", exact=True).press("Enter")
    page.wait_for_selector("#p1-t2-time .scatterlayer .trace")
    page.wait_for_selector("body[data-drawn]")
    assert (page.locator("#p1-why").is_hidden(), page.locator("#p1-t2-why").is_visible()) == (True, True)
    assert CHAT_RULE in page.locator("#p1-t2-percentiles .textpoint").all_text_contents()
    assert all("chat" in each for each in page.locator("#p1-t2-slowest summary").all_text_contents())
    assert serious_faults(page) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_first_screen_has_the_decision_and_nothing_covers_a_figure_or_traps_a_touch(visit, width):
    page = visit("failed gate", width)
    assert page.locator("h1").inner_text().startswith("FAIL: latency.p50 changed by +")
    assert all(page.locator(each).first.bounding_box()["y"] < 800 for each in ("h1", "#next", ".copy"))
    page.locator(".copy").first.click()
    assert page.evaluate("getSelection().toString()").startswith("bench compare")

    table = page.locator(".scroll").first
    table.scroll_into_view_if_needed()
    is_in_sight = """cell => { const box = cell.getBoundingClientRect();
        return [box.left + 1, box.right - 1].every(x => cell.contains(document.elementFromPoint(x, box.top + 3))) }"""
    assert all(cell.evaluate(is_in_sight) for cell in table.locator("td").all())
    assert page.evaluate(
        "[...document.querySelectorAll('th, td')].every(each => getComputedStyle(each).position == 'static')"
    )
    if width < 500:
        chart = page.locator("#p1-percentiles .chart").first
        chart.scroll_into_view_if_needed()
        box, before, touch = chart.bounding_box(), page.evaluate("scrollY"), page.context.new_cdp_session(page)
        for kind, up in [("touchStart", 0), *(("touchMove", each) for each in range(20, 140, 20))]:
            point = {"x": box["x"] + 200, "y": box["y"] + 200 - up}
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        page.wait_for_function(f"scrollY > {before} + 50")


def test_zooming_stays_on_the_data_keeps_the_height_and_the_ticks_and_can_be_undone(visit, width):
    """The capacity's chart starts at 0, and its data is all near the right edge."""
    page = visit("capacity", width)
    for section in ("rate", "time", "percentiles"):
        figure = page.locator(f"#p1-{section} figure").first
        chart = figure.locator(".chart")
        low, high = x_range(figure)
        height = chart.evaluate("chart => chart._fullLayout.height")
        assert figure.get_by_label("Zoom out").is_disabled()
        for _ in range(4):
            figure.get_by_label("Zoom in").press("Enter")
        start, end = x_range(figure)
        assert (chart.evaluate("chart => chart._fullLayout.height"), end - start) == (height, approx((high - low) / 16))
        assert len(set(figure.locator(".xtick").all_text_contents())) >= 2
        if section == "rate":
            for _ in range(6):
                assert chart.evaluate(POINTS_IN_VIEW) > 0
                figure.get_by_label("Move left").press("Enter")
        figure.get_by_label("Zoom out").press("Enter")
        start, end = x_range(figure)
        assert end - start == approx((high - low) / 8)
        for name in ["Zoom out"] * 3 if section == "rate" else ["Reset the zoom"]:
            figure.get_by_label(name).press("Enter")
        assert x_range(figure) == approx([low, high])


def test_the_theme_is_remembered_by_the_next_page_and_tooltips_are_legible_in_both(visit, folder_of, width):
    page = visit("curves", width)
    for is_dark in (False, True):
        chart = page.locator("#costs .chart")
        chart.evaluate("chart => Plotly.Fx.hover(chart, [{curveNumber: 1, pointNumber: 0}])")
        assert chart.locator(".hovertext text").all_text_contents() == ["bbatch of 1: 20.0 ms"]
        colours = [chart.locator(f".hovertext {tag}").evaluate("each => each.style.fill") for tag in ("path", "text")]
        behind, ink = map(luminance, colours)
        assert (max(behind, ink) + 0.05) / (min(behind, ink) + 0.05) > 7
        assert (behind < ink) == is_dark
        if not is_dark:
            change_theme(page)
    page.goto((folder_of("no requests") / "report.html").as_uri())
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 25, 31)"
    assert page.locator("#theme").get_attribute("aria-pressed") == "true"


def test_a_trend_zooms_without_stray_bars_and_its_points_open_their_runs(visit, width):
    page = visit("trend", width)
    figure = page.locator("figure").first
    for _ in range(2):
        figure.get_by_label("Zoom in").click()
    low, high = x_range(figure)
    assert 4 < low < 5 and 6 < high < 7
    assert [each[:10] for each in figure.locator(".xtick").all_text_contents()] == ["2026-03-05", "2026-03-06"]
    is_clipped = "bars => bars.map(bar => Boolean(bar.closest('[clip-path]')))"
    assert set(figure.locator(".errorbar").evaluate_all(is_clipped)) == {True}
    assert figure.locator(".xy .point:not([display=none])").evaluate_all(is_clipped).count(False) == 0

    figure.scroll_into_view_if_needed()
    box = figure.locator(".xy .point").nth(5).bounding_box()
    click = page.touchscreen.tap if width < 500 else page.mouse.click
    click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_url("**/night-6/report.html")


def test_tuning_shows_its_frontier_and_limit_and_its_configs_can_be_copied_by_keyboard(visit, width):
    page = visit("tune", width)
    texts = page.locator("#settings-tried .textpoint").all_text_contents()
    assert "chosen" in texts and any(each.startswith("latency.") for each in texts)
    traces = page.locator("#settings-tried .chart").evaluate("chart => chart.data")
    assert len(next(each for each in traces if each["name"] == "frontier")["x"]) >= 2
    assert "to spare, " in page.locator("#answer").inner_text()
    page.locator("#tuning .scroll").last.focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    copied = page.evaluate("getSelection().toString()")
    assert copied == "max_batch_size: 2\ndynamic_batching {\n  max_queue_delay_microseconds: 0\n}"
    assert page.locator(".configs .copy").count() == page.locator(".configs pre").count() == 3


def test_many_profiles_leave_the_decision_on_the_first_screen(read):
    for page in read("many profiles"):
        page.goto(page.url.partition("#")[0])
        assert page.locator("h1").bounding_box()["y"] < 200
        page.get_by_text("12 profiles").click()
        page.locator("nav").get_by_text(MANY_PROFILES[-1]).click()
        assert page.url.endswith("#p12")
