"""Pydantic AI, with or without Logfire. It follows the GenAI conventions, with one trap."""

from shadowloop.assembly.dialects.dialect import Dialect, Values
from shadowloop.assembly.dialects.genai_content import parse_json
from shadowloop.assembly.spans import Span
from shadowloop.records import attributes as names
from shadowloop.records.formats.values import fields, items


def _translate(span: Span) -> Values:
    """Without content it still lists the parts, and calls without arguments would look equal."""
    for name in (names.OUTPUT_MESSAGES, names.INPUT_MESSAGES):
        for message in items(parse_json(span.attributes.get(name)))[:1]:
            parts = map(fields, items(fields(message).get("parts")))
            if any(part.get("type") == "text" and "content" not in part for part in parts):
                return {names.INPUT_MESSAGES: None, names.OUTPUT_MESSAGES: None}
    return {}


def _recognises(span: Span) -> bool:
    return span.scope == "pydantic-ai" or "model_request_parameters" in span.attributes


PYDANTIC_AI = Dialect(
    name="Pydantic AI",
    recognises=_recognises,
    translate=_translate,
    content_setting="use InstrumentationSettings(include_content=True)",
)
