"""Parses the request of a model call, converting only what is new since the last step.

Each step sends the whole history and the tools again. The memos here recognise them by content and
not by identity, so a message that was edited in place is noticed.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import orjson

from shadowloop.formats import apis, chat, genai
from shadowloop.formats.requests import ParsedRequest
from shadowloop.formats.values import fields, is_given, text, valid_text
from shadowloop.records import attributes
from shadowloop.records.messages import Api, Message, Part, estimate_text_tokens, estimate_tokens
from shadowloop.sdk.tracing.snapshots import (
    MAX_PROMPT,
    bind_arguments,
    parameters_of,
    positional_names,
    prompt_json,
)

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
        # The tuple is replaced whole, since a run may call its model from several threads.
        self._last = (memoryview(b""), 0, HistoryMemo())

    def history(self, request: ParsedRequest) -> HistoryMemo:
        """Parse the messages, reusing the previous history if they begin with it."""
        raw = request.raw_messages
        content = _serialize(raw)
        prefix, length, known = self._last
        if not (prefix and content.startswith(prefix)):
            length, known = 0, HistoryMemo()
        history = known.extended(request.parse_messages(raw[length:]))
        # Without its closing bracket, this JSON is a prefix of any longer history's.
        self._last = memoryview(content)[:-1], len(raw), history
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
    api: Api | None = None
    extras: Mapping[str, Any] = {}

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
        if self.api:
            values[attributes.API] = self.api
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
        if self.extras:
            content[attributes.EXTRAS] = prompt_json(self.extras)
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
        if body and is_given(betas := fields(options.headers).get("anthropic-beta")):
            body["betas"] = [betas]
        return cls(options.method.lower(), options.url.partition("?")[0], body)

    @property
    def asks_a_model(self) -> bool:
        return self.method == "post" and self.path.endswith(_MODEL_PATHS)


class RequestReader:
    """Parses the calls of one model function: a client's method, or a user's own wrapper.

    `given` supplies values that the function does not take as arguments. `library` names the
    client library whose method it is.
    """

    def __init__(
        self, function: Callable[..., Any], given: Mapping[str, Any], library: str | None = None
    ) -> None:
        parameters = parameters_of(function)
        self._positional = positional_names(parameters)
        self._own_names = () if library else parameters.keys()
        self._library = library
        self._api: Api | None = "anthropic" if library == "anthropic" else None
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
        node = text(request.pop(attributes.NODE, None))
        is_chat = self._library == "openai" and "messages" in request
        parsed = apis.parse_request(request, "chat" if is_chat else self._api)
        if not parsed.raw_messages:
            found = next(filter(chat.is_chat, (*args, *kwargs.values())), ())
            parsed = parsed._replace(raw_messages=found)
        links = {
            attributes.NODE: node,
            attributes.PREVIOUS_RESPONSE: parsed.previous_id,
            attributes.PROVIDER_CONVERSATION: parsed.conversation,
        }
        return ModelRequest(
            model=valid_text(parsed.model or "") or None,
            system=parsed.system,
            history=memo.history(parsed),
            offered=read_tools(parsed.tools),
            parameters=parsed.parameters,
            unrecorded=parsed.unrecorded,
            streamed=parsed.streamed,
            link_attributes={name: valid_text(value) for name, value in links.items() if value},
            api=parsed.api,
            # An unknown argument of a user's own function need not be meant for the model.
            extras={
                name: value
                for name, value in parsed.extras.items()
                if value is not None or name not in self._own_names
            },
        )


def read_body(body: Mapping[str, Any], memo: RequestMemo, library: str = "") -> ModelRequest:
    """Read the body of a request in any API. `library` names the client that sends it."""
    return _body_reader(library).read((), body, memo)


def read_tools(raw: Sequence[object]) -> ToolsMemo:
    content = _serialize(raw)
    return _cached_tools(content) if content else ToolsMemo.of(raw)


@functools.lru_cache(maxsize=32)
def _cached_tools(content: bytes) -> ToolsMemo:
    return ToolsMemo.of(orjson.loads(content))


def _serialize(value: object) -> bytes:
    """Return the value as JSON, or empty bytes if it is not plain enough for that."""
    try:
        return orjson.dumps(value, default=_plain)
    except orjson.JSONEncodeError:
        return b""


def _plain(value: object) -> object:
    """Bytes are the images of Bedrock and Gemini, and a history with other ones is another."""
    return hash(bytes(value)) if isinstance(value, bytes | bytearray) else dict(fields(value))


def _is_default(value: object) -> bool:
    return value is not inspect.Parameter.empty and is_given(value)


@functools.cache
def _body_reader(library: str) -> RequestReader:
    return RequestReader(lambda: None, {}, library)
