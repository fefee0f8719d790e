"""Strands Agents, which puts content in span events, by default as Amazon Bedrock's blocks."""

from collections.abc import Mapping
from typing import Any

from shadowloop.formats.values import fields, items, parse_json
from shadowloop.records import attributes as names
from shadowloop.server.normalize.dialects.base import Dialect, Values
from shadowloop.server.normalize.dialects.genai_content import from_events
from shadowloop.server.normalize.spans import SpanEvent, StoredSpan

_NAME = "strands-agents"
_HIDDEN = "[REDACTED]"


def _translate(span: StoredSpan) -> Values:
    operation = span.attributes.get(names.OPERATION)
    if operation == "invoke_agent":
        return {names.TOOL_DEFINITIONS: _definitions(span.attributes)}
    if operation == "execute_tool":
        return _tool(span)
    if operation != "chat":
        return {}
    found = from_events(span, _message)
    messages = items(parse_json(found.get(names.INPUT_MESSAGES)))
    for message in map(fields, messages):
        for part in items(message.get("parts")):
            if "response" in fields(part):
                part["response"] = _result(part["response"])
    return {**found, names.INPUT_MESSAGES: messages} if messages else found


def _definitions(values: Mapping[str, Any]) -> list[Values]:
    """Return the agent's tools. By default Strands names them without their schemas."""
    defined = [
        {
            "type": "function",
            "name": tool.get("name"),
            "description": tool.get("description"),
            "parameters": fields(tool.get("inputSchema")).get("json"),
            **({"annotations": tool["annotations"]} if tool.get("annotations") else {}),
        }
        for tool in map(fields, items(parse_json(values.get(names.TOOL_DEFINITIONS))))
    ]
    named = items(parse_json(values.get("gen_ai.agent.tools")))
    return defined or [{"type": names.UNDEFINED_TOOL, "name": name} for name in named]


def _tool(span: StoredSpan) -> Values:
    given = span.attributes.get(names.TOOL_RESULT)
    found: Values = {names.TOOL_RESULT: _result(parse_json(given)) or given}
    for event in span.events:
        values = event.values
        if event.name == "gen_ai.tool.message":
            found[names.TOOL_ARGUMENTS] = values.get("content")
        elif event.name == "gen_ai.choice":
            found[names.TOOL_RESULT] = _result(parse_json(values.get("message")))
    if span.attributes.get("gen_ai.tool.status") == "error":
        found[names.ERROR_TYPE] = "tool_error"
    values = {**span.attributes, **found}
    return {**found, **{name: None for name in values if values[name] == _HIDDEN}}


def _message(role: str, event: SpanEvent) -> Values | None:
    blocks = parse_json(event.values.get("content", event.values.get("message")))
    if not isinstance(blocks, list):
        return None
    return {"role": role, "parts": [_part(fields(block)) for block in blocks]}


def _part(block: Mapping[str, Any]) -> Values:
    if use := fields(block.get("toolUse")):
        return {
            "type": "tool_call",
            "id": use.get("toolUseId"),
            "name": use.get("name"),
            "arguments": use.get("input"),
        }
    if result := fields(block.get("toolResult")):
        return {
            "type": "tool_call_response",
            "id": result.get("toolUseId"),
            "response": result.get("content"),
            "is_error": result.get("status") == "error",
        }
    kind = next(iter(block), "empty block")
    return {
        "type": "reasoning" if kind == "reasoningContent" else kind,
        "content": block.get("text"),
    }


def _result(blocks: object) -> object:
    """Return a tool's result. One that is a single block of text is that text."""
    only = fields(items(blocks)[0]) if len(items(blocks)) == 1 else {}
    return only.get("text", only.get("json", blocks))


STRANDS = Dialect(
    name="Strands",
    recognises=lambda span: (
        _NAME in (span.attributes.get("gen_ai.system"), span.attributes.get(names.PROVIDER))
    ),
    translate=_translate,
    content_setting="take gen_ai_unredacted_attributes out of OTEL_SEMCONV_STABILITY_OPT_IN",
)
