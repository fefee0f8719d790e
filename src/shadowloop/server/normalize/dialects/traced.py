"""What the SDKs of Langfuse, LangSmith and MLflow have in common.

They record what a function was given and what it returned, in whatever form the program had them,
and pass on LangChain's metadata.
"""

import re
from collections.abc import Mapping
from typing import Any

from shadowloop.formats import chat, langchain
from shadowloop.formats.requests import SYSTEM_ROLES
from shadowloop.formats.usage import usage_attributes
from shadowloop.formats.values import count, fields, items, json_text, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.records.messages import Api
from shadowloop.server.normalize.dialects.base import (
    GAP,
    IMPLIED_AGENT,
    Values,
    as_request,
    from_call,
    json_or_text,
)
from shadowloop.server.normalize.spans import StoredSpan

TEXT_ONLY = "the input is a bare text, which is not shown to be the whole prompt"
NOT_MESSAGES = "the input is not a request, or a list of messages with known roles"

_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_JOINED_MESSAGES = re.compile(r"(?:system|developer|user|human): ", re.IGNORECASE)
_RESPONSE_FIELDS = frozenset(
    {"role", "choices", "candidates", "generations", "tool_calls", "call_id", "lc", "object"}
    | {"usage", "usage_metadata", "response_metadata", "additional_kwargs", "finish_reason"}
    | {"stop_reason", "stopReason"}
)
_FORMAT_TYPES = ("text", "json_object", "json_schema")
_DISPATCHER = re.compile(
    r"(?i)_?(?:run|call|exec|execute|invoke|dispatch|handle)_?(?:tool|function)(?:_?call)?"
)
_TOOL_NAME = re.compile(r"[\w.-]{1,128}")
_SCHEMA = "a schema for the reply"

_DEFAULT_SERVICES = ("unknown_service", "langsmith")
_UNNAMED_GRAPH = "LangGraph"
_GRAPHS = ("langgraph", "langchain_create_agent", "deepagents")
_PRICED_TIERS = ("priority", "flex")


def from_model(
    given: object, returned: object, settings: Mapping[str, Any], api: Api | None = None
) -> Values:
    """Return the attributes of a model call. `settings` were recorded apart from its input."""
    request = {**settings, **as_request(given)}
    schemas = [name for name in ("response_format", "text_format") if request.get(name)]
    response = _as_response(returned)
    found = from_call(request, response, api)
    found[names.PARAMETERS] = chat.parse_parameters(settings) | found[names.PARAMETERS]
    recorded = found[names.PARAMETERS].pop("response_format", None)
    if reply_format := _reply_format(recorded):
        found[names.PARAMETERS]["response_format"] = reply_format
        if reply_format != recorded:  # The client made a class's schema strict before sending it.
            found[names.EXTRAS]["response_format.strict"] = None
    elif schemas or _was_parsed(response):
        found[names.UNRECORDED] = [*found[names.UNRECORDED], _SCHEMA]

    sent, messages = items(request.get("messages")), found.get(names.INPUT_MESSAGES, [])
    if isinstance(given, str):
        found[GAP] = NOT_MESSAGES if _JOINED_MESSAGES.match(given) else TEXT_ONLY
    elif not all(map(fields, sent)) or any(message["role"] not in _ROLES for message in messages):
        found[GAP] = NOT_MESSAGES
    elif any(part["type"] == "tool_call" for first in messages[:1] for part in first["parts"]):
        found[GAP] = "the input begins with a tool call, so it is not the whole history"
    return found


def from_tool(name: str, given: object, returned: object, metadata: Mapping[str, Any]) -> Values:
    """Return the attributes of a tool call. LangChain's tools return a message with the result."""
    name, given = _dispatched(name, given)
    found = {
        names.OPERATION: "execute_tool",
        names.TOOL_NAME: name,
        names.TOOL_CALL_ID: metadata.get("tool_call_id") or metadata.get("lc_tool_call_id"),
        names.TOOL_ARGUMENTS: given,
        names.TOOL_RESULT: returned,
    }
    answer = fields(returned)
    answer = fields(answer.get("kwargs")) if "lc" in answer else answer
    if "tool_call_id" in answer and "content" in answer:
        [result, *_] = chat.parse_message({**answer, "role": "tool"}).results
        found[names.TOOL_CALL_ID] = result.id
        found[names.TOOL_RESULT] = result.content
        found[names.ERROR_TYPE] = "tool_error" if answer.get("status") == "error" else None
    elif "goto" in answer or answer.get("lg_name") == "Command":
        found[names.TOOL_RESULT] = None  # The next prompt shows what the model was told.
    return found


def from_chain(name: str, metadata: Mapping[str, Any]) -> Values:
    """Return the attributes of a graph or a named agent, and none for any other chain."""
    is_node = "langgraph_node" in metadata
    if name == metadata.get("lc_agent_name"):
        return {names.OPERATION: "invoke_agent"} if is_node else IMPLIED_AGENT
    if name == _UNNAMED_GRAPH:
        return IMPLIED_AGENT | {names.AGENT_NAME: None}
    if not is_node and metadata.get("ls_integration") in _GRAPHS:
        return IMPLIED_AGENT | {names.AGENT_NAME: name}
    return {}


def from_metadata(span: StoredSpan, metadata: Mapping[str, Any], trace_name: object) -> Values:
    """Return the conversation, the node and the agent that a span's metadata name.

    These SDKs do not ask for a service's name, so a trace's name stands in for a missing one.
    """
    service = text(span.resource.get("service.name")) or _DEFAULT_SERVICES[0]
    is_unnamed = service.startswith("unknown_service") or service in _DEFAULT_SERVICES
    is_unnamed = is_unnamed and names.IMPORTED_AGENT not in span.resource
    threads = map(metadata.get, ("session_id", "thread_id", "conversation_id"))
    return {
        names.CONVERSATION: span.attributes.get("session.id") or next(filter(None, threads), None),
        names.NODE: metadata.get("langgraph_node"),
        names.AGENT_NAME: metadata.get("lc_agent_name") or (trace_name if is_unnamed else None),
    }


def under(span: StoredSpan, prefix: str) -> Values:
    """Return the attributes whose names have this prefix, without it."""
    return {
        name[len(prefix) :]: value
        for name, value in span.attributes.items()
        if name.startswith(prefix)
    }


def from_counts(counts: Mapping[str, Any]) -> Values:
    """Return the attributes for token counts in the form of LangChain's `usage_metadata`."""
    input_tokens, output_tokens, total = (
        count(counts.get(f"{side}_tokens")) for side in ("input", "output", "total")
    )
    if input_tokens and output_tokens is not None and total:
        # Gemini's thinking is billed as output, but may be counted in the total alone.
        counts = {**counts, "output_tokens": max(output_tokens, total - input_tokens)}
    details = fields(counts.get("input_token_details"))
    tier = next((tier for tier in _PRICED_TIERS if tier in details), None)
    message = {"usage_metadata": counts, "response_metadata": {"service_tier": tier}}
    return usage_attributes(langchain.parse_usage(message))


def given_only(found: Values) -> Values:
    """Return the attributes that have a value, so that the span keeps its own for the others."""
    return {name: value for name, value in found.items() if value is not None}


def _dispatched(name: str, given: object) -> tuple[str, object]:
    """Return a call's tool and arguments, where one function such as `run_tool` runs every tool."""
    if _DISPATCHER.fullmatch(name):
        call = fields(parse_json(given))
        is_positional = set(call) == {"args", "kwargs"}
        values = (
            [*items(call["args"]), *fields(call["kwargs"]).values()]
            if is_positional
            else [*call.values()]
        )
        tools = [
            value for value in values if isinstance(value, str) and _TOOL_NAME.fullmatch(value)
        ]
        arguments = [value for value in values if isinstance(parse_json(value), dict)]
        if len(tools) == len(arguments) == 1:
            return tools[0], arguments[0]
    return name, given


def _as_response(returned: object) -> object:
    """Return an output as a response. JSON that is no response is the text of the reply."""
    written, returned = returned, json_or_text(returned)
    first = fields(next(iter(items(returned)), returned))
    calls = items(parse_json(text(first.get("content"))))
    if calls and all({"id", "function"}.issubset(fields(call)) for call in calls):
        return {"role": "assistant", "tool_calls": calls}  # Koog writes them as the content.
    is_response = not _RESPONSE_FIELDS.isdisjoint(first) or first.get("type") == "reasoning"
    inner = (fields(first.get(name)) for name in ("message", "content"))
    is_response = is_response or any("role" in message for message in inner)
    is_response = is_response or str(first.get("type")).endswith("_call")
    return returned if is_response or returned in (None, {}, []) else json_text(written)


def _reply_format(value: object) -> object:
    """Return a reply's format, given that or a class's schema. A class's name gives None."""
    schema = fields(value)
    if not schema or schema.get("type") in _FORMAT_TYPES:
        return schema or None
    name = re.sub(r"\W", "_", text(schema.get("title")) or "reply")
    return {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}


def _was_parsed(response: object) -> bool:
    """Return whether LangChain parsed the reply with a schema."""
    for choices in items(fields(response).get("generations"))[:1]:
        first = fields(next(iter(items(choices)), choices))
        response = fields(first.get("message")).get("kwargs")
    return fields(fields(response).get("additional_kwargs")).get("parsed") is not None
