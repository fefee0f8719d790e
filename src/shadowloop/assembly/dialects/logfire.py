"""Logfire's instrumentation of model clients and of the OpenAI Agents SDK."""

from collections.abc import Mapping
from typing import Any

from shadowloop.assembly.dialects.dialect import (
    GAP,
    UNDEFINED_TOOLS,
    UNTIMED,
    Dialect,
    Values,
    from_chat,
    from_request,
)
from shadowloop.assembly.dialects.responses_api import API_TYPE, from_echo
from shadowloop.assembly.spans import Span
from shadowloop.records import attributes as names
from shadowloop.records.formats import chat
from shadowloop.records.formats.values import fields, items, parse_json, text

_CONTENT = ("input", "raw_input", "response", "tools", names.INPUT_MESSAGES, names.TOOL_DEFINITIONS)


def _translate(span: Span) -> Values:
    values = span.attributes
    template = text(values.get("logfire.msg_template")) or span.name
    if values.get("logfire.span_type") == "pending_span":
        return {names.OPERATION: None}  # it announces a span that is still to come
    if template.startswith("OpenAI Agents trace"):
        group = values.get("group_id")
        return {names.CONVERSATION: None if group == "null" else group}
    if template.startswith("Agent run"):
        return {names.OPERATION: "invoke_agent", names.AGENT_NAME: values.get("name")}
    if template.startswith("Function"):
        return {
            names.OPERATION: "execute_tool",
            names.TOOL_NAME: values.get("name"),
            names.TOOL_ARGUMENTS: values.get("input"),
            names.TOOL_RESULT: values.get("output"),
        }
    if values.get(names.OPERATION) != "chat":
        return {}
    return {
        names.FINISH_REASONS: parse_json(values.get(names.FINISH_REASONS)),
        GAP: "Logfire scrubbed part of the request" if _is_scrubbed(values) else None,
        **_model(span, template),
    }


def _model(span: Span, template: str) -> Values:
    values = span.attributes
    if "raw_input" in values and (response := fields(parse_json(values.get("response")))):
        sent = values["raw_input"]
        return from_echo(response, items(parse_json(sent)) or sent)
    if "model_config" in values:
        tools = chat.read_tools(parse_json(values.get("tools")))
        return {
            names.INPUT_MESSAGES: from_chat(items(parse_json(values.get("input")))),
            names.OUTPUT_MESSAGES: from_chat(items(parse_json(values.get("output")))),
            **({names.TOOL_DEFINITIONS: tools} if "tools" in values else UNDEFINED_TOOLS),
            **from_request(fields(parse_json(values["model_config"]))),
        }
    return _client_call(span, template)


def _client_call(span: Span, template: str) -> Values:
    """A stream's span ends as the reply begins. A log then repeats it, with the reply."""
    values = span.attributes
    request = fields(parse_json(values.get("request_data")))
    is_log = values.get("logfire.span_type") == "log"
    has_reply = names.OUTPUT_MESSAGES in values or names.INPUT_TOKENS in values
    if not (is_log or has_reply or span.failed):
        return {names.OPERATION: None}
    # Only the Responses API's calls list `stream`, and a log has a template of its own.
    is_responses = template.startswith("Responses API") or (is_log and "stream" in request)
    return {API_TYPE: "responses" if is_responses else None, UNTIMED: is_log}


def _is_scrubbed(values: Mapping[str, Any]) -> bool:
    return "logfire.scrubbed" in values and any(
        "[Scrubbed due to" in (text(values.get(name)) or "") for name in _CONTENT
    )


LOGFIRE = Dialect(
    name="Logfire",
    recognises=lambda span: span.scope.startswith(("logfire.openai", "logfire.anthropic")),
    translate=_translate,
    content_setting="upgrade Logfire, and leave the framework's sensitive data in its traces",
)
