"""One Chromium for all browser tests, and each kind of page built once."""

import shutil
from functools import cache

import pytest

from tests.support.pages import PAGES


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")
    assert path, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda kind: PAGES[kind](tmp_path_factory.mktemp("page")))


@pytest.fixture(params=[1280, 390])
def width(request):
    return request.param


@pytest.fixture
def visit(browser, folder_of):
    """Opens a kind of page, or a folder's. The test fails if a page logs an error or asks for anything."""
    pages, faults = [], []

    def opened(kind, width=1280, theme="light", draws=True):
        options = {"viewport": {"width": width, "height": 800}, "has_touch": width < 500, "color_scheme": theme}
        page = browser.new_page(java_script_enabled=draws, **options)
        pages.append(page)
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        folder = folder_of(kind) if kind in PAGES else kind
        page.goto((folder / "report.html").as_uri())
        if draws:
            page.wait_for_selector("body[data-drawn]")
        return page

    yield opened
    for page in pages:
        page.close()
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
