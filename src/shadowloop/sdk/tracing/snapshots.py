"""Safe copies of the application's values, with their types and its functions' signatures."""

import dataclasses
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import orjson

from shadowloop.formats.values import fields
from shadowloop.records.runs import JSON, TEXT

MAX_TEXT = 1_000_000  # characters in one string, or in all of one tool result
MAX_PROMPT = 8_000_000  # bytes in all the messages of one model call
MAX_DEPTH = 64

_JSON_TYPES = frozenset({str, int, float, bool, type(None), dict, list})
_WRITTEN_AS_TEXT = (Decimal, UUID, PurePath, timedelta)


def valid_text(text: str) -> str:
    """Replace lone surrogates, which protobuf and JSON encoders refuse."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def is_data(value: object) -> bool:
    """Whether a model could have chosen this value, unlike a connection or a client."""
    simple = (str, int, float, list, tuple, set, frozenset, dict, Enum, date, time)
    return value is None or isinstance(value, simple + _WRITTEN_AS_TEXT) or is_model(value)


class Snapshot:
    """Copies values within one budget of characters. `cut` says whether anything was left out,
    and `is_plain` whether JSON has all of the types.

    `hide` picks keys to leave out, at any depth, without a mark.
    """

    def __init__(
        self,
        budget: int = MAX_TEXT,
        longest_text: int = MAX_TEXT,
        hide: Callable[[str], bool] | None = None,
    ) -> None:
        self._hide = hide
        self.cut = False
        self.is_plain = True
        self._budget = budget
        self._longest_text = longest_text
        self._ancestors: set[int] = set()

    def text(self, value: object) -> str:
        """A string as it is, and anything else as JSON."""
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
            return self._mark(f"{len(value)} bytes")
        return self._mark(type(value).__name__)

    def _container(self, value: Any) -> Any:
        if id(value) in self._ancestors:
            return self._mark("a cycle")
        if len(self._ancestors) >= MAX_DEPTH:
            return self._mark("deeper values")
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
                copy.append(self._mark(f"{len(values) - len(copy)} more items"))
                break
            copy.append(self._copy(value))
        return copy

    def _dict(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        copy: dict[str, Any] = {}
        for key, value in values.items():
            if self._budget <= 0:
                copy["..."] = self._mark(f"{len(values) - len(copy)} more keys")
                break
            name = str(self._copy(key))
            self.is_plain &= type(key) is str
            if not (self._hide and self._hide(name)):
                copy[name] = self._copy(value)
        return copy

    def _string(self, text: str) -> str:
        room = max(min(self._budget, self._longest_text), 200)
        self._budget -= min(len(text), room)
        kept = valid_text(str.__str__(text)[:room])
        return kept if len(text) <= room else kept + self._mark(f"{len(text) - room} characters")

    def _long_number(self, value: int) -> object:
        if value.bit_length() > 4000:
            return self._mark("a very long number")
        return orjson.Fragment(str(int(value)))

    def _mark(self, what: str) -> str:
        self.cut = True
        return f"[cut: {what}]"


def is_model(value: object) -> bool:
    kind = type(value)
    return dataclasses.is_dataclass(kind) or hasattr(kind, "model_fields")


def named_values(value: Any) -> Mapping[Any, Any]:
    """`repr=False` and `exclude=True` are how a class keeps a secret out of logs."""
    if dataclasses.is_dataclass(type(value)):
        shown = [field.name for field in dataclasses.fields(value) if field.repr]
        return {name: getattr(value, name, None) for name in shown}
    declared = getattr(type(value), "model_fields", None)
    if not declared:
        return fields(value)
    hidden = {name for name, field in declared.items() if field.exclude or not field.repr}
    return {name: inner for name, inner in fields(value).items() if name not in hidden}


def prompt_json(value: object) -> tuple[str, bool]:
    """JSON for messages or tool definitions, and whether it was cut."""
    try:
        whole = orjson.dumps(value)
        if len(whole) <= MAX_PROMPT:
            return whole.decode(), False
    except orjson.JSONEncodeError:
        snapshot = Snapshot(MAX_PROMPT, MAX_PROMPT)
        mended = snapshot.json(value)
        if not snapshot.cut:
            return mended, False
    # Such a prompt will not be mirrored, so keep every message and the start of each.
    return Snapshot(MAX_PROMPT // 4, longest_text=10_000).json(value), True


_PLAIN = (str, int, float, bool, type(None))
_LONGEST = 100_000

Shape = dict[str, Any]

# How a result reaches the caller. Where the function does not show it, it opens the result's type.
VALUE, COROUTINE, STREAM, ASYNC_STREAM = MANNERS = "value", "coroutine", "stream", "async_stream"


def apparent_manner(function: Callable[..., Any]) -> str:
    """A plain function, such as a lambda around a client's method, may give any of them."""
    if inspect.isasyncgenfunction(function):
        return ASYNC_STREAM
    if inspect.isgeneratorfunction(function):
        return STREAM
    kinds = (function, inspect.unwrap(function), type(function).__call__)
    return COROUTINE if any(map(inspect.iscoroutinefunction, kinds)) else VALUE


def manner_of(returned: object) -> str:
    if inspect.iscoroutine(returned):
        return COROUTINE
    if inspect.isasyncgen(returned):
        return ASYNC_STREAM
    return STREAM if inspect.isgenerator(returned) else VALUE


def split_return_kind(noted: str | None) -> tuple[str | None, str | None]:
    return_kind, _, kind = (noted or "").partition(" ")
    return (return_kind, kind) if return_kind in MANNERS else (None, noted)


def result_type(result: object, *, is_plain: bool) -> str:
    """`TEXT`, `JSON`, or the JSON of a shape.

    A shape has the value's `type`, and those of its members `in` a mapping by key or index. Where
    all of a list's members are alike, one shape stands for `each`.
    """
    if type(result) is str:
        return TEXT
    shape = None if is_plain else _shape(result, 0)
    written = orjson.dumps(shape).decode()
    return written if shape and len(written) <= _LONGEST else JSON


def _shape(value: Any, depth: int) -> Shape | None:
    kind = type(value)
    if kind in _PLAIN or depth > MAX_DEPTH:
        return None
    shape: Shape = (
        {} if kind in (dict, list) else {"type": f"{kind.__module__}:{kind.__qualname__}"}
    )
    members: dict[str, Shape | None] = {}
    if isinstance(value, (list, tuple, set, frozenset)):
        shapes = [_shape(each, depth + 1) for each in value]
        if shapes and shapes[0] and shapes.count(shapes[0]) == len(shapes):
            return {**shape, "each": shapes[0]}
        members = {str(index): each for index, each in enumerate(shapes)}
    elif isinstance(value, Mapping) or is_model(value):
        named = named_values(value)
        members = {str(key): _shape(each, depth + 1) for key, each in named.items()}
        if named and all(type(key) is int for key in named):
            shape["int_keys"] = True
    if inside := {key: each for key, each in members.items() if each}:
        shape["in"] = inside
    return shape or None


if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated when asked for, and may name what only a type checker imports.
    _LENIENTLY: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _LENIENTLY: dict[str, Any] = {}


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """None for compiled code that has none."""
    try:
        return inspect.signature(function, **_LENIENTLY)
    except (TypeError, ValueError):
        return None
