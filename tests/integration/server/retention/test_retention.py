import shutil
from datetime import UTC, datetime, timedelta

import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.config.root import parse_config
from shadowloop.server.facts.outcomes import Activation
from shadowloop.server.metrics.totals import TotalsReader
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.retention import selection
from shadowloop.server.retention.clock import RetentionPeriod
from shadowloop.server.retention.remover import RemovalCounts, open_remover
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.fact_writer import FactWriter
from tests.support.crashes import expiring, spent_today
from tests.support.removal import (
    commit,
    decided,
    facts_of,
    files_in,
    follow_up_facts,
    holding,
    trace_of,
    turn_spans,
)


@pytest.fixture
def add(workspace):
    workspace.configure('[store]\nkeep = "30d"')

    def add(days_ago, facts):
        with FactWriter(workspace.store) as writer:
            commit(writer, facts, days_ago)

    return add


def test_conversations_go_whole_once_their_last_recording_is_old(workspace, add, monkeypatch):
    monkeypatch.setattr(selection, "_MAX_TRACES_AT_A_TIME", 1)
    # One trace has a run of `linked` and one of `going-on`, which has a recent turn.
    shared = [
        span | {"traceId": trace_of("going-on"), "spanId": f"{9:016x}"}
        for span in turn_spans("linked", 1)[2:]
    ]
    add(40, facts_of(*turn_spans("old"), *turn_spans("going-on"), *turn_spans("linked"), *shared))
    add(35, [*facts_of(*turn_spans("old", 1)), decided("going-on"), decided("old-alone")])
    add(29, facts_of(*turn_spans("going-on", 1)))
    add(0, follow_up_facts("old"))

    expiring(workspace.warehouse)

    assert workspace.rows("SELECT case_id, count(*) FROM runs GROUP BY 1 ORDER BY 1") == [
        ("going-on", 3),
        ("linked", 2),
    ]
    assert holding(files_in(workspace.store.root), "old-secret", "old-alone") == []
    assert spent_today(workspace.warehouse) == 0.25


def test_what_must_last_does_so_through_a_rebuild_of_an_emptied_store(workspace, add):
    add(50, [Activation(started_ns=7000, candidates=("mini",)).as_fact()])
    for days_ago in (40, 39, 38):
        add(days_ago, facts_of(*turn_spans("old", days_ago)))
    expiring(workspace.warehouse)
    assert [path.name for path in workspace.store.root.glob("facts/*")] == [
        "w0-0000000001-0000000004.parquet"
    ]
    shutil.rmtree(workspace.store.root / "derived")

    add(0, facts_of(*turn_spans("new", version="v2")))

    assert FactReader(workspace.store).watermarks() == {"w0": 5}
    assert workspace.rows("SELECT agent, reference FROM stored.agents") == [("support", "v1")]
    assert workspace.rows("SELECT candidates FROM stored.starts") == [(["mini"],)]
    assert workspace.warehouse.missing() == []


def test_counters_neither_fall_nor_stall(workspace, add):
    reader = TotalsReader(workspace.warehouse)

    def runs():
        catch_up(workspace.warehouse)
        counts = reader.read().counts
        return sum(count for (name, _), count in counts.items() if name == "runs")

    add(40, facts_of(*turn_spans("old"), *turn_spans("older")))
    assert runs() == 2
    add(0, facts_of(*turn_spans("new")))
    expiring(workspace.warehouse)
    assert (runs(), workspace.value("SELECT count(*) FROM runs")) == (3, 1)


def test_a_span_that_comes_after_the_choice_is_not_lost(workspace, add):
    *early, root = turn_spans("slow")
    add(40, facts_of(*early))
    with open_remover(workspace.warehouse) as remover:
        choice = selection.select_expired(
            workspace.warehouse, RetentionPeriod(*[datetime.now(UTC)] * 2)
        )
        add(0, facts_of(root))
        remover.remove(choice, RemovalCounts())

    assert workspace.rows("SELECT conversation_id, steps FROM runs") == [("slow", 0)]


def test_keep_is_no_part_of_the_tables_key():
    keeping = parse_config({"store": {"keep": "2 weeks"}})

    assert keeping.store.keep == timedelta(days=14)
    assert keeping.judgement == parse_config({}).judgement


@pytest.mark.parametrize(
    "keep", [30, "30", "6m", "84m", "120 M", "3 months", "1y", "0d", "-1d", "9" * 30 + "d", True]
)
def test_a_period_that_is_unclear_is_refused(keep):
    with pytest.raises(InputError, match=r"store.keep.*an hour or more with its unit"):
        parse_config({"store": {"keep": keep}})


def test_a_point_that_may_separate_thousands_is_not_read_as_a_fraction():
    with pytest.raises(InputError, match="thousands with no point or comma"):
        parse_config({"store": {"keep": "1.095 days"}})

    assert parse_config({"store": {"keep": "1.5d"}}).store.keep == timedelta(hours=36)
