"""What any instrumentation but our own may say in its own way, read after its dialect has."""

from collections.abc import Iterator, Sequence
from typing import Any

from shadowloop.assembly.dialects.dialect import Values
from shadowloop.assembly.dialects.responses_api import from_items, is_responses_call
from shadowloop.assembly.spans import Span
from shadowloop.records import attributes as names
from shadowloop.records.formats import genai, hosted
from shadowloop.records.formats.values import fields, identifier, items, parse_json, text

# Frameworks raise these to wait for a person.
_PAUSES = ("GraphInterrupt", "NodeInterrupt", "ApprovalRequired", "CallDeferred")


def translate(span: Span) -> Values:
    values = span.attributes
    found: Values = {names.STATUS: "paused"} if _is_paused(span) else {}
    if values.get(names.OPERATION) not in names.MODEL_OPERATIONS:
        return found
    if values.get(names.OUTPUT_TYPE) == "image" and not values.get(names.TOOL_DEFINITIONS):
        return found | {names.OPERATION: "image_generation"}
    if is_responses_call(span):
        found |= from_items(span)
    if previous := values.get("gen_ai.request.previous_response.id"):
        found[names.PREVIOUS_RESPONSE] = previous
    if names.NODE not in values and (speaker := values.get(names.AGENT_NAME)):
        found[names.NODE] = speaker
    return found | _hosted_calls(
        found.get(names.OUTPUT_MESSAGES, values.get(names.OUTPUT_MESSAGES))
    )


def _is_paused(span: Span) -> bool:
    raised = [
        span.attributes.get(names.ERROR_TYPE),
        span.attributes.get("pydantic_ai.tool.deferral.name"),
        *(event.values.get("exception.type") for event in span.events),
    ]
    return any(isinstance(name, str) and name.rpartition(".")[2] in _PAUSES for name in raised)


def _hosted_calls(output: object) -> Values:
    if isinstance(output, str) and "server_tool_call" not in output:
        return {}
    for message in items(parse_json(output))[:1]:
        parts = items(fields(message).get("parts"))
        if any(fields(part).get("type") == "server_tool_call" for part in parts):
            return {names.OUTPUT_MESSAGES: [{**message, "parts": list(_as_tool_calls(parts))}]}
    return {}


def _as_tool_calls(parts: Sequence[Any]) -> Iterator[Any]:
    """A result is a part of its own, or else lies in the call."""
    results = {
        identifier(part.get("id")): fields(part.get("server_tool_call_response"))
        for part in map(fields, parts)
        if part.get("type") == "server_tool_call_response"
    }
    for part in map(fields, parts):
        if part.get("type") == "server_tool_call" and part.get("name") != "mcp_list_tools":
            call_id, call = identifier(part.get("id")), fields(part.get("server_tool_call"))
            yield genai.write_part(hosted.read_request(call_id, text(part.get("name")) or "", call))
            yield genai.write_part(hosted.read_result(call_id, results.get(call_id, call)))
        elif part.get("type") != "server_tool_call_response":
            yield part
