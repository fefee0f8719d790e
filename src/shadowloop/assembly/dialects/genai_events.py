"""GenAI content that comes beside a span's attributes: as its events, or as OTLP logs."""

from collections.abc import Callable, Sequence

from shadowloop.assembly.dialects.dialect import Values
from shadowloop.assembly.spans import Event, Span
from shadowloop.records import attributes as names
from shadowloop.records.formats import chat, genai
from shadowloop.records.formats.values import fields, items, parse_json

_DETAILS = "gen_ai.client.inference.operation.details"
_CHOICE = "gen_ai.choice"
_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}

ReadMessage = Callable[[str, Event], Values | None]


def _chat_message(role: str, event: Event) -> Values | None:
    """None where the sender left the content out."""
    said = (
        fields(parse_json(event.values.get("message"))) if event.name == _CHOICE else event.values
    )
    calls = items(parse_json(said.get("tool_calls")))
    has_arguments = all("arguments" in fields(fields(call).get("function")) for call in calls)
    if not has_arguments or not (calls or "content" in said):
        return None
    message = {
        "role": role,
        "content": said.get("content"),
        "tool_calls": calls,
        "tool_call_id": said.get("id"),
    }
    return genai.write_message(chat.read_message(message))


def from_events(span: Span, read_message: ReadMessage = _chat_message) -> Values:
    """Either one event with the message attributes, or the older way: an event for each message."""
    if not span.events:
        return {}

    def messages(events: Sequence[tuple[str, Event]]) -> list[Values] | None:
        read = [read_message(role, event) for role, event in events]
        return [*filter(None, read)] if read and all(read) else None

    found: Values = {
        names.INPUT_MESSAGES: messages(
            [(_ROLES[each.name], each) for each in span.events if each.name in _ROLES]
        ),
        names.OUTPUT_MESSAGES: messages(
            [("assistant", each) for each in span.events if each.name == _CHOICE]
        ),
    }
    if found[names.INPUT_MESSAGES] and found[names.INPUT_MESSAGES][0]["role"] not in (
        "system",
        "user",
    ):
        found[names.INPUT_MESSAGES] = None  # the logs of its start have not come
    for event in span.events:
        if event.name == _DETAILS:
            found.update(event.values)
    return {name: value for name, value in found.items() if name not in span.attributes}
