"""OpenLLMetry. Newer releases follow the GenAI conventions; older ones number each message."""

from collections.abc import Mapping
from typing import Any

from shadowloop.formats import chat
from shadowloop.formats.values import fields, items, parse_json
from shadowloop.records import attributes as names
from shadowloop.server.normalize.dialects.base import (
    Dialect,
    Values,
    chat_call,
    from_chat,
    unflatten,
)
from shadowloop.server.normalize.spans import StoredSpan

_IDENTIFYING_ATTRIBUTES = ("llm.request.type", "traceloop.span.kind", "gen_ai.is_streaming")
_ASSOCIATIONS = {
    names.NODE: "traceloop.association.properties.langgraph_node",
    names.CONVERSATION: "traceloop.association.properties.thread_id",
}


def _translate(span: StoredSpan) -> Values:
    values = span.attributes
    associated = {
        standard: values[custom]
        for standard, custom in _ASSOCIATIONS.items()
        if custom in values and standard not in values
    }
    return associated | _operation(values)


def _operation(values: Mapping[str, Any]) -> Values:
    kind, entity = values.get("traceloop.span.kind"), values.get("traceloop.entity.name")
    if names.OPERATION in values:
        return {}
    if values.get("llm.request.type") in ("chat", "completion"):
        return _model(values)
    if values.get("llm.request.type") == "embedding":
        return {names.OPERATION: "embeddings"}
    if kind == "tool":
        given = values.get("traceloop.entity.input")
        call = fields(parse_json(given))
        return {
            names.OPERATION: "execute_tool",
            names.TOOL_NAME: entity,
            names.TOOL_ARGUMENTS: call["kwargs"]
            if call.get("args") == [] and "kwargs" in call
            else given,
            names.TOOL_RESULT: values.get("traceloop.entity.output"),
        }
    return {names.OPERATION: "invoke_agent", names.AGENT_NAME: entity} if kind == "agent" else {}


def _model(values: Mapping[str, Any]) -> Values:
    completions = unflatten(values, "gen_ai.completion")
    functions = [
        {
            **function,
            "parameters": parse_json(function.get("parameters") or function.get("input_schema")),
        }
        for function in unflatten(values, "llm.request.functions")
    ]
    return {
        names.OPERATION: "chat",
        names.FINISH_REASONS: [completion.get("finish_reason") for completion in completions],
        names.REASONING_TOKENS: values.get("llm.usage.reasoning_tokens"),
        names.INPUT_MESSAGES: from_chat(map(_message, unflatten(values, "gen_ai.prompt"))),
        names.OUTPUT_MESSAGES: from_chat(map(_message, completions)),
        names.TOOL_DEFINITIONS: chat.parse_tools(functions),
    }


def _message(flat: Values) -> Values:
    """Return a flattened message in OpenAI's shape. Content with several parts is JSON text."""
    blocks = items(parse_json(flat.get("content"))) if flat.get("role") != "tool" else ()
    has_parts = blocks and all("type" in fields(block) for block in blocks)
    calls = [
        chat_call(call.get("id"), call.get("name"), call.get("arguments"))
        for call in unflatten(flat, "tool_calls")
    ]
    return {**flat, "content": blocks if has_parts else flat.get("content"), "tool_calls": calls}


OPENLLMETRY = Dialect(
    name="OpenLLMetry",
    recognises=lambda span: any(
        name in span.attributes for name in (*_IDENTIFYING_ATTRIBUTES, *_ASSOCIATIONS.values())
    ),
    translate=_translate,
    content_setting="set TRACELOOP_TRACE_CONTENT=true",
)
