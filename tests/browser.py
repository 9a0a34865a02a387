"""Opens pages from files in a headless Chromium that has no network."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

DESKTOP, PHONE = 1200, 360


@contextlib.contextmanager
def opened(path, width=DESKTOP):
    """Yields the page. Afterwards it fails if the console had an error, or anything but a file was asked for."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The `chromium` browser is not installed.")
    faults = []

    def note_message(message):
        if message.type == "error":
            faults.append(message.text)

    def note_request(request):
        if not request.url.startswith(("file:", "data:", "blob:")):
            faults.append(f"asked for {request.url}")

    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.on("console", note_message)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", note_request)
        page.goto(path.as_uri())
        yield page
        browser.close()
    assert not faults, faults
