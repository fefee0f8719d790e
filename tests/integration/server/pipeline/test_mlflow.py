import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq

from shadowloop.server.app.serve import run_server
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import calls, says, usage
from tests.support.workspace import NO_DEFAULTS


def answer(body):
    is_claude = "claude" in body["model"]
    used = {"input_tokens": 100, "output_tokens": 10} if is_claude else usage(100, 10)
    if "has shipped" in json.dumps(body):
        return says("It has shipped.", usage=used)
    return calls(("get_order", {"order_id": "A17"}), usage=used)


def question(request):
    return {name: value for name, value in request.items() if name not in ("store", "stream")}


def test_the_mlflow_sdk_gives_runs_whose_steps_are_asked_again_as_they_were(workspace, models):
    models.answer = answer
    with run_server(workspace.warehouse, 0) as url:
        settings = {
            "OPENAI_BASE_URL": models.url,
            "ANTHROPIC_BASE_URL": models.root,
            "OPENAI_API_KEY": "none",
            "ANTHROPIC_API_KEY": "none",
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{url}/v1/traces",
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_TRACKING_URI": (workspace.folder / "mlruns").as_uri(),
        }
        subprocess.run(
            [sys.executable, "-m", "tests.support.mlflow_traced"],
            env=os.environ | settings,
            cwd=Path(__file__).parents[4],
            check=True,
            timeout=120,
        )

    assert workspace.rows(
        "SELECT agent, conversation_id, steps, tool_calls, input_tokens, output_tokens FROM runs ORDER BY 2"
    ) == [
        ("gpt", "chat-1", 2, 1, 200, 20),
        ("claude", "chat-2", 2, 1, 200, 20),
        ("graph", "chat-3", 2, 1, 200, 20),
    ]
    assert workspace.rows("SELECT DISTINCT tool, result, failed FROM tool_calls") == [
        ("get_order", "A17 has shipped", False)
    ]
    assert workspace.rows("SELECT rule FROM findings") == []
    stored = workspace.store.root.rglob("*.parquet")
    assert "hunter2" not in str([pq.read_table(path).to_pylist() for path in stored])

    live = list(models.requests)
    models.requests.clear()
    for agent, model in (("gpt", "gpt-4o"), ("claude", "claude-haiku-4-5"), ("graph", "gpt-4o")):
        workspace.configure(
            f'{NO_DEFAULTS}[agents."*".candidates.same]\nmodel = "{model}"\n'
            f'base_url = "{models.url}"\nconcurrency = 1\n'
        )
        backfill(workspace.warehouse, agent, "same")
    assert list(map(question, models.requests)) == list(map(question, live))
