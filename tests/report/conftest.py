import os
import shutil

import pytest


@pytest.fixture(scope="session")
def program():
    """Finds a browser. A missing one skips the test, but fails it where REQUIRE_BROWSERS is set."""

    def find(*names):
        if not (path := next(filter(None, map(shutil.which, names)), None)):
            (pytest.fail if os.environ.get("REQUIRE_BROWSERS") else pytest.skip)(f"no {names[0]} on PATH")
        return path

    return find


@pytest.fixture(scope="module")
def browser(program):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = program("chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)
