"""The reference's recorded calls:

finding the one that answers a call, and rebuilding its result.
"""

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


class RecordedCalls:
    def __init__(self, job: TurnRequest) -> None:
        self._job = job
        self.agent = PlainMatchSettings(
            ignore_arguments=job.ignore_arguments,
            unordered_arguments=job.unordered_arguments,
            tolerances=job.tolerances,
            idempotency_keys=job.idempotency_keys,
            idempotent_tools=job.idempotent_tools,
        )
        self._by_tool: dict[str, list[tuple[Call, RecordedCall]]] = defaultdict(list)
        for recorded in job.recorded:
            form = comparable(recorded.tool, recorded.arguments, self.agent)
            self._by_tool[recorded.tool].append((form, recorded))
        self._used: set[int] = set()
        self.writes = 0  # that the candidate has made without error

    def effect(self, tool: str, arguments: str | None) -> Effect:
        """For a tool that the candidate's own code does not class."""
        job = self._job
        if same := self._matching(tool, arguments):
            return same[0].effect
        if tool in job.effects:
            return job.effects[tool]
        if matches(tool, job.handoff_tools):
            return "handoff"
        return "read" if matches(tool, job.read_tools) else "write"

    def read(self, tool: str, arguments: str | None) -> RecordedCall | None:
        """Equal reads are answered in order, as a poll is, and from the world after as many writes.

        Another turn's read serves only if it saw the world after the same writes.
        """
        same = [each for each in self._matching(tool, arguments) if each.result is not None]
        last_resort = [each for each in same if each.is_last_resort][:1]
        same = [each for each in same if not each.is_last_resort]
        current = [each for each in same if each.writes_before == self.writes]
        in_turn = [each for each in same if each.in_turn]
        fitting = [each for each in current if each.in_turn] or current or in_turn or last_resort
        return self._take(fitting) or (fitting[-1] if fitting else None)

    def write(
        self, tool: str, arguments: str | None, offered: Sequence[object]
    ) -> RecordedCall | None:
        """Return the recorded write that answers this one. Each answers once.

        What the back end refused it would refuse again. Failing an equal write, one that worked
        and differs only in prose answers, so that a reworded note does not end the turn.

        Args:
            offered: The tool definitions, which tell which arguments are never prose.
        """
        same = [each for each in self._matching(tool, arguments) if each.in_turn]
        if found := self._take(same) or (same[-1] if same and same[-1].failed else None):
            return found
        ours = comparable(tool, arguments, self.agent)
        choices = choice_arguments(json.dumps(offered or self._job.tools, default=str))
        reworded = [
            each
            for theirs, each in self._by_tool.get(tool, ())
            if each.in_turn
            and not each.failed
            and is_same_but_for_wording(theirs, ours, self.agent, choices)
        ]
        return self._take(reworded)

    def _matching(self, tool: str, arguments: str | None) -> list[RecordedCall]:
        ours = comparable(tool, arguments, self.agent)
        known = self._by_tool.get(tool, ())
        exact = [recorded for theirs, recorded in known if theirs == ours]
        return exact or [each for theirs, each in known if is_same_call(theirs, ours, self.agent)]

    def _take(self, fitting: list[RecordedCall]) -> RecordedCall | None:
        unused = next((each for each in fitting if id(each) not in self._used), None)
        if unused:
            self._used.add(id(unused))
        return unused


_UNKNOWN = object()


class DeserializationError(Exception):
    """The recording does not hold a value of the type that the tool returns."""


def revive(text: str, result_type: str | None, function: Callable[..., Any] | None) -> Any:
    """The types that the SDK noted come first, and then the function's return annotation."""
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
        return text  # an error message, say, whatever the annotation promises
    if annotation is not _UNKNOWN:
        return _as_annotated(text, annotation, otherwise=parsed)
    if isinstance(parsed, (dict, list)):
        return parsed
    if result_type == AS_SHOWN and text.lstrip().startswith(("{", "[")):
        raise DeserializationError
    return text


def revive_error(text: str, name: str, function: Callable[..., Any] | None) -> Exception:
    """Of the recorded class, if the candidate has loaded one of that name."""
    message = text.removeprefix(f"{name}: ")
    nearby = getattr(function, "__globals__", {}).get(name) or getattr(builtins, name, None)
    known = (
        kind for kind in (ToolError, nearby, *_subclasses(Exception)) if isinstance(kind, type)
    )
    kind = next((each for each in known if each.__name__ == name), ToolError)
    if not issubclass(kind, Exception):
        return ToolError(message)
    try:
        if kind.__module__ == "builtins" or kind.__init__ is Exception.__init__:
            return kind(message.strip("'") if kind is KeyError else message)  # it prints a `repr`
        # Its own `__init__` and `__str__` may want more than the message.
        members = {"__init__": Exception.__init__, "__str__": lambda _: message}
        error: Exception = type(name, (kind,), members)(message)
    except TypeError:  # a class that cannot be subclassed, or made from a message alone
        error = type(name, (Exception,), {})(message)
    return error


def _subclasses(kind: type) -> Iterator[type]:
    below: list[type] = type.__subclasses__(kind)
    for subclass in below:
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
    inside = shape.get("in", {})
    if isinstance(value, list):
        value = [
            _rebuild(each, shape.get("each") or inside.get(str(index)))
            for index, each in enumerate(value)
        ]
    elif isinstance(value, dict):
        as_key = int if shape.get("int_keys") else str
        value = {as_key(key): _rebuild(each, inside.get(key)) for key, each in value.items()}
    if "type" not in shape:
        return value
    try:
        return _construct(_loaded_class(shape["type"]), value)
    except (TypeError, ValueError, ArithmeticError):
        raise DeserializationError from None


def _loaded_class(name: str) -> type:
    """A recording never makes the candidate import anything."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type):
        raise DeserializationError
    return found


def _construct(kind: Any, value: Any) -> Any:
    """Only kinds of data are made. Any other mapping, list or number becomes its plain form."""
    if issubclass(kind, BaseModel):
        return kind.model_construct(**value)
    if dataclasses.is_dataclass(kind):
        return _dataclass(kind, value)
    if issubclass(kind, (date, time)):
        return kind.fromisoformat(value)
    if kind is timedelta:
        days, _, clock = value.rpartition(", ")  # as `str` writes one
        hours, minutes, seconds = map(float, clock.split(":"))
        whole_days = int(days.partition(" ")[0] or 0)
        return timedelta(days=whole_days, hours=hours, minutes=minutes, seconds=seconds)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind(*value)
    simple = kind in (tuple, set, frozenset, Decimal, UUID, OrderedDict, Counter)
    return kind(value) if simple or issubclass(kind, (Enum, PurePath)) else value


def _dataclass(kind: Any, values: dict[str, Any]) -> Any:
    """Its `__post_init__` ran before it was recorded. A field that was kept out is None."""
    made = object.__new__(kind)
    for field in dataclasses.fields(kind):
        default = None if field.default is dataclasses.MISSING else field.default
        object.__setattr__(made, field.name, values.get(field.name, default))
    return made
