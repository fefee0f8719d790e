"""Spans that record a call twice, or that only look like an agent's."""

import pytest

from shadowloop.server.config.root import Config
from shadowloop.server.ingest.otlp_json import read_json
from shadowloop.server.normalize.duplicates import fingerprint_calls
from shadowloop.server.normalize.live_runs import build_runs
from shadowloop.server.normalize.span_reader import SpanReader
from shadowloop.server.normalize.spans import decode_span
from tests.support import otlp

KIND = "openinference.span.kind"
CALL = "llm.output_messages.0.message.tool_calls.0.tool_call"


def normalized(package, *spans):
    document = otlp.request(*spans)
    document["resourceSpans"][0]["scopeSpans"][0]["scope"] = {"name": package}
    reader = SpanReader(Config(), keep_prompts=False)
    return [reader.normalize(decode_span(fact), 1) for fact in read_json(document).facts()]


def langchain(*spans):
    return normalized("openinference.instrumentation.langchain", *spans)


def client(*spans):
    return normalized("openinference.instrumentation.openai", *spans)


def runs_of(spans):
    runs = build_runs(otlp.TRACE, {span.span_id: span for span in spans})
    return [(run.agent, len(run.steps)) for run in runs]


def asks(arguments='{"q":"tea"}', call_id=None):
    function = {f"{CALL}.function.name": "find", f"{CALL}.function.arguments": arguments}
    return {KIND: "LLM", f"{CALL}.id": call_id, **function}


def agent(number, parent, name, **more):
    return otlp.span(number, parent, number / 10, 9, {KIND: "AGENT"}, name, **more)


@pytest.mark.parametrize(
    ("first", "second", "steps"),
    [
        (asks(), asks('{"q": "tea"}', "c1"), 1),
        (asks(call_id="c1"), asks(), 1),
        (asks(), asks('{"q":"milk"}'), 2),
        (asks(call_id="c1"), asks(call_id="c2"), 2),
    ],
)
def test_two_records_of_a_stream_are_one_step_if_nothing_tells_them_apart(first, second, steps):
    spans = langchain(otlp.span(1, 9, 1, 3, first)) + client(otlp.span(2, 9, 1.1, 2.9, second))

    assert runs_of(spans) == [("shop", steps)]


def test_a_stream_without_call_ids_is_found_in_another_trace():
    claimed = fingerprint_calls(langchain(otlp.span(1, 9, 1, 3, asks()))).claimed

    assert claimed & fingerprint_calls(client(otlp.span(2, None, 1, 3, asks(call_id="c1")))).lone


def test_langchains_parts_with_agent_in_their_names_are_no_runs():
    spans = langchain(
        agent(1, None, "AgentExecutor"),
        agent(2, 1, "RunnableAssign<agent_scratchpad>"),
        agent(3, 1, "agent_chain"),
        otlp.span(4, 3, 1, 2, asks()),
        agent(5, 3, "ToolsAgentOutputParser"),
    )

    assert runs_of(spans) == [("AgentExecutor", 1)]
    assert runs_of(spans[-1:]) == []


def test_an_executor_that_fails_before_its_first_call_is_a_run():
    failed = agent(1, None, "AgentExecutor", status={"code": 2})

    assert runs_of(langchain(failed)) == [("AgentExecutor", 0)]


def test_mlflows_spans_around_an_agent_are_no_runs_of_their_own():
    def span(number, name, kind):
        return otlp.span(number, number - 1, number, 9, {"mlflow.spanType": f'"{kind}"'}, name)

    names = "predict", "predict_stream", "AgentRunner.run", "support"
    agents = [span(number, name, "AGENT") for number, name in enumerate(names, start=1)]

    assert runs_of(normalized("", *agents, span(5, "Completions", "CHAT_MODEL"))) == [
        ("support", 1)
    ]
