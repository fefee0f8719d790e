from datetime import UTC, datetime, timedelta

import pytest

from shadowloop.server.alerts import notifier
from shadowloop.server.alerts.alert import Signal
from shadowloop.server.alerts.rules.groups import RuleGroup
from shadowloop.server.alerts.service import evaluate
from shadowloop.server.alerts.silencing import begin_silence
from shadowloop.server.alerts.state import read_alerts
from tests.support.pages import served

CHANNELS = """
[alerts.channels]
hook = { kind = "webhook", url = "http://127.0.0.1:1" }
manager = { kind = "alertmanager", url = "http://127.0.0.1:1", rules = ["error_rate"] }
"""
RULES = ("refusals", "call_errors", "error_rate")
EVALUATED = (*RULES, "reply_length", "drift")


@pytest.fixture
def tick(workspace, monkeypatch):
    """Returns what is sent when some rules fire at some minute. Each call is like a restart."""
    workspace.configure(CHANNELS)
    start, sent = datetime.now(UTC), []

    def open_channel(name, _):
        return lambda message: sent.extend(f"{name} {a.rule} {a.state}" for a in message.alerts)

    monkeypatch.setattr(notifier, "open_channel", open_channel)

    def tick(minute, *firing):
        now, settings = start + timedelta(minutes=minute), workspace.warehouse.config.alerts
        signals = {rule: [Signal(rule=rule, agent="shop", summary="bad")] for rule in firing}
        checks = {rule: lambda _, rule=rule: signals.get(rule, []) for rule in EVALUATED}
        evaluate(workspace.warehouse, RuleGroup(checks, 1, 1), now)
        sent.clear()
        for name in settings.channels:
            while notifier.Notifier(
                workspace.store, settings, name, "", lambda: now
            ).deliver_next():
                pass
        return sent

    return tick


def test_a_silence_holds_an_alert_until_it_ends_and_ends_it_in_alertmanager(workspace, tick):
    both = ["hook error_rate firing", "manager error_rate firing"]
    assert tick(0, "error_rate") == both
    begin_silence(workspace.store, workspace.warehouse.config.alerts, "9h", agent="shop")
    assert tick(1, "error_rate") == ["manager error_rate resolved"]
    assert tick(500, "error_rate") == []
    assert tick(541, "error_rate") == both


def test_a_channel_hears_of_an_end_only_if_it_heard_of_the_beginning(workspace, tick):
    assert tick(0, "refusals") == ["hook refusals firing"]
    begin_silence(workspace.store, workspace.warehouse.config.alerts, "1h", agent="shop")
    assert tick(1, "refusals", "error_rate") == tick(2) == []
    assert tick(4) == ["hook refusals resolved"]
    assert tick(100) == []


def test_a_covered_alert_is_sent_only_if_it_outlasts_its_cover(tick):
    assert tick(0, "call_errors", "refusals") == ["hook refusals firing"]
    assert tick(1, *RULES) == [
        "hook error_rate firing",
        "manager error_rate firing",
    ]  # It is worse.
    tick(2, "call_errors")
    assert "hook call_errors firing" not in tick(4, "call_errors")
    assert tick(65, "call_errors") == ["hook call_errors firing"]


def test_a_silenced_rule_does_not_keep_another_from_being_sent(workspace, tick):
    begin_silence(workspace.store, workspace.warehouse.config.alerts, "9h", rule="refusals")
    assert tick(0, "refusals", "call_errors") == ["hook call_errors firing"]


def test_a_change_of_length_covers_a_harmless_drift_and_no_harm(tick):
    assert tick(0, "reply_length") == ["hook reply_length firing"]
    assert tick(1, "reply_length", "drift") == []
    assert tick(2, "reply_length", "drift", "refusals") == ["hook refusals firing"]


def test_the_page_and_the_api_begin_and_end_a_silence(workspace, tick):
    tick(0, "error_rate")
    [alert] = read_alerts(workspace.store)
    with served(workspace.warehouse) as client:
        assert client.post("/alerts", data={"alert": alert.id, "duration": "1h"}).status_code == 303
        assert "1 alert firing, 1 silenced" in client.get("/").text
        assert "End now" in client.get("/alerts").text
        [silence] = client.get("/api/v1/silences").json()
        assert client.delete(f"/api/v1/silences/{silence['id']}").json() == silence
        assert client.get("/api/v1/alerts").json()[0]["silenced_until"] is None
        for body, said in (
            ({"duration": "1h"}, "say what to silence"),
            ({"duration": "soon", "agent": "shop"}, "write 30m"),
            ({"duration": "1h", "rule": "eror_rate"}, "no rule is named"),
            ({"duration": "1h", "alert": "zz"}, "no alert has the id"),
        ):
            assert said in client.post("/api/v1/silences", json=body).json()["error"]
