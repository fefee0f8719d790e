import asyncio
import contextlib
import itertools
import shutil
import socket
import time

import pytest
from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from shadowloop.server.app.serve import run_server
from shadowloop.server.candidates import retries
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.shadowing import scheduler
from shadowloop.server.shadowing.backfill import backfill
from shadowloop.server.shadowing.experiments import candidates_of
from shadowloop.server.shadowing.worker import ShadowWorker
from shadowloop.server.storage.fact_writer import Committer, FactWriter
from tests.support.chats import says, transcript
from tests.support.loops import loop, scripted
from tests.support.model_server import Raw
from tests.support.processes import eventually


@pytest.fixture
def serve(workspace, models):
    @contextlib.contextmanager
    def serve(table="support", settings="", url=models.url, agent="control = false\njudge = false"):
        candidate = f'[agents.{table}.candidates.mini]\nmodel = "m"\nbase_url = "{url}"\n{settings}'
        workspace.configure(f"[agents.{table}]\n{agent}\n{candidate}" if table else "")
        with run_server(workspace.warehouse, 0) as address:
            sl.configure(endpoint=address, tracer_provider=TracerProvider(shutdown_on_exit=False))
            yield

    return serve


def talk(case, version="v1"):
    @sl.agent(name="support", version=version)
    def handle():
        sl.annotate(case=case)
        return loop(scripted(says("hello")), {})

    handle()
    assert sl.flush()


def mirrored_once(workspace, case):
    """Steps are taken in order, so whatever came before `case` has been taken or passed over."""
    query = "SELECT case_id FROM comparisons WHERE mode = 'step' ORDER BY 1"
    eventually(lambda: (case,) in workspace.rows(query))
    return [value for (value,) in workspace.rows(query)]


@pytest.mark.parametrize("table", ["support", '"*"'])
def test_serve_takes_new_runs_and_shadow_beside_it_takes_the_old(workspace, models, serve, table):
    workspace.add_transcripts(transcript(case="imported"))
    with serve(table=None):
        talk("before")
    with serve(table):
        talk("after")
        assert mirrored_once(workspace, "after") == ["after"]

        backfill(workspace.warehouse, "support", "mini")

    assert mirrored_once(workspace, "before") == ["after", "before", "imported"]
    assert len(models.requests) == 3


def test_the_candidate_and_the_control_follow_a_deploy(workspace, models, serve, caplog):
    query = "SELECT reference, candidate, count(*) FROM comparisons GROUP BY ALL ORDER BY ALL"
    before = [("v1", "mini", 1), ("v1", "v1", 1)]
    with serve(agent=""):
        talk("old")
        eventually(lambda: workspace.rows(query) == before)

        for number in range(20):
            talk(f"new-{number}", version="v2")

        eventually(lambda: workspace.rows(query) == [*before, ("v2", "mini", 20), ("v2", "v2", 20)])
    assert "of support v1 not mirrored" not in caplog.text


def test_raising_the_sample_does_not_spend_on_past_traffic(workspace, serve):
    with serve(settings="sample = 0"):
        talk("passed over")
    with serve(settings="sample = 1\nconcurrency = 1"):
        talk("new")
        assert mirrored_once(workspace, "new") == ["new"]


def test_shadowing_goes_on_after_the_tables_are_deleted(workspace, serve):
    with serve():
        for case in "abc":
            talk(case)
            mirrored_once(workspace, case)
        shutil.rmtree(workspace.tables.rename(workspace.folder / "deleted"))
        talk("d")
        assert mirrored_once(workspace, "d") == ["a", "b", "c", "d"]


def test_a_candidate_that_is_down_is_deferred_and_has_not_failed(workspace, serve, monkeypatch):
    monkeypatch.setattr(retries, "MAX_OUTAGE_S", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{closed.getsockname()[1]}"
        with serve(settings="retries = 0", url=f"http://user:secret@{host}/v1"):
            talk("a")
            eventually(lambda: workspace.rows("FROM shadow_steps"))

    assert workspace.rows("SELECT result, reason FROM shadow_steps") == [
        ("skipped", f"the provider is unavailable: the connection to {host} failed")
    ]


def test_serve_takes_up_what_an_outage_deferred_with_no_new_traffic(
    workspace, models, serve, monkeypatch, caplog
):
    monkeypatch.setattr(retries, "MAX_OUTAGE_S", 0)
    monkeypatch.setattr(retries, "FIRST_WAIT_S", 0.01)
    monkeypatch.setattr(scheduler, "RETRY_S", 0.3)
    up = set()

    def answer(body):
        role = "judge" if "response_format" in body else "shadow"
        text = '{"reason": "Alike.", "verdict": "same"}' if role == "judge" else "good day to you"
        return says(text) if role in up else Raw(429)

    models.answer = answer
    with serve(agent=""):
        talk("a")
        eventually(lambda: workspace.rows("SELECT result FROM shadow_steps") == [("skipped",)] * 2)
        up.add("shadow")
        eventually(lambda: "from the judge (1 so far): the provider is unavailable" in caplog.text)
        up.add("judge")
        eventually(
            lambda: workspace.rows("SELECT reply_differs FROM comparisons") == [(False,)] * 2
        )

    assert (
        sorted(outcome.result for outcome in workspace.outcomes())
        == ["answered"] * 2 + ["skipped"] * 2
    )


def test_a_misspelt_agent_is_said_loudly(serve, caplog):
    with serve(table="suport"):
        talk("a")
        eventually(
            lambda: (
                'agent "suport" has no runs, among 1 in the store; did you mean "support"?'
                in caplog.text
            )
        )


def test_rules_for_a_misspelt_agent_are_noted_but_not_those_for_one_yet_to_come(workspace):
    workspace.add_transcripts(transcript(agent="support"))
    rule = 'assertions.order = [{ first = "get_order", then = "refund" }]'
    workspace.configure(f"[agents.suport]\n{rule}\n[agents.billing]\n{rule}")

    assert workspace.report()["notes"] == [
        'agent "suport" has no runs, among 1 in the store; did you mean "support"?'
    ]


def test_live_runs_of_another_version_are_said_loudly(serve, caplog):
    with serve():
        talk("a", version="v1")
        talk("b", version="v2")
        eventually(lambda: "1 run of support v2 not mirrored" in caplog.text)


def test_the_log_says_once_what_was_spent_and_how_to_raise_it(workspace, serve, models, caplog):
    with serve(settings="budget_usd_per_day = 0"):
        talk("one")
        talk("two")
        eventually(lambda: workspace.value("SELECT count(DISTINCT run_id) FROM shadow_steps") == 2)

    assert not models.requests
    assert caplog.text.count("$0.00 of the budget of $0 a day is spent today (UTC); to raise") == 1


def test_shadowing_goes_on_once_a_clock_that_was_ahead_is_put_right(workspace, serve, monkeypatch):
    real_ns, ahead_ns = time.time_ns, [365 * 86_400 * 10**9]
    monkeypatch.setattr(time, "time_ns", lambda: real_ns() + ahead_ns[0])
    with serve():
        ahead_ns[0] = 0

        eventually(lambda: talk("next") or workspace.rows("FROM comparisons"), pause_s=0.5)

    assert workspace.value("SELECT max(received_at) <= now() FROM stored.runs")


def test_an_assembled_run_is_shadowed_once_without_waiting_for_later_facts(workspace, models):
    """Nothing else assembles here, so a worker that waited would do that itself."""
    workspace.configure(f'[agents.support.candidates.m]\nmodel = "m"\nbase_url = "{models.url}"')
    warehouse = workspace.warehouse
    workspace.add_transcripts(transcript(case="old"))
    catch_up(warehouse)
    revision = warehouse.progress().revision

    async def follow(worker):
        async def take():
            calls = await worker.start(await worker.find(revision))
            await asyncio.gather(*itertools.chain(*calls.values()))

        for case in range(3):
            workspace.add_transcripts(transcript(("get", {}), case=case))
            catch_up(warehouse)
            assembled = warehouse.watermarks()
            for _ in range(3):  # its outcomes are stored, and the tables still call it pending
                await take()
            assert warehouse.watermarks() == assembled
            assert len(models.requests) == 2 * (case + 1)
        await worker.finish()

    with FactWriter(workspace.store) as writer, Committer(writer) as committer:
        [pairing] = candidates_of("support", warehouse.config)
        asyncio.run(follow(ShadowWorker(warehouse, committer, pairing, ServedModels())))
