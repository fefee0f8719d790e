"""Google's Agent Development Kit, which records requests and responses in Gemini's shape."""

from collections.abc import Mapping
from typing import Any

from shadowloop.formats.values import fields, parse_json
from shadowloop.records import attributes as names
from shadowloop.server.normalize.dialects.base import Dialect, Values, from_call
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
    found = from_call({"contents": [], **request}, response or None)
    settings = fields(request.get("config"))
    # ADK leaves an agent's output schema out of the span, and keeps only the type of the reply.
    if settings.get("response_mime_type") == "application/json" and not (
        settings.keys() & {"response_schema", "response_json_schema"}
    ):
        found[names.UNRECORDED] = [*found.get(names.UNRECORDED, ()), "response_schema"]
    # It puts other makers' models behind Gemini's types too.
    is_gemini = "gemini" in str(request.get("model", "gemini"))
    return {**found, names.PROVIDER: "google", names.API: "gemini" if is_gemini else "chat"}


GOOGLE_ADK = Dialect(
    name="Google ADK",
    recognises=lambda span: f"{_PREFIX}llm_request" in span.attributes,
    translate=_translate,
    content_setting="set ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS=true",
)
