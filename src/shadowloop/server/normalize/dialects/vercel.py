"""The Vercel AI SDK. One call of `generateText` or its like is a run."""

from collections.abc import Mapping
from typing import Any

from shadowloop.formats import genai, vercel
from shadowloop.formats.usage import usage_attributes
from shadowloop.formats.values import fields, items, parse_json
from shadowloop.records import attributes as names
from shadowloop.records.messages import Usage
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
        genai.dump_part(vercel.parse_call(fields(call)))
        for call in items(parse_json(values.get("ai.response.toolCalls")))
    ]
    choice = fields(parse_json(values.get("ai.prompt.toolChoice")))
    named = {"type": "function", "function": {"name": choice.get("toolName")}}
    return {
        names.OPERATION: "chat",
        **usage_attributes(_usage(values)),
        names.INPUT_MESSAGES: [
            genai.dump_message(message)
            for sent in items(parse_json(values.get("ai.prompt.messages")))
            for message in vercel.parse_messages(sent)
        ]
        or None,
        names.OUTPUT_MESSAGES: [{"role": "assistant", "parts": reply}] if reply else None,
        names.TOOL_DEFINITIONS: [
            vercel.parse_tool(fields(parse_json(tool)))
            for tool in items(values.get("ai.prompt.tools"))
        ],
        names.PARAMETERS: {
            "tool_choice": named if choice.get("type") == "tool" else choice.get("type")
        },
        names.UNRECORDED: ["a schema for the reply"] if "Object" in operation else [],
    }


def _usage(values: Mapping[str, Any]) -> Usage | None:
    def under(prefix: str) -> Values:
        return {name[len(prefix) :]: values[name] for name in values if name.startswith(prefix)}

    counts = {
        "promptTokens": values.get(names.INPUT_TOKENS),
        "completionTokens": values.get(names.OUTPUT_TOKENS),
        **under("ai.usage."),
        "inputTokenDetails": under("ai.usage.inputTokenDetails."),
    }
    metadata = parse_json(values.get("ai.response.providerMetadata"))
    return vercel.parse_usage(counts, metadata, str(values.get("ai.model.provider")))


VERCEL = Dialect(
    name="Vercel AI SDK",
    recognises=lambda span: _OPERATION in span.attributes,
    translate=_translate,
    content_setting="leave recordInputs and recordOutputs on in the telemetry option",
)
