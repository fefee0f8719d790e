"""The dialects of Logfire and Pydantic AI."""

from collections.abc import Mapping
from typing import Any

from shadowloop.formats import chat
from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.server.normalize.dialects.base import (
    GAP,
    UNDEFINED_TOOLS,
    UNTIMED,
    Dialect,
    Values,
    from_chat,
    from_request,
)
from shadowloop.server.normalize.dialects.foreign import API_TYPE, from_response_with_request
from shadowloop.server.normalize.spans import StoredSpan

_CONTENT = ("input", "raw_input", "response", "tools", names.INPUT_MESSAGES, names.TOOL_DEFINITIONS)


def _translate_logfire(span: StoredSpan) -> Values:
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


def _model(span: StoredSpan, template: str) -> Values:
    values = span.attributes
    if "raw_input" in values and (response := fields(parse_json(values.get("response")))):
        sent = values["raw_input"]
        return from_response_with_request(response, items(parse_json(sent)) or sent)
    if "model_config" in values:
        tools = chat.parse_tools(parse_json(values.get("tools")))
        return {
            names.INPUT_MESSAGES: from_chat(items(parse_json(values.get("input")))),
            names.OUTPUT_MESSAGES: from_chat(items(parse_json(values.get("output")))),
            **({names.TOOL_DEFINITIONS: tools} if "tools" in values else UNDEFINED_TOOLS),
            **from_request(fields(parse_json(values["model_config"]))),
        }
    return _client_call(span, template)


def _client_call(span: StoredSpan, template: str) -> Values:
    """Translate a span of the model client's instrumentation.

    A stream's span ends as the reply begins. A log then repeats it, with the reply.
    """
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
    translate=_translate_logfire,
    content_setting="upgrade Logfire, and leave the framework's sensitive data in its traces",
)


def _translate_pydantic_ai(span: StoredSpan) -> Values:
    """Drop messages that have no content, and restore the parameters of structured output.

    Without content a span still lists the parts, and calls without arguments would look equal.
    """
    for name in (names.OUTPUT_MESSAGES, names.INPUT_MESSAGES):
        for message in items(parse_json(span.attributes.get(name)))[:1]:
            parts = map(fields, items(fields(message).get("parts")))
            if any(part.get("type") == "text" and "content" not in part for part in parts):
                return {names.INPUT_MESSAGES: None, names.OUTPUT_MESSAGES: None}
    request = fields(parse_json(span.attributes.get("model_request_parameters")))
    parameters: Values = {}
    if request.get("allow_text_output") is False:
        parameters["tool_choice"] = "required"
    if request.get("output_mode") == "native":
        shape = fields(request.get("output_object"))
        schema = {"name": shape.get("name") or "reply", "schema": shape.get("json_schema")}
        parameters["response_format"] = {"type": "json_schema", "json_schema": schema}
    found: Values = {names.PARAMETERS: parameters} if parameters else {}
    tools = [
        {
            **tool,
            "parameters": tool.get("parameters_json_schema"),
            "annotations": tool.get("annotations")
            or fields(tool.get("metadata")).get("annotations"),
        }
        for key in ("function_tools", "output_tools")
        for tool in map(fields, items(request.get(key)))
    ]
    if names.TOOL_DEFINITIONS not in span.attributes:  # Older releases list them only here.
        found[names.TOOL_DEFINITIONS] = chat.parse_tools(tools) or None
    elif annotations := {text(t.get("name")): t["annotations"] for t in tools if t["annotations"]}:
        defined = map(fields, items(parse_json(span.attributes[names.TOOL_DEFINITIONS])))
        if annotated := [
            {**tool, "annotations": annotations.get(text(tool.get("name")))} for tool in defined
        ]:
            found[names.TOOL_DEFINITIONS] = chat.parse_tools(annotated)
    return found


def _recognises(span: StoredSpan) -> bool:
    return span.scope == "pydantic-ai" or "model_request_parameters" in span.attributes


PYDANTIC_AI = Dialect(
    name="Pydantic AI",
    recognises=_recognises,
    translate=_translate_pydantic_ai,
    content_setting="use InstrumentationSettings(include_content=True)",
)
