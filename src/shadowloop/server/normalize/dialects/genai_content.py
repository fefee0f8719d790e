"""The prompt and the reply of a GenAI model span, from its attributes, events or logs."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast, get_args

from cachetools import LRUCache

from shadowloop.formats import chat, genai
from shadowloop.formats.anthropic import parse_parameters
from shadowloop.formats.chat import HISTORY_PARAMETERS
from shadowloop.formats.values import fields, items, json_text, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.records.messages import Api, Message, Prompt, Text
from shadowloop.records.runs import ResponseLink
from shadowloop.server.normalize.dialects.base import GAP, Values
from shadowloop.server.normalize.dialects.foreign import is_responses_call
from shadowloop.server.normalize.spans import MessageHistory, PromptContext, SpanEvent, StoredSpan

_DETAILS_EVENT = "gen_ai.client.inference.operation.details"
_CHOICE_EVENT = "gen_ai.choice"
_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}

ReadMessage = Callable[[str, SpanEvent], Values | None]

HISTORY_UNKNOWN = "the span does not say whether the Responses API kept part of the history"

_API_BY_PROVIDER: dict[str, Api] = {
    **dict.fromkeys(("bedrock", "aws"), "bedrock"),
    "anthropic": "anthropic",
    **dict.fromkeys(("gemini", "gcp", "google", "vertex"), "gemini"),
    "openai": "chat",
}

_CACHED_CHARACTERS = 8_000_000
_CACHED_GROUPS = 2_000


def from_events(span: StoredSpan, read_message: ReadMessage | None = None) -> Values:
    """Return the message attributes that a span's events or logs carry.

    Either one event has those attributes, or, in the older way, each message has an event.
    """
    if not span.events:
        return {}

    def messages(events: Sequence[tuple[str, SpanEvent]]) -> list[Values] | None:
        read = [(read_message or _chat_message)(role, event) for role, event in events]
        return [*filter(None, read)] if read and all(read) else None

    found: Values = {
        names.INPUT_MESSAGES: messages(
            [(_ROLES[event.name], event) for event in span.events if event.name in _ROLES]
        ),
        names.OUTPUT_MESSAGES: messages(
            [("assistant", event) for event in span.events if event.name == _CHOICE_EVENT]
        ),
    }
    if found[names.INPUT_MESSAGES] and found[names.INPUT_MESSAGES][0]["role"] not in (
        "system",
        "user",
    ):
        found[names.INPUT_MESSAGES] = None  # the logs of its start have not come
    for event in span.events:
        if event.name == _DETAILS_EVENT:
            found.update(event.values)
    return {name: value for name, value in found.items() if name not in span.attributes}


def read_decision(output: object) -> Message | None:
    """Return the model's reply: the first of the output messages."""
    choices = items(parse_json(output))
    return genai.parse_message(choices[0]) if choices else None


def read_link(values: Mapping[str, Any]) -> ResponseLink | None:
    """Return a call's links in the Responses API or in a thread of Anthropic's."""
    response = text(values.get(names.RESPONSE_ID))
    previous = text(values.get(names.PREVIOUS_RESPONSE))
    conversation = text(values.get(names.PROVIDER_CONVERSATION))
    continues = bool(previous or conversation)
    is_anthropic = values.get(names.API) == "anthropic"
    if continues or (response and (is_anthropic or response.startswith("resp"))):
        return ResponseLink(response, previous, conversation, continues)
    return None


class PromptReader:
    """Parses prompts. Of each, it parses only what was added since its conversation's last."""

    def __init__(self, keep_prompts: bool) -> None:
        self._keeps_prompts = keep_prompts
        # By group: the JSON of the last messages without its closing bracket, and their history.
        self._recent = LRUCache[str, tuple[str, MessageHistory]](_CACHED_CHARACTERS, _cached_size)

    def read(self, span: StoredSpan) -> tuple[PromptContext | None, Prompt | None]:
        """Return the span's context and its prompt. Each is None where it is not available."""
        values = span.attributes
        if names.INPUT_MESSAGES not in values:
            return None, None
        history = self._read_history(span.group, values[names.INPUT_MESSAGES])
        if history is None:
            return None, Prompt(
                (), gap="the messages are not whole JSON, as when a length limit cuts them"
            )

        system, tools = values.get(names.SYSTEM_INSTRUCTIONS), values.get(names.TOOL_DEFINITIONS)
        system = _system(json_text(system)) if system else ()
        tools = _interned(json_text(tools)) if tools else None
        context = history.context(system, tools)
        if not self._keeps_prompts:
            return context, None
        messages = (*system, *history.messages)
        extras = fields(parse_json(values.get(names.EXTRAS)))
        return context, Prompt(
            messages, tools, _parameters(span), _gap(span), len(system), _api(span), extras
        )

    def _read_history(self, group: str, raw: object) -> MessageHistory | None:
        known, history = self._recent.pop(group, ("", MessageHistory()))
        if (
            known
            and isinstance(raw, str)
            and raw.startswith(known)
            and raw[len(known) :][:1] == ","
        ):
            added = parse_json("[" + raw[len(known) + 1 :])
        else:
            history, added = MessageHistory(), parse_json(raw)
        if not isinstance(added, list) or not added:
            return None
        for message in added:
            history.add(genai.parse_message(message))
        if isinstance(raw, str) and raw.endswith("]"):
            self._recent[group] = raw[:-1], history
        return history


def _chat_message(role: str, event: SpanEvent) -> Values | None:
    """Return the message in an event, or None where the sender left the content out."""
    content = (
        fields(parse_json(event.values.get("message")))
        if event.name == _CHOICE_EVENT
        else event.values
    )
    calls = items(parse_json(content.get("tool_calls")))
    has_arguments = all("arguments" in fields(fields(call).get("function")) for call in calls)
    if not has_arguments or not (calls or "content" in content):
        return None
    message = {
        "role": role,
        "content": content.get("content"),
        "tool_calls": calls,
        "tool_call_id": content.get("id"),
    }
    return genai.dump_message(chat.parse_message(message))


def _cached_size(entry: tuple[str, MessageHistory]) -> int:
    """Return an entry's size, raised to limit their number and capped so that any one fits."""
    return min(max(len(entry[0]), _CACHED_CHARACTERS // _CACHED_GROUPS), _CACHED_CHARACTERS)


@lru_cache(maxsize=64)
def _interned(repeated: str) -> str:
    """Return one shared copy of a text that many spans repeat."""
    return repeated


@lru_cache(maxsize=64)
def _system(raw: str) -> Sequence[Message]:
    parts = parse_json(raw)
    is_parts = items(parts) and all(isinstance(part, dict) for part in parts)
    return (Message("system", genai.parse_parts(parts) if is_parts else (Text(raw),)),)


def _api(span: StoredSpan) -> Api | None:
    """Return the API that the span names, or else the one that its provider is known for."""
    values = span.attributes
    if (named := text(values.get(names.API))) in get_args(Api):
        return cast(Api, named)
    if is_responses_call(span) or read_link(values):
        return "responses"
    provider = text(values.get(names.PROVIDER) or values.get("gen_ai.system")) or ""
    return next((api for word, api in _API_BY_PROVIDER.items() if word in provider.lower()), None)


def _parameters(span: StoredSpan) -> dict[str, Any]:
    values = span.attributes
    standard = {
        name: values[key] for name, key in names.REQUEST_PARAMETERS.items() if key in values
    }
    custom = fields(parse_json(values.get(names.PARAMETERS)))
    if custom.get("max_completion_tokens") is not None:  # the conventions have one name for both
        standard.pop("max_tokens", None)
    return parse_parameters(
        {**standard, **{name: custom[name] for name in custom if custom[name] is not None}}
    )


def _gap(span: StoredSpan) -> str | None:
    """Return why the span does not hold the whole request, or None if it does."""
    values = span.attributes
    if values.get(names.CUT):
        return "the SDK had to cut the content"
    if span.lost_attributes:
        return "the span lost attributes to OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"
    if span.lost_events:
        return "the span lost events to OTEL_SPAN_EVENT_COUNT_LIMIT"
    unrecorded = [str(name) for name in items(values.get(names.UNRECORDED))]
    if (link := read_link(values)) and link.continues:
        unrecorded = [name for name in unrecorded if name not in HISTORY_PARAMETERS]
    if unrecorded:
        return f"the request used {', '.join(unrecorded)}, which is never recorded"
    if gap := text(values.get(GAP)):
        return gap
    wants_json = (
        values.get(names.OUTPUT_TYPE) == "json"
        or "gen_ai.request.structured_output_schema" in values
    )
    if wants_json and names.PARAMETERS not in values:
        return "the reply's JSON schema was not recorded"
    return HISTORY_UNKNOWN if is_responses_call(span) and names.PARAMETERS not in values else None
