"""What spans hold of a call of the OpenAI Responses API."""

from collections.abc import Mapping
from typing import Any

from shadowloop.assembly.dialects.dialect import Values, from_request
from shadowloop.assembly.spans import Span
from shadowloop.records import attributes as names
from shadowloop.records.formats import chat, genai, responses
from shadowloop.records.formats.values import fields, items, parse_json, text

API_TYPE = "openai.api.type"

# A response repeats these although nobody asked for them, and a candidate may refuse them.
_DEFAULTS = {
    "temperature": 1,
    "top_p": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "verbosity": "medium",
    "response_format": {"type": "text"},
}


def from_responses_request(request: Mapping[str, Any]) -> Values:
    instructions = text(request.get("instructions"))
    described = from_request(responses.as_chat_request(request))
    messages = responses.read_input(request.get("input"))
    return {
        **described,
        names.UNRECORDED: described[names.UNRECORDED] + ["prompt"] * bool(request.get("prompt")),
        names.SYSTEM_INSTRUCTIONS: [{"type": "text", "content": instructions}]
        if instructions
        else None,
        names.INPUT_MESSAGES: [genai.write_message(each) for each in messages] or None,
    }


def from_response(response: Mapping[str, Any]) -> Values:
    reply = responses.read_response(response)
    return {
        names.RESPONSE_ID: reply.id,
        names.FINISH_REASONS: [reply.finish_reason],
        names.OUTPUT_MESSAGES: [genai.write_message(reply.message)] if reply.message else None,
    }


def from_echo(response: Mapping[str, Any], sent: object) -> Values:
    """A response repeats all of its request but the input, which is `sent`."""
    found = from_responses_request({**response, "input": sent})
    parameters = found[names.PARAMETERS]
    cache = fields(fields(response.get("usage")).get("input_tokens_details"))
    return {
        **found,
        **from_response(response),
        names.CACHE_READ_TOKENS: cache.get("cached_tokens"),
        names.CACHE_WRITE_TOKENS: cache.get("cache_write_tokens"),
        names.TOOL_DEFINITIONS: chat.read_tools(response.get("tools")),
        names.PARAMETERS: {
            name: value for name, value in parameters.items() if value != _DEFAULTS.get(name)
        },
    }


def is_responses_call(span: Span) -> bool:
    return span.attributes.get(API_TYPE) == "responses" or span.name == "openai.response"


def from_items(span: Span) -> Values:
    """For instrumentation that writes each item as a message of the GenAI conventions."""
    values = span.attributes
    found: Values = {}
    for name in (names.INPUT_MESSAGES, names.OUTPUT_MESSAGES):
        if messages := items(parse_json(values.get(name))):
            found[name] = _joined([dict(fields(message)) for message in messages])
    _match_call_ids(found.get(names.INPUT_MESSAGES, []))
    conversation = text(values.get(names.CONVERSATION)) or ""
    if conversation.startswith("conv_"):  # OpenAI's own, as against one of the application's
        found[names.PROVIDER_CONVERSATION] = conversation
    return found


def _joined(messages: list[Values]) -> list[Values]:
    """The items that one step produced come one after another, and are one message."""
    joined: list[Values] = []
    for message in messages:
        if joined and joined[-1].get("role") == message.get("role") == "assistant":
            joined[-1]["parts"] = [*items(joined[-1].get("parts")), *items(message.get("parts"))]
        else:
            joined.append(message)
    return joined


def _match_call_ids(messages: list[Values]) -> None:
    """OpenLLMetry gives a call its item's id, which the result does not name.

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
