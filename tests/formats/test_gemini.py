"""The Gemini codec: every spelling reads the same, and any history gives an accepted request."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shadowloop as sl
from shadowloop.formats import apis, gemini
from shadowloop.formats.streaming import StreamedReply
from shadowloop.records.messages import (
    Image,
    Message,
    Prompt,
    Reasoning,
    Text,
    ToolRequest,
    ToolResult,
)
from tests.support.gemini_server import call, check_request


def result(name, **response):
    return {"function_response": {"name": name, "response": response}}


def test_the_clients_arguments_read_like_the_rest_body():
    from google.genai import types

    def now(zone: str) -> str:
        """Tell the time."""

    config = types.GenerateContentConfig(system_instruction="Be brief.", top_p=0.5, tools=[now])
    signed = types.Part(function_call={"name": "now", "args": {}}, thought_signature=b"\xfb\xff")
    arguments = {"model": "models/g", "contents": ["hi", signed, result("now", error="no")]}
    body = {
        "system_instruction": {"parts": {"text": "Be brief."}},
        "generationConfig": {"topP": 0.5},
        "contents": [
            {"parts": [{"text": "hi"}]},
            {"role": "model", "parts": [call("now") | {"thoughtSignature": "-_8="}]},
            {"role": "function", "parts": [result("now", error="no")]},
        ],
    }

    for parsed in (apis.parse_request(body), apis.parse_request(arguments | {"config": config})):
        assert (parsed.system, parsed.parameters) == ((Text("Be brief."),), {"top_p": 0.5})
        assert parsed.messages == (
            Message("user", (Text("hi"),)),
            Message("assistant", (Reasoning(""), ToolRequest(None, "now", "{}"))),
            Message("user", (ToolResult(None, '{"error":"no"}', True),)),
        )
        assert parsed.messages[1].parts[0].signature == "-_8="
    assert parsed.model == "g"
    assert parsed.tools[0]["parameters"]["properties"]["zone"]["type"] == "string"


@pytest.mark.parametrize("ids", [(None, None), ("x", "y")])
def test_a_result_finds_its_call_by_name(ids):
    calls = [{"functionCall": {"name": name, "id": id}} for name, id in zip("ab", ids, strict=True)]
    contents = ["hi", *calls, result("b", of="b"), result("a", of="a")]
    prompt = Prompt(apis.parse_request({"contents": contents}).messages)

    _, asked, *answers = apis.dump_request("chat", prompt, "m").body["messages"]

    names = {one["id"]: one["function"]["name"] for one in asked["tool_calls"]}
    assert {names[one["tool_call_id"]]: json.loads(one["content"])["of"] for one in answers} == {
        "a": "a",
        "b": "b",
    }


def test_chunks_make_one_reply():
    usage = {"promptTokenCount": 10, "toolUsePromptTokenCount": 5, "thoughtsTokenCount": 7}
    streamed = StreamedReply()
    for part in ({"text": "Hm", "thought": True}, {"text": "No"}, {"text": "on."}):
        streamed.add({"candidates": [{"content": {"parts": [part]}}, {"index": 1}]})
    streamed.add({"candidates": [{"finishReason": "MAX_TOKENS"}], "usageMetadata": usage})

    reply = streamed.reply
    assert reply.message.parts == (Reasoning("Hm"), Text("Noon."))
    assert (reply.finish_reason, reply.usage.input_tokens, reply.usage.output_tokens) == (
        "length",
        15,
        7,
    )


VERTEX = "/v1/projects/p/locations/l/publishers/google/models/g"


@pytest.mark.parametrize(
    ("base", "model", "expected"),
    [
        ("", "g", "/v1beta/models/g"),
        ("/v1beta", "models/g", "/v1beta/models/g"),
        ("/gateway/v1/models", "g", "/gateway/v1/models/g"),
        ("/gemini", "tunedModels/g", "/gemini/v1beta/tunedModels/g"),
        ("/v1/projects/p/locations/l", "g", VERTEX),
        ("/v1/projects/p/locations/l/publishers/google", "google/g", VERTEX),
        ("/v1/projects/p/locations/l/publishers/google", "publishers/google/models/g", VERTEX),
        ("", VERTEX.removeprefix("/v1/"), VERTEX),
        ("/v1/projects/p/locations/l", "endpoints/1", "/v1/projects/p/locations/l/endpoints/1"),
    ],
)
def test_the_path_is_right_wherever_the_address_ends(base, model, expected):
    assert gemini.path(model, base) == f"{expected}:generateContent"


@pytest.mark.parametrize(
    ("model", "effort", "thinking", "left_out"),
    [
        ("gemini-3-flash", "medium", {"thinkingLevel": "MEDIUM"}, ()),
        ("gemini-3.1-pro", "none", {"thinkingLevel": "LOW"}, ("reasoning_effort",)),
        ("gemini-2.5-flash", "none", {"thinkingBudget": 0}, ()),
        ("gemini-2.5-pro", "high", {"thinkingBudget": 24576}, ()),
        ("gemini-2.0-flash", "high", None, ("reasoning_effort",)),
    ],
)
def test_effort_becomes_what_the_model_takes(model, effort, thinking, left_out):
    prompt = Prompt((Message("user", (Text("hi"),)),), parameters={"reasoning_effort": effort})

    request = apis.dump_request("gemini", prompt, model)

    assert request.body.get("generationConfig", {}).get("thinkingConfig") == thinking
    assert request.left_out == left_out


NAMES = st.sampled_from(["get", "1 odd/name"])
IDS = st.sampled_from([None, "a", "b"])
TEXTS = st.sampled_from(["", "hi", "[1]", '{"a": 1}', '{"$ref": "x"}', "{broken"])
PARTS = st.one_of(
    st.builds(Text, TEXTS),
    st.builds(Reasoning, TEXTS, st.sampled_from([None, "[masked]"])),
    st.builds(ToolRequest, IDS, NAMES, TEXTS),
    st.builds(ToolResult, IDS, TEXTS, st.booleans()),
    st.builds(Image, st.sampled_from(["data:image/png;base64,+//+", "https://a.example/b"])),
)
ROLES = st.sampled_from(["system", "developer", "user", "assistant", "tool"])
HISTORIES = st.lists(st.builds(Message, ROLES, st.lists(PARTS, max_size=3).map(tuple)), max_size=6)
FORCED = {"type": "function", "function": {"name": "1 odd/name"}}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}
PARAMETERS = st.fixed_dictionaries(
    {},
    optional={
        "tool_choice": st.sampled_from(["auto", "none", "required", FORCED]),
        "response_format": st.sampled_from([{"type": "json_object"}, SCHEMA]),
        "reasoning_effort": st.sampled_from(["none", "minimal", "medium", "max"]),
        "stop": st.sampled_from(["a", [*"abcdef"]]),
        "seed": st.sampled_from([1, 2**40]),
        "presence_penalty": st.just(0.5),
    },
)


@given(
    HISTORIES,
    PARAMETERS,
    st.sampled_from(["chat", "responses", "anthropic", "bedrock", None]),
    st.sampled_from(["gemini-2.0-flash", "gemini-2.5-pro", "gemini-3-flash", "gemini-3.1-pro"]),
)
def test_any_history_gives_a_request_that_gemini_accepts(history, parameters, api, model):
    tools = json.dumps([{"name": "get", "parameters": {"properties": {}}}, {"name": "1 odd/name"}])
    prompt = Prompt(tuple(history), tools, parameters, api=api)

    body = apis.dump_request("gemini", prompt, model).body

    check_request(body, model)
    assert all("text" in part for part in body.get("systemInstruction", {}).get("parts", ()))
    said = [part for message in history for part in message.parts if part == Text("hi")]
    assert json.dumps(body).count('{"text": "hi"}') >= len(said)


def test_a_turns_history_is_given_in_both_native_forms():
    asked = {"id": "c", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,+//+"}}
    turn = sl.Turn(
        history=[
            {"role": "user", "content": [image]},
            {"role": "assistant", "content": None, "tool_calls": [asked]},
            {"role": "tool", "tool_call_id": "c", "content": "noon"},
        ]
    )

    assert [content["parts"] for content in turn.as_gemini_contents()] == [
        [{"inlineData": {"mimeType": "image/png", "data": "+//+"}}],
        [call("now")],
        [{"functionResponse": {"name": "now", "response": {"output": "noon"}}}],
    ]
    assert [message["content"] for message in turn.as_bedrock_messages()] == [
        [{"image": {"format": "png", "source": {"bytes": b"\xfb\xff\xfe"}}}],
        [{"toolUse": {"toolUseId": "c", "name": "now", "input": {}}}],
        [{"toolResult": {"toolUseId": "c", "content": [{"text": "noon"}]}}],
    ]
    assert sl.Turn().as_gemini_contents() == sl.Turn().as_bedrock_messages() == []
