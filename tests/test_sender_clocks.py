"""Spans that are sent live count from when they arrive, whatever their sender's clock says."""

import json
import time
from datetime import UTC, datetime
from unittest import mock

import httpx
import pytest

from shadowloop.records.base import derive_id
from shadowloop.server.alerts.rules.groups import rule_groups
from shadowloop.server.analytics.queries import execute, with_tables
from shadowloop.server.app.serve import run_server
from shadowloop.server.drift.query import read_drift
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.ingest.masking import masker_for
from shadowloop.server.ingest.otlp_json import read_json
from shadowloop.server.receivers.intake import facts_of
from shadowloop.server.shadowing.doctor import diagnose
from tests.support import otlp
from tests.support.processes import eventually
from tests.support.workspace import NO_DEFAULTS

HOUR = 3600
TAKEN = "SELECT trace_id FROM shadow_steps JOIN runs USING (run_id)"
SKEWS_S = pytest.mark.parametrize("skew_s", [-HOUR, -24 * HOUR, 400 * 24 * HOUR])


def run(name, end_s, *tools, has_root=True, is_chat=False, version="v1"):
    """Return the spans of a run that ended at `end_s` by its sender's clock."""
    trace, at_s = derive_id(name).ljust(32, "0"), end_s - otlp.START_NS / 1e9 - 1
    root = otlp.agent(version=version, conversation=name if is_chat else None)
    spans = [otlp.span(1, None, at_s, at_s + 1, root, trace=trace)] if has_root else []
    for step, tool in enumerate(tools):
        asked = otlp.chat([otlp.text("user", name)], otlp.asks(tool, {}, f"c{step}"))
        start_s = at_s + step / 50
        spans.append(otlp.span(2 * step + 2, 1, start_s, start_s + 0.005, asked, trace=trace))
        done = otlp.tool(tool, {}, "ok", f"c{step}")
        spans.append(otlp.span(2 * step + 3, 1, start_s + 0.01, start_s + 0.015, done, trace=trace))
    return spans


def receive(workspace, at_s, *runs):
    batch = read_json(otlp.request(*(span for spans in runs for span in spans), service="support"))
    facts = facts_of(batch, b"", masker_for(workspace.warehouse.config.privacy))
    with mock.patch("time.time_ns", return_value=int(at_s * 1e9)):
        workspace.commit(facts)


def signals(workspace, rule, now_s):
    [check] = [
        group.checks[rule] for group in rule_groups(workspace.warehouse) if rule in group.checks
    ]
    return check(now_s)


def test_serve_shadows_by_arrival_and_says_what_it_passes_over(workspace, models, caplog):
    workspace.configure(
        NO_DEFAULTS + f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"'
    )
    now_s, history = time.time(), workspace.folder / "history.json"
    history.write_text(json.dumps(otlp.request(*run("imported", now_s - HOUR, "get"))))
    receive(workspace, now_s - HOUR, run("earlier", now_s + HOUR, "get"))
    receive(workspace, now_s - HOUR, run("cut", now_s - HOUR, "get", has_root=False))

    with run_server(workspace.warehouse, 0) as url:
        import_files(workspace.store, [history])
        live = [*run("behind", now_s - HOUR, "get"), *run("resent", now_s - 48 * HOUR, "get")]
        httpx.post(f"{url}/v1/traces", json=otlp.request(*live)).raise_for_status()
        eventually(lambda: workspace.rows(TAKEN) and "never came" in caplog.text)

    assert workspace.rows(TAKEN) == [(derive_id("behind").ljust(32, "0"),)]
    said = "\n".join(diagnose(workspace.warehouse).notes)
    assert "2 runs of support not mirrored to mini: they were imported, or" in said
    assert "1 run of support not mirrored to mini: they came before it was added" in said
    assert "1 run of support not mirrored to mini: some of their spans never came" in said


@SKEWS_S
def test_trips_and_runaways_alert_from_their_arrival(workspace, skew_s):
    now_s = time.time()
    ended = run("ended", now_s + skew_s, *["track"] * 6)
    going = run("going", now_s + skew_s, *["track"] * 20, has_root=False)
    receive(workspace, now_s, ended, going)

    for rule in ("trip_rate", "runaway"):
        assert len(signals(workspace, rule, now_s + 1)) == 1
        assert signals(workspace, rule, now_s + 400) == []


@SKEWS_S
def test_silence_counts_from_the_last_arrival(workspace, skew_s):
    last_s = time.time()
    for sent_s in (last_s - 2 * HOUR, last_s - 60):
        receive(workspace, sent_s, run(f"at {sent_s}", sent_s + skew_s))
    receive(workspace, last_s - 120, *(run(f"{n}", last_s - 120 + skew_s) for n in range(20)))

    assert signals(workspace, "silent", last_s + 300) == []
    [signal] = signals(workspace, "silent", last_s + 840)
    assert signal.value == 900


@pytest.mark.parametrize("skew_s", [-HOUR, HOUR])
def test_drift_is_seen_in_the_window_in_which_the_runs_arrived(workspace, skew_s):
    now = datetime(2026, 1, 31, 12, 15, tzinfo=UTC)
    for tool, ago_s in (("old", 30 * HOUR), ("new", 400)):
        at_s = now.timestamp() - ago_s
        receive(workspace, at_s, *(run(f"{tool} {n}", at_s + skew_s, tool) for n in range(60)))

    [drift] = read_drift(workspace.warehouse, now=now)

    assert {shift.recent.until for shift in drift.moved} == {now}


def test_a_backlog_keeps_its_own_times_for_drift(workspace):
    now_s = time.time()
    receive(workspace, now_s, *(run(f"{ago_s}", now_s - ago_s) for ago_s in (0, HOUR, 5 * HOUR)))

    def ages(tables):
        execute(tables, "runs_by_server_clock")
        query = f"SELECT round({now_s} - epoch(ended_at)) FROM runs_by_server_clock ORDER BY 1"
        return tables.sql(query).fetchall()

    assert with_tables(workspace.warehouse, ["runs"], ages) == [(0,), (HOUR,), (5 * HOUR,)]


@SKEWS_S
def test_a_conversation_is_open_to_the_gate_from_its_last_arrival(workspace, skew_s):
    now_s = time.time() // 1
    receive(workspace, now_s, run("chat", now_s + skew_s, "get", is_chat=True))

    assert workspace.value("SELECT epoch(active_at) FROM stored.conversations") == pytest.approx(
        now_s, abs=1
    )


@pytest.mark.parametrize(("old_skew_s", "new_skew_s"), [(0, -HOUR), (HOUR, 0), (-300, -2 * HOUR)])
def test_a_deploy_to_hosts_with_another_clock_is_followed_at_once(
    workspace, old_skew_s, new_skew_s
):
    now_s = time.time()
    for version, at_s, skew_s in (("v1", now_s - 30, old_skew_s), ("v2", now_s, new_skew_s)):
        sent = (run(f"{version} {n}", at_s + skew_s - n / 10, version=version) for n in range(20))
        receive(workspace, at_s, *sent)

    assert workspace.rows("SELECT reference, previous_reference FROM stored.agents") == [
        ("v2", "v1")
    ]
    began_s = workspace.value("SELECT min(epoch(began_at)) FROM stored.conversations")
    assert began_s == pytest.approx(now_s - 30, abs=5)


def test_a_deploy_is_found_within_a_backlog(workspace):
    now_s = time.time()
    receive(workspace, now_s - HOUR, run("first", now_s - HOUR))
    sent = (run(f"{n}", now_s - 3000 + 40 * n, version="v1" if n < 30 else "v2") for n in range(50))
    receive(workspace, now_s, *sent)

    assert workspace.value("SELECT reference FROM stored.agents") == "v2"
