"""Pydantic AI, with or without Logfire. It follows the GenAI conventions for the most part."""

from shadowloop.assembly.dialects.dialect import Dialect, Values
from shadowloop.assembly.spans import Span
from shadowloop.records import attributes as names
from shadowloop.records.formats.values import fields, items, parse_json


def _translate(span: Span) -> Values:
    """Without content it still lists the parts, and calls without arguments would look equal."""
    for name in (names.OUTPUT_MESSAGES, names.INPUT_MESSAGES):
        for message in items(parse_json(span.attributes.get(name)))[:1]:
            parts = map(fields, items(fields(message).get("parts")))
            if any(part.get("type") == "text" and "content" not in part for part in parts):
                return {names.INPUT_MESSAGES: None, names.OUTPUT_MESSAGES: None}
    asked = fields(parse_json(span.attributes.get("model_request_parameters")))
    parameters: Values = {}
    if asked.get("allow_text_output") is False:
        parameters["tool_choice"] = "required"
    if asked.get("output_mode") == "native":
        shape = fields(asked.get("output_object"))
        schema = {"name": shape.get("name") or "reply", "schema": shape.get("json_schema")}
        parameters["response_format"] = {"type": "json_schema", "json_schema": schema}
    return {names.PARAMETERS: parameters} if parameters else {}


def _recognises(span: Span) -> bool:
    return span.scope == "pydantic-ai" or "model_request_parameters" in span.attributes


PYDANTIC_AI = Dialect(
    name="Pydantic AI",
    recognises=_recognises,
    translate=_translate,
    content_setting="use InstrumentationSettings(include_content=True)",
)
