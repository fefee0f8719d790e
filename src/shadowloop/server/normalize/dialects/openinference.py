"""OpenInference, the conventions of Arize Phoenix's instrumentation."""

import ast
from collections.abc import Callable, Mapping
from typing import Any

from shadowloop.formats import chat, responses
from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.server.normalize.dialects.base import (
    Dialect,
    Values,
    chat_call,
    from_chat,
    from_request,
    unflatten,
)
from shadowloop.server.normalize.dialects.foreign import from_response, from_responses_request
from shadowloop.server.normalize.spans import StoredSpan

_KIND = "openinference.span.kind"
_HIDDEN = "__REDACTED__"


def _translate(span: StoredSpan) -> Values:
    values = span.attributes
    kind = values[_KIND]
    if kind == "LLM":
        is_image = span.name == "ImagesResponse" or "output.images.0.image.url" in values
        return _model(values) | ({names.OPERATION: "image_generation"} if is_image else {})
    if kind == "EMBEDDING":
        return {
            names.OPERATION: "embeddings",
            names.PROVIDER: values.get("llm.provider") or values.get("llm.system"),
            names.REQUEST_MODEL: values.get("embedding.model_name"),
            names.INPUT_TOKENS: values.get("llm.token_count.prompt"),
        }
    # Under LangChain, whatever has "agent" in its name is of kind AGENT.
    if kind == "TOOL" or (kind == "AGENT" and "tool.name" in values):
        return {
            names.OPERATION: "execute_tool",
            names.TOOL_NAME: values.get("tool.name", span.name),
            names.TOOL_CALL_ID: values.get("tool.id"),
            names.TOOL_ARGUMENTS: _arguments(shown(values.get("input.value"))),
            names.TOOL_RESULT: shown(values.get("output.value")),
        }
    # LangGraph's node named "agent" is marked as one, but is a single step of its graph.
    if kind == "AGENT" and "langgraph_node" not in fields(parse_json(values.get("metadata"))):
        name = values.get("agent.name") or values.get("graph.node.id") or span.name
        return {names.OPERATION: "invoke_agent", names.AGENT_NAME: name}
    return {}


def _model(values: Mapping[str, Any]) -> Values:
    settings = fields(parse_json(values.get("llm.invocation_parameters")))
    output = parse_json(values.get("output.value")) if "output.mime_type" in values else None
    reply = chat.parse_reply(output)
    finish_reason = values.get("llm.finish_reason") or reply.finish_reason
    return {
        names.OPERATION: "chat",
        names.PROVIDER: values.get("llm.provider") or values.get("llm.system"),
        names.REQUEST_MODEL: settings.get("model") or values.get("llm.model_name"),
        names.RESPONSE_MODEL: values.get("llm.model_name"),
        names.RESPONSE_ID: reply.id,
        names.NODE: fields(parse_json(values.get("metadata"))).get("langgraph_node"),
        names.FINISH_REASONS: [finish_reason],
        names.INPUT_TOKENS: values.get("llm.token_count.prompt"),
        names.OUTPUT_TOKENS: values.get("llm.token_count.completion"),
        names.CACHE_READ_TOKENS: values.get("llm.token_count.prompt_details.cache_read"),
        names.CACHE_WRITE_TOKENS: values.get("llm.token_count.prompt_details.cache_write"),
        names.REASONING_TOKENS: values.get("llm.token_count.completion_details.reasoning"),
        names.OUTPUT_MESSAGES: _as_one(_messages(values, "llm.output_messages")),
        names.TOOL_DEFINITIONS: chat.parse_tools(
            [parse_json(tool.get("tool.json_schema")) for tool in unflatten(values, "llm.tools")]
            or settings.get("tools")
        ),
        **_question(values, settings),
        # The flattened reply leaves out most of what hosted tools did.
        **(from_response(fields(output)) if responses.is_response(output) else {}),
    }


def _question(values: Mapping[str, Any], settings: Mapping[str, Any]) -> Values:
    """The flattened messages leave out files and audio, and do not show a cut. The request does."""
    flattened = {
        names.INPUT_MESSAGES: _messages(values, "llm.input_messages"),
        **from_request(settings),
    }
    sent = text(values.get("input.value")) or ""
    if not flattened[names.INPUT_MESSAGES] or not sent.startswith("{"):
        return flattened
    request = fields(parse_json(sent))
    if not request:
        return (
            {names.INPUT_MESSAGES: sent}
            if values.get("input.mime_type") == "application/json"
            else flattened
        )
    if values.get("llm.system") != "openai" or "model" not in request:
        return flattened
    if "input" not in request:
        return {
            names.INPUT_MESSAGES: from_chat(items(request.get("messages"))),
            **from_request(request),
        }
    return from_responses_request(request)


def _messages(values: Mapping[str, Any], prefix: str) -> list[Values] | None:
    flat = unflatten(values, prefix)
    if any(_HIDDEN in message.values() for message in flat):
        return None
    return from_chat(message for each in flat for message in _results(each) or [_message(each)])


def _results(flat: Values) -> list[Values]:
    """AutoGen's results of one step are one message."""
    listed = (fields(parse_json(each.get(""))) for each in unflatten(flat, "function"))
    return [{**each, "role": "tool", "tool_call_id": each.get("call_id")} for each in listed]


def _as_one(output: list[Values] | None) -> list[Values] | None:
    """Each item of a Responses API reply is listed as a message of its own."""
    parts = [part for message in output or () for part in message["parts"]]
    return [{"role": "assistant", "parts": parts}] if output else None


def _message(flat: Values) -> Values:
    blocks = [
        {
            "type": "image_url"
            if part.get("message_content.type") == "image"
            else part.get("message_content.type"),
            "text": part.get("message_content.text"),
            "image_url": part.get("message_content.image.image.url"),
        }
        for part in unflatten(flat, "message.contents")
        if part.get("message_content.text") != ""
    ]
    calls = [
        chat_call(
            call.get("tool_call.id"),
            call.get("tool_call.function.name"),
            call.get("tool_call.function.arguments"),
        )
        for call in unflatten(flat, "message.tool_calls")
    ]
    return {
        "role": flat.get("message.role"),
        "name": flat.get("message.name"),
        "content": blocks or flat.get("message.content"),
        "tool_calls": calls,
        "tool_call_id": flat.get("message.tool_call_id"),
    }


def shown(value: object) -> object:
    return None if value == _HIDDEN else value


def _arguments(given: object) -> object:
    """CrewAI records its own inputs, with the model's arguments printed inside one of them."""
    calling = text(fields(parse_json(given)).get("calling")) or ""
    if not calling.startswith("tool_name="):
        return given
    try:
        return ast.literal_eval(calling.partition(" arguments=")[2])
    except (SyntaxError, ValueError):
        return calling


OPENINFERENCE = Dialect(
    name="OpenInference",
    recognises=lambda span: _KIND in span.attributes,
    translate=_translate,
    content_setting="unset the OPENINFERENCE_HIDE_* variables",
)


def for_framework(
    name: str, package: str, refine: Callable[[StoredSpan, Values], Values]
) -> Dialect:
    """`refine` is given the general translation, and returns what to lay over it."""
    scope = f"openinference.instrumentation.{package}"

    def translate(span: StoredSpan) -> Values:
        found = _translate(span)
        return found | refine(span, found)

    return Dialect(
        name=f"OpenInference for {name}",
        recognises=lambda span: span.scope == scope and _KIND in span.attributes,
        translate=translate,
        content_setting=OPENINFERENCE.content_setting,
    )
