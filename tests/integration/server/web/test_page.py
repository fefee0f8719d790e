import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from shadowloop.records.runs import OperatorAction
from shadowloop.server.facts.decisions import OperatorDecision
from shadowloop.server.report.query import build_report
from shadowloop.server.web.charts import ticks
from shadowloop.server.web.pages import render_report
from tests.support.chats import transcript
from tests.support.pages import MARKUP, QUIET


@pytest.fixture
def open_report(chromium, workspace):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page, loaded = browser.new_page(), []
        page.on("request", lambda request: loaded.append(request.url))

        def open_report():
            path = workspace.folder / "report.html"
            path.write_text(render_report(build_report(workspace.warehouse)), encoding="utf-8")
            page.goto(path.as_uri())
            assert loaded == [path.as_uri()]
            return page

        yield open_report
        browser.close()


def test_the_page_draws_its_figures_and_fits_a_phone(workspace, open_report):
    workspace.add_transcripts(
        *(transcript(("refund", {"n": 0}), case=n) for n in range(4)),
        *(transcript(("refund", {"n": n}), case=n, version="v2") for n in range(4)),
    )
    page = open_report()

    assert (
        page.locator(".answer a").inner_text().startswith("v2 differs from v1 on 75.0% of 4 trials")
    )
    track, dot = (page.locator(name).bounding_box() for name in (".interval", ".interval .dot"))
    assert (dot["x"] + dot["width"] / 2 - track["x"]) / track["width"] == pytest.approx(
        0.75, abs=0.01
    )
    track, bar = (page.locator(name).first.bounding_box() for name in (".track", ".track .bar"))
    assert (bar["x"], bar["width"]) == pytest.approx((track["x"], 0.75 * track["width"]), abs=1)
    assert page.locator("svg > polyline").count() == 4
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_markup_in_every_field_stays_text(workspace, open_report):
    names = {"agent": MARKUP, "case": MARKUP}
    looping = [(MARKUP, {MARKUP: MARKUP})] * 6
    workspace.add_transcripts(
        transcript(*looping, version=MARKUP, **names), transcript(version=MARKUP + "2", **names)
    )
    workspace.commit(
        [OperatorDecision(MARKUP, MARKUP, (OperatorAction(MARKUP + "3", None),)).as_fact()]
    )
    page = open_report()

    assert page.locator("img, script").count() == 0
    assert page.locator("h2").inner_text().startswith(MARKUP)
    assert MARKUP in page.locator(".confusion").inner_text()
    assert MARKUP in page.locator(".patterns").first.inner_text()
    assert page.locator("pre").first.inner_text().startswith(MARKUP)


def test_an_empty_store_says_what_to_do(open_report):
    assert "shadowloop demo" in open_report().locator("body").inner_text()


@given(st.integers(0, 10**13))
def test_an_axis_reaches_its_largest_value_in_few_even_steps(largest):
    marks = ticks(largest)
    assert 2 <= len(marks) <= 7
    assert marks[-2] <= largest <= marks[-1]
    assert marks == [marks[1] * index for index in range(len(marks))]
