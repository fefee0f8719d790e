"""Finds the reference's recorded call that answers a candidate's, and deserialises its result."""

import builtins
import dataclasses
import json
import sys
import typing
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from shadowloop.records.matching import PlainMatchSettings
from shadowloop.records.runs import AS_SHOWN, JSON, TEXT, Effect
from shadowloop.rules.comparison.arguments import matches
from shadowloop.rules.comparison.calls import (
    Call,
    comparable,
    is_same_but_for_wording,
    is_same_call,
)
from shadowloop.rules.comparison.fields import choice_arguments
from shadowloop.sdk.candidate.protocol import RecordedCall, TurnRequest
from shadowloop.sdk.tracing.snapshots import Shape
from shadowloop.sdk.tracing.tools import ToolError

_UNKNOWN = object()


class DeserializationError(Exception):
    """The recording does not hold a value of the type that the tool returns."""


class RecordedCalls:
    """The reference's tool calls for one turn, and which of them have been used.

    Attributes:
        writes: How many writes the candidate has made without error.
    """

    def __init__(self, turn_request: TurnRequest) -> None:
        self._turn_request = turn_request
        self.agent = PlainMatchSettings(
            ignore_arguments=turn_request.ignore_arguments,
            unordered_arguments=turn_request.unordered_arguments,
            tolerances=turn_request.tolerances,
            idempotency_keys=turn_request.idempotency_keys,
            idempotent_tools=turn_request.idempotent_tools,
        )
        self._by_tool: dict[str, list[tuple[Call, RecordedCall]]] = defaultdict(list)
        for recorded in turn_request.recorded:
            form = comparable(recorded.tool, recorded.arguments, self.agent)
            self._by_tool[recorded.tool].append((form, recorded))
        self._used: set[int] = set()
        self.writes = 0

    def effect(self, tool: str, arguments: str | None) -> Effect:
        """Return the effect of a tool for which the candidate's own code declares none."""
        turn_request = self._turn_request
        if same := self._matching(tool, arguments):
            return same[0].effect
        if tool in turn_request.effects:
            return turn_request.effects[tool]
        if matches(tool, turn_request.handoff_tools):
            return "handoff"
        return "read" if matches(tool, turn_request.read_tools) else "write"

    def read(self, tool: str, arguments: str | None) -> RecordedCall | None:
        """Return the recorded read that answers this one, if any.

        Equal reads are answered in order, so that polling works. Those that followed as many writes
        as the candidate has made are preferred, and another turn's read serves only if it did.
        """
        same = [
            recorded for recorded in self._matching(tool, arguments) if recorded.result is not None
        ]
        last_resort = [recorded for recorded in same if recorded.is_last_resort][:1]
        same = [recorded for recorded in same if not recorded.is_last_resort]
        current = [recorded for recorded in same if recorded.writes_before == self.writes]
        in_turn = [recorded for recorded in same if recorded.in_turn]
        usable = (
            [recorded for recorded in current if recorded.in_turn]
            or current
            or in_turn
            or last_resort
        )
        return self._take_unused(usable) or (usable[-1] if usable else None)

    def write(
        self, tool: str, arguments: str | None, offered: Sequence[object]
    ) -> RecordedCall | None:
        """Return the recorded write that answers this one. Each answers once.

        What the back end refused it would refuse again. Failing an equal write, one that worked
        and differs only in prose answers, so that a reworded note does not end the turn.

        Args:
            offered: The tool definitions, which tell which arguments are never prose.
        """
        same = [recorded for recorded in self._matching(tool, arguments) if recorded.in_turn]
        if found := self._take_unused(same) or (same[-1] if same and same[-1].failed else None):
            return found
        candidate = comparable(tool, arguments, self.agent)
        choices = choice_arguments(json.dumps(offered or self._turn_request.tools, default=str))
        reworded = [
            recorded
            for reference, recorded in self._by_tool.get(tool, ())
            if recorded.in_turn
            and not recorded.failed
            and is_same_but_for_wording(reference, candidate, self.agent, choices)
        ]
        return self._take_unused(reworded)

    def _matching(self, tool: str, arguments: str | None) -> list[RecordedCall]:
        candidate = comparable(tool, arguments, self.agent)
        known = self._by_tool.get(tool, ())
        exact = [recorded for reference, recorded in known if reference == candidate]
        return exact or [
            recorded
            for reference, recorded in known
            if is_same_call(reference, candidate, self.agent)
        ]

    def _take_unused(self, usable: list[RecordedCall]) -> RecordedCall | None:
        unused = next((recorded for recorded in usable if id(recorded) not in self._used), None)
        if unused:
            self._used.add(id(unused))
        return unused


def deserialize_result(
    text: str, result_type: str | None, function: Callable[..., Any] | None
) -> Any:
    """Rebuild a tool's result from its recorded text.

    The recorded `result_type` is tried first, and then the function's return annotation.

    Raises:
        DeserializationError: The text is not a value of the type that the tool returns.
    """
    if result_type not in (None, TEXT, AS_SHOWN):
        parsed = json.loads(text)
        try:
            return _rebuild(parsed, None if result_type == JSON else json.loads(result_type))
        except DeserializationError:
            return _as_annotated(text, _annotation(function), otherwise=parsed)
    annotation = _annotation(function)
    if annotation is str or (result_type == TEXT and _may_be_text(annotation)):
        return text
    parsed = _parse(text)
    if result_type == TEXT and parsed is _UNKNOWN:
        # It may be an error message, whatever the annotation promises.
        return text
    if annotation is not _UNKNOWN:
        return _as_annotated(text, annotation, otherwise=parsed)
    if isinstance(parsed, (dict, list)):
        return parsed
    if result_type == AS_SHOWN and text.lstrip().startswith(("{", "[")):
        raise DeserializationError
    return text


def deserialize_error(text: str, name: str, function: Callable[..., Any] | None) -> Exception:
    """Rebuild a recorded exception, with its own class if the candidate has loaded one of that
    name.
    """
    message = text.removeprefix(f"{name}: ")
    in_module = getattr(function, "__globals__", {}).get(name) or getattr(builtins, name, None)
    known = (
        kind for kind in (ToolError, in_module, *_subclasses(Exception)) if isinstance(kind, type)
    )
    kind = next((error_class for error_class in known if error_class.__name__ == name), ToolError)
    if not issubclass(kind, Exception):
        return ToolError(message)
    try:
        if kind.__module__ == "builtins" or kind.__init__ is Exception.__init__:
            # A `KeyError` prints the `repr` of its argument.
            return kind(message.strip("'") if kind is KeyError else message)
        # Its own `__init__` and `__str__` may want more than the message.
        members = {"__init__": Exception.__init__, "__str__": lambda _: message}
        error: Exception = type(name, (kind,), members)(message)
    # The class cannot be subclassed, or cannot be made from a message alone.
    except TypeError:
        error = type(name, (Exception,), {})(message)
    return error


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(kind)
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)


def _parse(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _UNKNOWN


def _annotation(function: Callable[..., Any] | None) -> Any:
    try:
        annotation = typing.get_type_hints(getattr(function, "func", function)).get("return", Any)
    except (NameError, TypeError):
        return _UNKNOWN
    return _UNKNOWN if annotation in (Any, object) else annotation


def _may_be_text(annotation: Any) -> bool:
    return annotation is _UNKNOWN or str in typing.get_args(annotation)


def _as_annotated(text: str, annotation: Any, otherwise: object) -> Any:
    if annotation is not _UNKNOWN:
        try:
            adapter = TypeAdapter(annotation)
            is_json = otherwise is not _UNKNOWN
            return adapter.validate_json(text) if is_json else adapter.validate_python(text)
        except (ValueError, PydanticUserError):
            pass
    if otherwise is _UNKNOWN:
        raise DeserializationError
    return otherwise


def _rebuild(value: Any, shape: Shape | None) -> Any:
    if not shape:
        return value
    member_shapes = shape.get("in", {})
    if isinstance(value, list):
        value = [
            _rebuild(member, shape.get("each") or member_shapes.get(str(index)))
            for index, member in enumerate(value)
        ]
    elif isinstance(value, dict):
        as_key = int if shape.get("int_keys") else str
        value = {
            as_key(key): _rebuild(member, member_shapes.get(key)) for key, member in value.items()
        }
    if "type" not in shape:
        return value
    try:
        return _construct(_loaded_class(shape["type"]), value)
    except (TypeError, ValueError, ArithmeticError):
        raise DeserializationError from None


def _loaded_class(name: str) -> type:
    """Return an already loaded class by name. A recording must never cause an import."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type):
        raise DeserializationError
    return found


def _construct(kind: Any, value: Any) -> Any:
    """Build a value of a data class or type. Any other kind keeps its plain JSON form."""
    if issubclass(kind, BaseModel):
        return kind.model_construct(**value)
    if dataclasses.is_dataclass(kind):
        return _dataclass(kind, value)
    if issubclass(kind, (date, time)):
        return kind.fromisoformat(value)
    if kind is timedelta:
        days, _, clock = value.rpartition(", ")  # This parses what `str` writes.
        hours, minutes, seconds = map(float, clock.split(":"))
        whole_days = int(days.partition(" ")[0] or 0)
        return timedelta(days=whole_days, hours=hours, minutes=minutes, seconds=seconds)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind(*value)
    simple = kind in (tuple, set, frozenset, Decimal, UUID, OrderedDict, Counter)
    return kind(value) if simple or issubclass(kind, (Enum, PurePath)) else value


def _dataclass(kind: Any, values: dict[str, Any]) -> Any:
    """Build a dataclass without `__post_init__`, which ran before it was recorded.

    A field that was not recorded gets its default, or None.
    """
    instance = object.__new__(kind)
    for field in dataclasses.fields(kind):
        default = None if field.default is dataclasses.MISSING else field.default
        object.__setattr__(instance, field.name, values.get(field.name, default))
    return instance
