import json
import time
from datetime import UTC, datetime

import pytest

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError, StoreError
from shadowloop.server.alerts.alert import Alert
from shadowloop.server.alerts.state import edit_alert_state, read_alerts
from shadowloop.server.ingest.masking import mask_facts, masker_for
from shadowloop.server.ingest.otlp_json import read_json
from shadowloop.server.pipeline import warehouse as derived_module
from shadowloop.server.pipeline.assembler import Assembler, catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention import remover
from shadowloop.server.retention.erasure import erase
from shadowloop.server.retention.quotes import drop_expiring_paraphrases
from shadowloop.server.retention.remover import finish_removals
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.segments import stored_keys
from shadowloop.server.storage.state_files import write_state
from shadowloop.server.storage.store import Store
from tests.support import otlp
from tests.support.chats import transcript
from tests.support.crashes import OTHER_CONFIG, USERS
from tests.support.removal import (
    assemble,
    decided,
    facts_of,
    files_in,
    follow_up_facts,
    holding,
    populate,
    trace_of,
    turn_spans,
)
from tests.support.suites import as_recorded, model_candidate, play, refund_case
from tests.support.workspace import unchecked


def left_of(workspace, *markers):
    return holding(files_in(workspace.store.root), *markers)


def chats(workspace):
    assemble(workspace.warehouse)
    rows = unchecked(workspace.warehouse).look_up("runs", "source", ["live", "human"])
    return sorted(row["conversation_id"] or row["case_id"] for row in rows)


def test_every_way_of_recording_a_user_is_found_and_no_other_is_touched(workspace, monkeypatch):
    monkeypatch.setenv("SHADOWLOOP_MASK_KEY", "a long random key")
    workspace.configure('[attributes]\nuser = "shop.customer"\n[privacy]\nemails = true')
    ways = {
        "gone-1": {"user.id": 4711},
        "gone-2": {"enduser.id": "Ann@example.com"},
        "gone-3": {"shadowloop.labels": '{"user": "4711"}'},
        "gone-4": {"shop.customer": "4711"},
        "gone-5": {"shadowloop.labels": '{"shop.customer": "ann@example.com"}'},
        "gone-8": {"mlflow.spanType": '"AGENT"', "user.id": '"Ann@example.com"'},
        "gone-9": {"mlflow.spanType": '"AGENT"', "mlflow.traceTag.user": "4711"},
        "kept-1": {"user.id": "47110", "order.id": "4711"},
        "kept-2": {"enduser.id": "bob@example.com"},
    }
    spans = [span for chat, said in ways.items() for span in turn_spans(chat, **said)]
    by_resource = otlp.request(*turn_spans("gone-6"))
    by_resource["resourceSpans"][0]["resource"]["attributes"] += otlp.key_values({"user.id": 4711})
    facts = facts_of(*spans, *turn_spans("gone-1", 1)) + read_json(by_resource).facts()
    workspace.commit(mask_facts(facts, masker_for(workspace.warehouse.config.privacy)))
    workspace.add_transcripts(transcript(case="gone-7", labels={"user_id": "4711"}))

    removed = erase(workspace.warehouse, users=["4711", " ann@example.com"])

    assert [conversation["id"] for conversation in removed.conversations] == [
        f"gone-{n}" for n in range(1, 10)
    ]
    assert (removed.runs, removed.facts) == (10, {"span": 27, "transcript": 1})
    assert chats(workspace) == ["kept-1", "kept-2"]
    assert left_of(workspace, "gone-") == []


def test_what_hangs_on_a_conversation_goes_with_it(workspace, models):
    def model_call(library, chat, trace):
        said = {
            "openinference.span.kind": "LLM",
            "llm.output_messages.0.message.role": "assistant",
            "llm.output_messages.0.message.content": f"hello {chat}-secret",
            "session.id": chat if library == "langchain" else None,
        }
        request = otlp.request(otlp.span(1, None, 0, 1, said, trace=trace))
        scope = {"name": f"openinference.instrumentation.{library}"}
        request["resourceSpans"][0]["scopeSpans"][0]["scope"] = scope
        return read_json(request).facts()

    for chat in ("alice", "bob"):
        workspace.commit([*facts_of(*turn_spans(chat)), *follow_up_facts(chat), decided(chat)])
        workspace.commit(model_call("langchain", chat, trace_of(chat, 1)))
        workspace.commit(model_call("openai", chat, trace_of(chat, 2)))
        no_run = otlp.span(1, None, 0, 1, {"session.id": chat}, trace=trace_of(chat, 3))
        workspace.add_spans(no_run)
    cases = [
        refund_case(chat, run_id=derive_id(trace_of(chat), f"{1:016x}"))
        for chat in ("alice", "bob")
    ]
    workspace.configure(model_candidate(models))
    models.answer = as_recorded(*cases)
    play(workspace, *cases)
    for case in cases:
        told = json.dumps(case.turns[0].user).encode()
        write_state(workspace.store.backend, f"paraphrases/{case.digest}.json", told)
    of_bob = len(left_of(workspace, "My order bob"))

    removed = erase(workspace.warehouse, conversations=["alice"])

    assert left_of(workspace, "alice") == []
    assert removed.facts.keys() == {
        "span",
        "outcome",
        "run_verdict",
        "review",
        "decision",
        "replay",
    }
    assert (removed.facts["span"], removed.paraphrases) == (6, 1)
    assert chats(workspace) == ["bob"] * 3
    assert workspace.rows("SELECT case_id, passed FROM replay_trials") == [("case-bob", True)]
    assert len(left_of(workspace, "My order bob")) == of_bob


def test_a_paraphrase_expires_with_the_last_trial_that_was_told_it(workspace, models):
    cases = [refund_case(chat) for chat in ("alice", "bob")]
    workspace.configure(model_candidate(models))
    models.answer = as_recorded(*cases)
    play(workspace, *cases)
    for case in cases:
        told = json.dumps(case.turns[0].user).encode()
        write_state(workspace.store.backend, f"paraphrases/{case.digest}.json", told)
    [(hers,)] = workspace.rows("SELECT run_id FROM replay_trials WHERE case_id = 'case-alice'")

    drop_expiring_paraphrases(workspace.warehouse, [hers])

    assert list(files_in(workspace.store.root / "paraphrases")) == [f"{cases[1].digest}.json"]


def test_agents_that_share_an_id_are_told_apart(workspace):
    workspace.add_spans(
        *turn_spans("1", 0, **{"user.id": "ann"}),
        *turn_spans("1", 1, agent="sales", **{"user.id": "bob"}),
        *turn_spans("2", 0),
        *turn_spans("2", 1, agent="sales"),
        *turn_spans("3", 0, agent="sales", **{"user.id": "ann"}),
    )

    erase(workspace.warehouse, users=["ann"], conversations=["2"], agent="support")

    assert workspace.rows("SELECT agent, conversation_id FROM runs ORDER BY 2") == [
        ("sales", "1"),
        ("sales", "2"),
        ("sales", "3"),
    ]


def test_what_comes_again_or_late_does_not_bring_it_back(workspace):
    hers, imported = {"user.id": "user-alice"}, transcript(case="alice-old", labels={"user": "u"})
    workspace.add_spans(*turn_spans("alice", **hers), *turn_spans("bob"))
    workspace.add_transcripts(imported)
    erase(workspace.warehouse, users=["user-alice", "u"])

    workspace.commit(
        [*facts_of(*turn_spans("alice")[:2]), *follow_up_facts("alice"), decided("alice")]
    )
    assert "1 erased record left out" in str(workspace.add_transcripts(imported))
    assert left_of(workspace, "alice") == []

    # New traces, whose first spans do not say whose they are.
    next_turn, overdue = turn_spans("alice", 1), turn_spans("alice-2", **hers)
    workspace.add_spans(*next_turn[:2], *overdue[:2], *turn_spans("alice-2", 1))
    catch_up(workspace.warehouse)
    workspace.add_spans(next_turn[2], overdue[2])
    assert chats(workspace) == ["alice-2", "bob"]
    finish_removals(workspace.warehouse)
    assert chats(workspace) == ["bob"]
    run_id = derive_id(trace_of("alice"), f"{1:016x}")
    assert left_of(workspace, "alice", trace_of("alice"), run_id) == []

    now_s = time.time() - otlp.START_NS / 1e9
    workspace.add_spans(*turn_spans("anew", at_s=now_s + 1, **hers))
    assert chats(workspace) == ["anew", "bob"]


def test_a_commit_that_an_erasure_overtakes_is_cleared_by_its_writer(workspace):
    workspace.add_spans(*turn_spans("alice"))

    def arriving():
        yield from follow_up_facts("alice")
        erase(workspace.warehouse, conversations=["alice"])
        yield from facts_of(*turn_spans("bob"))

    workspace.commit(arriving())

    assert left_of(workspace, "alice") == []
    assert chats(workspace) == ["bob"]


def test_a_commit_whose_writer_dies_before_it_can_clear_it_goes_with_the_next_removal(workspace):
    erase(workspace.warehouse, conversations=["alice"])
    with FactWriter(workspace.store) as writer:
        writer.commit(facts_of(*turn_spans("alice"), *turn_spans("bob")))

    with remover.open_remover(workspace.warehouse):
        pass

    assert left_of(workspace, "alice") == []
    assert chats(workspace) == ["bob"]


def test_drafts_and_replaced_files_that_crashes_left_go_too(workspace):
    store = workspace.store
    with FactWriter(store) as writer:
        for chat in ("alice", "bob"):
            writer.commit(facts_of(*turn_spans(chat)))
        [part] = store.root.glob("facts/*1.parquet")
        content = part.read_bytes()
        writer.tidy()
        with store.lock("w3"):
            for name in (part.name, f".{part.name}.draft", f".w3{part.name[2:]}.draft"):
                part.with_name(name).write_bytes(content)
        store.backend.write("alerts/state.damaged", b"alice")

        erase(workspace.warehouse, conversations=["alice"])

    assert left_of(workspace, "alice") == []


def test_only_the_files_that_hold_it_are_read_and_no_table_is_rebuilt(workspace, monkeypatch):
    for chat in ("alice", "bob", "carol"):
        workspace.add_spans(*turn_spans(chat))
    other = Warehouse(workspace.store, OTHER_CONFIG)
    catch_up(other)
    catch_up(workspace.warehouse)
    backend, fetched = workspace.store.backend, set()
    fetch = backend.fetch
    monkeypatch.setattr(backend, "fetch", lambda entry: fetched.add(entry.name) or fetch(entry))

    erase(workspace.warehouse, conversations=["bob"])
    catch_up(other)

    assert {name for name in fetched if name.startswith("facts/")} == {
        "facts/w0-0000000002-0000000002.parquet"
    }
    assert len(unchecked(other).look_up("runs", "agent", ["support"])) == 2


def test_the_tables_of_another_release_are_deleted(workspace, monkeypatch):
    workspace.add_spans(*turn_spans("alice"), *turn_spans("bob"))
    with monkeypatch.context() as earlier:
        earlier.setattr(derived_module, "code_version", lambda: "earlier")
        earlier.setattr("shadowloop.server.pipeline.removals.code_version", lambda: "earlier")
        catch_up(Warehouse(workspace.store, workspace.warehouse.config))

    erase(workspace.warehouse, conversations=["alice"])

    assert stored_keys(workspace.store.backend) == [workspace.warehouse.key]


def test_an_assembler_that_does_not_answer_is_an_error_and_not_a_success(workspace, monkeypatch):
    monkeypatch.setattr(remover, "_ASSEMBLER_TIMEOUT_S", 0.1)
    populate(workspace.warehouse, USERS)
    other = Warehouse(Store.open(workspace.store.root), OTHER_CONFIG)
    goal = FactReader(other.store).watermarks()
    with Assembler(other) as assembler:
        assembler.assemble(goal)
        with pytest.raises(StoreError, match="does not answer"):
            erase(workspace.warehouse, conversations=["alice"])
        assert left_of(workspace, "alice")

        assembler.assemble(goal)
        finish_removals(workspace.warehouse)
        # Its cache held her traces, which are trials of the case that this run joins.
        workspace.add_spans(*turn_spans("bob", 2), *turn_spans("alice")[:1])
        assembler.assemble(FactReader(other.store).watermarks())

    assert left_of(workspace, "alice") == []


def test_only_the_alerts_that_quote_it_are_dropped(workspace):
    populate(workspace.warehouse, USERS)
    hers, his = (derive_id(trace_of(chat), f"{1:016x}") for chat in ("alice", "bob"))
    alerts = [
        {"rule": "runaway", "summary": "by link", "link": f"/runs/{hers}"},
        {"rule": "own", "summary": "by label", "labels": {"chat": "alice"}},
        {"rule": "own", "summary": json.dumps({"to": "Alice-Secret"})},
        {"rule": "own", "summary": "cut to alice-sec"},
        {"rule": "rule_failed", "summary": "no number: alice", "labels": {"failed_rule": "own"}},
        {"rule": "runaway", "summary": "kept", "link": f"/runs/{his}"},
        {"rule": "own", "summary": "kept: 6 of refund in v1", "labels": {"to": "bob-secret"}},
    ]
    with edit_alert_state(workspace.store) as alert_state:
        state = {"state": "resolved", "severity": "info", "since": datetime.now(UTC)}
        alert_state.alerts = tuple(Alert(**fields, **state) for fields in alerts)

    assert erase(workspace.warehouse, conversations=["alice"]).alerts == 5
    assert [alert.summary[:4] for alert in read_alerts(workspace.store)] == ["kept", "kept"]


def test_an_id_that_stands_for_many_erases_nobody_else(workspace):
    for chat in ("mine", "theirs"):
        workspace.commit(facts_of(*turn_spans(chat, **{"user.id": "[masked:card]"})))

    for typed in ("[masked:card]", "someone@masked.invalid", " "):
        with pytest.raises(InputError):
            erase(workspace.warehouse, users=[typed])
    assert chats(workspace) == ["mine", "theirs"]
