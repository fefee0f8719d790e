"""The exports of MLflow, Phoenix and Jaeger, each built here in its exporter's shape."""

import base64
import itertools
import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.formats import apis
from shadowloop.records.errors import InputError
from shadowloop.server.config.root import Config
from shadowloop.server.ingest.files.otlp_spans import hex_id, time_ns
from shadowloop.server.ingest.files.rows import parse_cell
from shadowloop.server.ingest.importer import import_files, read_file
from shadowloop.server.normalize.live_runs import build_runs
from shadowloop.server.normalize.span_reader import SpanReader
from shadowloop.server.normalize.spans import decode_span
from tests.support import otlp
from tests.support.mirroring import mirror

TRACE = "00ab" * 8
START_S = 1_788_000_000
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"q":"tea"}'}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": 'It\'s "tea"} {array(\nI want.'},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "3 left"},
    {"role": "assistant", "content": "Three."},
]


def flat_message(message):
    calls = [
        {"tool_call.id": call["id"]}
        | {f"tool_call.function.{key}": value for key, value in call["function"].items()}
        for call in message.get("tool_calls", ())
    ]
    values = message | {"tool_calls": calls or None}
    return {f"message.{key}": value for key, value in values.items() if value is not None}


def openinference_spans():
    """Names and attributes, with lists nested as Phoenix's dataframe has them."""

    def model(length):
        return {
            "openinference.span.kind": "LLM",
            "llm.model_name": "gpt-4o",
            "llm.input_messages": [flat_message(message) for message in CHAT[:length]],
            "llm.output_messages": [flat_message(CHAT[length])],
            "llm.tools": [{"tool.json_schema": json.dumps(TOOLS[0])}],
            "llm.token_count.prompt": 100,
            "llm.token_count.completion": 10,
        }

    graph = {"ls_integration": "langchain_create_agent", "thread_id": "chat-1"}
    result = json.dumps({"type": "tool", "data": {"content": "3 left", "tool_call_id": "c1"}})
    return [
        ("shop", {"openinference.span.kind": "CHAIN", "metadata": graph}),
        ("ChatOpenAI", model(2)),
        ("find", {"openinference.span.kind": "TOOL", "output.value": result}),
        ("ChatOpenAI", model(4)),
    ]


def flattened(value, name=""):
    if not isinstance(value, (dict, list)):
        return {name[1:]: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, inner in pairs for k, v in flattened(inner, f"{name}.{key}").items()}


def phoenix_record(number, name):
    start = datetime.fromtimestamp(START_S + number, UTC)
    parent = f"{1:016x}" if number > 1 else None
    return {"name": name, "parent_id": parent, "start_time": start, "end_time": start, "events": []}


def phoenix_frame():
    rows = [
        phoenix_record(number, name)
        | {"context.trace_id": TRACE, "context.span_id": f"{number:016x}"}
        | {f"attributes.{key}": value for key, value in values.items()}
        for number, (name, values) in enumerate(openinference_spans(), start=1)
    ]
    return pd.DataFrame(rows).set_index("context.span_id", drop=False)


def phoenix_rest():
    spans = [
        phoenix_record(number, name)
        | {"context": {"trace_id": TRACE, "span_id": f"{number:016x}"}}
        | {"span_kind": values.pop("openinference.span.kind"), "attributes": flattened(values)}
        for number, (name, values) in enumerate(openinference_spans(), start=1)
    ]
    return {"data": spans, "next_cursor": None}


def mlflow_spans(version):
    def model(length):
        used = {"prompt_tokens": 100, "completion_tokens": 10}
        request = {"model": "gpt-4o", "messages": CHAT[:length], "tools": TOOLS}
        return "CHAT_MODEL", request, {"choices": [{"message": CHAT[length]}], "usage": used}

    calls = [
        ("shop", "UNKNOWN", {}, "Three."),
        ("Completions_1", *model(2)),
        ("find_1", "TOOL", {"q": "tea"}, "3 left"),
        ("Completions_2", *model(4)),
        ("find_2", "PARSER", {}, None),
    ]
    for number, (name, kind, inputs, outputs) in enumerate(calls, start=1):
        values = {"traceRequestId": "tr-1", "spanType": kind, "spanInputs": inputs}
        values["spanOutputs"] = outputs
        span = {"attributes": {f"mlflow.{key}": json.dumps(values[key]) for key in values}}
        at_ns = (START_S + number) * 10**9
        if version == 2:
            ids = {"trace_id": f"0x{TRACE}", "span_id": f"0x{number:016x}"}
            span |= {"name": name, "context": ids, "start_time": at_ns, "end_time": at_ns}
            yield span | {"parent_id": f"0x{1:016x}" if number > 1 else None}
        else:
            ids = {"trace_id": bytes.fromhex(TRACE), "span_id": number.to_bytes(8)}
            ids["parent_span_id"] = (1).to_bytes(8) if number > 1 else b""
            span |= {key: base64.b64encode(value).decode() for key, value in ids.items()}
            times = {"start_time_unix_nano": at_ns, "end_time_unix_nano": at_ns}
            yield span | times | {"name": name.partition("_")[0]}


def mlflow_trace(version):
    metadata = {"mlflow.trace.session": "chat-1"}
    info = {"trace_id": "tr-1", "trace_metadata": metadata}
    if version == 2:
        info = {"request_id": "tr-1", "request_metadata": metadata}
    return {"info": info, "data": {"spans": list(mlflow_spans(version))}}


def mlflow_frame(version):
    trace = mlflow_trace(version)
    whole = json.dumps(trace) if version == 3 else "Trace(request_id=tr-1)"
    return pd.DataFrame([trace["info"] | {"trace": whole, "spans": trace["data"]["spans"]}])


def jaeger_span(number, name, values, **more):
    tags = [
        {"key": key, "type": "int64" if isinstance(value, int) else "string", "value": str(value)}
        for key, value in values.items()
    ]
    parent = {"refType": "CHILD_OF", "traceID": TRACE[2:], "spanID": "1"}
    return {
        "traceID": TRACE[2:],
        "spanID": str(number),
        "operationName": name,
        "references": [parent] * (number > 1),
        "startTime": (START_S + number) * 10**6,
        "duration": 1000,
        "processID": "p1",
        "tags": tags,
        **more,
    }


def jaeger(*spans):
    spans = spans or [
        jaeger_span(number, name, flattened(values))
        for number, (name, values) in enumerate(openinference_spans(), start=1)
    ]
    trace = {"traceID": TRACE[2:], "spans": spans, "processes": {"p1": {"serviceName": "shop"}}}
    return {"data": [trace], "errors": None}


def jaeger_v3():
    spans = [
        otlp.span(number, number > 1, number, number, flattened(values), name, TRACE)
        for number, (name, values) in enumerate(openinference_spans(), start=1)
    ]
    document = otlp.request(*spans)
    document["resourceSpans"][0]["scopeSpans"][0].pop("scope", None)
    return {"result": document}


def saved(document):
    return lambda path: path.write_text(json.dumps(document, default=str, indent=1))


def imported(workspace, name, write):
    write(workspace.folder / name)
    import_files(workspace.store, [workspace.folder / name])


EXPORTS = {
    "mlflow-2.json": saved(mlflow_trace(2)),
    "mlflow-3.json": saved({"traces": [mlflow_trace(3)], "next_page_token": None}),
    "mlflow-2.csv": lambda path: mlflow_frame(2).to_csv(path),
    "mlflow-3.parquet": lambda path: mlflow_frame(3).to_parquet(path),
    "mlflow-columns.json": lambda path: mlflow_frame(3).to_json(path),
    "phoenix.jsonl": lambda path: phoenix_frame().to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
    "phoenix.parquet": lambda path: phoenix_frame().to_parquet(path),
    "phoenix.csv": lambda path: phoenix_frame().to_csv(path),
    "phoenix-rest.json": saved(phoenix_rest()),
    "jaeger.json": saved(jaeger()),
    "jaeger-v3.json": saved(jaeger_v3()),
}


def read_runs(path):
    reader = SpanReader(Config(), keep_prompts=True)
    facts = list(read_file(path, None, itertools.count()))
    spans = [reader.normalize(decode_span(fact), 1) for fact in facts]
    return build_runs(facts[0].trace_id, {span.span_id: span for span in spans})


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_of_a_trace_gives_the_same_run(tmp_path, name):
    EXPORTS[name](tmp_path / name)

    [run] = read_runs(tmp_path / name)

    assert (run.trace_id, run.agent, run.conversation_id) == (TRACE, "shop", "chat-1")
    assert [(call.tool, call.result, call.origin) for call in run.calls] == [
        ("find", "3 left", "model")
    ]
    assert [step.usage.input_tokens for step in run.steps] == [100, 100]
    prompt = run.steps[1].prompt
    request = apis.dump_request("chat", prompt, "m").body
    assert (prompt.gap, request["messages"], request["tools"]) == (None, CHAT[:4], TOOLS)


def test_an_export_is_stored_once_and_can_be_shadowed(workspace, models):
    for name in ("mlflow-2.json", "mlflow-3.parquet", "mlflow-2.json"):
        imported(workspace, name, EXPORTS[name])

    assert workspace.rows("SELECT steps, tool_calls, input_tokens FROM runs") == [(2, 1, 200)]
    assert [asked["messages"] for asked in mirror(workspace, models, "shop")] == [
        CHAT[:2],
        CHAT[:4],
    ]


def test_an_artifact_has_only_spans_and_a_tool_may_end_in_a_number(tmp_path):
    artifact = json.dumps({"spans": list(mlflow_spans(2))}).replace('\\"find\\"', '\\"find_1\\"')
    (tmp_path / "traces.json").write_text(artifact)

    [run] = read_runs(tmp_path / "traces.json")

    assert [(call.tool, call.origin) for call in run.calls] == [("find_1", "model")]


def test_jaegers_logs_errors_and_lists_are_read(tmp_path):
    said = {"event": "gen_ai.user.message", "content": "Hi"}
    logs = [{"timestamp": 1, "fields": [{"key": key, "value": said[key]} for key in said]}]
    values = otlp.chat() | {"gen_ai.response.finish_reasons": '["length"]', "error": "true"}
    values = {key: value for key, value in values.items() if value is not None}
    saved(jaeger(jaeger_span(1, "chat", values, logs=logs)))(tmp_path / "trace.json")

    [run] = read_runs(tmp_path / "trace.json")

    [step] = run.steps
    assert (run.status, step.finish_reason) == ("error", "length")
    assert [message.text for message in step.prompt.messages] == ["Hi"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", json.dumps(mlflow_trace(3) | {"data": {}}), "line 1: this trace has no spans"),
        ("a.json", json.dumps(jaeger({"spanID": "1"})), 'record 1: a span.s "startTime"'),
        ("a.csv", "context.trace_id,context.span_id,start_time\n1,2,noon", "row 1: 'noon' is not"),
        ("a.csv", "context.trace_id,attributes.llm.tools\n1,[{'a ...", "row 1: a cell does not"),
        ("a.csv", "context.trace_id,name\n1", "row 1: it does not have one cell for each"),
        ("a.parquet", "PAR1 and no more", "cannot be read as Parquet"),
    ],
    ids=range(6),
)
def test_a_damaged_export_is_refused_with_its_place(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)

    with pytest.raises(InputError, match=cause):
        read_runs(tmp_path / name)


@given(st.binary(min_size=8, max_size=8))
def test_an_id_is_the_same_in_every_spelling(raw):
    spellings = (
        raw.hex(),
        f"0x{raw.hex()}",
        f"{int.from_bytes(raw):x}",
        base64.b64encode(raw).decode(),
    )
    assert {hex_id(spelling, 16) for spelling in spellings} == {raw.hex()}


@given(st.integers(10**9, 4 * 10**9))
def test_a_time_is_the_same_in_every_unit(seconds):
    written = datetime.fromtimestamp(seconds, UTC).isoformat()
    forms = written, written.removesuffix("+00:00"), *(seconds * 1000**n for n in range(4))
    assert {time_ns(form) for form in forms} == {seconds * 10**9}


@given(st.lists(st.text(st.sampled_from("'\"\\{}[]() \na,é")), min_size=1, max_size=3))
def test_a_cell_that_numpy_printed_keeps_its_texts(texts):
    inner = [{"text": text} for text in texts]
    cell = str(np.array([{"parts": np.array(inner)}, *inner]))
    assert parse_cell(cell) == [{"parts": inner}, *inner]
