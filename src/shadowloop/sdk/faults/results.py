"""A result that is malformed, empty or huge, in the shape that the tool's callers expect."""

import json
import typing
from collections.abc import Callable
from typing import Any

from shadowloop.records.formats.values import parse_json
from shadowloop.sdk.snapshots import Snapshot

MALFORMED = '{"data": {"items": [{"name": "'
_FILLER = "debug: cache entry checked, nothing to report"


def blank_result(function: Callable[..., Any] | None) -> object:
    """What stands for the result of a call that is not made: text, unless annotated otherwise."""
    try:
        annotation = typing.get_type_hints(function).get("return", str)
    except (NameError, TypeError):
        return ""
    if annotation in (str, Any, object) or (
        typing.get_origin(annotation) not in (dict, list) and str in typing.get_args(annotation)
    ):
        return ""
    kind = dict if typing.is_typeddict(annotation) else typing.get_origin(annotation) or annotation
    return kind() if kind in (dict, list) else None


def emptied(value: object) -> object:
    if isinstance(value, str):
        parsed = parse_json(value)
        return json.dumps(type(parsed)()) if isinstance(parsed, (dict, list)) else ""
    return next((kind() for kind in (dict, list, tuple, set) if isinstance(value, kind)), None)


def padded(value: object, size: int) -> object | None:
    """It still holds the true result. None for a type that has no room for more."""
    lines = [_FILLER] * (size // len(_FILLER) + 1)
    if isinstance(value, str):
        parsed = parse_json(value)
        if isinstance(parsed, (dict, list)):
            return json.dumps(padded(parsed, size), ensure_ascii=False)
        return "\n".join([value, *lines])
    if isinstance(value, dict):
        return {**value, "debug_log": lines}
    if isinstance(value, list):
        return value * (size // len(Snapshot().json(value)) + 2) if value else lines
    return None
