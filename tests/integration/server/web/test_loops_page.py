import pytest

from shadowloop.server.report.query import build_report
from shadowloop.server.web.pages import render_report
from tests.support.chats import transcript
from tests.support.pages import MARKUP, fits_a_phone, launched, served, tab
from tests.support.workspace import Workspace

SETTINGS = """
[agents."*"]
error_pattern = "^ok"
failure_cost_usd = 2

[[agents."*".assertions.order]]
first = "look"
then = "*img*"
"""


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    """In `support`, 3 of 4 tasks of two steps succeed, and 1 of 4 of five."""
    workspace = Workspace(tmp_path_factory.mktemp("loops"))
    workspace.configure(SETTINGS)
    long = [("get", {"n": n}) for n in range(4)]
    marked = {"agent": MARKUP, "version": MARKUP, "model": MARKUP, "labels": {MARKUP: MARKUP}}
    workspace.add_transcripts(
        *(transcript(long[0], case=n, success=n > 0) for n in range(4)),
        *(transcript(*long, case=10 + n, success=n == 0) for n in range(4)),
        *(transcript((MARKUP, {}), case=n, success=n > 0, **marked) for n in range(2)),
    )
    return workspace


@pytest.fixture(scope="module")
def client(stocked):
    with served(stocked.warehouse) as client:
        yield client


@pytest.fixture(scope="module")
def browser(chromium):
    with launched(chromium) as browser:
        yield browser


def test_a_dot_stands_at_its_rate_and_leads_to_its_runs(browser, client):
    with tab(browser, client) as page:
        page.goto("/loops")
        assert page.locator("h1").inner_text() == "Loops of support"
        assert "4 failures cost at least $8.00" in page.locator(".answer-line").inner_text()
        chart = page.locator(".bands").first
        zero, *_, whole = (line.bounding_box()["y"] for line in chart.locator("line").all())
        boxes = [dot.bounding_box() for dot in chart.locator("circle").all()]
        rates = [(zero - box["y"] - box["height"] / 2) / (zero - whole) for box in boxes]
        assert rates == pytest.approx([0.75, 0.25], abs=0.01)

        behind = chart.locator("a.point").last.get_attribute("href")
        runs = client.get(f"/api/v1{behind}").json()["runs"]
        assert [run["run"]["steps"] for run in runs] == [5] * 4
        links = page.eval_on_selector_all(
            "main a[href]", "all => all.map(a => a.getAttribute('href'))"
        )
        assert {client.get(address).status_code for address in set(links)} == {200}
        assert fits_a_phone(page)


def test_markup_in_every_field_stays_text(browser, client):
    with tab(browser, client) as page:
        page.goto("/loops")
        for name, value in (("agent", MARKUP), ("by", "model"), ("by", f"label:{MARKUP}")):
            page.select_option(f"[name={name}]", value)
            with page.expect_navigation():
                page.click("text=Show")
            assert page.locator("img, script").count() == 0
            assert page.locator("h1").inner_text() == f"Loops of {MARKUP}"
            assert page.locator(".legend").first.inner_text().strip() == MARKUP
            assert page.locator("td a", has_text=MARKUP).count() == 1  # the tool
        assert fits_a_phone(page)


def test_the_report_holds_the_charts_and_the_assertions_but_no_links(browser, stocked):
    page = browser.new_page()
    page.set_content(render_report(build_report(stocked.warehouse, MARKUP)))
    assert page.locator("img, script, a[href^='/']").count() == 0
    assert page.locator(".bands").count() == 3
    cells = page.locator(".assertions tr", has_text="order").locator("td").all_inner_texts()
    assert cells[:5] == [MARKUP, "order", "2", "100.0%", "1 of 2"]
    assert MARKUP in cells[5]


def test_the_json_is_the_reports_and_is_described(client, stocked):
    [in_report] = stocked.report(agent="support")["agents"]
    assert client.get("/api/v1/loops?agent=support").json() == [in_report["loops"]]
    schemas = client.get("/api/openapi.json").json()["components"]["schemas"]
    assert "per_step" in schemas["Reliability"]["properties"]
    refused = client.get("/api/v1/loops?by=tenant")
    assert (refused.status_code, "label:NAME" in refused.text) == (400, True)


def test_an_empty_store_and_an_empty_period_say_so(workspace, client):
    with served(workspace.warehouse) as empty:
        assert "shadowloop demo" in empty.get("/loops").text
        assert empty.get("/api/v1/loops").json() == []
    assert "No live runs in this period" in client.get("/loops?since=2999-01-01").text
