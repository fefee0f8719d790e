"""Google's Agent Development Kit, which records requests and responses in Gemini's shape."""

from collections.abc import Mapping
from typing import Any

from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.server.normalize.dialects.base import Dialect, Values
from shadowloop.server.normalize.spans import StoredSpan

_PREFIX = "gcp.vertex.agent."


def _translate(span: StoredSpan) -> Values:
    values = span.attributes
    if values.get(names.OPERATION) == "execute_tool":
        if values.get(names.TOOL_NAME) == "(merged tools)":
            return {names.OPERATION: None}  # a summary of parallel calls that have their own spans
        result = values.get(f"{_PREFIX}tool_response")
        if result in (None, "{}"):
            return {}  # with content off, the arguments read as empty too
        return {
            names.TOOL_ARGUMENTS: values.get(f"{_PREFIX}tool_call_args"),
            names.TOOL_RESULT: result,
        }
    return _model(values) if span.name == "call_llm" else {}


def _model(values: Mapping[str, Any]) -> Values:
    request = fields(parse_json(values.get(f"{_PREFIX}llm_request")))
    response = fields(parse_json(values.get(f"{_PREFIX}llm_response")))
    settings = fields(request.get("config"))
    system = text(settings.get("system_instruction"))
    return {
        names.OPERATION: "chat",
        names.PROVIDER: "google",
        names.CACHE_READ_TOKENS: fields(response.get("usage_metadata")).get(
            "cached_content_token_count"
        ),
        names.SYSTEM_INSTRUCTIONS: [{"type": "text", "content": system}] if system else None,
        names.INPUT_MESSAGES: [_message(content) for content in items(request.get("contents"))]
        or None,
        names.OUTPUT_MESSAGES: [_message(response["content"])] if "content" in response else None,
        names.TOOL_DEFINITIONS: [
            definition
            for tool in items(settings.get("tools"))
            for definition in _tools(fields(tool))
        ],
        names.PARAMETERS: {
            "temperature": settings.get("temperature"),
            "top_p": settings.get("top_p"),
            "max_tokens": settings.get("max_output_tokens"),
        },
        names.UNRECORDED: [
            name for name in ("response_schema", "cached_content") if name in settings
        ],
    }


def _message(raw: object) -> Values:
    content = fields(raw)
    role = "assistant" if content.get("role") == "model" else "user"
    return {"role": role, "parts": [_part(fields(part)) for part in items(content.get("parts"))]}


def _part(part: Mapping[str, Any]) -> Values:
    if call := fields(part.get("function_call")):
        return {"type": "tool_call", **call, "arguments": call.get("args")}
    if result := fields(part.get("function_response")):
        return {"type": "tool_call_response", **result}
    if "text" in part:
        return {"type": "reasoning" if part.get("thought") else "text", "content": part["text"]}
    return {"type": next(iter(part), "empty part")}


def _tools(tool: Mapping[str, Any]) -> list[Values]:
    hosted = [{"type": kind, "name": kind} for kind in tool if kind != "function_declarations"]
    declared = [
        {
            "type": "function",
            "name": function.get("name"),
            "description": function.get("description"),
            "parameters": function.get("parameters_json_schema")
            or _json_schema(function.get("parameters")),
        }
        for function in map(fields, items(tool.get("function_declarations")))
    ]
    return declared + hosted


def _json_schema(schema: object) -> object:
    """Convert Gemini's schema, which spells types in capitals, to JSON Schema."""
    if isinstance(schema, list):
        return [_json_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else _json_schema(value)
        for key, value in schema.items()
    }


GOOGLE_ADK = Dialect(
    name="Google ADK",
    recognises=lambda span: f"{_PREFIX}llm_request" in span.attributes,
    translate=_translate,
    content_setting="set ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS=true",
)
