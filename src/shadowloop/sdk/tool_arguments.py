"""Tell the arguments that a model chose from those that the application added."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import orjson

from shadowloop.records.formats.values import fields
from shadowloop.sdk.run import OpenRequest
from shadowloop.sdk.snapshots import is_data

_CREDENTIAL = re.compile(
    r"(.*_)?((api|access|secret|private)_?key|(access|api|auth|bearer|refresh)_token"
    r"|secret|password|credentials?|authorization)|token",
    re.IGNORECASE,
)


def parse_arguments(arguments: str) -> dict[str, Any] | None:
    try:
        parsed = orjson.loads(arguments)
    except orjson.JSONDecodeError:
        return None
    return parsed if isinstance(parsed, dict) else None


def closest_request(
    requests: Iterable[OpenRequest], tool: str, passed: Mapping[str, Any]
) -> OpenRequest | None:
    """The request that a call answers: the most equal arguments, then the newest step."""
    same_tool = [each for each in requests if each.request.name == tool]
    if len(same_tool) < 2:
        return same_tool[0] if same_tool else None
    values = dict(passed)
    for value in passed.values():  # a tool may take its arguments as one dict or model
        values = {**(fields(value) if is_data(value) else {}), **values}

    def closeness(each: OpenRequest) -> tuple[int, int]:
        chosen = parse_arguments(each.request.arguments) or {}
        equal = sum(is_data(values.get(key)) and values.get(key) == chosen[key] for key in chosen)
        return equal, each.step.number

    return max(same_tool, key=closeness)


def presumably_chosen(
    passed: Mapping[str, Any], tool: str, offered: Iterable[Mapping[str, Any]]
) -> dict[str, Any]:
    """For a call that no request explains: what the tool's schema lists, else what looks chosen."""
    for definition in offered:
        listed = fields(fields(definition.get("parameters")).get("properties"))
        if definition["name"] == tool and listed:
            return {name: value for name, value in passed.items() if name in listed}
    return {
        name: value
        for name, value in passed.items()
        if name not in ("self", "cls") and is_data(value) and not _CREDENTIAL.fullmatch(name)
    }
