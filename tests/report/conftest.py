"""One Chromium for all browser tests, and each kind of page built once."""

import shutil
from functools import cache

import pytest

from tests.support.pages import PAGES

TIMEOUT_MS = 120_000
QUICK_FLAGS = ["--disable-gpu", "--disable-software-rasterizer", "--disable-smooth-scrolling"]


@pytest.fixture(scope="session")
def faults():
    """The errors that pages have logged, and whatever they have asked for."""
    return []


@pytest.fixture(scope="session")
def tab_for(faults):
    """A tab costs more to open than a page does, so there is one of each kind."""
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")
    assert path, "install Chromium"

    @cache
    def tab(has_touch, has_script):
        page = browser.new_page(has_touch=has_touch, java_script_enabled=has_script)
        page.set_default_timeout(TIMEOUT_MS)
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUICK_FLAGS)
        yield tab


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda kind: PAGES[kind](tmp_path_factory.mktemp("page")))


@pytest.fixture(params=[1280, 390])
def width(request):
    return request.param


@pytest.fixture
def visit(tab_for, folder_of, faults):
    """Opens a kind of page, or a folder's. The test fails if a page logs an error or asks for anything."""
    scripted = []
    faults.clear()

    def opened(kind, width=1280, theme="light", draws=True):
        page = tab_for(draws and width < 500, draws)
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=theme)
        folder = folder_of(kind) if kind in PAGES else kind
        page.goto((folder / "report.html").as_uri())
        if draws:
            scripted.append(page)
            page.wait_for_selector("body[data-drawn]")
        return page

    yield opened
    for page in scripted:
        page.evaluate("localStorage.clear()")
    for page in scripted:
        page.goto("about:blank")
    assert faults == []


@pytest.fixture
def read(visit):
    """Opens a page without its charts, which is much quicker, and yields it wide and then narrow."""

    def at_each_width(kind):
        page = visit(kind, draws=False)
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            yield page

    return at_each_width
