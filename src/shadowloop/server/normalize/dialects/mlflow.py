"""MLflow Tracing: `mlflow.trace` and autologging, in versions 2 and 3.

MLflow writes every attribute as JSON, even those of other instrumentation that its server stored.
So its spans pass through `unquoted` before any dialect sees them.
"""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shadowloop.formats import chat, genai
from shadowloop.formats.streaming import StreamedReply
from shadowloop.formats.usage import usage_attributes
from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.records.messages import Api
from shadowloop.server.normalize.dialects import traced
from shadowloop.server.normalize.dialects.base import (
    GAP,
    GUESSED_AGENT,
    Dialect,
    Values,
    from_chat,
    parse_with_bytes,
)
from shadowloop.server.normalize.dialects.foreign import from_response_with_request
from shadowloop.server.normalize.spans import StoredSpan

_TYPE = "mlflow.spanType"
_INPUTS, _OUTPUTS = "mlflow.spanInputs", "mlflow.spanOutputs"
_FUNCTION = "mlflow.spanFunctionName"
_CHUNK = "mlflow.chunk.value"

_APIS: dict[str, Api] = {"anthropic": "anthropic", "bedrock": "bedrock", "gemini": "gemini"}
# A client's marker for an argument that was not given is recorded as it prints.
_NOT_GIVEN = re.compile(r"NOT_GIVEN|OMIT|<[\w.]*(?:Omit|NotGiven) object at \w+>")
# Autologging names these spans after a method, and several of them may wrap one run.
_METHOD = re.compile(r"predict(?:_stream)?|[A-Z]\w*\.[a-z_]+")
_RESPONSE_OBJECTS = ("tools", "usage", "text", "reasoning", "conversation", "prompt")
_AGENTS_RUNNER = "AgentRunner."
_CUT = "an input is not whole JSON, as when a length limit cuts it"
_SERVED = "the span is of a whole MLflow model, and not of the request that it sends"
_ATTACHED = "MLflow keeps an image or a file of the prompt apart, as an attachment"


def unquoted(span: StoredSpan) -> StoredSpan:
    """Return an MLflow span with plain attributes. Any other span is returned unchanged.

    Lists and objects stay JSON text, as other instrumentation writes them.
    """
    if _TYPE not in span.attributes and not span.scope.startswith("mlflow."):
        return span
    values = {
        name: value if name in (_INPUTS, _OUTPUTS) else _plain(value)
        for name, value in span.attributes.items()
        if value != "null"
    }
    return span._replace(attributes=values)


def _plain(value: object) -> object:
    if not isinstance(value, str) or value.startswith(("{", "[{")):
        return value
    parsed = parse_json(value)
    return value if parsed is None else parsed


def _translate(span: StoredSpan) -> Values:
    values = span.attributes
    kind, metadata = values[_TYPE], fields(parse_json(values.get("metadata")))
    tags = traced.under(span, "mlflow.traceTag.")
    found = traced.given_only(traced.from_metadata(span, {**metadata, **tags}, None))
    if span.name in ("Images", "AsyncImages"):  # These have the type TOOL.
        return found | _side_call(values, "image_generation")
    if kind in ("CHAT_MODEL", "LLM"):
        return found | _model(span, metadata)
    if kind == "EMBEDDING":
        return found | _side_call(values, "embeddings")
    if kind == "TOOL":
        return found | _tool(span, metadata)
    if kind == "AGENT" and not span.name.startswith(_AGENTS_RUNNER):
        role = GUESSED_AGENT if _METHOD.fullmatch(span.name) else {names.OPERATION: "invoke_agent"}
        return found | role | {names.AGENT_NAME: values.get(names.AGENT_NAME, span.name)}
    if span.name == "AgentExecutor":
        return found | GUESSED_AGENT | {names.AGENT_NAME: span.name}
    return found | traced.from_chain(span.name, metadata)


def _model(span: StoredSpan, metadata: Mapping[str, Any]) -> Values:
    values = span.attributes
    form = text(values.get("mlflow.message.format")) or ""
    provider = values.get("mlflow.llm.provider") or metadata.get("ls_provider")
    is_bedrock = form == "bedrock" or span.name.startswith("BedrockRuntime.")
    found = {
        names.OPERATION: "chat",
        # For Bedrock, MLflow takes the first part of the model's id, which may be a region.
        names.PROVIDER: "aws.bedrock" if is_bedrock else provider,
        names.REQUEST_MODEL: values.get("mlflow.llm.model") or text(values.get("model")),
        **_counts(values),
    }
    given, returned = parse_with_bytes(values.get(_INPUTS)), parse_with_bytes(values.get(_OUTPUTS))
    if values.get("object") == "response" and isinstance(returned, list):
        # The Agents SDK's span has each field of the response as an attribute.
        response = {name: value for name, value in values.items() if "." not in name}
        response |= {name: parse_json(values.get(name)) for name in _RESPONSE_OBJECTS}
        return found | traced.given_only(
            from_response_with_request(response | {"output": returned}, given)
        )
    api = _APIS.get(form)
    if is_bedrock and "body" in fields(given):  # `invoke_model` takes the model's own request.
        given, returned, api = parse_json(given["body"]), fields(returned).get("body"), None
    settings = fields(parse_json(values.get("invocation_params") or values.get("model_config")))
    listed = items(parse_json(values.get("mlflow.chat.messages")))
    has_reply = bool(listed) and fields(listed[-1]).get("role") == "assistant" and not span.failed
    request = _request(given) or list(listed[:-1] if has_reply else listed)
    found |= traced.from_model(request, returned, settings, api)
    if span.name in ("Completions", "AsyncCompletions") and "messages" in fields(request):
        found[names.API] = "chat"
    if not found.get(names.TOOL_DEFINITIONS):  # MLflow's own copy leaves parts of schemas out.
        tools = parse_json(values.get("mlflow.chat.tools"))
        found[names.TOOL_DEFINITIONS] = chat.parse_tools(tools) or None
    if not fields(returned) or "generations" in fields(returned):
        reply = {names.OUTPUT_MESSAGES: from_chat(listed[-1:])} if has_reply else {}
        found |= _streamed(span) or reply
    if given is None and _INPUTS in values:
        found[GAP] = _CUT
    elif "mlflow-attachment://" in str(values.get(_INPUTS)):
        found[GAP] = _ATTACHED
    elif values.get(_FUNCTION) in ("predict", "predict_stream"):
        found[GAP] = _SERVED
    return found


def _request(given: object) -> object:
    """Return the request or the messages in a span's inputs, or None if they hold neither."""
    if isinstance(given, list):
        return given if given and not isinstance(given[0], str) else None
    request = {
        name: value
        for name, value in fields(given).items()
        if not (isinstance(value, str) and _NOT_GIVEN.fullmatch(value))
    }
    # A traced function's inputs are its arguments, which may end in `**kwargs`.
    request |= {**fields(request.pop("kwargs", None)), **fields(request.get("extra_body"))}
    if system := request.pop("system_prompt", None):
        request.setdefault("system", system)
    is_request = "messages" in request or (
        "model" in request and {"input", "contents"} & {*request}
    )
    return request if is_request else None


def _streamed(span: StoredSpan) -> Values | None:
    """Return the reply in a stream's chunks. Version 2 records only its text as the output."""
    stream = StreamedReply()
    for event in span.events:
        if _CHUNK in event.values:
            stream.add(parse_json(event.values[_CHUNK]))
    reply = stream.reply
    if span.lost_events or not reply.message or not reply.message.parts:
        return None
    return {
        **usage_attributes(reply.usage),
        names.FINISH_REASONS: [reply.finish_reason],
        names.OUTPUT_MESSAGES: [genai.dump_message(reply.message)],
    }


def _counts(values: Mapping[str, Any]) -> Values:
    counts = fields(parse_json(values.get("mlflow.chat.tokenUsage")))
    return {
        names.INPUT_TOKENS: counts.get("input_tokens"),
        names.OUTPUT_TOKENS: counts.get("output_tokens"),
        names.CACHE_READ_TOKENS: counts.get("cache_read_input_tokens"),
        names.CACHE_WRITE_TOKENS: counts.get("cache_creation_input_tokens"),
    }


def _side_call(values: Mapping[str, Any], operation: str) -> Values:
    response = fields(parse_json(values.get(_OUTPUTS)))
    return {
        names.OPERATION: operation,
        names.REQUEST_MODEL: values.get("mlflow.llm.model") or text(values.get("model")),
        **_counts(values),
        **usage_attributes(chat.parse_response(response).usage),
    }


def _tool(span: StoredSpan, metadata: Mapping[str, Any]) -> Values:
    values = span.attributes
    given = parse_json(values.get(_INPUTS))
    name = text(values.get("name")) if _METHOD.fullmatch(span.name) else None
    arguments = fields(given)
    if set(arguments) == {"kwargs"}:
        given = arguments["kwargs"]
    elif len(arguments) == 2 and (tool := text(arguments.get("tool_name"))):
        # One function runs every tool, as in MLflow's own example of an agent.
        name, given = tool, next(arguments[key] for key in arguments if key != "tool_name")
    elif isinstance(given, str) and given.startswith("{"):  # Older versions print the arguments.
        with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            given = fields(ast.literal_eval(given)) or given
    ids = {**metadata, "tool_call_id": values.get("tool_call_id")}
    return traced.from_tool(name or span.name, given, parse_json(values.get(_OUTPUTS)), ids)


def _recognises(span: StoredSpan) -> bool:
    return _TYPE in span.attributes and names.OPERATION not in span.attributes


# These are two dialects, so that a decorated tool inside a framework's span of it counts once.
MLFLOW = Dialect(
    name="MLflow",
    recognises=lambda span: _FUNCTION in span.attributes and _recognises(span),
    translate=_translate,
    content_setting="switch on autologging for the model's client, as with mlflow.openai.autolog()",
)
MLFLOW_AUTOLOG = Dialect(
    name="MLflow autologging",
    recognises=_recognises,
    translate=_translate,
    content_setting=MLFLOW.content_setting,
)
