"""Corrections for the spans of any instrumentation but our SDK.

They cover pauses for approval, the tools that a provider hosts, and the Responses API.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shadowloop.formats import chat, genai, hosted, responses
from shadowloop.formats.requests import DEFAULT_PARAMETERS
from shadowloop.formats.usage import usage_attributes
from shadowloop.formats.values import fields, identifier, items, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.server.normalize.dialects import billing
from shadowloop.server.normalize.dialects.base import Values, from_request
from shadowloop.server.normalize.spans import StoredSpan

API_TYPE = "openai.api.type"

# A response repeats these although nobody asked for them, and a candidate may refuse them.
_DEFAULTS = DEFAULT_PARAMETERS | {"truncation": "disabled", "service_tier": "default"}

# Frameworks raise these to wait for a person.
_PAUSE_EXCEPTIONS = ("GraphInterrupt", "NodeInterrupt", "ApprovalRequired", "CallDeferred")


def translate(span: StoredSpan) -> Values:
    """Return the attributes to lay over a span that its own dialect has already translated."""
    values = span.attributes
    found: Values = {names.STATUS: "paused"} if _is_paused(span) else {}
    operation = values.get(names.OPERATION)
    if operation in (*names.MODEL_OPERATIONS, "embeddings", "image_generation"):
        found |= billing.translate(span)
    if operation not in names.MODEL_OPERATIONS:
        return found
    if values.get(names.OUTPUT_TYPE) == "image" and not values.get(names.TOOL_DEFINITIONS):
        return found | {names.OPERATION: "image_generation"}
    if is_responses_call(span):
        found |= from_items(span)
    if previous := values.get("gen_ai.request.previous_response.id"):
        found[names.PREVIOUS_RESPONSE] = previous
    if names.NODE not in values and (agent := values.get(names.AGENT_NAME)):
        found[names.NODE] = agent
    return found | _hosted_calls(
        found.get(names.OUTPUT_MESSAGES, values.get(names.OUTPUT_MESSAGES))
    )


def from_responses_request(request: Mapping[str, Any]) -> Values:
    """Return the attributes for a request of the Responses API."""
    instructions = text(request.get("instructions"))
    messages = responses.parse_input(request.get("input"))
    return {
        **from_request(request, "responses"),
        names.SYSTEM_INSTRUCTIONS: [{"type": "text", "content": instructions}]
        if instructions
        else None,
        names.INPUT_MESSAGES: [genai.dump_message(message) for message in messages] or None,
    }


def from_response(response: Mapping[str, Any]) -> Values:
    """Return the attributes for the reply in a response of the Responses API."""
    reply = responses.parse_response(response)
    return {
        **usage_attributes(reply.usage),
        names.RESPONSE_ID: reply.id,
        names.FINISH_REASONS: [reply.finish_reason],
        names.OUTPUT_MESSAGES: [genai.dump_message(reply.message)] if reply.message else None,
    }


def from_response_with_request(response: Mapping[str, Any], sent: object) -> Values:
    """Return the attributes for a whole call of the Responses API.

    A response repeats all of its request but the input, which is `sent`.
    """
    found = from_responses_request({**response, "input": sent})
    return {
        **found,
        **from_response(response),
        names.TOOL_DEFINITIONS: chat.parse_tools(response.get("tools")),
        **{
            settings: {
                name: value
                for name, value in found[settings].items()
                if value not in (None, _DEFAULTS.get(name))
            }
            for settings in (names.PARAMETERS, names.EXTRAS)
        },
    }


def is_responses_call(span: StoredSpan) -> bool:
    """Return whether the span records a call of OpenAI's Responses API."""
    return span.attributes.get(API_TYPE) == "responses" or span.name == "openai.response"


def from_items(span: StoredSpan) -> Values:
    """Return corrections for a span that has each Responses API item as a message of its own."""
    values = span.attributes
    found: Values = {}
    for name in (names.INPUT_MESSAGES, names.OUTPUT_MESSAGES):
        if messages := items(parse_json(values.get(name))):
            found[name] = _join_assistant_items([dict(fields(message)) for message in messages])
    _match_call_ids(found.get(names.INPUT_MESSAGES, []))
    conversation = text(values.get(names.CONVERSATION)) or ""
    if conversation.startswith("conv_"):  # OpenAI's own, as against one of the application's
        found[names.PROVIDER_CONVERSATION] = conversation
    return found


def _join_assistant_items(messages: list[Values]) -> list[Values]:
    """Join the consecutive items that one step produced into one message."""
    joined: list[Values] = []
    for message in messages:
        if joined and joined[-1].get("role") == message.get("role") == "assistant":
            joined[-1]["parts"] = [*items(joined[-1].get("parts")), *items(message.get("parts"))]
        else:
            joined.append(message)
    return joined


def _match_call_ids(messages: list[Values]) -> None:
    """Give each result the id of its call.

    OpenLLMetry gives a call its item's id, which the result does not name.

    Results need not come in the order of their calls, so only a call made alone can be mended.
    """
    calls: list[Values] = []
    for message in messages:
        parts = [part for part in items(message.get("parts")) if isinstance(part, dict)]
        if message.get("role") == "assistant":
            calls = [part for part in parts if part.get("type") == "tool_call"]
            continue
        for part in parts:
            if part.get("type") == "tool_call_response" and len(calls) == 1:
                part["id"] = calls.pop().get("id")


def _is_paused(span: StoredSpan) -> bool:
    raised = [
        span.attributes.get(names.ERROR_TYPE),
        span.attributes.get("pydantic_ai.tool.deferral.name"),
        *(event.values.get("exception.type") for event in span.events),
    ]
    return any(
        isinstance(name, str) and name.rpartition(".")[2] in _PAUSE_EXCEPTIONS for name in raised
    )


def _hosted_calls(output: object) -> Values:
    """Return the reply with the calls of the provider's own tools as ordinary tool calls."""
    if isinstance(output, str) and "server_tool_call" not in output:
        return {}
    for message in items(parse_json(output))[:1]:
        parts = items(fields(message).get("parts"))
        if any(fields(part).get("type") == "server_tool_call" for part in parts):
            return {names.OUTPUT_MESSAGES: [{**message, "parts": list(_as_tool_calls(parts))}]}
    return {}


def _as_tool_calls(parts: Sequence[Any]) -> Iterator[Any]:
    """Yield the parts with hosted calls converted. A result is a part, or else is in its call."""
    results = {
        identifier(part.get("id")): fields(part.get("server_tool_call_response"))
        for part in map(fields, parts)
        if part.get("type") == "server_tool_call_response"
    }
    for part in map(fields, parts):
        if part.get("type") == "server_tool_call" and part.get("name") != "mcp_list_tools":
            call_id, call = identifier(part.get("id")), fields(part.get("server_tool_call"))
            yield genai.dump_part(hosted.parse_request(call_id, text(part.get("name")) or "", call))
            yield genai.dump_part(hosted.parse_result(call_id, results.get(call_id, call)))
        elif part.get("type") != "server_tool_call_response":
            yield part
