"""What a dialect is, how to add one, and the helpers from which translations are made.

A dialect is one instrumentation's way of naming span attributes. To add one:

1. Write a module beside this one that defines a `Dialect`:

       from shadowloop.records import attributes as names
       from shadowloop.server.normalize.dialects.base import Dialect, Values, from_chat, unflatten
       from shadowloop.server.normalize.spans import StoredSpan

       def _translate(span: StoredSpan) -> Values:
           values = span.attributes
           if values["acme.kind"] == "tool":
               return {
                   names.OPERATION: "execute_tool",
                   names.TOOL_NAME: values.get("acme.tool"),
                   names.TOOL_ARGUMENTS: values.get("acme.input"),
                   names.TOOL_RESULT: values.get("acme.output"),
               }
           return {
               names.OPERATION: "chat",
               names.REQUEST_MODEL: values.get("acme.model"),
               names.INPUT_MESSAGES: from_chat(unflatten(values, "acme.prompt")),
               names.OUTPUT_MESSAGES: from_chat(unflatten(values, "acme.reply")),
           }

       ACME = Dialect(
           name="Acme",
           recognises=lambda span: "acme.kind" in span.attributes,
           translate=_translate,
           content_setting="set ACME_RECORD_CONTENT=true",
       )

2. List it in `span_reader.DIALECTS`, before any more general dialect that would match its spans.
3. Add a test with real spans to `tests/integration/server/pipeline/test_dialects.py`.

The tables are rebuilt when this code changes, so spans that are already stored are read again.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shadowloop.formats import apis, chat, genai
from shadowloop.records import attributes as names
from shadowloop.records.messages import Api
from shadowloop.server.normalize.spans import StoredSpan

Values = dict[str, Any]

# Attributes that only translations set.
GAP = "shadowloop.request.gap"  # why the span does not hold the whole request
UNTIMED = "shadowloop.span.untimed"  # the span's end is not that of its call
IMPLIED = "shadowloop.agent.implied"

# For the span around a graph or workflow: a run, unless an agent's span holds it directly.
IMPLIED_AGENT: Values = {names.OPERATION: "invoke_agent", IMPLIED: True}
# For instrumentation that would not have recorded tools, had there been any.
UNDEFINED_TOOLS: Values = {names.TOOL_DEFINITIONS: [{"type": names.UNDEFINED_TOOL}]}


@dataclass(frozen=True)
class Dialect:
    """An adapter from one instrumentation's spans to the GenAI conventions."""

    name: str
    """What `shadowloop doctor` calls it."""
    recognises: Callable[[StoredSpan], bool]
    """Returns whether a span is in this dialect."""
    translate: Callable[[StoredSpan], Values]
    """Returns the GenAI attributes to lay over a span's own. None removes an attribute."""
    content_setting: str
    """What a user must do for the spans to carry messages."""


def unflatten(values: Mapping[str, Any], prefix: str) -> list[Values]:
    """Return the list that was spread over attributes named `<prefix>.<index>.<key>`."""
    entries: dict[int, Values] = {}
    start = f"{prefix}."
    for name, value in values.items():
        if name.startswith(start):
            index, _, key = name[len(start) :].partition(".")
            if index.isdecimal():
                entries.setdefault(int(index), {})[key] = value
    return [entries[index] for index in sorted(entries)]


def from_chat(messages: Iterable[object]) -> list[Values] | None:
    """Convert OpenAI's or Anthropic's messages to the conventions' shape. No messages give None."""
    return [genai.dump_message(chat.parse_message(message)) for message in messages] or None


def chat_call(call_id: object, name: object, arguments: object) -> Values:
    """Return a tool call in OpenAI's shape, for a message that is passed to `from_chat`."""
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def from_request(request: Mapping[str, Any], api: Api | None = None) -> Values:
    """Return the attributes for a request in any API, except its messages and tools."""
    parsed = apis.parse_request(request, api)
    return {
        # A request without its messages does not show that it is of the chat API.
        names.API: None if parsed.api == "chat" else parsed.api,
        names.PARAMETERS: parsed.parameters,
        # An unknown field may be the instrumentation's own, so it is not reported as left out.
        names.EXTRAS: {
            name: value for name, value in parsed.extras.items() if value is not None or api
        },
        names.PREVIOUS_RESPONSE: parsed.previous_id,
        names.PROVIDER_CONVERSATION: parsed.conversation,
        names.UNRECORDED: list(parsed.unrecorded),
    }
