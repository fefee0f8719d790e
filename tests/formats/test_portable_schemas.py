"""A schema asks the same of a model on another API."""

import json

import pytest

from shadowloop.formats.apis import dump_request
from shadowloop.records.messages import Message, Prompt, Text

TEXT = {"type": "string"}
PAIR = {"type": "object", "properties": {"b": TEXT, "a": TEXT}, "required": ["a", "b"]}


def sent(schema, recorded, api, model="gpt-5"):
    wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    tools = json.dumps([{"type": "function", "name": "f", "parameters": schema}])
    messages = (Message("user", (Text("Hi."),)),)
    prompt = Prompt(messages, tools, {"response_format": wanted}, api=recorded)
    return dump_request(api, prompt, model)


@pytest.mark.parametrize("recorded", ["anthropic", "bedrock", "gemini"])
def test_an_enforced_schema_is_strict_for_openai(recorded):
    schema = PAIR | {"properties": {"a": {"type": "array", "items": PAIR}, "b": TEXT}}
    closed = {"additionalProperties": False}
    properties = {"a": {"type": "array", "items": PAIR | closed}, "b": TEXT}
    strict = {"name": "reply", "strict": True, "schema": PAIR | closed | {"properties": properties}}

    chat, responses = sent(schema, recorded, "chat"), sent(schema, recorded, "responses")

    assert chat.body["response_format"]["json_schema"] == strict
    assert responses.body["text"]["format"] == {"type": "json_schema", **strict}
    assert chat.left_out == responses.left_out == ()


@pytest.mark.parametrize(
    "schema",
    [
        PAIR | {"required": ["a"]},
        PAIR | {"additionalProperties": True},
        PAIR | {"properties": {"a": {}, "b": TEXT}},
        {"type": "array", "items": TEXT},
    ],
)
def test_the_loss_is_named_where_strict_mode_cannot_say_the_same(schema):
    request = sent(schema, "gemini", "chat")

    assert request.body["response_format"]["json_schema"] == {"name": "reply", "schema": schema}
    assert request.left_out == ("the enforcement of the reply's schema",)


def test_a_schema_that_openai_did_not_enforce_stays_lenient():
    assert "strict" not in sent(PAIR, "chat", "responses").body["text"]["format"]


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic", "bedrock"])
def test_geminis_own_keyword_reaches_no_other_api(api):
    schema = PAIR | {"propertyOrdering": ["a", "b"]}

    body = json.dumps(sent(schema, "gemini", api, "claude-sonnet-5").body).replace("\\", "")

    assert "propertyOrdering" not in body
    assert body.replace(" ", "").count('"properties":{"a"') == 2
