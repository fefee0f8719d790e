import time
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.alert_noise import Shape, false_alarms, runs_until_noticed
from shadowloop.records import attributes
from shadowloop.records.base import derive_id
from shadowloop.server.alerts.rules import quality
from shadowloop.server.alerts.rules.groups import rule_groups
from shadowloop.server.alerts.rules.traffic import LabelledRuns, LiveRun, LiveTraffic
from shadowloop.server.alerts.service import evaluate
from shadowloop.server.alerts.state import read_alerts
from shadowloop.server.config.alerts import AlertRules
from shadowloop.server.pipeline.run_marks import error_kind
from tests.support import otlp, shadowed
from tests.support.chats import transcript
from tests.support.pages import served

RULES = AlertRules()
OK = {"marks": ["replied", "called:refund"], "reply_length": 200}
CRASH = {"marks": ["failed:run", "raised:KeyError:run"]}


def traffic(*stretches):
    """Each stretch is a count and the fields of its runs, the oldest first."""
    fields = [{"version": "v1", **run} for count, run in stretches for _ in range(count)]
    runs = [
        LiveRun(str(n), str(n), n, n, position=len(fields) - n, **run)
        for n, run in enumerate(fields)
    ][::-1]
    labelled = [run for run in runs if run.success is not None]
    failures = sum(not run.success for run in labelled)
    totals = LabelledRuns(labelled, len(labelled), failures, len(runs))
    return LiveTraffic("shop", runs, labelled=totals)


def said(rule, *stretches):
    signals = getattr(quality, rule)(traffic(*stretches), getattr(RULES, rule), 2000)
    return [signal.summary for signal in signals]


@pytest.mark.parametrize(
    ("rule", "fault", "summary"),
    [
        (
            "success_rate",
            {"success": False},
            "success fell from 100% to 0% for shop v2: 300 of 300 recent conversations failed; most stopped calling refund",
        ),
        (
            "error_rate",
            CRASH,
            "shop v2 ended in an error in 300 of 300 recent conversations, up from 0.0%; they had KeyError in the run",
        ),
        (
            "empty_replies",
            {"marks": ["replied", "empty", "called:refund"]},
            "shop v2 gave an empty reply in 300 of 300 recent conversations, up from 0.0%",
        ),
        (
            "reply_length",
            {"reply_length": 20},
            "shop v2 gave far shorter replies in 300 of 300 recent conversations: about 20 characters, and the usual is 200",
        ),
        (
            "call_errors",
            {"marks": ["called:refund", "failed:tool:refund", "raised:OSError:tool:refund"]},
            "shop v2 had a failed call of refund in 300 of 300 recent conversations, up from 0.0%; the error is OSError",
        ),
    ],
)
def test_a_fault_is_named_with_its_version_until_a_rollback(rule, fault, summary):
    good, bad = (100, {**OK, "success": True}), (300, {**fault, "version": "v2"})
    assert said(rule, good, bad) == [summary]
    assert said(rule, good, bad, good) == []


def test_a_new_agent_is_judged_without_a_past():
    assert said("error_rate", (3, CRASH)) == []
    assert said("error_rate", (18, CRASH))
    assert said("refusals", (60, {"marks": ["replied", "refusal"]}))
    assert said("success_rate", (60, {"success": False}))[0].startswith("success is at 0%")
    assert said("empty_replies", (60, {"marks": ["replied", "empty", "called:send"]})) == []


def test_a_small_canary_is_judged_by_itself():
    mixed = [(1, {**CRASH, "version": "v2"}), (99, OK)] * 5
    assert said("error_rate", (400, OK), *mixed)[0].startswith(
        "shop v2 ended in an error in 5 of 5"
    )


def test_complaints_that_come_sooner_than_praise_are_no_fall():
    settled = [(9, {"success": True}), (1, {"success": False})] * 50
    assert said("success_rate", *settled, *[(9, {}), (1, {"success": False})] * 40) == []
    assert said("success_rate", *[(9, {}), (1, {"success": False})] * 90) == []
    assert said("success_rate", *settled, *[(4, {}), (6, {"success": False})] * 40)


@pytest.mark.parametrize("corrected", [0, 1])
def test_complaints_that_multiply_are_counted_among_all_conversations(corrected):
    usual = [(corrected, {"success": True}), *[(1, {"success": False}), (49, {})] * 8]
    bad = [(2, {"version": "v2"}), (1, {"success": False, "version": "v2"})] * 30
    summary = "shop v2 was labelled a failure in 30 of 88 recent conversations, up from 2.0%"
    assert said("success_rate", *usual) == []
    assert said("success_rate", *usual, *bad) == [summary]
    assert said("success_rate", *usual, *bad, (200, {"version": "v2"})) == [summary]
    assert said("success_rate", *usual, *bad, (200, {})) == []


def test_an_error_is_new_only_if_the_earlier_version_would_have_shown_it():
    timeout = {"marks": ["raised:TimeoutError:tool:refund", "raised:TimeoutError:run"]}
    new = [(19, {"version": "v2"}), (1, {**timeout, "version": "v2"})] * 6
    assert said("new_error", (800, OK), *new) == [
        "shop v2 has a new kind of error in 6 of 120 recent conversations: TimeoutError in refund, which no earlier version had in the past week"
    ]
    assert said("new_error", (30, OK), *new) == []
    assert said("new_error", (1, timeout), (800, OK), *new) == []


@settings(max_examples=15)
@given(st.integers(1, 20), st.integers(1, 45))
def test_an_even_rate_up_to_a_half_never_fires(good, rounds):
    assert said("error_rate", *[(good, OK), (1, CRASH)] * rounds) == []


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("KeyError: 'alice'", "KeyError"),
        ("shop.PaymentDeclined: card of Alice", "PaymentDeclined"),
        (
            "Traceback (most recent call last):\n  File x\nhttpx.HTTPStatusError: 500",
            "HTTPStatusError",
        ),
        ("Alice: not found", ""),
        (None, ""),
    ],
)
def test_the_kind_of_an_error_is_its_class_and_none_of_its_text(text, kind):
    assert error_kind(text) == kind


def test_all_rules_together_are_quiet_on_steady_traffic_and_quick_on_a_fault():
    assert false_alarms(Shape(10, 0.1, turns=2), 40, seed=1, drift_days=4).keys() <= {"first"}
    assert runs_until_noticed(Shape(50, 0.03), {"failures": 1}, seed=1, limit=30) <= 12


def test_a_few_complaints_leave_the_first_page_well(workspace):
    labels = [False] * 2 + [None] * 18
    workspace.add_transcripts(*(transcript(case=n, success=s) for n, s in enumerate(labels)))
    with served(workspace.warehouse) as client:
        page = client.get("/?since=all").text
    assert "answer good" in page
    assert "Labelled a failure" in page


def test_one_cause_in_a_store_sends_one_alert_and_drift_leads_with_the_harm(workspace):
    workspace.configure('[alerts.channels.hook]\nkind = "webhook"\nurl = "http://127.0.0.1:1"')
    spans, start_s = [], int(time.time() - shadowed.START_S) - 200
    for n in range(120):
        is_bad, at_s, trace = n >= 60, start_s + n, derive_id(str(n)).ljust(32, "0")
        root = {**otlp.agent(version=f"v{1 + is_bad}"), attributes.SUCCESS: not is_bad}
        root = otlp.span(1, None, at_s, at_s + (0.1 if is_bad else 0.9), root, trace=trace)
        reply = otlp.text("assistant", "Sorry, I can't help with that." if is_bad else "Done.")
        chat = otlp.chat([otlp.text("user", "refund")], reply)
        spans += [root, otlp.span(2, 1, at_s, at_s + 0.05, chat, trace=trace)]
        if not is_bad:
            spans.append(otlp.span(3, 1, at_s, at_s + 0.01, otlp.tool("refund"), trace=trace))
    workspace.add_spans(*spans, service="support")

    for group in rule_groups(workspace.warehouse):
        evaluate(workspace.warehouse, group, datetime.now(UTC))

    alerts = {alert.rule: alert for alert in read_alerts(workspace.store) if alert.rule != "canary"}
    assert {rule: alert.delivery_status("hook") for rule, alert in alerts.items()} == {
        "success_rate": "owed",
        "refusals": "covered",
        "drift": "covered",
    }
    assert alerts["success_rate"].summary == (
        "success fell from 100% to 0% for support v2: 60 of 60 recent conversations failed; "
        "60 got a refusal; most stopped calling refund"
    )
    assert alerts["drift"].summary == (
        "support v2 has drifted: The share of conversations that succeed fell from 100.0% to 0.0%; "
        "The share of conversations with a refusal rose from 0.0% to 100.0%; "
        "The share of conversations that call refund fell from 100.0% to 0.0%; and 1 lesser change"
    )
