"""A recorded result as the value, or the exception, that the tool gave."""

import builtins
import dataclasses
import json
import sys
import typing
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from shadowloop.records.runs import AS_SHOWN, JSON, TEXT
from shadowloop.sdk import shapes
from shadowloop.sdk.tool_call import ToolError

_UNKNOWN = object()


class Unrevivable(Exception):
    """The recording does not hold a value of the type that the tool returns."""


def revive(text: str, result_type: str | None, function: Callable[..., Any] | None) -> Any:
    """The types that the SDK noted come first, and then the function's return annotation."""
    if result_type not in (None, TEXT, AS_SHOWN):
        parsed = json.loads(text)
        try:
            return _rebuild(parsed, None if result_type == JSON else json.loads(result_type))
        except Unrevivable:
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
        raise Unrevivable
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
        raise Unrevivable
    return otherwise


def _rebuild(value: Any, shape: shapes.Shape | None) -> Any:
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
        raise Unrevivable from None


def _loaded_class(name: str) -> type:
    """A recording never makes the candidate import anything."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type):
        raise Unrevivable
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
