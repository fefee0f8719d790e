"""Runs of source `replay`, played or imported, are in no figure of live traffic."""

import time
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from shadowloop.server.alerts.rules.groups import rule_groups
from shadowloop.server.analytics.browsing.overview import read_overview
from shadowloop.server.analytics.loops.query import read_loops
from shadowloop.server.analytics.queries import rows, with_views
from shadowloop.server.drift.query import read_drift
from shadowloop.server.gate.query import read_gate
from shadowloop.server.metrics.counters import load_counters
from shadowloop.server.metrics.totals import TotalsReader
from shadowloop.server.report.query import build_report
from tests.support import otlp
from tests.support.chats import calls, transcript
from tests.support.model_server import ModelServer
from tests.support.suites import model_candidate, play, refund_case
from tests.support.workspace import Workspace

NOW = datetime.now(UTC)
REFUND = ("refund", {"amount": 5})
LOOP = [("get_order", {"order_id": "A1"})] * 6


def add_live_runs(workspace):
    workspace.configure('[agents.support.candidates.v2]\nmodel = "v2"')
    workspace.add_transcripts(
        *(
            transcript(REFUND, case=f"case-A{case}", trial=trial, success=case > trial)
            for case in range(3)
            for trial in range(2)
        )
    )
    workspace.add_transcripts(transcript(case="case-A0", trial=0, version="v2", success=True))
    start_s = time.time() - otlp.START_NS / 1e9 - 30
    workspace.add_spans(otlp.span(1, None, start_s, start_s + 1, otlp.agent()))


def add_replays(workspace):
    """They loop and fail, and take the names of the live versions and cases."""
    workspace.add_transcripts(
        *(
            transcript(*LOOP, case="case-A1", version=version, trial=0, success=False, **replayed)
            for version in ("v0", "v1", "v2")
            for replayed in ({"source": "replay"}, {"source": "replay", "agent": "offline"})
        )
    )
    with ModelServer() as models:
        models.answer = lambda body: calls(LOOP[0])
        workspace.configure(model_candidate(models, "v2") + model_candidate(models, "mini"))
        play(workspace, refund_case("A0"), refund_case("A1"), trials=2)


def report(warehouse):
    return build_report(warehouse).nested()["agents"]


def gate(warehouse):
    return read_gate(warehouse, "support", "v2").as_json()


def drift(warehouse):
    return read_drift(warehouse, now=NOW.replace(year=NOW.year + 1), version="v2")


def loops(warehouse):
    return read_loops(warehouse)


def alerts(warehouse):
    checks = {
        name: check for group in rule_groups(warehouse) for name, check in group.checks.items()
    }
    return {name: check(time.time()) for name, check in checks.items()}


def metrics(warehouse):
    """The versions that were given a label too, since there are only so many."""
    totals = TotalsReader(warehouse).read()
    ledger = load_counters(warehouse.store)
    return totals, set(ledger.admitted)


def agents_page(warehouse):
    """Replays have rows of their own among the versions."""
    [glance] = read_overview(warehouse, None, NOW, agent="support", widen=False)
    return replace(
        glance, versions=[version for version in glance.versions if version.source != "replay"]
    )


def references(warehouse):
    return with_views(warehouse, lambda connection: rows(connection, "known_versions"))


def pending_shadows(warehouse):
    def query(connection):
        whose = {"agent": "support", "candidate": "v2", "definition": "", "unsettled": ["failed"]}
        return rows(
            connection, "pending", after_revision=0, ended_after_us=None, is_control=False, **whose
        )

    return [(row["run_id"], row["steps"]) for row in with_views(warehouse, query)]


def examined_by_doctor(warehouse):
    return with_views(warehouse, lambda connection: rows(connection, "newest_runs", runs=100))


READINGS = (
    *(report, gate, drift, loops, alerts, metrics),
    *(agents_page, references, pending_shadows, examined_by_doctor),
)


@pytest.fixture(scope="module")
def before_and_after(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("replayed"))
    add_live_runs(workspace)
    settings = workspace.config_file.read_text()
    before = {read: read(workspace.warehouse) for read in READINGS}
    add_replays(workspace)
    workspace.configure(settings)
    assert workspace.rows(
        "SELECT count(*), count(*) FILTER (run_id IN (SELECT run_id FROM findings)) "
        "FROM runs WHERE source = 'replay'"
    ) == [(14, 14)]
    return {read: (before[read], read(workspace.warehouse)) for read in READINGS}


@pytest.mark.parametrize("read", READINGS)
def test_a_replay_changes_nothing_in(before_and_after, read):
    before, after = before_and_after[read]

    assert before
    assert after == before


def test_a_replay_that_came_first_is_not_the_reference(workspace):
    workspace.add_transcripts(transcript(version="v0", source="replay"))
    assert workspace.report(agent="support")["notes"] == [
        'agent "support" has only 1 run of source replay, which these figures leave out; '
        "`shadowloop scores` scores what `replay` played"
    ]

    workspace.add_transcripts(transcript(version="v1"))

    assert [agent["reference"] for agent in workspace.report()["agents"]] == ["v1"]
