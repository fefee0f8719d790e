"""One call of a tool, and the arguments that are recorded for it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, get_args

from shadowloop.formats.values import fields, parse_json
from shadowloop.records.messages import ToolRequest
from shadowloop.records.runs import Effect
from shadowloop.sdk.errors import guarded
from shadowloop.sdk.tool_guards import ToolBreaker
from shadowloop.sdk.tracing.requests import named, parameters_of, positional_names
from shadowloop.sdk.tracing.snapshots import (
    apparent_manner,
    is_data,
)

EFFECTS = get_args(Effect)

EffectRule = Effect | Callable[..., Effect] | None

NO_STAND_IN: Any = object()

# By name, for a shadow that takes a framework's call before the decorated function is reached.
known_tools: dict[str, "ToolDefinition"] = {}

_CREDENTIAL = re.compile(
    r"(.*[_-])?(secret|password|credentials?|authorization|cookie|token|apikey)|.*[_-]key",
    re.IGNORECASE,
)
_NO_CREDENTIAL = re.compile(
    r"page|next|cursor|continuation|idempotency|sort|object|issue", re.IGNORECASE
)


class ToolError(Exception):
    """Stands for a failure that a framework reports as a result."""


class ToolDefinition:
    """`function` is None for a tool that is known only through a framework."""

    def __init__(
        self,
        function: Callable[..., Any] | None,
        name: str,
        effect: EffectRule,
        breaker: ToolBreaker | None,
        stand_in: Any = NO_STAND_IN,
    ) -> None:
        if function is not None or (effect is not None and name not in known_tools):
            known_tools[name] = self
        self.name = name
        self.function = function
        self.return_kind = apparent_manner(function) if function else None
        self.stand_in = stand_in
        self.breaker = breaker
        self._effect = effect
        self.by_framework = function is None
        self._parameters = parameters_of(function) if function else {}
        self._positional = positional_names(self._parameters)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        passed = named(self._positional, args, kwargs)
        if rest := args[len(self._positional) :]:
            passed["args"] = rest
        return passed

    def effect(self, arguments: str) -> Effect | None:
        if not callable(self._effect):
            return self._effect
        return self._ask(self._effect, parse_arguments(arguments) or {}) or "write"

    def reads_with(self, passed: Mapping[str, Any]) -> bool:
        """By the arguments that the function would get, which need not be those of a model."""
        rule = self._effect
        return (self._ask(rule, dict(passed)) if callable(rule) else rule) == "read"

    @guarded
    def _ask(self, rule: Callable[..., Effect], chosen: dict[str, Any]) -> Effect:
        effect: Effect = self.apply(rule, chosen)
        if effect not in EFFECTS:
            raise ValueError(f"the effect of {self.name} must be one of {EFFECTS}, not {effect!r}")
        return effect

    def apply(self, rule: Callable[..., Any], chosen: dict[str, Any]) -> Any:
        """The rule takes arguments by name, or all of them as one dict under a name of its own."""
        own = self._parameters
        defaults = {
            name: each.default for name, each in own.items() if each.default is not each.empty
        }
        arguments = {**defaults, **chosen}
        wanted = parameters_of(rule)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
        if len(wanted) == 1 and not takes_any and wanted.keys().isdisjoint(arguments):
            return rule(arguments)
        return rule(**{name: arguments[name] for name in arguments if takes_any or name in wanted})


def is_credential(name: str) -> bool:
    return _CREDENTIAL.fullmatch(name) is not None and _NO_CREDENTIAL.search(name) is None


def parse_arguments(arguments: str) -> dict[str, Any] | None:
    parsed = parse_json(arguments)
    return parsed if isinstance(parsed, dict) else None


def agreement(request: ToolRequest, passed: Mapping[str, Any]) -> list[bool]:
    values = dict(passed)
    for value in passed.values():  # a tool may take its arguments as one dict or model
        values = {**(fields(value) if is_data(value) else {}), **values}
    chosen = parse_arguments(request.arguments) or {}
    return [is_data(values.get(key)) and values.get(key) == chosen[key] for key in chosen]


def infer_arguments(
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
