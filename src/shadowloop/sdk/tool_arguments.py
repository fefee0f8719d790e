"""Tell the arguments that a model chose from those that the application added."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from shadowloop.records.formats.values import fields, parse_json
from shadowloop.records.messages import ToolRequest
from shadowloop.sdk.run import OpenRequest
from shadowloop.sdk.snapshots import is_data

_CREDENTIAL = re.compile(
    r"(.*[_-])?(secret|password|credentials?|authorization|cookie|token|apikey)|.*[_-]key",
    re.IGNORECASE,
)
_NO_CREDENTIAL = re.compile(
    r"page|next|cursor|continuation|idempotency|sort|object|issue", re.IGNORECASE
)


def is_credential(name: str) -> bool:
    return _CREDENTIAL.fullmatch(name) is not None and _NO_CREDENTIAL.search(name) is None


def parse_arguments(arguments: str) -> dict[str, Any] | None:
    parsed = parse_json(arguments)
    return parsed if isinstance(parsed, dict) else None


def closest_request(
    requests: Iterable[OpenRequest], tool: str, passed: Mapping[str, Any]
) -> OpenRequest | None:
    """The request that a call answers: the most equal arguments, then the newest step."""
    same_tool = [each for each in requests if each.request.name == tool]
    if len(same_tool) < 2:
        return same_tool[0] if same_tool else None
    return max(same_tool, key=lambda each: (sum(agreement(each.request, passed)), each.step.number))


def has_arguments_of(request: OpenRequest, passed: Mapping[str, Any]) -> bool:
    return all(agreement(request.request, passed))


def agreement(request: ToolRequest, passed: Mapping[str, Any]) -> list[bool]:
    values = dict(passed)
    for value in passed.values():  # a tool may take its arguments as one dict or model
        values = {**(fields(value) if is_data(value) else {}), **values}
    chosen = parse_arguments(request.arguments) or {}
    return [is_data(values.get(key)) and values.get(key) == chosen[key] for key in chosen]


def presumably_chosen(
    passed: Mapping[str, Any], tool: str, offered: Iterable[Mapping[str, Any]]
) -> dict[str, Any] | None:
    """For a call that no request explains: what the tool's schema lists, else what is plain data.

    None where there are arguments but none of them can be recorded.
    """
    for definition in offered:
        listed = fields(fields(definition.get("parameters")).get("properties"))
        if definition["name"] == tool and listed:
            return {name: value for name, value in passed.items() if name in listed}
    given = {name: value for name, value in passed.items() if name not in ("self", "cls")}
    chosen = {name: value for name, value in given.items() if is_data(value)}
    return None if given and not chosen else chosen
