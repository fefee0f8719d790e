import gzip
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from shadowloop.server.app.serve import run_server
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.ingest.otlp import LogBatch
from shadowloop.server.ingest.otlp_json import read_json
from shadowloop.server.normalize.span_reader import SpanReader
from shadowloop.server.normalize.spans import decode_span
from shadowloop.server.shadowing.doctor import diagnose
from tests.support import otlp
from tests.support.chats import calls, says, usage
from tests.support.mirroring import mirror
from tests.support.workspace import Workspace

CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
OPT_IN = "OTEL_SEMCONV_STABILITY_OPT_IN"


@pytest.fixture
def run_under(workspace, models):
    """Runs the support conversation in a process that knows only the collector's address."""

    def answer(body):
        if body["messages"][2:]:
            return says(
                "It has shipped.",
                usage=usage(150, 5)
                | {"total_tokens": 155, "prompt_tokens_details": {"cached_tokens": 100}},
            )
        return calls(
            ("get_order", {"order_id": "A17"}), usage=usage(100, 10) | {"total_tokens": 110}
        )

    def run_under(instrumentation, **settings):
        models.answer = answer
        with run_server(workspace.warehouse, 0) as url:
            addresses = {
                "OPENAI_BASE_URL": models.url,
                "OPENAI_API_KEY": "none",
                "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            }
            command = [sys.executable, "-m", "tests.support.instrumented", instrumentation]
            subprocess.run(
                command,
                env=os.environ | addresses | settings,
                cwd=Path(__file__).parents[4],
                check=True,
                timeout=120,
            )

    return run_under


def question(request):
    """Less what instrumentation does not keep: spacing, `strict`, and how one text is wrapped."""
    messages = json.loads(json.dumps(request["messages"]).replace(" ", ""))
    for message in messages:
        if isinstance(message.get("content"), list):
            message["content"] = "".join(part["text"] for part in message["content"])
    tools = [
        (tool["function"]["name"], tool["function"]["parameters"]) for tool in request["tools"]
    ]
    return [{key: value for key, value in message.items() if value} for message in messages], tools


@pytest.mark.parametrize(
    ("instrumentation", "settings"),
    [
        ("openinference", {}),
        ("openllmetry", {}),
        ("genai", {CONTENT: "span_only"}),
        ("genai", {CONTENT: "event_only"}),
        ("pydantic-ai", {}),
        ("strands", {OPT_IN: "gen_ai_tool_definitions"}),
        ("strands", {OPT_IN: "gen_ai_tool_definitions,gen_ai_latest_experimental"}),
        ("openinference+genai", {CONTENT: "span_only"}),
        ("openllmetry+openinference+pydantic-ai", {}),
    ],
    ids=lambda value: ",".join(value.values()) if isinstance(value, dict) else value,
)
def test_real_instrumentation_gives_the_plain_loops_steps_and_can_be_shadowed(
    workspace, models, run_under, instrumentation, settings
):
    run_under(instrumentation, **settings)
    asked_live = [question(request) for request in models.requests]

    assert workspace.rows(
        "SELECT agent, complete, steps, input_tokens, output_tokens, cost_usd FROM runs"
    ) == [("support", True, 2, 250, 15, pytest.approx((150 * 2.5 + 100 * 1.25 + 15 * 10) / 1e6))]
    assert workspace.rows(
        "SELECT step, tool, arguments->>'order_id', result, failed FROM tool_calls"
    ) == [(1, "get_order", "A17", "A17 has shipped", False)]
    assert [question(request) for request in mirror(workspace, models, "support")] == asked_live
    assert models.requests[0].get("temperature") == (None if instrumentation == "strands" else 0.5)
    assert workspace.rows("SELECT kind FROM comparisons") == [("same",)] * 2


@pytest.mark.parametrize(
    ("instrumentation", "settings", "fix"),
    [
        ("genai", {}, f"{CONTENT}=span_only"),
        ("openllmetry", {"TRACELOOP_TRACE_CONTENT": "false"}, "TRACELOOP_TRACE_CONTENT=true"),
        ("openinference", {"OPENINFERENCE_HIDE_INPUT_TEXT": "true"}, "OPENINFERENCE_HIDE_"),
        ("strands", {}, "gen_ai_tool_definitions"),
        (
            "strands",
            {OPT_IN: "gen_ai_tool_definitions,gen_ai_unredacted_attributes="},
            "gen_ai_unredacted",
        ),
        ("pydantic-ai without content", {}, "include_content=True"),
        (
            "genai",
            {CONTENT: "span_only", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "60"},
            "unset OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT",
        ),
    ],
    ids=[
        "genai",
        "openllmetry",
        "openinference",
        "strands tools",
        "strands",
        "pydantic-ai",
        "length limit",
    ],
)
def test_doctor_names_the_setting_that_withholds_content(
    workspace, run_under, instrumentation, settings, fix
):
    run_under(instrumentation, **settings)

    [agent_diagnosis] = diagnose(workspace.warehouse).agents

    assert (agent_diagnosis.steps, agent_diagnosis.mirrorable_steps) == (2, 0)
    assert fix in agent_diagnosis.problems[0].fix


def test_doctor_counts_spans_in_no_known_dialect(workspace):
    workspace.add_spans(
        otlp.span(1, 0, 0, 1, {"acme.route": "x"}), otlp.span(2, 1, 0, 1, otlp.tool("t"))
    )

    diagnosis = diagnose(workspace.warehouse)

    assert {(row["dialect"], row["spans"]) for row in diagnosis.sources} == {
        (None, 1),
        ("GenAI conventions", 1),
    }
    assert diagnosis.notes[0].startswith("1 span in no known dialect")
    assert [problem.what.split(",")[0] for problem in diagnosis.agents[0].problems] == [
        "1 run with tool calls but no model calls",
        "1 run with no conversation id",
        "1 run with no version",
        "every tool counts as a write",
    ]


TOTALS = "SELECT sum(steps) AS steps, sum(tool_calls) AS tool_calls, sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens FROM runs"


@pytest.mark.parametrize("name", ["crewai.jsonl.gz", "vercel.jsonl.gz", "adk-from-tempo.json"])
def test_real_captures_give_their_counts_also_shuffled_split_and_sent_twice(
    data, workspace, tmp_path, name
):
    path = data / "otlp" / name
    expected = json.loads((data / "expected.json").read_text())["otlp"][name]
    import_files(workspace.store, [path])

    documents = (
        gzip.decompress(path.read_bytes()).splitlines()
        if name.endswith(".gz")
        else [path.read_bytes()]
    )
    facts = [fact for document in documents for fact in read_json(json.loads(document)).facts()] * 2
    random.Random(0).shuffle(facts)
    scattered = Workspace(tmp_path / "scattered")
    for part in range(5):
        scattered.commit(facts[part::5])
        [totals] = scattered.dicts(TOTALS)

    assert [totals] == workspace.dicts(TOTALS)
    totals["distinct_spans"] = sum(row["spans"] for row in diagnose(scattered.warehouse).sources)
    expected.pop("span_records", None)
    assert {key: totals[key] for key in expected} == expected


def test_crewais_arguments_are_the_models_own(data, workspace):
    import_files(workspace.store, [data / "otlp" / "crewai.jsonl.gz"])

    assert ("New York City", "3") in workspace.rows(
        "SELECT arguments->>'city', arguments->>'days' FROM tool_calls WHERE tool = 'temperature_forecast'"
    )


@pytest.mark.parametrize("left_out", ["nothing", "openai.chat"])
def test_adks_steps_are_mirrored_from_its_own_spans_or_the_clients(
    data, workspace, models, left_out
):
    batch = read_json(json.loads((data / "otlp" / "adk-from-tempo.json").read_text()))
    workspace.commit(
        fact
        for fact in batch.facts()
        if left_out == "nothing" or b"llm.request.type" not in fact.body
    )

    first, second = mirror(workspace, models, "helm_agent")

    assert [message["role"] for message in second["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
    ]
    assert second["messages"][2]["tool_calls"][0]["function"] == {
        "name": "helm_list_releases",
        "arguments": "{}",
    }
    assert first["tools"][0]["function"]["parameters"]["properties"]["name"]["type"] == "string"


def test_vercels_steps_are_mirrored_unless_they_hold_a_file_or_a_schema(data, workspace, models):
    import_files(workspace.store, [data / "otlp" / "vercel.jsonl.gz"])

    asked = mirror(workspace, models, "telemetry-sample")

    assert any(message["role"] == "tool" for request in asked for message in request["messages"])
    assert all(
        tool["function"]["parameters"]["type"] == "object"
        for request in asked
        for tool in request.get("tools", ())
    )
    assert workspace.rows(
        "SELECT DISTINCT reason FROM shadow_steps WHERE result = 'skipped' ORDER BY 1"
    ) == [
        ("the context holds a part that cannot be sent again (file)",),
        ("the context holds a part that cannot be sent again (tool result with media)",),
        ("the reference's own model call did not finish",),
        ("the request used a schema for the reply, which is never recorded",),
    ]


def add_in_scopes(workspace, **spans_by_scope):
    document = otlp.request()
    document["resourceSpans"][0]["scopeSpans"] = [
        {"scope": {"name": name}, "spans": spans} for name, spans in spans_by_scope.items()
    ]
    workspace.commit(read_json(document).facts())


def test_two_instrumentations_side_by_side_record_one_step_but_parallel_calls_stay_two(workspace):
    def chat(number, start):
        return otlp.span(number, 1, start, 5, otlp.chat(tokens=(30, 1)))

    add_in_scopes(
        workspace,
        first=[otlp.span(1, 0, 0, 9, otlp.agent()), chat(2, 1), chat(3, 1.1)],
        second=[chat(4, 1.2), chat(5, 1.3)],
    )

    assert workspace.rows("SELECT steps, input_tokens FROM runs") == [(2, 60)]


def test_a_parent_that_adds_up_its_childrens_tokens_is_not_counted_again(workspace):
    workspace.add_spans(
        *(
            otlp.span(n, parent, n, 9, otlp.chat(tokens=(tokens, 1)))
            for n, parent, tokens in [(1, 0, 30), (2, 1, 10), (3, 1, 20)]
        )
    )

    assert workspace.value("SELECT input_tokens FROM runs") == 30


def test_the_configuration_names_the_attributes_that_hold_agent_version_and_conversation(workspace):
    workspace.add_spans(
        otlp.span(1, 0, 0, 9, {"app.bot": "billing", "app.release": 7, "app.thread": "t1"}),
        otlp.span(2, 1, 1, 2, otlp.chat()),
    )
    query = "SELECT agent, version, conversation_id FROM runs"
    assert workspace.rows(query) == [("shop", None, None)]

    workspace.configure(
        '[attributes]\nagent = "app.bot"\nversion = "app.release"\nconversation = "app.thread"'
    )
    assert workspace.rows(query) == [("billing", "7", "t1")]


@pytest.mark.parametrize(
    ("result", "failed"),
    [
        ({"content": [], "isError": True}, True),
        ({"result": json.dumps({"content": [], "isError": True})}, True),
        ({"content": [], "isError": False}, False),
        ({"rows": [{"isError": True}]}, False),
    ],
)
def test_an_mcp_error_in_a_span_marked_ok_is_a_failure(workspace, result, failed):
    workspace.add_spans(otlp.span(1, 0, 0, 1, otlp.tool("t", {}, json.dumps(result))))

    assert workspace.value("SELECT failed FROM tool_calls") is failed


def test_content_that_comes_later_as_logs_makes_a_skipped_step_pending_again(workspace, models):
    def log(order, name, **body):
        return {
            "traceId": otlp.TRACE,
            "spanId": f"{1:016x}",
            "timeUnixNano": order,
            "eventName": name,
            "body": otlp.any_value(body),
        }

    workspace.add_spans(otlp.span(1, 0, 0, 1, otlp.chat()))
    assert mirror(workspace, models, "shop") == []

    records = [
        log(3, "gen_ai.choice", finish_reason="stop", message={"content": "hello"}),
        log(2, "gen_ai.user.message", content="hi"),
        log(1, "gen_ai.system.message", content="Be brief."),
        log(4, "cache.miss"),
    ]
    batch = read_json(
        {"resourceLogs": [{"scopeLogs": [{"logRecords": records * 2}]}]}, kind=LogBatch
    )
    workspace.commit(batch.facts())

    [request] = mirror(workspace, models, "shop")
    assert request["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "hi"},
    ]
    assert batch.rejected == {"the log is not a GenAI event": 2}
    assert workspace.rows("SELECT result FROM shadow_steps") == [("answered",)]


@pytest.mark.parametrize(
    "embedding",
    [
        otlp.chat(tokens=(1_000_000, 0), model="text-embedding-3-small")
        | {"gen_ai.operation.name": "embeddings", "gen_ai.provider.name": "openai"},
        {
            "openinference.span.kind": "EMBEDDING",
            "llm.system": "openai",
            "embedding.model_name": "text-embedding-3-small",
            "llm.token_count.prompt": 1_000_000,
        },
    ],
    ids=["genai", "openinference"],
)
def test_an_embedding_costs_but_is_neither_a_step_nor_a_run(workspace, embedding):
    workspace.add_spans(
        otlp.span(1, 0, 0, 9, otlp.agent()),
        otlp.span(2, 1, 1, 2, embedding),
        otlp.span(3, 1, 3, 4, otlp.chat(tokens=(1_000, 0))),
        otlp.span(1, 0, 0, 1, embedding, trace="cd" * 16),
    )

    assert workspace.rows("SELECT steps, input_tokens, cost_usd FROM runs") == [
        (1, 1_000, pytest.approx(0.02 + 0.0025))
    ]


def test_our_tool_inside_a_frameworks_agent_is_one_call_of_that_agent(workspace, run_under):
    run_under("decorated pydantic-ai")

    assert workspace.rows(
        "SELECT agent, step, effect, result FROM tool_calls JOIN runs USING (run_id)"
    ) == [("support", 1, "read", "A17 has shipped")]


WHOLE = otlp.chat([otlp.text("user", "hi")], otlp.text("assistant", "hello"))


def openinference(request):
    return {
        "openinference.span.kind": "LLM",
        "llm.system": "openai",
        "input.mime_type": "application/json",
        "input.value": request
        if isinstance(request, str)
        else json.dumps({"model": "m", **request}),
        "llm.input_messages.0.message.role": "user",
        "llm.input_messages.0.message.content": "hi",
        "llm.output_messages.0.message.content": "hello",
    }


@pytest.mark.parametrize(
    ("attributes", "more", "reason"),
    [
        (WHOLE, {"droppedEventsCount": 15}, "lost events"),
        (WHOLE | {"openai.api.type": "responses"}, {}, "kept part of the history"),
        (WHOLE | {"gen_ai.request.structured_output_schema": "{}"}, {}, "JSON schema"),
        (openinference('{"model": "m", "messages": [{"ro'), {}, "not whole JSON"),
        (
            openinference({"messages": [{"role": "user", "content": [{"type": "file"}]}]}),
            {},
            "(file)",
        ),
        (openinference({"input": "hi", "prompt": {"id": "p"}}), {}, "used prompt"),
        (
            openinference({"input": "hi", "previous_response_id": "r"}),
            {},
            "its start is not in the store",
        ),
    ],
    ids=range(7),
)
def test_a_step_whose_question_may_be_partial_is_not_mirrored(
    workspace, models, attributes, more, reason
):
    workspace.add_spans(otlp.span(1, 0, 0, 1, attributes, **more))

    assert mirror(workspace, models, "shop") == []
    assert reason in workspace.value("SELECT reason FROM shadow_steps")


def test_parallel_responses_calls_under_openinference_are_one_message(workspace, models):
    asked = [
        {"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in "ab"
    ]
    answered = [{"type": "function_call_output", "call_id": name, "output": "ok"} for name in "ab"]
    workspace.add_spans(
        otlp.span(
            1,
            0,
            0,
            1,
            openinference(
                {
                    "input": [{"role": "user", "content": "hi"}, *asked, *answered],
                    "max_output_tokens": 9,
                }
            ),
        )
    )

    [request] = mirror(workspace, models, "shop")

    assert [
        (message["role"], len(message.get("tool_calls", ()))) for message in request["messages"]
    ] == [
        ("user", 0),
        ("assistant", 2),
        ("tool", 0),
        ("tool", 0),
    ]
    assert request["max_completion_tokens"] == 9


def test_redacted_arguments_are_unknown_and_not_a_repeat(workspace):
    hidden = otlp.tool("get_order") | {
        "gen_ai.system": "strands-agents",
        "gen_ai.tool.call.arguments": "[REDACTED]",
    }
    workspace.add_spans(
        otlp.span(1, 0, 0, 9, otlp.agent()), *(otlp.span(n, 1, n, n, hidden) for n in range(2, 9))
    )

    assert workspace.rows("SELECT DISTINCT arguments FROM tool_calls") == [(None,)]
    assert workspace.rows("FROM findings") == []


@pytest.mark.parametrize("order", [1, -1], ids=["echo first", "echo last"])
def test_a_clients_trace_that_repeats_a_langchain_call_is_no_run_whenever_it_comes(
    workspace, order
):
    framework = {"openinference.span.kind": "LLM", "llm.output_messages.0.message.content": "hello"}
    other = otlp.chat(reply=otlp.text("assistant", "goodbye"))
    arrivals = [
        {
            "client": [
                otlp.span(1, 0, 1, 2, WHOLE, trace="cd" * 16),
                otlp.span(1, 0, 1, 2, other, trace="ef" * 16),
            ]
        },
        {"openinference.instrumentation.langchain": [otlp.span(1, 0, 0, 3, framework)]},
    ]
    for spans in arrivals[::order]:
        add_in_scopes(workspace, **spans)
        traces = workspace.rows("SELECT trace_id FROM runs ORDER BY 1")

    assert traces == [(otlp.TRACE,), ("ef" * 16,)]


@pytest.mark.parametrize(("billed", "mirrored"), [(30, 1), (900, 0), (None, 0)])
def test_a_resent_history_is_whole_only_if_it_accounts_for_the_tokens(
    workspace, models, billed, mirrored
):
    history = [otlp.text("user", "hi"), otlp.text("assistant", "hello"), otlp.text("user", "bye")]
    call = otlp.chat(history, otlp.text("assistant", "bye"), tokens=billed and (billed, 1))
    workspace.add_spans(otlp.span(1, 0, 0, 1, call | {"openai.api.type": "responses"}))

    assert len(mirror(workspace, models, "shop")) == mirrored


@pytest.mark.parametrize(
    ("attributes", "translated"),
    [
        (
            WHOLE | {"traceloop.association.properties.langgraph_node": "triage"},
            {"shadowloop.node": "triage"},
        ),
        (WHOLE | {"gen_ai.agent.name": "clerk"}, {"shadowloop.node": "clerk"}),
        (
            WHOLE | {"gen_ai.request.previous_response.id": "resp_1"},
            {"shadowloop.request.previous_response_id": "resp_1"},
        ),
        (
            WHOLE | {"openai.api.type": "responses", "gen_ai.conversation.id": "conv_1"},
            {"shadowloop.request.conversation": "conv_1"},
        ),
        (
            openinference({"input": "hi", "conversation": {"id": "conv_1"}}),
            {"shadowloop.request.conversation": "conv_1"},
        ),
    ],
    ids=range(5),
)
def test_the_node_and_the_history_on_the_server_get_one_name_each(
    workspace, attributes, translated
):
    [fact] = read_json(otlp.request(otlp.span(1, 0, 0, 1, attributes))).facts()

    _, span = SpanReader(workspace.warehouse.config, False).translate(decode_span(fact))

    assert translated.items() <= span.attributes.items()


@pytest.mark.parametrize(
    ("model", "tokens", "cost"),
    [
        ("dall-e-3", None, None),
        ("gpt-image-1", (10, None), None),
        ("gemini-2.5-flash-image", (0, 1_000), pytest.approx(0.0025 + 0.03)),
    ],
)
def test_an_image_has_the_price_of_image_tokens_or_none(workspace, model, tokens, cost):
    image = otlp.chat(tokens=tokens, model=model) | {"gen_ai.output.type": "image"}
    workspace.add_spans(
        otlp.span(1, 0, 0, 9, otlp.agent()),
        otlp.span(2, 1, 1, 2, otlp.chat(tokens=(1_000, 0))),
        otlp.span(3, 1, 3, 4, image),
    )

    assert workspace.rows("SELECT steps, cost_usd FROM runs") == [(1, cost)]


def test_a_question_that_logfire_scrubbed_is_not_mirrored(workspace, models):
    scrubbed = otlp.chat(
        [otlp.text("user", "[Scrubbed due to 'auth']")], otlp.text("assistant", "no")
    )
    add_in_scopes(
        workspace,
        **{"logfire.openai": [otlp.span(1, 0, 0, 1, scrubbed | {"logfire.scrubbed": "[]"})]},
    )

    assert mirror(workspace, models, "shop") == []
    assert "ScrubbingOptions" in diagnose(workspace.warehouse).agents[0].problems[0].fix
