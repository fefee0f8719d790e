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

import ast
import base64
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shadowloop.formats import apis, chat, genai, langchain, vercel
from shadowloop.formats.requests import ParsedRequest
from shadowloop.formats.usage import usage_attributes
from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.records.messages import Api, Message, Reply
from shadowloop.server.normalize.spans import StoredSpan

Values = dict[str, Any]

# Attributes that only translations set.
GAP = "shadowloop.request.gap"  # why the span does not hold the whole request
UNTIMED = "shadowloop.span.untimed"  # the span's end is not that of its call
IMPLIED = "shadowloop.agent.implied"
GUESSED = "shadowloop.agent.guessed"
FRAGMENT = "shadowloop.span.fragment"  # which part of a call it records, if not the whole
ENTRY = "shadowloop.span.entry"  # its parent, if it has one, is never exported

# For the span around a graph or workflow: a run, unless an agent's span holds it directly.
IMPLIED_AGENT: Values = {names.OPERATION: "invoke_agent", IMPLIED: True}
# For a span that only its name marks as an agent: as above, but no run without a call of its own.
GUESSED_AGENT: Values = IMPLIED_AGENT | {GUESSED: True}
# For instrumentation that would not have recorded tools, had there been any.
UNDEFINED_TOOLS: Values = {names.TOOL_DEFINITIONS: [{"type": names.UNDEFINED_TOOL}]}

_BINARY_FIELDS = ("bytes", "data", "thought_signature", "redactedContent")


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


def from_call(request: object, response: object, api: Api | None = None) -> Values:
    """Return the attributes of a model call, given its request and its response in any form.

    Both are parsed values: see `json_or_text`. What they lack is left out, so lay the result over
    what the span's other attributes say.

    Args:
        request: The body of any API, a bare list of messages, or the user's text. The messages
            may also be LangChain's, the Vercel AI SDK's or those of the GenAI conventions.
        response: The response of any API, or the message, the items or the text taken from it.
        api: The request's API, if that is known. Otherwise its shape tells.
    """
    body = as_request(request)
    parsed, reply = apis.parse_request(body, api), _parse_reply(response)
    found = {
        **from_request(body, api),
        **usage_attributes(reply.usage),
        names.OPERATION: "chat",
        names.REQUEST_MODEL: parsed.model,
        names.SYSTEM_INSTRUCTIONS: [genai.dump_part(part) for part in parsed.system] or None,
        names.INPUT_MESSAGES: list(map(genai.dump_message, _parse_messages(parsed))) or None,
        names.TOOL_DEFINITIONS: chat.parse_tools(parsed.tools) or None,
        names.RESPONSE_MODEL: reply.model,
        names.RESPONSE_ID: reply.id,
        names.FINISH_REASONS: [reply.finish_reason] if reply.finish_reason else None,
        names.OUTPUT_MESSAGES: [genai.dump_message(reply.message)] if reply.message else None,
    }
    return {name: value for name, value in found.items() if value is not None}


def json_or_text(value: object) -> Any:
    """Return the object or the list in JSON text. Any other value is returned unchanged."""
    parsed = parse_json(value)
    return parsed if isinstance(parsed, (dict, list)) else value


def parse_with_bytes(value: object) -> Any:
    """Return the value of JSON text, with base64 where Python printed a client's binary data."""

    def restored(parsed: object, name: str = "") -> object:
        if isinstance(parsed, dict):
            return {key: restored(inner, key) for key, inner in parsed.items()}
        if isinstance(parsed, list):
            return [restored(inner) for inner in parsed]
        if name in _BINARY_FIELDS and isinstance(parsed, str) and parsed.startswith(("b'", 'b"')):
            with suppress(SyntaxError, ValueError, TypeError):
                return base64.b64encode(ast.literal_eval(parsed)).decode()
        return parsed

    parsed = parse_json(value)
    if isinstance(value, str) and ("\"b'" in value or '"b\\"' in value):
        with suppress(RecursionError):
            return restored(parsed)
    return parsed


def as_request(request: object) -> Mapping[str, Any]:
    """Return a request's body, given that, a bare list of messages, or the user's text."""
    if isinstance(request, str):
        return {"messages": [{"role": "user", "content": request}]}
    if not isinstance(request, (list, tuple)):
        body = fields(request)
        batch = items(body.get("messages"))  # LangChain records a batch of one prompt.
        return {**body, "messages": batch[0]} if len(batch) == 1 and items(batch[0]) else body
    if len(request) == 1 and items(request[0]):
        return {"messages": request[0]}
    if any("parts" in fields(each) for each in request) and not any(map(_has_typed_parts, request)):
        return {"contents": request}
    return {"input" if any(map(is_item, request)) else "messages": request}


def _parse_messages(parsed: ParsedRequest) -> Sequence[Message]:
    """Return a request's messages, which a framework may have left in a form of its own."""
    raw = parsed.raw_messages
    if any(vercel.is_message(each) and not _has_typed_parts(each) for each in raw):
        return [message for each in raw for message in vercel.parse_messages(each)]
    if any(langchain.is_message(each) or _has_typed_parts(each) for each in raw):
        return [_parse_message(each) for each in raw]
    return parsed.messages


def _parse_message(raw: object) -> Message:
    if langchain.is_message(raw):
        return langchain.parse_message(raw)
    return genai.parse_message(raw) if _has_typed_parts(raw) else chat.parse_message(raw)


def _parse_reply(response: object) -> Reply:
    for choices in items(fields(response).get("generations"))[:1]:  # LangChain's result
        choice = fields(next(iter(items(choices)), choices))
        response = choice.get("message", choice.get("text"))
    listed = items(response) or [response]
    if any(map(is_item, listed)):
        return apis.parse_response({"output": listed})
    first = listed[0]  # of several choices
    if langchain.is_message(first):
        return langchain.parse_reply(first)
    if _has_typed_parts(first):
        return Reply(genai.parse_message(first), text(fields(first).get("finish_reason")))
    return apis.parse_response(first)


def _has_typed_parts(message: object) -> bool:
    """Return whether a message is in the GenAI conventions. Gemini's parts have no type."""
    return any("type" in fields(part) for part in items(fields(message).get("parts"))[:1])


def is_item(value: object) -> bool:
    """Return whether a value is an item of the Responses API, and no chat message."""
    item = fields(value)
    kind = text(item.get("type")) or ""
    if "role" not in item:
        return kind == "reasoning" or kind.endswith(("_call", "_call_output"))
    return kind == "message" and "status" in item
