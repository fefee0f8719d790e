"""Alerts quote conversations, so they must not outlast an erasure or the retention period."""

import logging
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from shadowloop.server.alerts.alert import Alert, ChannelDelivery
from shadowloop.server.alerts.rules.groups import rule_groups
from shadowloop.server.alerts.service import evaluate
from shadowloop.server.alerts.state import edit_alert_state, read_alerts
from shadowloop.server.retention import remover
from shadowloop.server.retention.erasure import erase
from shadowloop.server.retention.expiry import expire
from tests.support.removal import turn_spans

RULE = """
[alerts.sql.refunds]
query = "SELECT arguments FROM tool_calls"
"""


def sql_rule_group(workspace):
    workspace.configure(RULE)
    workspace.add_spans(*turn_spans("alice"), *turn_spans("bob"))
    return next(group for group in rule_groups(workspace.warehouse) if "refunds" in group.checks)


def quoted(workspace):
    said = str(read_alerts(workspace.store))
    return [chat for chat in ("alice", "bob") if f"{chat}-secret" in said]


def test_an_evaluation_that_an_erasure_overtakes_is_made_again(workspace):
    group = sql_rule_group(workspace)

    def overtaken(now_s):
        signals = group.checks["refunds"](now_s)
        erase(workspace.warehouse, conversations=["alice"])
        return signals

    evaluate(workspace.warehouse, replace(group, checks={"refunds": overtaken}), datetime.now(UTC))
    assert "alice" not in quoted(workspace)

    evaluate(workspace.warehouse, group, datetime.now(UTC))
    assert quoted(workspace) == ["bob"]


def test_a_rebuild_during_an_erasure_changes_nothing_and_the_log_quotes_nobody(
    workspace, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "shadowloop")
    group, drop = sql_rule_group(workspace), remover.drop_quoting_alerts
    evaluate(workspace.warehouse, group, datetime.now(UTC))
    assert quoted(workspace) == ["alice", "bob"]

    def during_a_rebuild(warehouse, words):
        warehouse.segments.clear()
        return drop(warehouse, words)

    monkeypatch.setattr(remover, "drop_quoting_alerts", during_a_rebuild)
    erase(workspace.warehouse, conversations=["alice"])

    assert quoted(workspace) == ["bob"]
    assert "alert refunds is firing" in caplog.text
    assert "secret" not in caplog.text


def test_resolved_alerts_expire_unless_a_channel_was_not_told_of_their_end(workspace):
    workspace.configure('[store]\nkeep = "30d"')
    now = datetime.now(UTC)
    old = Alert(
        rule="own", summary="old", state="resolved", severity="info", since=now - timedelta(days=31)
    )
    with edit_alert_state(workspace.store) as alert_state:
        alert_state.alerts = (
            old,
            replace(old, summary="recent", since=now - timedelta(days=29)),
            replace(old, summary="firing", state="firing"),
            replace(old, summary="owed", deliveries={"oncall": ChannelDelivery(told="firing")}),
        )

    with remover.open_remover(workspace.warehouse) as removals:
        expire(workspace.warehouse, removals)

    assert {alert.summary for alert in read_alerts(workspace.store)} == {"recent", "firing", "owed"}
