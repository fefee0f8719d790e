import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.records.base import derive_id
from shadowloop.records.errors import StoreError
from shadowloop.server.facts.feedback import Feedback
from shadowloop.server.pipeline.assembler import rebuild
from shadowloop.server.pipeline.dask.executor import DaskCluster
from shadowloop.server.retention.erasure import erase
from shadowloop.server.retention.expiry import expire
from shadowloop.server.retention.remover import finish_removals, open_remover
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.fact_writer import FactWriter
from tests.support import otlp
from tests.support.chats import says, user
from tests.support.removal import (
    assemble,
    commit,
    facts_of,
    figures,
    files_in,
    follow_up_facts,
    holding,
    trace_of,
    turn_spans,
)
from tests.support.workspace import Workspace

LABELS = "SELECT run_id, success FROM runs WHERE success IS NOT NULL"
CASE = {"shadowloop.case": "ticket"}


def run_of(chat, turn=0):
    return derive_id(trace_of(chat, turn), f"{1:016x}")


def said(level, name, success, at_s=1000, comment=None):
    return Feedback(
        "support", level, name, success, comment, otlp.START_NS + at_s * 10**9
    ).as_fact()


def chat(name, turns=1, **options):
    return facts_of(*(span for turn in range(turns) for span in turn_spans(name, turn, **options)))


def test_a_conversation_counts_once_and_its_shadow_gets_no_label(workspace):
    workspace.commit([*chat("a", 3), *follow_up_facts("a", 2), *chat("b")])
    assemble(workspace.warehouse)

    workspace.commit([said("conversation", "a", False), said("conversation", "b", True)])
    workspace.commit([said("conversation", "typo", True)])

    assert dict(workspace.rows(LABELS)) == {run_of("a", 2): False, run_of("b"): True}
    report = workspace.report()
    [live] = [row for row in report["agents"][0]["versions"] if row["version"] == "v1"]
    assert live["success_rate"] == 0.5
    assert any('1 id of support matches no run, such as "typo"' in note for note in report["notes"])


def test_an_imported_chat_is_a_conversation_under_its_case(workspace):
    workspace.add_transcripts(
        {"agent": "support", "case": "a", "messages": [user("Hi"), says("Hi")]}
    )
    assemble(workspace.warehouse)

    workspace.commit([said("conversation", "a", False)])

    assert workspace.rows("SELECT success FROM runs") == [(False,)]


def test_each_attempt_at_a_case_keeps_the_outcome_that_followed_it(workspace):
    workspace.configure('[agents.support]\nreference = "v1"')
    workspace.commit([said("case", "ticket", False, 50), said("case", "ticket", True, 150)])
    workspace.commit(chat("a", **CASE))
    assert dict(workspace.rows(LABELS)) == {run_of("a"): True}

    workspace.commit([*chat("b", version="v2", at_s=100, **CASE), *chat("c", at_s=200, **CASE)])

    assert dict(workspace.rows(LABELS)) == {run_of("a"): False, run_of("b"): True}
    [pair] = workspace.warehouse.look_up(
        "pair_summaries", "candidate", ["v2"], workspace.warehouse.last_reached
    )
    assert (pair["reference_success"], pair["success"]) == (0, 1)


def test_the_latest_wins_at_any_level_and_a_redelivery_is_not_later(workspace):
    first = said("run", run_of("a"), True, 100)
    workspace.commit([*chat("a", **CASE), first, said("case", "ticket", False, 101)])
    workspace.commit([first])

    assert workspace.rows(LABELS) == [(run_of("a"), False)]
    assert workspace.rows("SELECT is_replaced FROM feedback ORDER BY given_at") == [
        (True,),
        (False,),
    ]


def test_a_turn_that_begins_days_later_is_not_covered(workspace):
    now_s = (time.time_ns() - otlp.START_NS) // 10**9
    with FactWriter(workspace.store) as writer:
        first = facts_of(*turn_spans("a", 0, at_s=now_s - 4 * 86_400))
        commit(writer, [*first, said("conversation", "a", False, now_s - 3 * 86_400)], days_ago=3)
        commit(writer, facts_of(*turn_spans("a", 1, at_s=now_s - 60)))

    assert workspace.rows(LABELS) == [(run_of("a", 0), False)]


PIECES = [
    *([fact] for fact in chat("a", **CASE)[1:]),
    facts_of(*turn_spans("a", 1)),
    chat("b", version="v2", at_s=100, **CASE),
    [said("case", "ticket", False, 50)],
    [said("case", "ticket", True, 150)],
    [said("conversation", "a", True, 40)],
    [said("run", run_of("b"), False, 200)],
]


class InProcessCluster(DaskCluster):
    threads = 2

    def is_ready(self):
        return True

    def map(self, work, shares, config):
        return [work(share, config) for share in shares]


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.permutations(PIECES), st.booleans())
def test_any_order_of_arrival_gives_the_tables_of_a_rebuild(tmp_path_factory, pieces, on_dask):
    workspace = Workspace(tmp_path_factory.mktemp("feedback"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shadowloop.server.pipeline.assembler.cluster_at", InProcessCluster)
        patch.setattr("shadowloop.server.pipeline.dask.worker._MAX_SHARE_BYTES", 1)
        workspace.warehouse.cluster = "tcp://unused" if on_dask else None
        for facts in pieces:
            workspace.commit(facts)
            assemble(workspace.warehouse)
        in_steps = figures(workspace.warehouse)
        rebuild(workspace.warehouse)

    assert figures(workspace.warehouse) == in_steps
    assert dict(workspace.rows(LABELS)) == {run_of("a", 1): False, run_of("b"): False}


def test_feedback_is_erased_with_its_user_and_refused_afterwards(workspace):
    names = {"run": run_of("a"), "conversation": "a", "case": "ticket"}
    pieces = [said(level, name, True, comment="a-secret") for level, name in names.items()]
    workspace.commit([*chat("a", **CASE, **{"user.id": "ann"}), *pieces])
    workspace.commit([*chat("b"), said("conversation", "b", True)])
    workspace.commit(chat("c", at_s=100, **CASE))

    erase(workspace.warehouse, users=["ann"])
    workspace.commit(pieces)

    assert workspace.rows("SELECT conversation_id FROM feedback") == [("b",)]
    assert workspace.rows(LABELS) == [(run_of("b"), True)]
    assert holding(files_in(workspace.store.root), "a-secret") == []


def test_feedback_with_no_run_is_erased_by_its_id_before_or_after_it_comes(workspace):
    workspace.commit([said("conversation", "a", True, comment="a-secret")])

    erase(workspace.warehouse, conversations=["a", "b"])
    workspace.commit([said("case", "b", True, comment="b-secret")])

    assert workspace.rows("FROM feedback") == []
    finish_removals(workspace.warehouse)
    assert holding(files_in(workspace.store.root), "a-secret", "b-secret") == []


def test_feedback_expires_with_its_run_or_else_by_its_age(workspace):
    workspace.configure('[store]\nkeep = "7d"')
    long_ago = {"at_s": (time.time_ns() - otlp.START_NS) // 10**9 - 9 * 86_400}
    with FactWriter(workspace.store) as writer:
        early = [said("conversation", name, True) for name in ("lost", "new")]
        commit(writer, [*chat("old", **long_ago), *early], days_ago=9)
        commit(writer, [*chat("new", **long_ago), said("conversation", "old", True)])

    with open_remover(workspace.warehouse) as remover:
        expire(workspace.warehouse, remover, trust_clock=True)

    assert workspace.rows("SELECT conversation_id FROM feedback") == [("new",)]
    assert workspace.rows(LABELS) == [(run_of("new"), True)]


def test_only_a_file_with_feedback_is_refused_by_the_first_release(workspace, monkeypatch):
    monkeypatch.setattr("shadowloop.server.storage.fact_file.FORMAT_VERSION", 1)
    workspace.commit(chat("a"))
    assert list(FactReader(workspace.store).transcripts()) == []

    workspace.commit([said("conversation", "a", True)])

    with pytest.raises(StoreError, match=r"has format 2.*upgrade"):
        list(FactReader(workspace.store).transcripts())
