"""Inspects the application's values and functions safely: JSON copies, types and signatures."""

import dataclasses
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import orjson

from shadowloop.formats.values import fields, valid_text
from shadowloop.records.runs import JSON, TEXT

MAX_TEXT = 1_000_000
"""The limit in characters for one string, and for all of one tool result."""
MAX_PROMPT = 8_000_000
"""The limit in bytes for all the messages of one model call."""
MAX_DEPTH = 64
_MAX_SHAPE_CHARS = 100_000

_JSON_TYPES = frozenset({str, int, float, bool, type(None), dict, list})

_SCALAR_TYPES = (str, int, float, bool, type(None))
_WRITTEN_AS_TEXT = (Decimal, UUID, PurePath, timedelta)

Shape = dict[str, Any]

VALUE, COROUTINE, STREAM, ASYNC_STREAM = RETURN_KINDS = (
    "value",
    "coroutine",
    "stream",
    "async_stream",
)
"""The return kinds: the ways in which a function's result can reach its caller."""


if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated when asked for, and may name what only a type checker imports.
    _SIGNATURE_OPTIONS: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _SIGNATURE_OPTIONS: dict[str, Any] = {}


class Snapshot:
    """Serialises any value to JSON, within one budget of characters.

    `hide` selects keys to leave out at any depth, with no marker in their place.

    Attributes:
        cut: Whether anything was truncated, and replaced by a `[cut: ...]` marker.
        is_plain: Whether every value so far had one of JSON's own types.
    """

    def __init__(
        self,
        budget: int = MAX_TEXT,
        max_string_chars: int = MAX_TEXT,
        hide: Callable[[str], bool] | None = None,
    ) -> None:
        self._hide = hide
        self.cut = False
        self.is_plain = True
        self._budget = budget
        self._max_string_chars = max_string_chars
        self._ancestors: set[int] = set()

    def text(self, value: object) -> str:
        """Return a string as it is, and anything else as JSON."""
        return self._string(value) if isinstance(value, str) else self.json(value)

    def json(self, value: object) -> str:
        return orjson.dumps(self._copy(value)).decode()

    def _copy(self, value: Any) -> Any:
        self._budget -= 4
        if type(value) not in _JSON_TYPES:
            self.is_plain = False
        if isinstance(value, Enum):
            return self._copy(value.value)
        if isinstance(value, str):
            return self._string(value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value) if value.bit_length() < 64 else self._long_number(value)
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(float(value))
        if isinstance(value, (dict, list, tuple, set, frozenset, Mapping)) or is_model(value):
            return self._container(value)
        if isinstance(value, (date, time)):
            return value.isoformat()
        if isinstance(value, _WRITTEN_AS_TEXT):
            return self._string(str(value))
        if isinstance(value, (bytes, bytearray)):
            return self._cut_marker(f"{len(value)} bytes")
        return self._cut_marker(type(value).__name__)

    def _container(self, value: Any) -> Any:
        if id(value) in self._ancestors:
            return self._cut_marker("a cycle")
        if len(self._ancestors) >= MAX_DEPTH:
            return self._cut_marker("deeper values")
        self._ancestors.add(id(value))
        if isinstance(value, (list, tuple, set, frozenset)):
            copy: Any = self._list(value)
        else:
            copy = self._dict(named_values(value))
        self._ancestors.remove(id(value))
        return copy

    def _list(self, values: Any) -> list[Any]:
        copy: list[Any] = []
        for value in values:
            if self._budget <= 0:
                copy.append(self._cut_marker(f"{len(values) - len(copy)} more items"))
                break
            copy.append(self._copy(value))
        return copy

    def _dict(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        copy: dict[str, Any] = {}
        for key, value in values.items():
            if self._budget <= 0:
                copy["..."] = self._cut_marker(f"{len(values) - len(copy)} more keys")
                break
            name = str(self._copy(key))
            self.is_plain &= type(key) is str
            if not (self._hide and self._hide(name)):
                copy[name] = self._copy(value)
        return copy

    def _string(self, text: str) -> str:
        room = max(min(self._budget, self._max_string_chars), 200)
        self._budget -= min(len(text), room)
        kept = valid_text(str.__str__(text)[:room])
        return (
            kept if len(text) <= room else kept + self._cut_marker(f"{len(text) - room} characters")
        )

    def _long_number(self, value: int) -> object:
        if value.bit_length() > 4000:
            return self._cut_marker("a very long number")
        return orjson.Fragment(str(int(value)))

    def _cut_marker(self, what: str) -> str:
        self.cut = True
        return f"[cut: {what}]"


def prompt_json(value: object) -> tuple[str, bool]:
    """Return JSON for messages or tool definitions, and whether it was truncated."""
    try:
        whole = orjson.dumps(value)
        if len(whole) <= MAX_PROMPT:
            return whole.decode(), False
    except orjson.JSONEncodeError:
        snapshot = Snapshot(MAX_PROMPT, MAX_PROMPT)
        repaired = snapshot.json(value)
        if not snapshot.cut:
            return repaired, False
    # Such a prompt will not be mirrored, so keep every message and the start of each.
    return Snapshot(MAX_PROMPT // 4, max_string_chars=10_000).json(value), True


def is_data(value: object) -> bool:
    """Return whether a model could have chosen this value, unlike a connection or a client."""
    simple = (str, int, float, list, tuple, set, frozenset, dict, Enum, date, time)
    return value is None or isinstance(value, simple + _WRITTEN_AS_TEXT) or is_model(value)


def is_model(value: object) -> bool:
    """Return whether the value is an instance of a dataclass or a pydantic model."""
    kind = type(value)
    return dataclasses.is_dataclass(kind) or hasattr(kind, "model_fields")


def named_values(value: Any) -> Mapping[Any, Any]:
    """Return the fields of a mapping, a dataclass or a model.

    Fields with `repr=False` or `exclude=True` are left out, because classes mark secrets so.
    """
    if dataclasses.is_dataclass(type(value)):
        shown = [field.name for field in dataclasses.fields(value) if field.repr]
        return {name: getattr(value, name, None) for name in shown}
    declared = getattr(type(value), "model_fields", None)
    if not declared:
        return fields(value)
    hidden = {name for name, field in declared.items() if field.exclude or not field.repr}
    return {name: inner for name, inner in fields(value).items() if name not in hidden}


def result_type(result: object, *, is_plain: bool) -> str:
    """Return the type to record beside a tool's result: `TEXT`, `JSON`, or the JSON of a shape.

    A shape lets a candidate rebuild the value. It has the value's class under `type`, and the
    shapes of its members under `in`, by key or index. If all the members of a list have the same
    shape, that is under `each`.
    """
    if type(result) is str:
        return TEXT
    shape = None if is_plain else _shape(result, 0)
    written = orjson.dumps(shape).decode()
    return written if shape and len(written) <= _MAX_SHAPE_CHARS else JSON


def _shape(value: Any, depth: int) -> Shape | None:
    kind = type(value)
    if kind in _SCALAR_TYPES or depth > MAX_DEPTH:
        return None
    shape: Shape = (
        {} if kind in (dict, list) else {"type": f"{kind.__module__}:{kind.__qualname__}"}
    )
    members: dict[str, Shape | None] = {}
    if isinstance(value, (list, tuple, set, frozenset)):
        shapes = [_shape(member, depth + 1) for member in value]
        if shapes and shapes[0] and shapes.count(shapes[0]) == len(shapes):
            return {**shape, "each": shapes[0]}
        members = {str(index): member for index, member in enumerate(shapes)}
    elif isinstance(value, Mapping) or is_model(value):
        values = named_values(value)
        members = {str(key): _shape(member, depth + 1) for key, member in values.items()}
        if values and all(type(key) is int for key in values):
            shape["int_keys"] = True
    if member_shapes := {key: member for key, member in members.items() if member}:
        shape["in"] = member_shapes
    return shape or None


def declared_return_kind(function: Callable[..., Any]) -> str:
    """Return the return kind that a function's definition shows.

    A plain function, such as a lambda around a client's method, may really return any kind.
    """
    if inspect.isasyncgenfunction(function):
        return ASYNC_STREAM
    if inspect.isgeneratorfunction(function):
        return STREAM
    kinds = (function, inspect.unwrap(function), type(function).__call__)
    return COROUTINE if any(map(inspect.iscoroutinefunction, kinds)) else VALUE


def return_kind_of(result: object) -> str:
    if inspect.iscoroutine(result):
        return COROUTINE
    if inspect.isasyncgen(result):
        return ASYNC_STREAM
    return STREAM if inspect.isgenerator(result) else VALUE


def split_return_kind(recorded_type: str | None) -> tuple[str | None, str | None]:
    """Split a recorded result type into its return kind, if it has one, and the rest.

    The kind is recorded, as a first word, only where it differs from the declared one.
    """
    return_kind, _, kind = (recorded_type or "").partition(" ")
    return (return_kind, kind) if return_kind in RETURN_KINDS else (None, recorded_type)


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """Return a function's signature, or None for compiled code that has none."""
    try:
        return inspect.signature(function, **_SIGNATURE_OPTIONS)
    except (TypeError, ValueError):
        return None


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    signature = signature_of(function)
    return signature.parameters if signature else {}


def positional_names(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    return [
        name
        for name, parameter in parameters.items()
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]


def bind_arguments(
    names: Iterable[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a call's arguments by name. `names` are those of the positional ones."""
    return dict(zip(names, args, strict=False), **kwargs)
