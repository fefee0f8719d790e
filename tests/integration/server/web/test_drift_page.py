from urllib.parse import parse_qs, urlsplit

import httpx
from playwright.sync_api import sync_playwright

from tests.integration.server.web.test_page import MARKUP, QUIET
from tests.support.drifting import calling
from tests.support.processes import Serve


def test_the_page_names_what_moved_keeps_markup_as_text_and_compares_versions(chromium, workspace):
    with (
        Serve(workspace.store.root, "--config", workspace.config_file) as serve,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.goto(f"{serve.url}/drift")
        assert "No live runs yet" in page.inner_text("main")

        workspace.add_transcripts(
            *calling("search", 60, agent=MARKUP),
            *calling(MARKUP, 40, MARKUP, agent=MARKUP, labels={MARKUP: MARKUP}),
        )
        page.reload()
        page.click("h2 a")
        said = page.inner_text(".verdict")
        assert f"conversations that call {MARKUP} rose from 0.0% to 100.0%" in said
        assert f'labelled {MARKUP} = "{MARKUP}" rose' in said
        assert page.locator("img, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 390

        page.select_option("[name=version]", "v1")
        page.select_option("[name=baseline]", MARKUP)
        with page.expect_navigation():
            page.click("form button")
        assert "call search rose from 0.0% to 100.0%" in page.inner_text(".verdict")
        assert page.locator("img, script").count() == 0
        recent = page.locator("tr.moved", has_text="search").locator("a").last
        address = urlsplit(recent.get_attribute("href"))
        expected = {"agent": [MARKUP], "source": ["live"], "version": ["v1"], "tool": ["search"]}
        assert (address.path, parse_qs(address.query)) == ("/runs", expected)
        browser.close()

        [drift] = httpx.get(f"{serve.url}/api/v1/drift", params={"agent": MARKUP}).json()
        assert drift["status"] == "drifted"
        tools = [shift for shift in drift["shifts"] if shift["metric"] == "tools"]
        assert {shift["subject"] for shift in tools if shift["drifted"]} == {MARKUP, "search"}
        described = httpx.get(f"{serve.url}/api/openapi.json").json()["components"]["schemas"]
        assert described["Drift"]["properties"].keys() == drift.keys()
