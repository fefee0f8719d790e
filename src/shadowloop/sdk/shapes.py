"""Note the types that a tool's result loses as JSON, so that a shadow can be given them back."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import orjson

from shadowloop.records.runs import JSON, TEXT
from shadowloop.sdk.snapshots import MAX_DEPTH, is_model, named_values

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


def split_manner(noted: str | None) -> tuple[str | None, str | None]:
    manner, _, kind = (noted or "").partition(" ")
    return (manner, kind) if manner in MANNERS else (None, noted)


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
