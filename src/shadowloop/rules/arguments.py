"""When two tool calls are the same call."""

import json
from collections.abc import Sequence
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any


def _number(literal: str) -> int | float:
    """Read 5.0 as 5, keeping every digit of a long whole number."""
    number = float(literal)
    return int(Decimal(literal)) if number.is_integer() and number else number or 0


_DECODER = json.JSONDecoder(parse_float=_number, strict=False)
_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def parse_json(text: str) -> Any:
    """Return the value of JSON text, in which 5.0 reads as 5."""
    return _DECODER.decode(text)


def canonical_arguments(
    tool: str, arguments: str, ignore: Sequence[str] = (), unordered: Sequence[str] = ()
) -> str:
    """JSON text in which spacing, key order and the spelling of numbers no longer show.

    `ignore` and `unordered` are globs over `tool.argument`, with further dots for nested keys.
    Text that is not JSON stands for itself.
    """
    try:
        value = parse_json(arguments.strip() or "{}")
        if ignore or unordered:
            value = _shape(value, tool, ignore, unordered)
        return _ENCODER.encode(value)
    except (ValueError, RecursionError):
        return _ENCODER.encode(arguments)


def name_key(name: str) -> str:
    """Return what all spellings of a name share, such as `Cancel Order` and `cancel_order`.

    The SQL macro `name_key` gives the same.
    """
    return "".join(filter(str.isalnum, name.lower())) or name


def matches(name: str, globs: Sequence[str]) -> bool:
    return bool(globs) and any(fnmatchcase(name, glob) for glob in globs)


def _shape(value: Any, path: str, ignore: Sequence[str], unordered: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {
            key: _shape(inner, f"{path}.{key}", ignore, unordered)
            for key, inner in value.items()
            if not matches(f"{path}.{key}", ignore)
        }
    if isinstance(value, list):
        shaped = [_shape(inner, path, ignore, unordered) for inner in value]
        return sorted(shaped, key=_ENCODER.encode) if matches(path, unordered) else shaped
    return value
