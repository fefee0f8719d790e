"""Lenient accessors for values that came from other programs.

A value of the wrong type reads as absent, so that a malformed message never raises an error.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import orjson

MAX_TOKEN_COUNT = 10**12
CUT_MARK = "[cut: "
"""The start of the marker that the SDK writes where it truncated a value."""

_WRAPPER_KEYS = ("result", "response", "output", "value", "text")
_MAX_WRAPPER_DEPTH = 6


def fields(value: object) -> Mapping[str, Any]:
    """Return the fields of a dict or of a client library's object, without running properties."""
    if isinstance(value, (dict, Mapping)):
        return value
    attributes: dict[str, Any] = getattr(value, "__dict__", {})
    extra = getattr(value, "__pydantic_extra__", None)
    return {**attributes, **extra} if extra else attributes


def items(value: object) -> Sequence[Any]:
    """Return the items of a list or tuple.

    An iterator gives none, because reading would consume it.
    """
    return value if isinstance(value, (list, tuple)) else ()


def text(value: object) -> str | None:
    """Return the value if it is a string, and None otherwise."""
    return value if isinstance(value, str) else None


def identifier(value: object) -> str | None:
    """Return a name or an id as a string. Some senders give it as a number."""
    if isinstance(value, str):
        return value or None
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else None


def count(value: object) -> int | None:
    """Return a token count, or None if the value is not a plausible one."""
    if value is None:
        return None
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return None
    return int(value) if 0 <= value <= MAX_TOKEN_COUNT else None


def is_given(value: object) -> bool:
    """Return whether a parameter is neither None nor a client's `NOT_GIVEN` or `omit`."""
    return value is not None and type(value).__name__ not in ("NotGiven", "Omit")


def json_text(value: object) -> str:
    """Return a string unchanged, and any other value as compact JSON."""
    if isinstance(value, str):
        return value
    return _ENCODER.encode(value)


def parse_json(value: object) -> Any:
    """Return the value of JSON text, or None if it is invalid.

    Any other value is returned unchanged.
    """
    if not isinstance(value, str):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        return None


def leaves(arguments: str, only: str | None = None) -> Iterator[tuple[str, str | int | float]]:
    """Yield each string and number in JSON arguments, with the name of the nearest field.

    If `only` is given, just that top-level argument is read.
    """
    parsed = parse_json(arguments)
    pending: list[tuple[str, object]] = [(only, fields(parsed).get(only)) if only else ("", parsed)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, dict):
            pending += reversed(value.items())
        elif isinstance(value, list):
            pending += ((name, item) for item in reversed(value))
        elif isinstance(value, (str, int, float)) and not isinstance(value, bool):
            yield name, value


def is_mcp_error(text: str) -> bool:
    """Return whether a tool's result is an MCP error.

    An MCP server reports a failure inside its result, which frameworks then wrap in their own.
    """
    if "isError" not in text:
        return False
    result: object = text
    for _ in range(_MAX_WRAPPER_DEPTH):
        if isinstance(result, str):
            result = parse_json(result)
        elif isinstance(result, dict) and "isError" not in result:
            result = next((result[key] for key in _WRAPPER_KEYS if key in result), None)
        else:
            break
    return isinstance(result, dict) and result.get("isError") is True


def retry_after_s(headers: Mapping[str, str], now_s: float) -> float:
    """Return how long a response's headers ask the client to wait, or 0 if they do not say.

    HTTP's header holds seconds or a date. OpenAI and Azure add one in milliseconds.
    """
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            if 0 <= (wait_s := float(headers.get(name, "")) * unit_s) < math.inf:
                return wait_s
    try:
        date = parsedate_to_datetime(headers.get("retry-after", ""))
    except (ValueError, OverflowError):
        return 0.0
    return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now_s, 0.0)


_ENCODER = json.JSONEncoder(
    default=lambda value: dict(fields(value)), ensure_ascii=False, separators=(",", ":")
)


def valid_text(text: str) -> str:
    """Replace lone surrogates, which protobuf and JSON encoders refuse."""
    return text if text.isascii() else text.encode(errors="replace").decode()
