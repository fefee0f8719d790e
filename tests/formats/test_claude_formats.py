"""The codecs for Anthropic's API and Bedrock's."""

import json
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.formats import apis, genai
from shadowloop.formats.requests import EARLIER_REASONING
from shadowloop.formats.streaming import StreamedReply
from shadowloop.records.messages import (
    Api,
    Image,
    Message,
    Prompt,
    Reasoning,
    Text,
    ToolRequest,
    ToolResult,
    estimate_tokens,
)
from shadowloop.records.privacy import Privacy
from shadowloop.rules.masking.masker import Masker
from shadowloop.sdk.candidate.outbound import check_provider_request
from shadowloop.sdk.candidate.tool_replay import TurnOver
from shadowloop.sdk.tracing.requests import RequestMemo, WireRequest, read_body
from shadowloop.server.candidates import provider_errors
from tests.support.chats import says, schema, user
from tests.support.claude_server import check_messages, from_converse, text

MARK = {"cache_control": {"type": "ephemeral"}}

TEXTS = st.sampled_from(["", " ", "hi", "so "])
IDS = st.sampled_from([None, "a", "b", "functions.f:0", "x" * 70])
NAMES = st.sampled_from(["get", "shop.get", "é" * 70])
PARTS = st.one_of(
    st.builds(Text, TEXTS),
    st.builds(Reasoning, TEXTS),
    st.builds(ToolRequest, IDS, NAMES, st.sampled_from(["{}", "", "[1]", '{"a', '{"a": 1}'])),
    st.builds(ToolResult, IDS, TEXTS, st.booleans()),
    st.builds(
        Image, st.sampled_from(["data:image/png;base64,AAAA", "https://a.example/i", "gs://i"])
    ),
)
ROLES = st.sampled_from(["system", "developer", "user", "assistant", "assistant", "tool"])
MESSAGES = st.builds(Message, ROLES, st.lists(PARTS, max_size=3).map(tuple))
SCHEMAS = st.sampled_from(
    [None, {"anyOf": [{"properties": {"a": {}}}]}, {"properties": {"n": {"minimum": 1}}}]
)
TOOLS = st.fixed_dictionaries({"name": NAMES, "parameters": SCHEMAS, "strict": st.booleans()})
PARAMETERS = {
    "temperature": st.sampled_from([0, 1, 1.7]),
    "top_p": st.sampled_from([0.5, 1]),
    "max_tokens": st.sampled_from([-1, 50, 9000]),
    "tool_choice": st.sampled_from(["none", "required", {"function": {"name": "shop.get"}}]),
    "parallel_tool_calls": st.booleans(),
    "reasoning_effort": st.sampled_from(["none", "minimal", "high"]),
    "response_format": st.just({"type": "json_object"}),
}
POINTS = st.fixed_dictionaries(
    {"in": st.sampled_from(["tools", "system", "request", -1, -2, -9]), "index": st.integers(-1, 3)}
)
EXTRAS = {
    "thinking": st.just({"type": "enabled", "budget_tokens": 2000}),
    "top_k": st.just(5),
    "cache_control": st.lists(POINTS, max_size=5),
}


@settings(max_examples=60)
@given(
    st.lists(MESSAGES, max_size=6),
    st.lists(TOOLS, max_size=2),
    st.fixed_dictionaries({}, optional=PARAMETERS),
    st.fixed_dictionaries({}, optional=EXTRAS),
    st.sampled_from(get_args(Api)),
)
def test_any_history_gives_a_request_that_is_accepted(messages, tools, parameters, extras, api):
    if api in ("anthropic", "bedrock"):  # These APIs had accepted the recorded schemas.
        tools = [{"name": tool["name"]} for tool in tools]
    prompt = Prompt(tuple(messages), json.dumps(tools), parameters, None, 0, api, extras, True)
    said = sum(part == Text("hi") for message in messages for part in message.parts)

    for model in ("claude-sonnet-5", "claude-haiku-4-5", "claude-3-7-sonnet", "meta.llama3"):
        body = apis.dump_request("anthropic", prompt, model).body
        converse = apis.dump_request("bedrock", prompt, model).body

        if "claude" in model:
            check_messages(body)
        check_messages(from_converse(converse, model))
        assert json.dumps(body).count('"hi"') >= said <= json.dumps(converse).count('"hi"')


@pytest.mark.parametrize(
    ("fields", "api"),
    [
        ({"thinking": {"type": "adaptive"}, "top_k": 5}, "chat"),
        ({"messages": [user([text("hi", **MARK)])]}, "chat"),
        ({"tools": [schema("get")], "system": "Be brief."}, "chat"),
        ({"thread": "the caller's own"}, "chat"),
        ({"system": "Be brief."}, "anthropic"),
        ({"tools": [{"name": "get", "input_schema": {}}]}, "anthropic"),
        ({"messages": [user([{"type": "tool_result", "tool_use_id": "a"}])]}, "anthropic"),
        ({"messages": [user([{"text": "hi"}])]}, "bedrock"),
    ],
)
def test_a_request_for_claude_is_anthropics_only_by_its_shape(fields, api):
    request = {"model": "claude-sonnet-5", "max_tokens": 9, "messages": [user("hi")]} | fields

    assert apis.parse_request(request).api == api


def test_cache_points_in_a_chat_request_go_to_claude_on_any_api():
    messages = [{"role": "system", "content": [text("Be brief.", **MARK)]}, user("hi")]
    parsed = apis.parse_request({"model": "anthropic/claude-sonnet-5", "messages": messages})
    prompt = Prompt(parsed.messages, api="chat", extras=parsed.extras)

    assert apis.dump_request("chat", prompt, "claude-x").body["messages"] == messages
    assert apis.dump_request("anthropic", prompt, "claude-x").body["system"] == [
        text("Be brief.", **MARK)
    ]
    other = apis.dump_request("chat", prompt, "gpt-5")
    assert other.left_out == ("cache_control",) and "cache_control" not in json.dumps(other.body)


def test_a_history_is_parsed_once_although_its_cache_point_moves():
    memo, opening = RequestMemo(), {"model": "claude-x", "system": "s"}
    first = read_body(opening | {"messages": [user([text("a", **MARK)])]}, memo)
    later = [user([text("a")]), says("b"), user([text("c", **MARK)])]

    assert read_body(opening | {"messages": later}, memo).messages[0] is first.messages[0]


def test_histories_that_differ_only_in_an_image_are_not_confused():
    memo = RequestMemo()
    for data, encoded in ((b"a", "YQ=="), (b"b", "Yg==")):
        image = {"image": {"format": "png", "source": {"bytes": data}}}
        request = read_body({"modelId": "m", "messages": [user([image])]}, memo)

        assert request.messages[0].parts == (Image(f"data:image/png;base64,{encoded}"),)


def test_a_bedrock_stream_is_put_together():
    def delta(index, **content):
        return {"contentBlockDelta": {"contentBlockIndex": index, "delta": content}}

    start = {"toolUse": {"toolUseId": "t1", "name": "get"}}
    usage = {"inputTokens": 3, "outputTokens": 5, "cacheReadInputTokens": 90, "totalTokens": 98}
    stream = StreamedReply()
    for event in (
        {"messageStart": {"role": "assistant"}},
        delta(0, reasoningContent={"text": "hm"}),
        delta(0, reasoningContent={"signature": "sig"}),
        delta(1, reasoningContent={"redactedContent": b"a"}),
        delta(2, text="Looking."),
        {"contentBlockStop": {"contentBlockIndex": 2}},
        {"contentBlockStart": {"contentBlockIndex": 3, "start": start}},
        delta(3, toolUse={"input": '{"a"'}),
        delta(3, toolUse={"input": ":1}"}),
        {"messageStop": {"stopReason": "tool_use"}},
        {"metadata": {"usage": usage}},
    ):
        stream.add(event)

    thought, redacted, *rest = stream.reply.message.parts
    assert (thought.content, thought.signature, redacted.signature) == (
        "hm",
        "sig",
        "redacted:YQ==",
    )
    assert rest == [Text("Looking."), ToolRequest("t1", "get", '{"a":1}')]
    assert stream.reply.finish_reason == "tool_use"
    assert (stream.reply.usage.input_tokens, stream.reply.usage.cache_read_tokens) == (93, 90)


def test_a_signature_is_no_secret_no_difference_and_no_context():
    signature = "Eq/4111111111111111/AKIAABCDEFGHIJKLMNOP+ORD123456/" + "x" * 40
    signed, bare = (Message("assistant", (Reasoning("hm", seal),)) for seal in (signature, None))
    masker = Masker(Privacy(patterns={"order": r"ORD\d+"}))
    recorded = json.dumps([genai.dump_message(signed)])

    assert masker.text(recorded) == recorded
    assert "AKIA" not in masker.text(json.dumps({"type": "order", "signature": signature}))
    assert signed == bare and estimate_tokens([signed]) == estimate_tokens([bare])


@pytest.mark.parametrize("recorded", get_args(Api))
@pytest.mark.parametrize("api", ["anthropic", "bedrock"])
def test_reasoning_goes_only_to_the_api_that_signed_it(recorded, api):
    reply = Message("assistant", (Reasoning("hm", "SEAL"), Text("b")))
    question = Message("user", (Text("a"),))

    request = apis.dump_request(api, Prompt((question, reply, question), api=recorded), "claude-x")

    assert ("SEAL" in json.dumps(request.body)) == (recorded == api)
    assert request.left_out == (() if recorded == api else (EARLIER_REASONING,))


@pytest.mark.parametrize(
    "body",
    [
        {"thread": {"type": "continue", "previous_message_id": "msg_live"}},
        {"container": "container_live"},
        {"container": {"id": "container_live"}},
        {"mcp_servers": [{"url": "https://mcp.invalid"}]},
        {"additionalModelRequestFields": {"mcp_servers": [{}]}},
        {"toolConfig": {"tools": [{"systemTool": {"name": "browser"}}]}},
    ],
)
def test_a_whole_candidate_cannot_reach_what_the_provider_keeps_or_runs(body):
    harmless = {"model": "m", "messages": [], "thread": {"type": "create"}}
    check_provider_request(WireRequest("post", "/v1/messages", harmless))

    with pytest.raises(TurnOver):
        check_provider_request(WireRequest("post", "/v1/messages", harmless | body))


@pytest.mark.parametrize(
    ("message", "is_account", "features"),
    [
        ("Your credit balance is too low to access the Anthropic API.", True, set()),
        ("You have reached your specified API usage limits.", True, set()),
        ("The request signature we calculated does not match.", True, set()),
        ("prompt is too long: 210000 tokens > 200000 maximum", False, set()),
        ("Access is restricted in this region.", False, set()),
        ("Invalid `signature` in `thinking` block", False, {EARLIER_REASONING}),
        ("This model doesn't support the toolConfig.toolChoice.any field.", False, {"tool_choice"}),
        (
            "tools.1.custom: For 'array' type, property 'maxItems' is not supported",
            False,
            {"strict"},
        ),
    ],
)
def test_the_errors_of_both_providers_are_understood(message, is_account, features):
    for body in ({"type": "error", "error": {"message": message}}, {"message": message}):
        assert provider_errors.is_about_the_account(body) == is_account
        assert provider_errors.refused_features(body, is_translated=True) == features
