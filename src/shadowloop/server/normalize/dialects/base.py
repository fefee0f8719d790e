"""What a dialect is, and the pieces from which their translations are made."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shadowloop.formats import chat, genai
from shadowloop.formats.chat import HIDDEN_CONTEXT_PARAMETERS, parse_parameters
from shadowloop.formats.values import fields
from shadowloop.records import attributes as names
from shadowloop.server.normalize.spans import StoredSpan

Values = dict[str, Any]

# Attributes that only translations set.
GAP = "shadowloop.request.gap"  # why the span does not hold the whole question
UNTIMED = "shadowloop.span.untimed"  # the span's end is not that of its call
IMPLIED = "shadowloop.agent.implied"

# For the span around a graph or workflow: a run, unless an agent's span holds it directly.
IMPLIED_AGENT: Values = {names.OPERATION: "invoke_agent", IMPLIED: True}
# For instrumentation that would not have recorded tools, had there been any.
UNDEFINED_TOOLS: Values = {names.TOOL_DEFINITIONS: [{"type": names.UNDEFINED_TOOL}]}


@dataclass(frozen=True)
class Dialect:
    """`translate` gives GenAI attributes to lay over a span's own. None stands for absent.

    `content_setting` is what a user must set for the spans to carry messages.
    """

    name: str
    recognises: Callable[[StoredSpan], bool]
    translate: Callable[[StoredSpan], Values]
    content_setting: str


def unflatten(values: Mapping[str, Any], prefix: str) -> list[Values]:
    """The list that was spread over attributes named `<prefix>.<index>.<key>`."""
    entries: dict[int, Values] = {}
    start = f"{prefix}."
    for name, value in values.items():
        if name.startswith(start):
            index, _, key = name[len(start) :].partition(".")
            if index.isdecimal():
                entries.setdefault(int(index), {})[key] = value
    return [entries[index] for index in sorted(entries)]


def from_chat(messages: Iterable[object]) -> list[Values] | None:
    """OpenAI or Anthropic messages in the conventions' shape."""
    return [genai.dump_message(chat.parse_message(message)) for message in messages] or None


def chat_call(call_id: object, name: object, arguments: object) -> Values:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def from_request(request: Mapping[str, Any]) -> Values:
    """What an OpenAI or Anthropic request says besides its messages and tools."""
    conversation = request.get("conversation")
    return {
        names.PARAMETERS: parse_parameters(request),
        names.PREVIOUS_RESPONSE: request.get("previous_response_id"),
        names.PROVIDER_CONVERSATION: fields(conversation).get("id", conversation),
        names.UNRECORDED: sorted(name for name in HIDDEN_CONTEXT_PARAMETERS if request.get(name)),
    }
