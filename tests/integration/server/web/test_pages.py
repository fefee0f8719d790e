import json
import threading
from datetime import UTC, datetime

import pytest

from shadowloop.records.runs import Finding, TurnStep, TurnTrace
from shadowloop.server.alerts.alert import Alert, ChannelDelivery
from shadowloop.server.alerts.state import edit_alert_state
from shadowloop.server.analytics.cache import BackgroundRefresh
from shadowloop.server.analytics.links import link
from shadowloop.server.facts.outcomes import Outcome
from tests.support import otlp
from tests.support.chats import calls, result, says, transcript, usage, user
from tests.support.pages import MARKUP, fits_a_phone, launched, served, tab

TEXT_FILTERS = ("agent", "version", "rule", "tool", "model", "case", "conversation")


@pytest.fixture(scope="module")
def browser(chromium):
    with launched(chromium) as browser:
        yield browser


@pytest.fixture
def page(browser, workspace):
    with served(workspace.warehouse) as client, tab(browser, client) as page:
        yield page


def raise_alert(workspace, **fields):
    usual = {"rule": "trip_rate", "state": "firing", "severity": "critical", "summary": "Loops"}
    with edit_alert_state(workspace.store) as memory:
        memory.alerts += (Alert(**{**usual, "since": datetime.now(UTC), **fields}),)


def marked(field):
    return f"{field}{MARKUP}"


def shown_as_text(page, path, fields):
    page.goto(path)
    assert page.locator("img, script, style, [onerror], [href^=javascript]").count() == 0
    text = page.locator("main").text_content()
    assert [field for field in fields.split() if marked(field)[:40] not in text] == []
    assert fits_a_phone(page)


def test_an_empty_store_says_how_to_send_runs(page):
    for path in ("/", "/runs", "/report"):
        page.goto(path)
        assert "shadowloop demo" in page.locator("body").inner_text()
    page.goto("/alerts")
    assert page.locator("h1").inner_text() == "No alerts firing"


def test_the_report_leads_to_its_agents_other_pages(workspace, page):
    workspace.add_transcripts(transcript())
    page.goto("/report?agent=support")

    assert page.locator("nav [aria-current]").inner_text() == "Report"
    assert page.get_by_role("button", name="Sign out").count() == 0
    page.get_by_label("Pages").get_by_role("link", name="Runs").click()
    page.wait_for_url("**/runs?agent=support")


def test_a_candidate_has_its_verdict_beside_it(workspace, page, monkeypatch):
    monkeypatch.setattr(BackgroundRefresh, "wait_if_quick", lambda self, _: self.wait())
    look, refund = ("look", {}), ("refund", {})
    workspace.add_transcripts(
        *(transcript(look, case=n, trial=trial) for n in range(60) for trial in (0, 1)),
        *(transcript(refund, case=n, version="rash") for n in range(60)),
        transcript(look, case=0, version="untried"),
    )
    page.goto("/")

    for candidate, verdict in [("rash", "reject"), ("untried", "hold")]:
        assert page.locator(f"a[href$='candidate={candidate}'].badge").inner_text() == verdict


def test_a_slow_gate_does_not_hold_up_the_first_page(workspace, monkeypatch):
    workspace.add_transcripts(transcript(case=0), transcript(case=0, version="v2"))
    shown = threading.Event()
    monkeypatch.setattr("shadowloop.server.web.rollout_routes.catch_up", lambda _: shown.wait(200))
    with served(workspace.warehouse) as client:
        try:
            assert "candidate=v2" in client.get("/").text
        finally:
            shown.set()


def test_a_wrong_address_gets_a_page_that_says_so(page):
    for path, status, words in [
        ("/nowhere", 404, "nothing at /nowhere"),
        ("/docs", 404, "nothing at /docs"),
        ("/runs/abc", 404, 'no run "abc"'),
        ("/runs?min_steps=x", 400, '"min_steps"'),
    ]:
        response = page.goto(path)
        assert response.status == status
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert words in page.locator("main").inner_text()


def test_the_cause_is_two_clicks_from_an_alert_or_a_figure(workspace, page):
    workspace.add_transcripts(
        transcript(*[("look", {"for": "keys"})] * 9, case="loop"), transcript(case="fine")
    )
    raise_alert(workspace, agent="support", link="/runs?agent=support&flagged=trip")
    rule, step, detail = workspace.rows(
        "SELECT rule, step, detail FROM findings WHERE NOT (is_warning OR is_assertion) ORDER BY step, rule"
    )[0]

    for start, first in [
        ("/", ".cause"),
        ("/alerts", ".cause"),
        ("/", "[data-figure=tripped_runs] a"),
    ]:
        page.goto(start)
        page.locator(first).first.click()
        assert page.locator("h1").inner_text() == "1 run of support"
        page.locator(".findings").get_by_text(rule, exact=True).click()
        cause = page.locator(".step:target")
        assert cause.locator(".number").inner_text() == f"Step {step}"
        assert detail in cause.inner_text()
        assert 0 <= cause.bounding_box()["y"] < page.viewport_size["height"]


def test_the_form_searches_and_paging_keeps_the_filters(workspace, page):
    workspace.add_transcripts(*(transcript(case=n, success=n >= 60) for n in range(70)))
    page.goto("/runs")
    page.get_by_label("Success").select_option("false")
    with page.expect_navigation():
        page.get_by_role("button", name="Search").click()
    page.get_by_role("link", name="Next").click()
    page.wait_for_url("**page=2")

    assert page.locator("tbody tr").count() == 10
    assert page.get_by_label("Success").input_value() == "false"
    page.get_by_title("Remove this filter").click()
    page.wait_for_url("**/runs")
    assert page.locator("h1").inner_text() == "70 runs"


def test_markup_in_every_field_stays_text(workspace, page):
    agent = otlp.agent(marked("agent"), marked("version"), marked("chat"))
    labels = {"shadowloop.labels": json.dumps({marked("label"): marked("value")})}
    prompt = [otlp.text("system", marked("system")), otlp.text("user", marked("user"))]
    reply = otlp.asks(marked("tool"), {"a": marked("argument")})
    reply["parts"] += [
        {"type": "text", "content": marked("reply")},
        {"type": "reasoning", "content": marked("reasoning")},
    ]
    called = otlp.tool(marked("tool"), {"a": MARKUP}, marked("result"), "call_1")
    workspace.add_spans(
        otlp.span(1, None, 0, 5, {**agent, **labels}),
        otlp.span(2, 1, 0, 1, otlp.chat(prompt, reply, model=marked("model"))),
        otlp.span(3, 1, 1, 2, called),
        otlp.span(4, 1, 3, 4, otlp.agent(marked("sub"))),
    )
    run_id = workspace.value("SELECT run_id FROM runs WHERE steps = 1")
    evidence = json.dumps({marked("key"): marked("evidence")})
    found = Finding(1, marked("rule"), marked("detail"), True, evidence, marked("judge"))
    step_id, times = f"{2:016x}", {"started_ns": otlp.START_NS, "ended_ns": otlp.START_NS + 1}
    outcome = Outcome(
        run_id=run_id,
        step_id=step_id,
        candidate=marked("candidate"),
        definition="d",
        worker="w",
        result="failed",
        reason=marked("error"),
        play=TurnTrace(
            (step_id,), (TurnStep("m", **times, finish_reason=marked("finish")),), (), (found,)
        ),
        **times,
    )
    workspace.commit([outcome.as_fact(otlp.TRACE, marked("chat"))])
    shadow_id = workspace.value("SELECT run_id FROM runs WHERE source = 'shadow'")
    raise_alert(
        workspace,
        **{name: marked(name) for name in ("rule", "agent", "summary", "severity")},
        labels={marked("label"): marked("value")},
        deliveries={marked("channel"): ChannelDelivery(error=marked("error"))},
        link="javascript:alert(1)",
    )

    shown_as_text(page, "/", "agent version sub candidate rule summary")
    shown_as_text(page, "/alerts", "rule agent summary severity label value channel error")
    shown_as_text(page, "/runs", "agent sub rule detail")
    fields = "agent version chat label value system user reply reasoning tool result model sub"
    shown_as_text(page, f"/runs/{run_id}", f"{fields} candidate")
    assert json.loads(page.locator(".value pre").first.inner_text()) == {"a": marked("argument")}
    shown_as_text(page, f"/runs/{shadow_id}", "rule detail key evidence judge error finish")
    assert "model-labelled" in page.locator(".step .finding").first.inner_text()
    asked = {name: marked(name) for name in TEXT_FILTERS}
    shown_as_text(page, link("/runs", **asked, label=marked("label")), "")
    shown_as_text(page, link("/runs", **asked, label=f"{marked('label')}=1"), " ".join(asked))
    assert page.locator("input[name=tool]").input_value() == marked("tool")
    for path in ("/", "/alerts"):
        shown_as_text(page, link(path, agent=marked("other")), "other")
    shown_as_text(page, link("/", since=marked("since")), "since")


def test_bars_are_as_long_as_their_steps(workspace, page):
    workspace.add_spans(
        otlp.span(1, None, 0, 5, otlp.agent()),
        otlp.span(2, 1, 0, 4, otlp.chat(tokens=(100, 1))),
        otlp.span(3, 1, 4, 5, otlp.chat(tokens=(200, 1))),
    )
    page.goto(f"/runs/{workspace.value('SELECT run_id FROM runs')}")
    long, short = (
        bar.bounding_box()["width"] for bar in page.locator(".duration-bar .model").all()
    )
    assert long == pytest.approx(4 * short, abs=1)
    assert "From 100 to a peak of 200" in page.locator("figcaption").inner_text()


def test_a_run_of_500_steps_with_huge_values_makes_a_modest_page(workspace, page):
    messages = [user("long " * 200_000)]
    for step in range(1, 500):
        text = "huge " * 1_000_000 if step == 7 else f"page {step} " * 300
        messages += [calls(("read", {"page": step}), usage=usage(step * 100)), result(text)]
    workspace.add_transcripts(transcript(messages=[*messages, says("done")]))

    response = page.goto(f"/runs/{workspace.value('SELECT run_id FROM runs')}")

    assert page.locator(".step").count() == 500
    assert page.locator("#step-500 .reply").inner_text() == "done"
    assert len(page.locator("polyline").get_attribute("points").split()) > 500
    assert len(response.body()) < 1_200_000
    assert fits_a_phone(page)
    page.locator("#step-8 summary").click()
    page.locator("#step-8 .cut").click()
    page.wait_for_url("**count=1")
    assert page.locator(".value pre").last.text_content() == "page 8 " * 300
