"""Readers of a model call's request, which convert only what is new since the last step."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import orjson

from shadowloop.formats import chat, genai, responses
from shadowloop.formats.chat import HIDDEN_CONTEXT_PARAMETERS, HISTORY_PARAMETERS, parse_parameters
from shadowloop.formats.values import fields, is_given, items, text
from shadowloop.records import attributes
from shadowloop.records.messages import Message, Part, estimate_text_tokens, estimate_tokens
from shadowloop.sdk.tracing.snapshots import MAX_PROMPT, prompt_json, signature_of, valid_text

# Convert only what is new in a request: each step sends the history and the tools again.
#
# It goes by content, not identity, so whatever was edited in place is noticed.


class HistoryMemo(NamedTuple):
    """`written` is the messages' JSON in the GenAI conventions' shape, and `size` its bytes.

    It is None where it would have to be mended or cut.
    """

    messages: tuple[Message, ...] = ()
    written: str | None = "[]"
    size: int = 1

    def extended(self, added: tuple[Message, ...]) -> "HistoryMemo":
        if not added:
            return self
        messages = self.messages + added
        more = _content([genai.dump_message(message) for message in added])
        size = self.size + len(more) - 1
        if self.written is None or not more or size > MAX_PROMPT:
            return HistoryMemo(messages, None)
        if not self.messages:
            return HistoryMemo(messages, more.decode(), size)
        return HistoryMemo(messages, f"{self.written[:-1]},{more[1:].decode()}", size)

    def json(self) -> tuple[str, bool]:
        """The text to record, and whether it was cut."""
        if self.written is not None:
            return self.written, False
        return prompt_json([genai.dump_message(message) for message in self.messages])


class ToolsMemo(NamedTuple):
    """Runs share these, so nothing may change `definitions`."""

    definitions: list[dict[str, Any]]
    json: tuple[str, bool]

    @classmethod
    def of(cls, raw: Sequence[object]) -> "ToolsMemo":
        definitions = chat.parse_tools(raw)
        return cls(definitions, prompt_json(definitions))


class RequestMemo:
    """One run's last history."""

    def __init__(self) -> None:
        # Replaced whole, since a run may call its model from several threads.
        self._last = (memoryview(b""), HistoryMemo())

    def history(self, raw: Sequence[object]) -> HistoryMemo:
        content = _content(raw)
        opening, known = self._last
        if not (opening and content.startswith(opening)):
            known = HistoryMemo()
        history = known.extended(tuple(map(chat.parse_message, raw[len(known.messages) :])))
        # Less the closing bracket, so that a longer list begins so.
        self._last = memoryview(content)[:-1], history
        return history


def read_tools(raw: Sequence[object]) -> ToolsMemo:
    content = _content(raw)
    return _tools_in(content) if content else ToolsMemo.of(raw)


@functools.lru_cache(maxsize=32)
def _tools_in(content: bytes) -> ToolsMemo:
    return ToolsMemo.of(orjson.loads(content))


def _content(value: object) -> bytes:
    """Empty where the value is not plain enough to be written this way."""
    try:
        return orjson.dumps(value, default=lambda each: dict(fields(each)))
    except orjson.JSONEncodeError:
        return b""


_PLACING = HISTORY_PARAMETERS | {attributes.NODE}


class ModelRequest(NamedTuple):
    """A copy of what was sent, safe from the caller's later edits."""

    model: str | None
    system: tuple[Part, ...]
    history: HistoryMemo
    offered: ToolsMemo
    parameters: dict[str, Any]
    unrecorded: tuple[str, ...]
    streamed: bool
    # Span attributes that say where the call belongs: its node, and any history kept elsewhere.
    place: Mapping[str, str]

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

    def describe(self) -> dict[str, Any]:
        described: dict[str, Any] = dict(self.place)
        if self.model:
            described[attributes.REQUEST_MODEL] = self.model
        if self.streamed:
            described[attributes.REQUEST_STREAM] = True
        if self.parameters:
            described |= genai.dump_parameters(self.parameters)
        if self.unrecorded:
            described[attributes.UNRECORDED] = self.unrecorded
        return described

    def describe_content(self) -> dict[str, Any]:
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
        described: dict[str, Any] = {}
        for name, (written, cut) in content.items():
            described[name] = written
            if cut:
                described[attributes.CUT] = True
        return described


NO_REQUEST = ModelRequest(None, (), HistoryMemo(), ToolsMemo.of(()), {}, (), False, {})


class RequestReader:
    """Reads calls of one model function: a client's method, or a user's own wrapper."""

    def __init__(self, function: Callable[..., Any], given: Mapping[str, Any]) -> None:
        parameters = parameters_of(function)
        self._positional = positional_names(parameters)
        defaults = {name: each.default for name, each in parameters.items()}
        self._defaults = {
            **{name: value for name, value in defaults.items() if _is_default(value)},
            **(function.keywords if isinstance(function, functools.partial) else {}),
            **{name: value for name, value in given.items() if value is not None},
        }

    def read(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], memo: RequestMemo
    ) -> ModelRequest:
        request = self._defaults | named(self._positional, args, kwargs)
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
            place=place_of(request),
        )


def place_of(request: Mapping[str, Any]) -> dict[str, str]:
    if _PLACING.isdisjoint(request):
        return {}
    conversation = request.get("conversation")
    given = {
        attributes.NODE: request.get(attributes.NODE),
        attributes.PREVIOUS_RESPONSE: request.get("previous_response_id"),
        attributes.PROVIDER_CONVERSATION: fields(conversation).get("id", conversation),
    }
    return {name: valid_text(value) for name, value in given.items() if isinstance(value, str)}


def read_body(body: Mapping[str, Any], memo: RequestMemo) -> ModelRequest:
    """Read the body of an OpenAI chat, OpenAI Responses or Anthropic request."""
    return _BODY_READER.read((), body, memo)


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    signature = signature_of(function)
    return signature.parameters if signature else {}


def positional_names(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    return [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]


def named(names: Iterable[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. `names` are those of the positional ones."""
    return dict(zip(names, args, strict=False), **kwargs)


def _is_default(value: object) -> bool:
    return value is not inspect.Parameter.empty and is_given(value)


def _is_responses(request: Mapping[str, Any]) -> bool:
    """A user's own function may call a bare question `input`, and add the rest out of sight."""
    return not isinstance(request["input"], str) or "instructions" in request or "model" in request


def _is_chat(value: object) -> bool:
    return any("role" in fields(first) for first in items(value)[:1])


def _adds_context(name: str, request: Mapping[str, Any]) -> bool:
    """A user's own function may call its list of messages `conversation`."""
    return is_given(request[name]) and not _is_chat(request[name])


_BODY_READER = RequestReader(lambda: None, {})


_MODEL_PATHS = ("/chat/completions", "/responses", "/messages")


class WireRequest(NamedTuple):
    method: str
    path: str
    body: dict[str, Any]

    @classmethod
    def of(cls, options: Any) -> Self:
        """`options` is what the client's `request` method is given."""
        body = {**fields(options.json_data), **fields(options.extra_json)}
        return cls(options.method.lower(), options.url.partition("?")[0], body)

    @property
    def asks_a_model(self) -> bool:
        return self.method == "post" and self.path.endswith(_MODEL_PATHS)
