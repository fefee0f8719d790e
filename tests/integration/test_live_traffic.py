"""Real clients, the real SDK and `serve` in its own process, end to end."""

import json
import sqlite3
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from shadowloop.server.app.background import listen, serve_http
from shadowloop.server.ingest.importer import import_files
from tests.support.chats import calls, result, says, schema, usage, user
from tests.support.model_server import ModelServer
from tests.support.playback import player, read_transcripts
from tests.support.processes import Serve, eventually
from tests.support.workspace import Workspace, without_defaults

LIVE = "JOIN runs USING (run_id) WHERE source = 'live' ORDER BY ALL"
SAME_IN_BOTH = [
    "SELECT agent, version, case_id, trial, success, complete, status, steps, tool_calls, input_tokens FROM runs WHERE source = 'live' ORDER BY ALL",
    f"SELECT case_id, step, turn, model, context_tokens, tokens_estimated FROM steps {LIVE}",
    f"SELECT case_id, step, position, tool, arguments, result, failed, effect FROM tool_calls {LIVE}",
    f"SELECT case_id, step, rule, detail FROM findings {LIVE}",
]


def test_played_transcripts_match_the_imported_ones_and_every_step_is_shadowed(
    data, workspace, models, tmp_path
):
    path = data / "retail-gpt-4o.jsonl.gz"
    transcripts = read_transcripts(path)
    figures = json.loads((data / "expected.json").read_text())["files"][path.name]
    questions = sorted(
        json.dumps([transcript["messages"][:position], transcript["tools"]], sort_keys=True)
        for transcript in transcripts
        for position, message in enumerate(transcript["messages"])
        if message["role"] == "assistant"
    )
    models.answer = lambda body: transcripts[int(body["user"])]["messages"][len(body["messages"])]
    create = models.openai().chat.completions.create
    tools_run = []

    def play(number):
        player(
            transcripts[number],
            lambda **request: create(**request, user=str(number)),
            tools_run.append,
        )()

    with ModelServer() as candidate:
        candidate.answer = lambda body: calls(("cancel_pending_order", {"order_id": "#W0"}))
        settings = without_defaults((data / "shadowloop.toml").read_text())
        workspace.configure(
            f'{settings}\n[agents.retail.candidates.rash]\nmodel = "m"\nbase_url = "{candidate.url}"'
            "\n[prices.m]\ninput = 0\noutput = 0"
        )
        with Serve(workspace.store.root, "--config", workspace.config_file) as server:
            sl.configure(
                endpoint=server.url, tracer_provider=TracerProvider(shutdown_on_exit=False)
            )
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(play, range(len(transcripts))))
            assert sl.flush(60)
            eventually(lambda: len(candidate.requests) >= figures["steps"], 240)
            eventually(
                lambda: workspace.value("SELECT count(*) FROM comparisons") == figures["steps"]
            )

    imported = Workspace(tmp_path / "imported")
    imported.configure(settings)
    import_files(imported.store, [path])
    for query in SAME_IN_BOTH:
        assert workspace.rows(query) == imported.rows(query)
    assert (
        sorted(
            json.dumps([request["messages"], request["tools"]], sort_keys=True)
            for request in candidate.requests
        )
        == questions
    )
    assert (
        workspace.value("SELECT count(*) FROM runs WHERE source = 'shadow' AND complete")
        == figures["runs"]
    )
    assert len(tools_run) == figures["tool_calls"]


class Orders:
    def __init__(self, database):
        self.database = database

    @sl.tool(effect="write")
    async def refund(self, connection, order_id):
        connection.execute("INSERT INTO refunds VALUES (?)", [order_id])
        return "refunded"


def chat_service(client, database, decorated):
    app, orders = FastAPI(), Orders(database)
    chat = sl.model(client.chat.completions.create)

    async def answer(conversation, text):
        sl.annotate(conversation=conversation)
        connection = sqlite3.connect(database, isolation_level=None)

        def add(message):
            connection.execute(
                "INSERT INTO history VALUES (?, ?)", [conversation, json.dumps(message)]
            )

        add(user(text))
        while True:
            stored = connection.execute(
                "SELECT message FROM history WHERE conversation = ? ORDER BY rowid", [conversation]
            )
            history = [json.loads(message) for (message,) in stored]
            said, arguments = "", ""
            async for chunk in await chat(
                model="gpt-4o", messages=history, tools=[schema("refund", "order_id")], stream=True
            ):
                for choice in chunk.choices:
                    arguments += "".join(
                        call.function.arguments for call in choice.delta.tool_calls or ()
                    )
                    if choice.delta.content:
                        said += choice.delta.content
                        yield choice.delta.content
            if not arguments:
                add(says(said))
                return
            add(calls(("refund", json.loads(arguments))))
            add(result(await orders.refund(connection, **json.loads(arguments))))

    mark = sl.agent(name="support", version="v1", breaker=sl.Breaker())
    reply = mark(answer) if decorated == "generator" else answer

    async def endpoint(conversation: str, text: str):
        return StreamingResponse(reply(conversation, text))

    app.post("/chat/{conversation}")(mark(endpoint) if decorated == "endpoint" else endpoint)
    return app


@pytest.mark.parametrize("decorated", ["endpoint", "generator"])
def test_a_fastapi_chat_service_gives_whole_runs_joined_into_conversations(
    workspace, models, tmp_path, decorated
):
    def decide(body):
        messages = body["messages"]
        reply = {
            2: says("Shall I refund it?"),
            4: calls(("refund", {"order_id": messages[0]["content"]})),
            6: says("It is refunded."),
        }
        return reply[len(messages) + 1] | {"usage": usage(100 * len(messages))}

    def converse(number):
        return [
            httpx.post(f"{url}/chat/c{number}", params={"text": text}, timeout=60).text
            for text in (f"A{number}", "yes")
        ]

    models.answer = decide
    database = tmp_path / "shop.sqlite"
    sqlite3.connect(database).executescript(
        "CREATE TABLE history (conversation, message); CREATE TABLE refunds (order_id)"
    )
    app = chat_service(models.openai(openai.AsyncOpenAI), database, decorated)
    with (
        Serve(workspace.store.root) as server,
        serve_http(app, listen(0)) as url,
        ThreadPoolExecutor(8) as pool,
    ):
        sl.configure(endpoint=server.url, tracer_provider=TracerProvider(shutdown_on_exit=False))
        assert list(pool.map(converse, range(8))) == [["Shall I refund it?", "It is refunded."]] * 8
        assert sl.flush()

        assert workspace.rows(
            """SELECT conversation_id, count(DISTINCT run_id), bool_and(complete AND status = 'ok'),
                   list([turn, step, context_tokens] ORDER BY started_at, step)
               FROM runs JOIN steps USING (run_id) GROUP BY 1 ORDER BY 1"""
        ) == [
            (f"c{number}", 2, True, [[1, 1, 100], [2, 1, 300], [2, 2, 500]]) for number in range(8)
        ]
        assert workspace.rows(
            "SELECT case_id, arguments, result FROM tool_calls JOIN runs USING (run_id) ORDER BY 1"
        ) == [(f"c{number}", f'{{"order_id": "A{number}"}}', "refunded") for number in range(8)]
        assert workspace.rows("FROM comparisons") == []


def test_the_readmes_agent_and_configuration_work_as_written(workspace, models, monkeypatch):
    def block(language):
        readme = (Path(__file__).parents[2] / "README.md").read_text()
        return readme.split(f"```{language}\n")[1].split("```")[0]

    assert list(tomllib.loads(block("toml"))["agents"]["support"]["candidates"]) == ["mini"]
    workspace.configure(f'{block("toml")}base_url = "{models.url}"')
    models.answer = lambda body: (
        says("It has shipped.")
        if body["messages"][1:]
        else calls(("get_order", {"order_id": "A17"}))
    )
    with Serve(workspace.store.root, "--config", workspace.config_file) as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        monkeypatch.setenv("OPENAI_BASE_URL", models.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        printed = subprocess.check_output([sys.executable, "-c", block("python")], text=True)
        compared = "SELECT candidate, kind FROM comparisons ORDER BY ALL"
        with_control = [("mini", "same")] * 2 + [("v1", "same")] * 2
        eventually(lambda: workspace.rows(compared) == with_control)

    assert printed == "It has shipped.\n"
