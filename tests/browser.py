import shutil

import pytest


def open_page(path, width=1200, screenshot=None):
    """Open ``path`` in Chromium and return its visible text. Fail on errors, requests or horizontal overflow."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("no Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    events = []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": width, "height": 900})
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda payload: events.append(str(payload)))
        page.on("request", lambda request: events.append(request.url))
        page.goto(path.resolve().as_uri())
        assert events == [path.resolve().as_uri()]
        assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width and not page.query_selector("script")
        if screenshot:
            page.screenshot(path=screenshot, full_page=True)
        return page.inner_text("body")
