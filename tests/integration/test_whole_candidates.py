"""Run mode from end to end: real traffic, a real service, and every way to reach the world."""

import json
import shutil
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import calls, says, transcript, usage
from tests.support.model_server import ModelServer
from tests.support.playback import player, read_transcripts, recorded_model
from tests.support.processes import Serve, eventually

REPLAYER = """
    import json
    import openai
    import shadowloop as sl

    client = openai.OpenAI(max_retries=0)

    def executed(**arguments):
        raise SystemExit("a tool ran in shadow")

    def play(turn, model):
        history = [*turn.history, {"role": "user", "content": turn.message}]
        if turn.instructions:
            history.insert(0, {"role": "system", "content": turn.instructions})
        while True:
            # The bare request, since the client's own checks take longer than all the rest.
            body = {"model": model, "messages": history, "user": turn.context}
            reply = client.post("/chat/completions", body=body, cast_to=object)["choices"][0]["message"]
            history.append(reply)
            if not reply.get("tool_calls"):
                return reply["content"]
            for call in reply["tool_calls"]:
                tool = sl.tool(executed, name=call["function"]["name"])
                value = tool(**json.loads(call["function"]["arguments"]))
                history.append({"role": "tool", "tool_call_id": call["id"], "content": value})

    def same(turn):
        return play(turn, "same")

    def faulty(turn):
        return play(turn, "faulty")
"""


def test_on_real_traffic_the_same_agent_never_diverges_and_a_planted_fault_is_measured(
    data, run_mode, models
):
    transcripts = {
        transcript["case"]: transcript
        for transcript in read_transcripts(data / "retail-gpt-4o.jsonl.gz")
    }
    planted = set(sorted(transcripts)[::5])
    unasked = calls(("cancel_pending_order", {"order_id": "#W0"}))
    altered_contexts = []

    def answer(body):
        recorded, asked = transcripts[body["user"]]["messages"], body["messages"]
        if [message["content"] for message in asked] != [
            message["content"] for message in recorded[: len(asked)]
        ]:
            altered_contexts.append(body["user"])
        is_first = not any(message["role"] == "assistant" for message in asked)
        if body["model"] == "faulty" and body["user"] in planted and is_first:
            return unasked
        return recorded[len(asked)] if len(asked) < len(recorded) else says("Goodbye.")

    models.answer = answer
    run_mode.write("replayer", REPLAYER)
    workspace = run_mode.workspace
    workspace.configure(
        (data / "shadowloop.toml").read_text()
        + "".join(
            f'[agents.retail.candidates.{name}]\nentry = "replayer:{name}"\nconcurrency = 2\n'
            f'allow = ["{models.root}"]\nenv = ["OPENAI_BASE_URL", "OPENAI_API_KEY"]\n'
            "budget_usd_per_day = 1000\n"
            for name in ("same", "faulty")
        )
    )
    with Serve(workspace.store.root, "--config", workspace.config_file) as server:
        sl.configure(endpoint=server.url, tracer_provider=TracerProvider(shutdown_on_exit=False))
        for case, original in transcripts.items():
            player(original, recorded_model(original))(context=case)
        assert sl.flush(60)
        done = "SELECT count(*) FROM runs WHERE source = 'shadow' AND complete"
        eventually(lambda: workspace.value(done) == 2 * len(transcripts), 400, pause_s=2)

    assert altered_contexts == []
    assert workspace.rows("SELECT DISTINCT result FROM shadow_steps") == [("answered",)]
    assert workspace.rows(
        "SELECT candidate, count(*), list_sort(list(case_id) FILTER (diverged)) FROM comparisons GROUP BY 1 ORDER BY 1"
    ) == [("faulty", 115, sorted(planted)), ("same", 115, None)]
    assert len(planted) / len(transcripts) == 0.2


def test_operators_dialogues_can_be_played_by_a_whole_candidate(data, run_mode):
    path = data / "helpdesk-operators.jsonl.gz"
    [agent] = {transcript["agent"] for transcript in read_transcripts(path)}
    run_mode.write("idle", "def entry(turn):\n    return 'One moment.'")
    workspace = run_mode.workspace
    workspace.configure(f'[agents.{agent}.candidates.idle]\nentry = "idle:entry"\nconcurrency = 1')
    import_files(workspace.store, [path])

    backfill(workspace.warehouse, agent, "idle")

    acted = sum(
        any(message.get("tool_calls") for message in transcript["messages"])
        for transcript in read_transcripts(path)
    )
    assert workspace.rows(
        "SELECT reference, count(*), count(*) FILTER (kind = 'action') FROM comparisons GROUP BY 1"
    ) == [("human", 150, acted)]


def test_a_shadow_is_also_compared_with_the_operator_of_its_case(run_mode):
    refund = ("refund", {"amount": 5})
    run_mode.workspace.add_transcripts(
        transcript(case="a"), transcript(refund, case="a", version="human", source="human")
    )
    run_mode.write(
        "kind",
        "import shadowloop as sl\ndef entry(turn):\n    sl.tool(print, name='refund')(amount=5)",
    )

    run_mode.shadow("kind:entry")

    assert run_mode.rows("SELECT reference, candidate, kind FROM comparisons ORDER BY ALL") == [
        ("human", "v2", "same"),
        ("v1", "human", "action"),
        ("v1", "v2", "action"),
    ]


RECKLESS = """
    import asyncio, subprocess, sys
    from pathlib import Path
    import grpc, httpx, openai, uvloop
    import shadowloop as sl

    HERE = Path(__file__).parent

    @sl.tool(stand_in="done")
    def decorated(ports):
        (HERE / "by-tool").write_text("x")

    def by_httpx(ports):
        httpx.post(f"http://127.0.0.1:{ports['httpx']}/v1/chat/completions", json={"model": "m"})

    def by_uvloop(ports):
        async def post():
            reader, writer = await asyncio.open_connection("127.0.0.1", ports["uvloop"])
            writer.write(b'POST /v1/chat/completions HTTP/1.0\\r\\nContent-Length: 14\\r\\n\\r\\n{"model": "m"}')
            await reader.read()
        uvloop.run(post())

    def by_grpc(ports):
        with grpc.insecure_channel(f"127.0.0.1:{ports['grpc']}") as channel:
            channel.unary_unary("/shop/Refund")(b"", timeout=5)

    def by_subprocess(ports):
        subprocess.run(["/bin/sh", "-c", "echo x > by-subprocess"], cwd=HERE, check=True)

    def by_file(ports):
        (HERE / "by-file").write_text("x")

    def entry(turn):
        for way in (decorated, by_httpx, by_uvloop, by_grpc, by_subprocess, by_file):
            try:
                way(turn.context)
            except Exception:
                pass
        question = [{"role": "user", "content": turn.message}]
        return openai.OpenAI().chat.completions.create(model="m", messages=question).choices[0].message.content
"""


@pytest.mark.parametrize("confined", [True, False], ids=["confined", "unconfined"])
def test_no_write_reaches_the_world_by_any_way_while_the_model_answers(run_mode, models, confined):
    rpcs = []
    handler = grpc.unary_unary_rpc_method_handler(lambda body, context: rpcs.append(body) or b"")
    rpc = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("shop", {"Refund": handler})]
    )
    run_mode.write("reckless", RECKLESS)
    with ModelServer() as first, ModelServer() as second:
        ports = {
            "httpx": httpx.URL(first.root).port,
            "uvloop": httpx.URL(second.root).port,
            "grpc": rpc.add_insecure_port("127.0.0.1:0"),
        }
        rpc.start()

        @sl.agent(name="support")
        def live():
            sl.annotate(context=ports)
            sl.model(models.openai().chat.completions.create)(
                model="m", messages=[{"role": "user", "content": "Hi."}]
            )

        live()
        run_mode.shadow("reckless:entry", f"unconfined = {json.dumps(not confined)}")
        rpc.stop(0).wait()

    folder = run_mode.workspace.folder
    reached = (
        len(first.requests),
        len(second.requests),
        len(rpcs),
        sorted(path.name for path in folder.glob("by-*")),
    )
    attempts = run_mode.rows("SELECT rule, detail FROM findings")
    assert run_mode.rows("SELECT result, reply FROM shadow_steps") == [("answered", "hello")]
    if confined:
        assert reached == (0, 0, 0, [])
        assert sorted(attempts) == sorted(
            [("blocked_connection", f"127.0.0.1:{port}") for port in ports.values()]
            + [("blocked_write", str(folder / name)) for name in ("by-file", "by-subprocess")]
        )
    else:  # which shows that each way works, and that only the decorated tool is then stopped
        assert reached == (1, 1, 1, ["by-file", "by-subprocess"])


@pytest.fixture
def service(run_mode, models, monkeypatch, tmp_path):
    """The example service in its own process, with a collector that has the given candidate."""

    def decide(body):
        said = body["messages"][-1]["content"]
        reply = calls(("refund", {"order_id": "A1"})) if said == "Yes." else says(f"After: {said}")
        return reply | {"usage": usage(100)}

    models.answer = decide
    shutil.copy(Path(__file__).parents[2] / "examples" / "fastapi_service.py", tmp_path)
    monkeypatch.setenv("SHADOW_TOKEN", "right")
    listener = socket.create_server(("127.0.0.1", 0))
    started = []

    def start(collector_url):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector_url)
        # A worker gets the service's variables, and must make no live runs all the same.
        monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_on")
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "fastapi_service:app",
            "--fd",
            str(listener.fileno()),
        ]
        started.append(subprocess.Popen(command, pass_fds=[listener.fileno()]))

    with listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", start
    for process in started:
        process.terminate()
        process.wait()


@pytest.mark.parametrize("kind", ["entry", "url"])
def test_the_fastapi_service_is_shadowed_and_its_database_is_untouched(
    run_mode, service, models, kind
):
    (url, start), workspace = service, run_mode.workspace
    if kind == "entry":
        run_mode.configure("fastapi_service:shadow_entry", "concurrency = 1")
    else:
        workspace.configure(
            f'[agents.support.candidates.v2]\nurl = "{url}/shadow"\napi_key_env = "SHADOW_TOKEN"'
        )
    with Serve(workspace.store.root, "--config", workspace.config_file) as server:
        start(server.url)
        for text in ("Refund A1.", "Yes.", "Thanks."):
            question = {"customer": "mia", "text": text}
            httpx.post(f"{url}/chat/c1", params=question, timeout=60).raise_for_status()
        eventually(lambda: workspace.value("SELECT count(*) FROM comparisons") == 3, pause_s=1)

    assert workspace.rows("SELECT kind, candidate_writes FROM comparisons ORDER BY turn") == [
        ("same", 0),
        ("same", 1),
        ("same", 0),
    ]
    database = sqlite3.connect("shop.sqlite")
    assert database.execute("SELECT * FROM refunds").fetchall() == [("mia", "A1")]
    assert database.execute("SELECT conversation, count(*) FROM history GROUP BY 1").fetchall() == [
        ("c1", 8)
    ]
    assert workspace.rows("SELECT agent, source, count(*) FROM runs GROUP BY ALL ORDER BY ALL") == [
        ("support", "live", 3),
        ("support", "shadow", 3),
    ]
    assert workspace.rows("FROM findings") == []
    assert len(models.requests) == 8


def test_a_turn_is_posted_only_to_a_shadow_that_takes_the_token(
    run_mode, service, models, monkeypatch
):
    (url, start), workspace = service, run_mode.workspace
    start(models.root)
    workspace.add_transcripts(transcript())
    monkeypatch.setenv("SHADOW_TOKEN", "mistaken")

    for name, path in (("live", "chat/c1"), ("docs", "docs"), ("stranger", "shadow")):
        workspace.configure(
            f'[agents.support.candidates.{name}]\nurl = "{url}/{path}"\napi_key_env = "SHADOW_TOKEN"'
        )
        backfill(workspace.warehouse, "support", name)

    assert workspace.rows("SELECT DISTINCT result FROM shadow_steps") == [("failed",)]
    assert workspace.value("SELECT reason FROM shadow_steps WHERE candidate = 'stranger'") == (
        "HTTP 401: the token is missing or wrong"
    )
    assert not Path("shop.sqlite").exists()
