import json
import os
import subprocess
import sys
from pathlib import Path

from shadowloop.formats import apis
from shadowloop.server.app.serve import run_server
from shadowloop.server.candidates.requests import build_question, load_whole_runs
from shadowloop.server.config.candidates import Candidate
from tests.support.chats import calls, says

WAYS = ("chat", "claude", "graph", "responses", "streamed")
AGENTS = sorted(
    [
        *(f"{sdk}-{way}" for sdk in ("langfuse", "langsmith") for way in WAYS),
        "langfuse-graph-and-client",
    ]
)


def answer(body):
    names = ("prompt_tokens", "completion_tokens", "total_tokens")
    if "claude" in body["model"]:
        names = ("input_tokens", "output_tokens")
    if "shipped" in json.dumps(body):
        return says("It has shipped.", usage=dict(zip(names, (60, 5, 65), strict=False)))
    usage = dict(zip(names, (50, 10, 60), strict=False))
    return calls(("get_order", {"order_id": "A17"}), usage=usage)


def test_the_real_sdks_give_the_plain_loops_steps_and_can_be_shadowed(workspace, models):
    models.answer = answer
    with run_server(workspace.warehouse, 0) as url:
        settings = {
            "OPENAI_BASE_URL": models.url,
            "ANTHROPIC_BASE_URL": models.root,
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "LANGSMITH_API_KEY"), "none"),
            **dict.fromkeys(("OTEL_EXPORTER_OTLP_ENDPOINT", "LANGSMITH_ENDPOINT"), url),
            "LANGFUSE_BASE_URL": url,
            "LANGFUSE_OTEL_TRACES_EXPORT_PATH": "v1/traces",
        }
        command = [sys.executable, "-m", "tests.support.observed"]
        root = Path(__file__).parents[4]
        subprocess.run(command, env=os.environ | settings, cwd=root, check=True, timeout=120)

    assert workspace.rows(
        "SELECT agent, conversation_id, version, complete, steps, input_tokens, output_tokens "
        "FROM runs ORDER BY agent"
    ) == [(agent, agent, "v1", True, 2, 110, 15) for agent in AGENTS]
    assert workspace.rows(
        "SELECT step, tool, arguments->>'order_id', result, failed, duration_s > 0 FROM tool_calls"
    ) == [(1, "get_order", "A17", "A17 has shipped", False, True)] * len(AGENTS)

    trace_ids = [trace_id for (trace_id,) in workspace.rows("SELECT trace_id FROM runs")]
    for run, trace in load_whole_runs(workspace.warehouse, trace_ids).values():
        agent = run.agent
        assert trace.users == {f"user of {agent}"}
        assert [step.decision.text for step in run.steps] == ["", "It has shipped."], agent
        assert [call.origin for call in run.calls] == ["model"], agent
        questions = (build_question(run, step, Candidate(model="m")) for step in run.steps)
        first, second = (apis.dump_request("chat", asked.prompt, "m").body for asked in questions)
        system, user, asked, result = second["messages"]
        assert first["messages"] == [system, user]
        assert system == {"role": "system", "content": "Be brief."}
        assert user["content"].startswith("Where is A17? My password: [masked:")
        assert asked["tool_calls"][0]["function"]["name"] == "get_order"
        assert result == {"role": "tool", "tool_call_id": "call_0", "content": "A17 has shipped"}
        assert [tool["function"]["name"] for tool in first["tools"]] == ["get_order"]
        sent = {key: first[key] for key in first.keys() - {"model", "messages", "tools", "store"}}
        assert sent == ({"max_tokens": 99} if "claude" in agent else {"temperature": 0.5}), agent
