"""Parses the request of a model call, converting only what is new since the last step.

Each step sends the whole history and the tools again. The memos here recognise them by content and
not by identity, so a message that was edited in place is noticed.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import orjson

from shadowloop.formats import chat, genai, responses
from shadowloop.formats.chat import HIDDEN_CONTEXT_PARAMETERS, HISTORY_PARAMETERS, parse_parameters
from shadowloop.formats.values import fields, is_given, items, text, valid_text
from shadowloop.records import attributes
from shadowloop.records.messages import Message, Part, estimate_text_tokens, estimate_tokens
from shadowloop.sdk.tracing.snapshots import (
    MAX_PROMPT,
    bind_arguments,
    parameters_of,
    positional_names,
    prompt_json,
)

_LINK_PARAMETERS = HISTORY_PARAMETERS | {attributes.NODE}

_MODEL_PATHS = ("/chat/completions", "/responses", "/messages")


class HistoryMemo(NamedTuple):
    """A request's parsed messages, with their JSON."""

    messages: tuple[Message, ...] = ()
    serialized: str | None = "[]"
    """The JSON in the shape of the GenAI conventions, or None if it needs repair or truncation."""
    size: int = 1
    """The length of that JSON in bytes, without its closing bracket."""

    def extended(self, added: tuple[Message, ...]) -> "HistoryMemo":
        """Return the history with more messages, serialising only those."""
        if not added:
            return self
        messages = self.messages + added
        more = _serialize([genai.dump_message(message) for message in added])
        size = self.size + len(more) - 1
        if self.serialized is None or not more or size > MAX_PROMPT:
            return HistoryMemo(messages, None)
        if not self.messages:
            return HistoryMemo(messages, more.decode(), size)
        return HistoryMemo(messages, f"{self.serialized[:-1]},{more[1:].decode()}", size)

    def json(self) -> tuple[str, bool]:
        """Return the text to record, and whether it was truncated."""
        if self.serialized is not None:
            return self.serialized, False
        return prompt_json([genai.dump_message(message) for message in self.messages])


class ToolsMemo(NamedTuple):
    """A request's parsed tool definitions, with their JSON. Runs share it, so do not change it."""

    definitions: list[dict[str, Any]]
    json: tuple[str, bool]

    @classmethod
    def of(cls, raw: Sequence[object]) -> "ToolsMemo":
        definitions = chat.parse_tools(raw)
        return cls(definitions, prompt_json(definitions))


class RequestMemo:
    """Remembers one run's latest history, so that the next request need not parse it again."""

    def __init__(self) -> None:
        # The pair is replaced whole, since a run may call its model from several threads.
        self._last = (memoryview(b""), HistoryMemo())

    def history(self, raw: Sequence[object]) -> HistoryMemo:
        """Parse the messages, reusing the previous history if they begin with it."""
        content = _serialize(raw)
        prefix, known = self._last
        if not (prefix and content.startswith(prefix)):
            known = HistoryMemo()
        history = known.extended(tuple(map(chat.parse_message, raw[len(known.messages) :])))
        # Without its closing bracket, this JSON is a prefix of any longer history's.
        self._last = memoryview(content)[:-1], history
        return history


class ModelRequest(NamedTuple):
    """A copy of what was sent to a model, which the caller's later edits do not affect."""

    model: str | None
    system: tuple[Part, ...]
    history: HistoryMemo
    offered: ToolsMemo
    parameters: dict[str, Any]
    unrecorded: tuple[str, ...]
    """The names of inputs that the model had and that cannot be recorded."""
    streamed: bool
    link_attributes: Mapping[str, str]
    """Span attributes for the call's node, and for any history that the provider keeps."""

    @property
    def messages(self) -> tuple[Message, ...]:
        return self.history.messages

    @property
    def tools(self) -> list[dict[str, Any]]:
        return self.offered.definitions

    def estimate_tokens(self) -> int | None:
        if not self.messages:
            return None
        system = [Message("system", self.system)] if self.system else []
        tools = self.offered.json[0] if self.tools else None
        return estimate_tokens([*system, *self.messages]) + estimate_text_tokens(tools)

    def span_attributes(self) -> dict[str, Any]:
        """Return the span attributes that hold no user content."""
        values: dict[str, Any] = dict(self.link_attributes)
        if self.model:
            values[attributes.REQUEST_MODEL] = self.model
        if self.streamed:
            values[attributes.REQUEST_STREAM] = True
        if self.parameters:
            values |= genai.dump_parameters(self.parameters)
        if self.unrecorded:
            values[attributes.UNRECORDED] = self.unrecorded
        return values

    def content_attributes(self) -> dict[str, Any]:
        """Return the span attributes that hold the prompt, the tools and the parameters."""
        content: dict[str, tuple[str, bool]] = {}
        if self.parameters:
            content[attributes.PARAMETERS] = prompt_json(self.parameters)
        if self.tools:
            content[attributes.TOOL_DEFINITIONS] = self.offered.json
        if self.system:
            parts = [genai.dump_part(part) for part in self.system]
            content[attributes.SYSTEM_INSTRUCTIONS] = prompt_json(parts)
        if self.messages:
            content[attributes.INPUT_MESSAGES] = self.history.json()
        values: dict[str, Any] = {}
        for name, (serialized, cut) in content.items():
            values[name] = serialized
            if cut:
                values[attributes.CUT] = True
        return values


NO_REQUEST = ModelRequest(None, (), HistoryMemo(), ToolsMemo.of(()), {}, (), False, {})


class WireRequest(NamedTuple):
    """An HTTP request to a model's provider, with its JSON body."""

    method: str
    path: str
    body: dict[str, Any]

    @classmethod
    def of(cls, options: Any) -> Self:
        """Build it from the `options` argument of an OpenAI or Anthropic client's `request`."""
        body = {**fields(options.json_data), **fields(options.extra_json)}
        return cls(options.method.lower(), options.url.partition("?")[0], body)

    @property
    def asks_a_model(self) -> bool:
        return self.method == "post" and self.path.endswith(_MODEL_PATHS)


class RequestReader:
    """Parses the calls of one model function: a client's method, or a user's own wrapper.

    `given` supplies values that the function does not take as arguments.
    """

    def __init__(self, function: Callable[..., Any], given: Mapping[str, Any]) -> None:
        parameters = parameters_of(function)
        self._positional = positional_names(parameters)
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        self._defaults = {
            **{name: value for name, value in defaults.items() if _is_default(value)},
            **(function.keywords if isinstance(function, functools.partial) else {}),
            **{name: value for name, value in given.items() if value is not None},
        }

    def read(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], memo: RequestMemo
    ) -> ModelRequest:
        request = self._defaults | bind_arguments(self._positional, args, kwargs)
        if "extra_body" in request:
            request.update(fields(request["extra_body"]))
        is_responses = "input" in request and "messages" not in request and _is_responses(request)
        if is_responses:
            request = responses.parse_request(request)
        raw_messages = request.get("messages") or next(
            filter(_is_chat, (*args, *kwargs.values())), ()
        )
        unrecorded = [
            name
            for name in HIDDEN_CONTEXT_PARAMETERS & request.keys()
            if _adds_context(name, request)
        ]
        if is_given(request.get("tools")) and not isinstance(request["tools"], (list, tuple)):
            unrecorded.append("tools given as an iterator")
        system = request.get("system")
        if is_responses:
            history = HistoryMemo().extended(responses.parse_input(request["input"]))
            unrecorded += ["prompt"] if is_given(request.get("prompt")) else []
        else:
            history = memo.history(items(raw_messages))
        return ModelRequest(
            model=valid_text(text(request.get("model")) or "") or None,
            system=tuple(chat.parse_content(system)) if is_given(system) else (),
            history=history,
            offered=read_tools(items(request.get("tools"))),
            parameters=parse_parameters(request),
            unrecorded=tuple(sorted(unrecorded)),
            streamed=request.get("stream") is True,
            link_attributes=_link_attributes(request),
        )


def read_body(body: Mapping[str, Any], memo: RequestMemo) -> ModelRequest:
    """Read the body of an OpenAI chat, OpenAI Responses or Anthropic request."""
    return _BODY_READER.read((), body, memo)


def read_tools(raw: Sequence[object]) -> ToolsMemo:
    content = _serialize(raw)
    return _cached_tools(content) if content else ToolsMemo.of(raw)


@functools.lru_cache(maxsize=32)
def _cached_tools(content: bytes) -> ToolsMemo:
    return ToolsMemo.of(orjson.loads(content))


def _serialize(value: object) -> bytes:
    """Return the value as JSON, or empty bytes if it is not plain enough for that."""
    try:
        return orjson.dumps(value, default=lambda inner: dict(fields(inner)))
    except orjson.JSONEncodeError:
        return b""


def _link_attributes(request: Mapping[str, Any]) -> dict[str, str]:
    if _LINK_PARAMETERS.isdisjoint(request):
        return {}
    conversation = request.get("conversation")
    given = {
        attributes.NODE: request.get(attributes.NODE),
        attributes.PREVIOUS_RESPONSE: request.get("previous_response_id"),
        attributes.PROVIDER_CONVERSATION: fields(conversation).get("id", conversation),
    }
    return {name: valid_text(value) for name, value in given.items() if isinstance(value, str)}


def _is_default(value: object) -> bool:
    return value is not inspect.Parameter.empty and is_given(value)


def _is_responses(request: Mapping[str, Any]) -> bool:
    """Return whether a call with an `input` argument is a Responses API request.

    A user's own function may call a bare question `input`, and add the rest out of sight.
    """
    return not isinstance(request["input"], str) or "instructions" in request or "model" in request


def _is_chat(value: object) -> bool:
    return any("role" in fields(first) for first in items(value)[:1])


def _adds_context(name: str, request: Mapping[str, Any]) -> bool:
    """Return whether an argument refers to context that is kept elsewhere.

    A user's own function may call its list of messages `conversation`, which does not count.
    """
    return is_given(request[name]) and not _is_chat(request[name])


_BODY_READER = RequestReader(lambda: None, {})
