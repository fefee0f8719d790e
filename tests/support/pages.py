"""The pages on a real port, and Chromium to read them with."""

from contextlib import contextmanager

import httpx

from shadowloop.server.app.background import listen, serve_http
from shadowloop.server.storage.fact_writer import Committer, FactWriter
from shadowloop.server.web.app import pages_app

MARKUP = '"><img src=x onerror=alert(1)></style><script>alert(1)</script>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def served(warehouse):
    """A client of the pages alone: nothing else in `serve` changes the store meanwhile."""
    with (
        listen(0) as listener,
        FactWriter(warehouse.store) as writer,
        Committer(writer) as committer,
        serve_http(pages_app(warehouse, committer), listener) as url,
        httpx.Client(base_url=url, timeout=120) as client,
    ):
        yield client


@contextmanager
def launched(chromium):
    from playwright.sync_api import sync_playwright  # The default tier uses only `served`.

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        browser.close()


@contextmanager
def tab(browser, client):
    """Fails on leaving if a page asked another origin, broke its policy or lacked a file."""
    origin = str(client.base_url).rstrip("/")
    page, faults = browser.new_page(base_url=origin), []
    page.set_default_timeout(120_000)
    page.on("request", lambda sent: sent.url.startswith(f"{origin}/") or faults.append(sent.url))
    page.on("response", lambda got: "/static/" in got.url and not got.ok and faults.append(got.url))
    page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    yield page
    page.close()
    assert faults == []


def fits_a_phone(page):
    page.set_viewport_size({"width": 380, "height": 800})
    return page.evaluate("document.documentElement.scrollWidth") <= 380
