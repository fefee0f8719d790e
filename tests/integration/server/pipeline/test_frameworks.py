"""Real frameworks under real instrumentation, which know only the address of a real `serve`."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from shadowloop.server.normalize.span_reader import SpanReader
from shadowloop.server.normalize.spans import decode_span
from shadowloop.server.pipeline.assembler import locate_traces
from shadowloop.server.shadowing.backfill import backfill
from shadowloop.server.shadowing.doctor import diagnose
from shadowloop.server.storage.fact_reader import FactReader
from tests.support.chats import calls, says, usage
from tests.support.frameworks import name_of
from tests.support.model_server import ModelServer, Raw, _response
from tests.support.processes import Serve
from tests.support.workspace import NO_DEFAULTS, Workspace

MIRRORED = [
    "langgraph+oi-langchain",
    "langgraph+oi-langchain+openinference",
    "langgraph-streamed+oi-langchain+openinference",
    "langgraph-request+oi-langchain+genai",
    "langgraph-responses+oi-langchain",
    "agents+oi-agents",
    "agents+oi-agents+openinference",
    "agents-chat+oi-agents+openinference",
    "agents+logfire-openai_agents",
    "agents-chat+logfire-openai_agents",
    "llama+oi-llama",
    "llama+oi-llama+openinference",
    "llama-request+logfire-openai",
    "autogen+openinference",
    "autogen+oi-autogen+openinference",
    "pydantic+logfire-pydantic_ai",
    "pydantic+logfire-pydantic_ai+logfire-openai",
    "responses+openinference",
    "responses+openllmetry",
    "responses+genai",
    "responses+logfire-openai",
]
WITHOUT_TOOLS = ["agents-chat+oi-agents", "autogen+oi-autogen"]
CHAINED = [
    "agents-chained+oi-agents",
    "agents-chained+logfire-openai_agents",
    "responses-chained+openinference",
]
CHAINED_UNSAID = [f"responses-chained+{name}" for name in ("genai", "logfire-openai")]
# With the status of the first run. The middleware pauses before the tool has a span.
APPROVED = {
    "langgraph-interrupt+oi-langchain": "paused",
    "langgraph-middleware+oi-langchain": "ok",
    "pydantic-approval+logfire-pydantic_ai": "paused",
}
HOSTED = ["hosted+openinference", "hosted+genai", "langgraph-hosted+oi-langchain"]
OTHERS = ["autogen", "langgraph-nested+oi-langchain", "hosted+logfire-openai"]
SCENARIOS = [*MIRRORED, *WITHOUT_TOOLS, *CHAINED, *CHAINED_UNSAID, *APPROVED, *HOSTED, *OTHERS]

# As the real API does, a response repeats these of its request.
ECHOED = ("instructions", "previous_response_id", "temperature", "tools")
HOSTED_CALLS = [
    {
        "type": "web_search_call",
        "id": "ws_1",
        "status": "completed",
        "action": {"type": "search", "query": "A17"},
    },
    {
        "type": "mcp_call",
        "id": "mcp_1",
        "server_label": "shop",
        "name": "refund",
        "arguments": '{"order_id":"A17"}',
        "error": "declined",
        "status": "failed",
    },
]
IMAGE = {
    "created": 1,
    "data": [{"b64_json": "AAAA"}],
    "usage": {"input_tokens": 10, "output_tokens": 1000, "total_tokens": 1010},
}


def decide(body):
    """Looks the order up, tries a refund, and replies."""
    context = json.dumps(body.get("messages") or body["input"])
    if "call_b" in context or body.get("tools") == [{"type": "web_search"}]:
        message, tokens = says("It has shipped."), (200, 5)
    elif "call_a" in context:
        message, tokens = calls(("refund", {"order_id": "A17"}, "call_b")), (150, 12)
    else:
        message, tokens = calls(("get_order", {"order_id": "A17"}, "call_a")), (100, 10)
    return message | {"usage": usage(*tokens) | {"total_tokens": sum(tokens)}}


def answer(body):
    if "messages" in body:
        return decide(body)
    if "input" not in body:
        return Raw(200, json.dumps(IMAGE).encode())
    response = _response(decide(body), body["model"]) | {name: body.get(name) for name in ECHOED}
    if body["tools"] == [{"type": "web_search"}]:
        response["output"][:0] = HOSTED_CALLS
    return Raw(200, json.dumps(response | {"top_p": 1.0}).encode())


class Played:
    def __init__(self, workspace, models):
        self.workspace, self.models = workspace, models
        self.asked = defaultdict(list)
        for headers, body in zip(models.headers, models.requests, strict=True):
            self.asked[headers["authorization"].removeprefix("Bearer ")].append(body)
        self.diagnoses = {
            diagnosis.agent: diagnosis for diagnosis in diagnose(workspace.warehouse).agents
        }

    def rows(self, scenario, columns, view=None):
        source = f"{view} JOIN runs USING (run_id)" if view else "runs"
        order = "runs.started_at, step" if view else "started_at"
        return self.workspace.rows(
            f"SELECT {columns} FROM {source} WHERE agent = '{name_of(scenario)}' AND source = 'live' ORDER BY {order}"
        )

    def mirror(self, scenario):
        self.models.requests.clear()
        backfill(self.workspace.warehouse, name_of(scenario), "mini")
        return list(self.models.requests)

    def model_spans(self, scenario):
        """The attributes of its model spans, as the dialects have translated them."""
        warehouse = self.workspace.warehouse
        places = locate_traces(warehouse, [trace for (trace,) in self.rows(scenario, "trace_id")])
        reader = SpanReader(warehouse.config, keep_prompts=False)
        facts = FactReader(warehouse.store).of_traces(places)
        spans = [reader.translate(decode_span(fact))[1] for fact in facts if fact.kind == "span"]
        return [
            span.attributes
            for span in sorted(spans, key=lambda span: span.start_ns)
            if span.attributes.get("gen_ai.operation.name") == "chat"
        ]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("frameworks"))
    outside = ("OTEL_", "OPENAI_", "LANGSMITH_", "LANGCHAIN_", "LOGFIRE_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(outside)}
    with ModelServer() as models:
        models.answer = answer
        # The role `web` would evaluate the alerts of forty agents all the while.
        options = "--config", workspace.config_file, "--role", "ingest,assemble"
        with Serve(workspace.store.root, *options, env=env) as serve:
            settings = {
                "OPENAI_BASE_URL": models.url,
                "OTEL_EXPORTER_OTLP_ENDPOINT": serve.url,
                "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only",
            }
            subprocess.run(
                [sys.executable, "-m", "tests.support.frameworks", *SCENARIOS],
                env=env | settings,
                cwd=Path(__file__).parents[4],
                check=True,
                timeout=600,
            )
        workspace.configure(
            NO_DEFAULTS
            + f'[agents."*".candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"\nconcurrency = 1'
        )
        yield Played(workspace, models)


def question(request):
    """A chat or Responses request as what was said, who said it, and the tools on offer."""
    said = [("system", request["instructions"])] if "instructions" in request else []
    for item in request.get("messages") or request["input"]:
        if item.get("type") == "function_call":
            said.append((item["call_id"], item["name"], json.loads(item["arguments"])))
        elif item.get("type") == "function_call_output":
            said.append((item["call_id"], item["output"]))
        elif item["role"] == "tool":
            said.append((item["tool_call_id"], item["content"]))
        elif item.get("content"):
            said.append((item["role"], item["content"]))
        for call in item.get("tool_calls", ()):
            function = call["function"]
            said.append((call["id"], function["name"], json.loads(function["arguments"])))
    tools = [tool.get("function", tool) for tool in request["tools"]]
    return said, [(tool["name"], tool.get("description"), tool["parameters"]) for tool in tools]


@pytest.mark.parametrize("scenario", MIRRORED + WITHOUT_TOOLS + CHAINED + CHAINED_UNSAID)
def test_a_framework_gives_one_run_with_the_plain_loops_steps_and_calls(played, scenario):
    [(_, refusal)] = question(played.asked[name_of(scenario)][-1])[0][-1:]
    has_tool_spans = not scenario.startswith(("responses", "llama-request"))
    if scenario.startswith("pydantic"):
        refusal = json.loads(refusal)["error"]  # its span has the tool's own words

    assert played.rows(
        scenario, "complete, status, parent_run_id, steps, input_tokens, output_tokens, cost_usd"
    ) == [(True, "ok", None, 3, 450, 27, pytest.approx((450 * 2.5 + 27 * 10) / 1e6))]
    assert played.rows(
        scenario, "step, tool, arguments->>'order_id', result, failed", "tool_calls"
    ) == [
        (1, "get_order", "A17", "A17 has shipped", False),
        (2, "refund", "A17", refusal, has_tool_spans),
    ]


@pytest.mark.parametrize("scenario", MIRRORED)
def test_the_candidate_is_asked_what_the_framework_asked(played, scenario):
    live = [question(request) for request in played.asked[name_of(scenario)]]
    if scenario == "pydantic+logfire-pydantic_ai":
        # It records a retry's message before it wraps it for the wire.
        live[-1][0][-1] = ("call_b", json.loads(live[-1][0][-1][1])["error"])

    mirrored = played.mirror(scenario)

    # OpenLLMetry records a call under its item's id, which the stand-in makes with this prefix.
    as_called = json.loads(json.dumps(mirrored).replace("fc_call_", "call_"))
    assert [question(request) for request in as_called] == live
    temperature = None if scenario == "llama+oi-llama" else 0.5
    assert {(request.get("temperature"), request.get("top_p")) for request in mirrored} == {
        (temperature, None)
    }


def test_no_run_is_left_over(played):
    assert set(played.diagnoses) == {"clerk", *map(name_of, SCENARIOS)}


@pytest.mark.parametrize("scenario", [*WITHOUT_TOOLS, "autogen"])
def test_doctor_asks_for_the_clients_instrumentation_where_the_frameworks_is_short(
    played, scenario
):
    agent_diagnosis = played.diagnoses[name_of(scenario)]

    assert agent_diagnosis.mirrorable_steps == 0
    assert "instrument the model's client too" in agent_diagnosis.problems[0].fix


def test_autogens_own_spans_give_its_tool_calls(played):
    assert sorted(played.rows("autogen", "tool, failed", "tool_calls")) == [
        ("get_order", False),
        ("refund", True),
    ]


@pytest.mark.parametrize("scenario", CHAINED)
def test_a_call_with_history_on_the_server_names_the_response_before_it(played, scenario):
    sent = [request.get("previous_response_id") for request in played.asked[name_of(scenario)]]

    spans = played.model_spans(scenario)

    assert [span.get("shadowloop.request.previous_response_id") for span in spans] == sent
    assert [span["gen_ai.response.id"] for span in spans[:2]] == sent[1:]


@pytest.mark.parametrize("scenario", CHAINED_UNSAID)
def test_nothing_is_mirrored_where_history_may_be_on_the_server_unseen(played, scenario):
    assert played.mirror(scenario) == []


@pytest.mark.parametrize(("scenario", "status"), APPROVED.items())
def test_a_tool_that_waits_for_approval_is_one_call(played, scenario, status):
    assert played.rows(scenario, "conversation_id, status, steps, tool_calls") == [
        ("thread-1", status, 2, 2),
        ("thread-1", "ok", 1, 0),
    ]
    assert played.rows(
        scenario, "step, tool, arguments->>'order_id', result, failed, executed", "tool_calls"
    )[1:] == [(2, "refund", "A17", "refunded", False, True)]


def test_an_agent_inside_a_graph_is_a_sub_agent_and_a_node_is_not(played):
    scenario = "langgraph-nested+oi-langchain"
    [(graph, steps)] = played.rows(scenario, "run_id, steps")

    assert steps == 1
    assert played.rows("clerk", "parent_run_id, steps") == [(graph, 3)]
    assert [span["shadowloop.node"] for span in played.model_spans(scenario)] == [
        *["model"] * 3,
        "agent",
    ]


def test_a_stream_that_llama_index_does_not_time_has_no_model_time(played):
    assert played.rows("llama+oi-llama", "model_s", "steps") == [(None,)] * 3
    assert (None,) not in played.rows("llama+oi-llama+openinference", "model_s", "steps")


@pytest.mark.parametrize("scenario", HOSTED)
def test_a_hosted_tool_is_a_call_taken_from_the_models_output(played, scenario):
    found = played.rows(scenario, "tool, arguments, result, failed, executed", "tool_calls")

    assert sorted((tool, json.loads(given), *rest) for tool, given, *rest in found) == [
        ("refund", {"order_id": "A17"}, "declined", True, True),
        ("web_search", {"action": {"type": "search", "query": "A17"}}, "", False, True),
    ]


@pytest.mark.parametrize(
    ("scenario", "search"), [("hosted+openinference", 10_000), ("hosted+logfire-openai", 0)]
)
def test_an_image_costs_but_is_no_step(played, scenario, search):
    # Logfire's instrumentation of the client does not record a hosted search.
    reply, image = 200 * 2.5 + 5 * 10, 10 * 5 + 1000 * 40

    assert played.rows(scenario, "steps, input_tokens, cost_usd") == [
        (1, 200, pytest.approx((reply + search + image) / 1e6))
    ]
