"""Lenient reads of values that came from other people's code: a wrong type reads as absent."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

MAX_TOKEN_COUNT = 10**12


def fields(value: object) -> Mapping[str, Any]:
    """The fields of a dict or of a client library's object, without running its properties."""
    if isinstance(value, (dict, Mapping)):
        return value
    own: dict[str, Any] = getattr(value, "__dict__", {})
    extra = getattr(value, "__pydantic_extra__", None)
    return {**own, **extra} if extra else own


def items(value: object) -> Sequence[Any]:
    """A list's items. An iterator has none, because reading it would use it up."""
    return value if isinstance(value, (list, tuple)) else ()


def text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def identifier(value: object) -> str | None:
    """A name or id, which some senders give as a number."""
    if isinstance(value, str):
        return value or None
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else None


def count(value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return None
    return int(value) if 0 <= value <= MAX_TOKEN_COUNT else None


_ENCODER = json.JSONEncoder(
    default=lambda value: dict(fields(value)), ensure_ascii=False, separators=(",", ":")
)


def json_text(value: object) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return _ENCODER.encode(value)


def parse_json(value: object) -> Any:
    """A structured value as it is, or its JSON text parsed. None where the text is broken."""
    if not isinstance(value, str):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        return None
