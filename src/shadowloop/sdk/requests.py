"""Find the chat request in a model call's arguments, and describe it as span attributes."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from shadowloop.records import attributes
from shadowloop.records.formats import chat, genai, responses
from shadowloop.records.formats.parameters import (
    KEPT_HISTORY,
    OUT_OF_SIGHT,
    is_given,
    read_parameters,
)
from shadowloop.records.formats.values import fields, items, text
from shadowloop.records.messages import Message, Part, estimate_text_tokens, estimate_tokens
from shadowloop.sdk.memo import History, RequestMemo, Tools, read_tools
from shadowloop.sdk.signatures import signature_of
from shadowloop.sdk.snapshots import prompt_json, valid_text

_PLACING = KEPT_HISTORY | {attributes.NODE}


class Request(NamedTuple):
    """A copy of what was sent, safe from the caller's later edits."""

    model: str | None
    system: tuple[Part, ...]
    history: History
    offered: Tools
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
            described |= genai.write_parameters(self.parameters)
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
            parts = [genai.write_part(part) for part in self.system]
            content[attributes.SYSTEM_INSTRUCTIONS] = prompt_json(parts)
        if self.messages:
            content[attributes.INPUT_MESSAGES] = self.history.json()
        described: dict[str, Any] = {}
        for name, (written, cut) in content.items():
            described[name] = written
            if cut:
                described[attributes.CUT] = True
        return described


NO_REQUEST = Request(None, (), History(), Tools.of(()), {}, (), False, {})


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

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any], memo: RequestMemo) -> Request:
        request = self._defaults | named(self._positional, args, kwargs)
        if "extra_body" in request:
            request.update(fields(request["extra_body"]))
        is_responses = "input" in request and "messages" not in request and _is_responses(request)
        if is_responses:
            request = responses.as_chat_request(request)
        raw_messages = request.get("messages") or next(
            filter(_is_chat, (*args, *kwargs.values())), ()
        )
        unrecorded = [
            name for name in OUT_OF_SIGHT & request.keys() if _adds_context(name, request)
        ]
        if is_given(request.get("tools")) and not isinstance(request["tools"], (list, tuple)):
            unrecorded.append("tools given as an iterator")
        system = request.get("system")
        if is_responses:
            history = History().extended(responses.read_input(request["input"]))
            unrecorded += ["prompt"] if is_given(request.get("prompt")) else []
        else:
            history = memo.history(items(raw_messages))
        return Request(
            model=valid_text(text(request.get("model")) or "") or None,
            system=tuple(chat.read_content(system)) if is_given(system) else (),
            history=history,
            offered=read_tools(items(request.get("tools"))),
            parameters=read_parameters(request),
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


def read_body(body: Mapping[str, Any], memo: RequestMemo) -> Request:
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
