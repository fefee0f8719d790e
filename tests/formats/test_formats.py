"""Replies as the providers spell them, read through the real clients."""

import json

import pytest

import shadowloop as sl
from shadowloop.formats.usage import parse_usage
from shadowloop.formats.values import retry_after_s
from shadowloop.records.messages import Usage
from tests.support.chats import user
from tests.support.model_server import Raw

CALLS = "SELECT tool, arguments, failed FROM tool_calls ORDER BY tool, arguments"


def whole(body):
    return Raw(200, json.dumps(body).encode())


def stream(*events):
    named = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    lines = (
        f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(named, events, strict=True)
    )
    return Raw(200, "".join(lines).encode(), {"content-type": "text/event-stream"})


def record(recording, create, **request):
    def ask():
        reply = sl.model(create)(model="m", **request)
        if request.get("stream"):
            list(reply)

    sl.agent(ask, name="support")()
    recording.store()


@pytest.mark.parametrize(
    ("reported", "usage"),
    [
        (
            {"input_tokens": 90, "output_tokens": 7, "total_tokens": 97}
            | {"input_tokens_details": {"cached_tokens": 50, "cache_write_tokens": 30}},
            Usage(90, 7, 50, 30),
        ),
        (
            {"input_tokens": 5, "output_tokens": 7, "cache_read_input_tokens": 1000}
            | {"output_tokens_details": {"thinking_tokens": 4}},
            Usage(1005, 7, 1000, 0, 4),
        ),
        (
            {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": 85},
            Usage(20, 65, 0, 0, 60),
        ),
        (
            {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": 85}
            | {"completion_tokens_details": {"reasoning_tokens": 60}},
            Usage(20, 65, 0, 0, 60),
        ),
        (
            {"prompt_tokens": 20, "completion_tokens": 65, "total_tokens": 85}
            | {"completion_tokens_details": {"reasoning_tokens": 60}},
            Usage(20, 65, 0, 0, 60),
        ),
    ],
    ids=["openai's cache", "anthropic", "gemini", "xai", "openai's reasoning"],
)
def test_usage_counts_the_cache_in_the_input_and_reasoning_in_the_output(reported, usage):
    assert parse_usage(reported) == usage


@pytest.mark.parametrize(
    ("headers", "wait_s"),
    [
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "1", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "Thu, 01 Jan 1970 00:01:00 GMT"}, 50),
        ({"retry-after": "Thu Jan  1 00:01:00 1970"}, 50),
        ({"retry-after": "Thu, 01 Jan 1970 00:00:01 GMT"}, 0),
        *(({"retry-after": odd}, 0) for odd in ("", "soon", "-1", "nan", "inf")),
    ],
)
def test_retry_after_is_read_in_each_form(headers, wait_s):
    assert retry_after_s(headers, now_s=10) == wait_s


@pytest.mark.parametrize("index", [{"index": 0}, {}])
def test_streamed_calls_that_share_an_index_stay_apart(recording, models, index):
    fragments = [
        {"id": "a", "function": {"name": "get", "arguments": '{"n":'}},
        {"function": {"arguments": "1}"}},
        {"id": "b", "function": {"name": "get", "arguments": '{"n":'}},
        {"id": "b", "function": {"name": "get", "arguments": "2}"}},
    ]
    models.answer_in_turn(
        stream(
            *(
                {"choices": [{"delta": {"tool_calls": [fragment | index]}}]}
                for fragment in fragments
            )
        )
    )

    record(recording, models.openai().chat.completions.create, messages=[user("x")], stream=True)

    assert [row[:2] for row in recording.rows(CALLS)] == [("get", '{"n":1}'), ("get", '{"n":2}')]


FAILED = {"object": "response", "status": "failed", "output": [], "error": {"message": "down"}}
BEGUN = {"type": "response.output_text.delta", "delta": "It has"}


@pytest.mark.parametrize(
    ("answer", "streamed"),
    [
        (whole(FAILED), False),
        (stream(BEGUN, {"type": "response.failed", "response": FAILED}), True),
        (stream(BEGUN, {"type": "error", "code": "server_error", "message": "down"}), True),
    ],
    ids=range(3),
)
def test_a_response_that_fails_inside_a_200_is_a_failed_step(recording, models, answer, streamed):
    models.answer_in_turn(answer)

    record(recording, models.openai().responses.create, input="x", stream=streamed)

    assert recording.rows("SELECT finish_reason, error FROM steps") == [("error", "error")]


def test_a_call_of_a_custom_tool_is_a_tool_call(recording, models):
    call = {"type": "custom_tool_call", "call_id": "c", "name": "run_sql", "input": "SELECT 1"}
    models.answer_in_turn(whole({"object": "response", "status": "completed", "output": [call]}))

    record(recording, models.openai().responses.create, input="x")

    [(tool, arguments, _)] = recording.rows(CALLS)
    assert tool == "run_sql"
    assert "SELECT 1" in arguments


@pytest.mark.parametrize("streamed", [False, True])
def test_anthropic_s_hosted_tools_are_tool_calls(recording, models, streamed):
    limited = {"type": "web_search_tool_result_error", "error_code": "max_uses_exceeded"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": limited},
        {"type": "mcp_tool_use", "id": "m", "name": "refund", "input": {"id": 1}},
        {"type": "mcp_tool_result", "tool_use_id": "m", "is_error": False, "content": "done"},
    ]
    events = []
    for index, block in enumerate(blocks):
        opening = block | {"input": {}} if "input" in block else block
        events.append({"type": "content_block_start", "index": index, "content_block": opening})
        if "input" in block:
            arguments = json.dumps(block["input"], separators=(",", ":"))
            delta = {"type": "input_json_delta", "partial_json": arguments}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
    message = {"type": "message", "role": "assistant", "content": blocks}
    models.answer_in_turn(stream(*events) if streamed else whole(message))

    create = models.anthropic().messages.create
    record(recording, create, messages=[user("x")], max_tokens=9, stream=streamed)

    assert recording.rows(CALLS) == [
        ("refund", '{"id":1}', False),
        ("web_search", '{"query":"q"}', True),
    ]


def test_a_request_s_parameters_are_given_the_conventions_names(recording, models):
    asked = {"temperature": 0, "max_completion_tokens": 9, "stop": "END", "reasoning_effort": "low"}
    create = models.openai().chat.completions.create

    record(
        recording, create, messages=[user("x")], response_format={"type": "json_object"}, **asked
    )

    [span] = recording.spans("chat")
    assert {
        "gen_ai.request.temperature": 0,
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.stop_sequences": ("END",),
        "gen_ai.request.reasoning.level": "low",
        "gen_ai.output.type": "json",
    }.items() <= dict(span.attributes).items()
