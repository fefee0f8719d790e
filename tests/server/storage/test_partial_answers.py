"""No command or route answers from part of the stored facts."""

import asyncio
from contextlib import contextmanager

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

import shadowloop as sl
from shadowloop.records.errors import StoreError
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.pipeline import assembler
from shadowloop.server.pipeline.assembler import Assembler, catch_up, locate_traces
from shadowloop.server.shadowing.experiments import candidates_of
from shadowloop.server.shadowing.worker import ShadowWorker
from shadowloop.server.web.gate_routes import gate_routes
from tests.support.commands import output_of
from tests.support.removal import assemble, facts_of, trace_of, turn_spans
from tests.support.workspace import NO_DEFAULTS

CANDIDATE = NO_DEFAULTS + (
    '[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "http://127.0.0.1:9/v1"'
)
CHATS = "SELECT conversation_id FROM runs ORDER BY 1"


def add(workspace, *chats):
    for chat in chats:
        workspace.commit(facts_of(*turn_spans(chat)))
        assemble(workspace.warehouse)


@contextmanager
def stuck_assembler(workspace):
    workspace.commit(facts_of(*turn_spans("c")))
    with Assembler(workspace.warehouse):
        yield "not all facts .* are assembled"


@contextmanager
def stuck_rebuild(workspace):
    workspace.warehouse.segments.clear()
    with Assembler(workspace.warehouse) as holder:
        holder.assemble({"w0": 1})
        yield "not all facts .* are assembled"


@contextmanager
def file_set_aside(workspace):
    min(workspace.facts.iterdir()).unlink()
    yield "commits 1 to 1 of writer w0. Restore them .* --accept-loss"


@contextmanager
def newest_file_lost_before_a_change_of_settings(workspace):
    max(workspace.facts.iterdir()).unlink()
    workspace.configure(CANDIDATE + '\n[agents.support]\nread_tools = ["refund"]')
    yield "commits 2 to 2 of writer w0"


@pytest.mark.parametrize(
    "fault",
    [stuck_assembler, stuck_rebuild, file_set_aside, newest_file_lost_before_a_change_of_settings],
)
def test_every_reader_fails_with_the_cause(workspace, monkeypatch, tmp_path, fault):
    monkeypatch.setattr(assembler, "_STALL_TIMEOUT_S", 0)
    workspace.configure(CANDIDATE)
    add(workspace, "a", "b")
    names = ["--agent", "support", "--candidate", "mini"]
    commands = [
        ["sql", CHATS],
        ["report"],
        ["gate", *names],
        ["shadow", *names],
        ["drift"],
        ["scores"],
        ["doctor"],
        ["assemble"],
        ["suite", "--agent", "support", tmp_path / "suite"],
        ["erase", "--conversation", "a", "--dry-run"],
    ]

    with fault(workspace) as cause:
        for command in commands:
            with pytest.raises(StoreError, match=cause):
                output_of(*command, *workspace.options)
        with pytest.raises(StoreError, match=cause):
            sl.open(workspace.store.root, workspace.config_file).runs()
        client = TestClient(Starlette(routes=gate_routes(workspace.warehouse)))
        for path in ("/gate", "/gate/promote", "/gate/rollback"):
            assert client.post(f"{path}?agent=support&candidate=mini").status_code == 503


def test_an_accepted_loss_covers_no_later_one(workspace):
    add(workspace, "a", "b", "c", "d")
    first, _, third, _ = sorted(workspace.facts.iterdir())
    first.unlink()

    output_of("assemble", "--accept-loss", *workspace.options)
    assert workspace.rows(CHATS) == [("b",), ("c",), ("d",)]

    third.unlink()
    with pytest.raises(StoreError, match="commits 3 to 3 of writer w0"):
        workspace.rows(CHATS)


@pytest.mark.parametrize("commits_redone", [0, 1])
def test_readers_that_do_not_wait_for_new_facts_wait_for_a_rebuild(workspace, commits_redone):
    workspace.configure(CANDIDATE)
    add(workspace, "a", "b")
    warehouse = workspace.warehouse
    [pairing] = candidates_of("support", warehouse.config)
    catch_up(warehouse)

    def begin_a_rebuild():
        warehouse.segments.clear()
        with Assembler(warehouse) as holder:
            holder.assemble({"w0": commits_redone})

    async def pending():
        worker = ShadowWorker(warehouse, None, pairing, ServedModels())
        return {run["trace_id"] for run in await worker.find(after_revision=1)}

    traces = {trace_of("a"), trace_of("b")}
    begin_a_rebuild()
    assert asyncio.run(pending()) == traces
    begin_a_rebuild()
    assert locate_traces(warehouse, traces).keys() == traces


def test_the_tables_cannot_be_read_unchecked_without_the_lock(workspace):
    add(workspace, "a")

    with pytest.raises(AssertionError, match="read the tables through"):
        workspace.warehouse.segments.read(lambda tables: tables.sql("FROM stored.runs").fetchall())
    with pytest.raises(AssertionError, match="read the tables through"):
        workspace.warehouse.segments.look_up("runs", "agent", ["support"])
