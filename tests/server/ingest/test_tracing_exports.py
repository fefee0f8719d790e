"""The exports of Langfuse and LangSmith, and through them the two dialects."""

import copy
import csv
import json
import re
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from google.protobuf.json_format import MessageToDict
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import INVALID_SPAN, set_span_in_context

from shadowloop.records.errors import InputError
from shadowloop.sdk.export.redaction import without_content
from shadowloop.server.config.root import Config
from shadowloop.server.ingest.files.file_format import Located
from shadowloop.server.ingest.files.registry import read_values
from shadowloop.server.ingest.importer import import_files, read_file
from shadowloop.server.ingest.otlp_json import read_json
from shadowloop.server.normalize.live_runs import build_runs
from shadowloop.server.normalize.span_reader import SpanReader
from shadowloop.server.normalize.spans import decode_span
from shadowloop.server.shadowing.doctor import diagnose
from tests.support import otlp
from tests.support.chats import calls, result, says, schema, user
from tests.support.commands import output_of
from tests.support.mirroring import mirror

TOOLS = [schema("get_order", "order_id")]
ASKS = calls(("get_order", {"order_id": "A17"}))
FIRST = [{"role": "system", "content": "Be brief."}, user("Where is A17?")]
SECOND = [*FIRST, ASKS, result("shipped")]
TRACE = {"id": "t", "name": "support", "timestamp": "2026-09-01T10:00:00Z", "sessionId": "s1"}
RUN = "SELECT agent, conversation_id, complete, steps, tool_calls, input_tokens FROM runs"


def observation(number, kind, name="call", parent="o0", **more):
    return {
        "id": f"o{number}",
        "traceId": "t",
        "parentObservationId": parent,
        "type": kind,
        "name": name,
        "startTime": f"2026-09-01 10:00:0{number}.000000",
        "endTime": f"2026-09-01 10:00:0{number}.500000",
        **dict.fromkeys(("input", "output", "model", "usageDetails", "modelParameters")),
        **more,
    }


def generation(number, sent, reply, tokens=100, **more):
    return observation(number, "GENERATION") | {
        "input": sent if isinstance(sent, str) else json.dumps({"messages": sent, "tools": TOOLS}),
        "output": json.dumps(reply),
        "model": "gpt-4o",
        "modelParameters": '{"temperature": "0.5", "max_tokens": "Infinity"}',
        "usageDetails": {"input": str(tokens), "output": "10"},
        **more,
    }


OBSERVATIONS = [
    observation(0, "SPAN", "handle", None),
    generation(1, FIRST, ASKS),
    observation(2, "TOOL", "get_order", input='{"order_id": "A17"}', output="shipped"),
    generation(3, SECOND, says("It has shipped."), 200),
]
ROWS = [row | {"sessionId": "s1", "userId": "u1", "traceName": "support"} for row in OBSERVATIONS]


def run(number, kind, name="call", parent="r0", metadata=(), **more):
    return {
        "id": f"r{number}",
        "trace_id": "r0",
        "parent_run_id": parent,
        "run_type": kind,
        "name": name,
        "start_time": f"2026-09-01T10:00:0{number}",
        "end_time": f"2026-09-01T10:00:0{number}.5",
        "extra": {"metadata": {"thread_id": "s1", "user_id": "u1", **dict(metadata)}},
        **{"inputs": None, "outputs": None, "prompt_tokens": 300},
        **more,
    }


def llm(number, sent, reply, tokens):
    inputs = {"model": "gpt-4o", "messages": sent, "tools": TOOLS, "temperature": 0.5}
    outputs = {"choices": [{"message": reply}]}
    return run(number, "llm", inputs=inputs, outputs=outputs, prompt_tokens=tokens)


RUNS = [
    run(0, "chain", "support", None),
    llm(1, FIRST, ASKS, 100),
    run(2, "tool", "get_order", inputs={"order_id": "A17"}, outputs={"output": "shipped"}),
    llm(3, SECOND, says("It has shipped."), 200),
    run(4, "prompt", inputs={"messages": FIRST}),
    run(5, "retriever"),
]


def snake_case(row):
    return {re.sub("[A-Z]", lambda found: f"_{found[0].lower()}", key): row[key] for key in row}


def write(folder, values, suffix):
    path = folder / f"export.{suffix}"
    flat = [
        {key: json.dumps(cell) if isinstance(cell, dict) else cell for key, cell in row.items()}
        for row in values
    ]
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(flat), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(flat[0]), quoting=csv.QUOTE_ALL)
            writer.writeheader()
            writer.writerows(flat)
    else:
        path.write_text("\n".join(map(json.dumps, values)))
    return path


def load(workspace, *values):
    import_files(workspace.store, [workspace.write(*values)])


def normalized(*records):
    documents = read_values(Located("line 1", record) for record in records)
    facts = [fact for document in documents for fact in read_json(document.value).facts()]
    reader = SpanReader(Config(), keep_prompts=True)
    return [reader.normalize(decode_span(fact), 1) for fact in facts]


EXPORTS = {
    "download": ([{"trace": TRACE, "observations": OBSERVATIONS}], "json"),
    "API trace": ([TRACE | {"observations": OBSERVATIONS}], "json"),
    "API listing": ([{"data": ROWS[:2], "meta": {}}, {"data": ROWS[2:], "meta": {}}], "jsonl"),
    "generations only": (ROWS[1::2], "jsonl"),
    "batch CSV": (ROWS, "csv"),
    "blob": ([snake_case(row) for row in ROWS], "jsonl"),
    "runs": (RUNS[::-1], "jsonl"),
    "API runs": ([{"runs": RUNS, "cursors": {}}], "json"),
    "nested runs": ([RUNS[0] | {"child_runs": RUNS[1:]}], "json"),
    "saved by the SDK": (
        [each | {"operation": "post", "end_time": None, "outputs": None} for each in RUNS]
        + [
            {key: each[key] for key in ("id", "end_time", "outputs")} | {"operation": "patch"}
            for each in RUNS
        ],
        "jsonl",
    ),
    "bulk": (RUNS, "parquet"),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_each_export_gives_the_same_run(tmp_path, export):
    values, suffix = EXPORTS[export]
    facts = list(read_file(write(tmp_path, values, suffix), None, iter(())))
    reader = SpanReader(Config(), keep_prompts=False)
    spans = [reader.normalize(decode_span(fact), 1) for fact in facts]
    [found] = build_runs(facts[0].trace_id, {span.span_id: span for span in spans})

    assert (found.agent, found.conversation_id, found.complete) == ("support", "s1", True)
    assert [step.usage.input_tokens for step in found.steps] == [100, 200]
    assert [(call.tool, call.result) for call in found.calls] == [("get_order", "shipped")]


def test_exports_are_stored_once_shadowed_with_their_question_and_erased(workspace, models):
    for _ in range(2):
        load(workspace, *ROWS)
        load(workspace, *RUNS)
    assert workspace.rows(RUN) == [("support", "s1", True, 2, 1, 300)] * 2
    asked = sorted(mirror(workspace, models, "support"), key=lambda body: len(body["messages"]))

    assert [(body["messages"], body["tools"], body["temperature"]) for body in asked] == [
        (messages, TOOLS, 0.5) for messages in (FIRST, FIRST, SECOND, SECOND)
    ]
    output_of("erase", "--user", "u1", *workspace.options)
    assert workspace.rows(RUN) == []


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (TRACE | {"bookmarked": False}, "without their model and tool calls; export the Obs"),
        ({"data": [TRACE | {"observations": ["o1"]}]}, "only its observations' ids; export"),
        ({key: ROWS[1][key] for key in ROWS[1] if key != "input"}, "fields=core,basic,io"),
        (RUNS[0], "without their child runs; export all"),
        (RUNS[1] | {"inputs": None}, "without its inputs"),
        (RUNS[1] | {"start_time": "noon"}, "line 1: 'noon' is not a time"),
    ],
)
def test_an_export_that_lacks_the_calls_is_refused_with_the_one_to_make(record, message):
    with pytest.raises(InputError, match=message):
        normalized(record)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"input": 20, "input_cached_tokens": 80, "output": 5, "total": 105}, (100, 80, 0, 5)),
        ({"input": 100, "input_cache_read": 80, "output": 5, "total": 105}, (100, 80, 0, 5)),
        ({"input": 3, "cache_creation_input_tokens": 97, "output": 5}, (100, 0, 97, 5)),
        ({"input": 100, "output": 5, "output_reasoning": 7, "total": 112}, (100, 0, 0, 12)),
        ({"input": 100, "output": 5, "total": 112}, (100, 0, 0, 12)),
        ({"input": 100, "output": 5, "searches": 7, "total": 112}, (100, 0, 0, 5)),
        ({"input": 100, "input_priority": 100, "output": 5}, (100, 0, 0, 5)),
        ({"input": 0, "input_flex": 20, "input_flex_cache_read": 80, "output": 5}, (100, 80, 0, 5)),
        ({"input_tokens": 3, "cache_read_input_tokens": 97, "output_tokens": 5}, (100, 97, 0, 5)),
    ],
)
def test_each_token_that_langfuse_counts_is_counted_once(counts, expected):
    [span] = normalized(generation(1, FIRST, ASKS, usageDetails=counts))
    usage = span.detail.usage

    cached = usage.cache_read_tokens, usage.cache_write_tokens
    assert (usage.input_tokens, *cached, usage.output_tokens) == expected


def test_a_cost_given_to_langfuse_is_used_and_its_own_estimate_only_without_a_price():
    own = {"costDetails": {"total": 3.0}}
    spans = normalized(
        generation(1, FIRST, ASKS, providedCostDetails={"total": 2.0}),
        generation(2, FIRST, ASKS, **own),
        generation(3, FIRST, ASKS, **own, model="ours"),
    )

    assert [span.detail.cost_usd for span in spans] == pytest.approx([2, 350e-6, 3])


def test_a_prompt_that_may_not_be_whole_is_not_mirrored(workspace):
    image = {"type": "image_url", "image_url": {"url": "@@@langfuseMedia:type=image/png|id=1@@@"}}
    load(
        workspace,
        generation(1, "Where is A17?", says("Here."), 10),
        generation(2, "Where is A17?", says("Here."), 900),
        generation(3, "system: Be brief.\nuser: Hi", says("Hello."), 10),
        generation(4, [user([image])], says("A cat.")),
        generation(5, ["ChatMessage(role='user')"], says("Hello.")),
    )
    [agent] = diagnose(workspace.warehouse).agents

    assert (agent.steps, agent.mirrorable_steps) == (5, 1)
    assert all(problem.fix for problem in agent.problems)


def test_the_parts_of_a_chain_are_no_agents_whatever_their_names(workspace):
    load(
        workspace,
        observation(0, "AGENT", "AgentExecutor", None),
        observation(1, "AGENT", "agent", metadata={"langgraph_node": "agent"}),
        generation(2, FIRST, says("Hello."), parentObservationId="o1"),
        observation(3, "AGENT", "ToolsAgentOutputParser"),
        observation(4, "GUARDRAIL"),
    )

    assert workspace.rows("SELECT agent, steps FROM runs") == [("AgentExecutor", 1)]


def test_a_named_agent_in_a_graphs_node_of_that_name_is_a_sub_agent():
    inner = {"langgraph_node": "billing", "lc_agent_name": "billing"}
    node, agent = normalized(
        run(1, "chain", "billing", metadata={"langgraph_node": "billing"}),
        run(2, "chain", "billing", "r1", metadata=inner),
    )

    assert (node.detail, agent.agent, agent.detail.is_implied) == (None, "billing", False)


def test_a_function_that_runs_every_tool_is_a_call_of_the_tool_that_it_ran():
    arguments = {"order_id": "A17"}
    spans = normalized(
        observation(1, "TOOL", "run_tool", input={"args": ["get_order", arguments], "kwargs": {}})
    ) + normalized(run(1, "tool", "execute_tool", inputs={"name": "get_order", "args": arguments}))

    assert [(span.detail.tool, json.loads(span.detail.arguments)) for span in spans] == [
        ("get_order", arguments)
    ] * 2


def test_a_reply_in_json_stays_its_text_and_a_classs_schema_is_sent_as_a_format():
    shape = {"title": "Answer", "type": "object"}
    recorded = {"output": '{"content": 1}', "metadata": {"response_format": shape}}
    [span] = normalized(generation(1, FIRST, None, **recorded))
    prompt = span.detail.prompt

    assert span.detail.decision.text == '{"content": 1}'
    assert prompt.parameters["response_format"]["json_schema"] == {
        "name": "Answer",
        "schema": shape,
    }
    assert prompt.extras == {"response_format.strict": None}


def test_pauses_and_handovers_are_no_errors():
    spans = normalized(
        run(1, "tool", error="GraphInterrupt((Interrupt(value='ok?'),))\nTraceback"),
        run(2, "tool", error="ParentCommand(Command(goto='billing'))"),
        run(3, "tool", error="KeyError('A17')"),
    ) + normalized(
        observation(1, "TOOL", statusMessage="(Interrupt(value='ok?'),)"),
        observation(2, "TOOL", level="ERROR", statusMessage="no such order"),
    )

    assert [span.status for span in spans] == ["paused", "ok", "error", "paused", "error"]


def test_other_instrumentation_in_a_langfuse_export_gets_its_content_back():
    metadata = {
        "scope.name": "pydantic-ai",
        "attributes.gen_ai.operation.name": "chat",
        "attributes.gen_ai.request.seed": "7",
        "attributes.model_request_parameters": '{"allow_text_output": false}',
    }
    sent = [FIRST[0], otlp.text("user", "Hi")]
    [span] = normalized(generation(1, sent, [otlp.asks("get_order", "{}")], metadata=metadata))
    prompt = span.detail.prompt

    assert [message.text for message in prompt.messages] == ["Be brief.", "Hi"]
    assert prompt.parameters == {"seed": 7, "temperature": 0.5, "tool_choice": "required"}
    assert (span.dialect, span.detail.decision.requests[0].name) == ("Pydantic AI", "get_order")


def test_without_content_the_spans_keep_their_kinds_and_counts():
    kept = {
        "langfuse.observation.type": "generation",
        "langfuse.observation.model.name": "gpt-4o",
        "langfuse.observation.usage_details": '{"input": 1}',
        "langsmith.span.kind": "llm",
        "langsmith.metadata.thread_id": "s1",
    }
    content = (
        *(f"langfuse.observation.{key}" for key in ("input", "output", "metadata.note")),
        *("langfuse.observation.status_message", "langfuse.trace.input", "gen_ai.prompt"),
        *("gen_ai.completion", "langsmith.metadata.ls_invocation_params"),
    )
    span = ReadableSpan("call", attributes=kept | dict.fromkeys(content, "PRIVATE"))

    assert dict(without_content(span).attributes) == kept


def test_doctor_tells_unread_model_calls_from_other_spans(workspace):
    workspace.add_spans(
        otlp.span(1, None, 0, 2, {"http.route": "/chat"}),
        otlp.span(2, 1, 0, 1, {"acme.llm.prompt": "Hi"}),
    )
    unread, other = diagnose(workspace.warehouse).notes

    assert unread.startswith("1 span with the attributes of model or tool calls")
    assert other.startswith("1 span in no known dialect")


KEYS = "role content messages input tools args kwargs type parts lc generations output model"
VALUES = st.recursive(
    st.none() | st.integers(-1, 5) | st.sampled_from(["", "tool", "user", "function_call", "{}"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from([*KEYS.split(), "tool_call_id"]), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=40)
@given(VALUES, VALUES, VALUES)
def test_any_input_and_output_still_make_a_step_and_a_call(sent, returned, other):
    content = {"input": sent, "output": returned, "usageDetails": other, "modelParameters": other}
    io = {"inputs": sent or {}, "outputs": returned, "metadata": {"ls_invocation_params": other}}
    spans = [
        *normalized(observation(1, "GENERATION", **content), observation(2, "TOOL", **content)),
        *normalized(run(1, "llm", **io), run(2, "tool", **io)),
    ]

    assert [type(span.detail).__name__ for span in spans] == ["ModelSpan", "ToolSpan"] * 2


def test_a_generation_around_a_whole_agent_is_no_step(workspace, tmp_path):
    handler = observation(0, "GENERATION", "handle", None, input="Where?", output="Shipped.")
    inner = [row | {"parentObservationId": "o9"} for row in OBSERVATIONS[1:]]
    agent = observation(1, "AGENT", "support") | {"id": "o9", "endTime": inner[-1]["endTime"]}
    path = tmp_path / "trace.json"
    path.write_text(json.dumps({"trace": TRACE, "observations": [handler, agent, *inner]}))

    import_files(workspace.store, [path])

    assert workspace.rows(RUN) == [("support", "s1", True, 2, 1, 300)]


def foreign(number, kind, name, scope, attributes, parent="o0", **more):
    metadata = {"attributes": attributes, "scope": {"name": scope}}
    return observation(number, kind, name, parent, metadata=metadata, **more)


def the_run(*observations):
    spans = normalized({"trace": TRACE, "observations": list(observations)})
    [found] = build_runs("t", {span.span_id: span for span in spans})
    return found


@pytest.mark.parametrize("ending", ["success", "error"])
def test_beeais_events_are_joined_into_calls(ending):
    def event(number, kind, name, parent="o0", **attributes):
        attributes["openinference.span.kind"] = kind
        scope = "openinference.instrumentation.beeai"
        return foreign(number, "SPAN", name, scope, attributes, parent)

    found = the_run(
        event(0, "AGENT", "beeai-framework-main", None, source="ReActAgent"),
        event(1, "AGENT", "agent.react.start-1"),
        event(2, "LLM", "backend.openai.chat.start-1", "o1"),
        event(3, "LLM", "backend.openai.chat.success-1", **{"llm.token_count.prompt": 70}),
        event(4, "LLM", "backend.openai.chat.finish-1"),
        event(5, "AGENT", "agent.react.update-1", **{"tool.name": "Wikipedia"}),
        event(6, "TOOL", "tool.search.wikipedia.start-1", "o5"),
        event(8, "TOOL", f"tool.search.wikipedia.{ending}-1", "o5", **{"output.value": "Found"}),
        event(9, "TOOL", "tool.search.wikipedia.finish-1", "o5"),
    )

    [step], [call] = found.steps, found.calls
    assert (found.agent, step.usage.input_tokens, step.model_s) == ("ReActAgent", 70, 1)
    assert (call.tool, call.result, call.duration_s) == ("wikipedia", "Found", 2)
    assert call.failed == (ending == "error")


@pytest.mark.parametrize(("message", "steps"), [({}, 2), ({"id": "msg_1"}, 3)])
def test_the_blocks_of_a_claude_agents_reply_are_one_step(message, steps):
    def turn(number, end, block):
        reply = json.dumps({"role": "assistant", "content": [block], **message})
        kind = {"langsmith.span.kind": "llm"}
        more = {
            "output": reply,
            "endTime": f"2026-09-01 10:00:0{end}",
            "usageDetails": {"input": 5},
        }
        return foreign(number, "GENERATION", "claude.assistant.turn", "langsmith", kind, **more)

    asks = {"type": "tool_use", "name": "get_order", "input": {}}
    found = the_run(
        observation(0, "SPAN", "claude.conversation", None),
        turn(1, 2, asks | {"id": "a"}),
        turn(2, 7, asks | {"id": "b"}),
        *(observation(number, "TOOL", "get_order") for number in (3, 4)),
        turn(5, 8, {"type": "text", "text": "Both have shipped."}),
    )

    assert len(found.steps) == steps
    assert message or [(call.step, call.call_id) for call in found.calls] == [(1, "a"), (1, "b")]
    assert not any(step.usage for step in found.steps)  # Langfuse made those counts up.


@pytest.mark.parametrize("has_inner_span", [True, False])
def test_the_providers_count_is_preferred_to_langfuses_own(has_inner_span):
    usage = {"prompt_tokens": 163, "completion_tokens": 20}
    response = json.dumps({"choices": [{"message": says("Hi")}], "usage": usage})
    attributes = {"openinference.span.kind": "LLM", "output.mime_type": "application/json"}
    guessed = {"output": response, "usageDetails": {"input": 542, "output": 235}}
    outer = foreign(0, "GENERATION", "invoke", "agno", attributes, None, **guessed)
    inner = generation(1, FIRST, says("Hi"), usageDetails={"input": 163, "output": 20})

    [step] = the_run(outer, *[inner] * has_inner_span).steps

    assert (step.usage.input_tokens, step.usage.output_tokens) == (163, 20)


@pytest.mark.parametrize("is_import_first", [True, False])
@pytest.mark.parametrize("shares_trace_id", [True, False])
def test_langsmith_runs_that_were_also_sent_count_once(workspace, is_import_first, shares_trace_id):
    from langsmith._internal._operations import serialize_run_dict
    from langsmith._internal.otel._otel_exporter import OTELExporter

    def trace(first, micros):
        ids = {f"r{n}": UUID(int=(first + n) << 64) for n in range(4)}
        return [
            each
            | {key: ids.get(each[key]) for key in ("id", "trace_id", "parent_run_id")}
            | {"start_time": f"{each['start_time']}.{micros}+00:00"}
            | {"end_time": f"{each['end_time']}+00:00"}
            for each in RUNS[:4]
        ]

    both, only_exported = trace(10, 123457), trace(20, 123458)
    exported = json.loads(json.dumps(both + only_exported, default=str))
    provider, memory = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(memory))
    contexts = {} if shares_trace_id else {both[0]["id"]: set_span_in_context(INVALID_SPAN)}
    operations = [serialize_run_dict("post", copy.deepcopy(each)) for each in both]
    OTELExporter(provider).export_batch(operations, contexts)
    sent = workspace.write(MessageToDict(encode_spans(memory.get_finished_spans())), name="sent")

    for path in [workspace.write(*exported), sent][:: 1 if is_import_first else -1]:
        import_files(workspace.store, [path])
        found = workspace.rows("SELECT steps, tool_calls FROM runs")

    assert found == [(2, 1)] * 2
