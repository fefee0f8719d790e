"""The Vercel AI SDK. One call of `generateText` or its like is a run."""

from collections.abc import Mapping
from typing import Any

from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.server.normalize.dialects.base import Dialect, Values
from shadowloop.server.normalize.spans import StoredSpan

_OPERATION = "ai.operationId"
_RUNS = ("ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject")


def _translate(span: StoredSpan) -> Values:
    values = span.attributes
    operation = str(values[_OPERATION])
    if operation in _RUNS:
        return {
            names.OPERATION: "invoke_agent",
            names.AGENT_NAME: values.get("ai.telemetry.functionId"),
        }
    if operation.endswith((".doGenerate", ".doStream")):
        return _model(values, operation)
    if operation.endswith(".doEmbed"):
        return {
            names.OPERATION: "embeddings",
            names.PROVIDER: str(values.get("ai.model.provider")).partition(".")[0],
            names.REQUEST_MODEL: values.get("ai.model.id"),
            names.INPUT_TOKENS: values.get("ai.usage.tokens"),
        }
    if operation != "ai.toolCall":
        return {}
    return {
        names.OPERATION: "execute_tool",
        names.TOOL_NAME: values.get("ai.toolCall.name"),
        names.TOOL_CALL_ID: values.get("ai.toolCall.id"),
        names.TOOL_ARGUMENTS: values.get("ai.toolCall.args"),
        names.TOOL_RESULT: values.get("ai.toolCall.result"),
    }


def _model(values: Mapping[str, Any], operation: str) -> Values:
    reply_text = values.get("ai.response.text") or values.get("ai.response.object")
    reply = [{"type": "text", "content": reply_text}] if reply_text else []
    reply += [
        _call(fields(call)) for call in items(parse_json(values.get("ai.response.toolCalls")))
    ]
    choice = fields(parse_json(values.get("ai.prompt.toolChoice")))
    named = {"type": "function", "function": {"name": choice.get("toolName")}}
    return {
        names.OPERATION: "chat",
        names.CACHE_READ_TOKENS: values.get("ai.usage.cachedInputTokens"),
        names.INPUT_MESSAGES: [
            _message(fields(message))
            for message in items(parse_json(values.get("ai.prompt.messages")))
        ]
        or None,
        names.OUTPUT_MESSAGES: [{"role": "assistant", "parts": reply}] if reply else None,
        names.TOOL_DEFINITIONS: [
            _tool(fields(parse_json(tool))) for tool in items(values.get("ai.prompt.tools"))
        ],
        names.PARAMETERS: {
            "tool_choice": named if choice.get("type") == "tool" else choice.get("type")
        },
        names.UNRECORDED: ["a schema for the reply"] if "Object" in operation else [],
    }


def _message(message: Mapping[str, Any]) -> Values:
    content = message.get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else items(content)
    return {"role": message.get("role"), "parts": [_part(fields(part)) for part in parts]}


def _part(part: Mapping[str, Any]) -> Values:
    kind, media_type, data = (
        part.get("type"),
        text(part.get("mediaType")) or "",
        text(part.get("data")),
    )
    if kind == "tool-call":
        return _call(part)
    if kind == "tool-result":
        output = fields(part.get("output"))
        return {
            "type": "tool_call_response",
            "id": part.get("toolCallId"),
            "response": output.get("value", part.get("result")),
            "is_error": str(output.get("type")).startswith("error"),
        }
    if kind == "file" and media_type.startswith("image/") and data:
        url = (
            data
            if data.startswith(("http:", "https:", "data:"))
            else f"data:{media_type};base64,{data}"
        )
        return {"type": "uri", "modality": "image", "uri": url}
    return {"type": kind, "content": part.get("text")}


def _call(call: Mapping[str, Any]) -> Values:
    arguments = call.get("input", call.get("args"))
    return {
        "type": "tool_call",
        "id": call.get("toolCallId"),
        "name": call.get("toolName"),
        "arguments": arguments,
    }


def _tool(tool: Mapping[str, Any]) -> Values:
    return {
        "type": tool.get("type"),
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": tool.get("inputSchema", tool.get("parameters")),
    }


VERCEL = Dialect(
    name="Vercel AI SDK",
    recognises=lambda span: _OPERATION in span.attributes,
    translate=_translate,
    content_setting="leave recordInputs and recordOutputs on in the telemetry option",
)
