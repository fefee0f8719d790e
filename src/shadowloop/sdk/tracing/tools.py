"""Tool definitions, and helpers that work out which arguments a model chose for a call."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, get_args

from shadowloop.formats.values import fields, parse_json
from shadowloop.records.messages import ToolRequest
from shadowloop.records.runs import Effect
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.tool_guards import ToolBreaker
from shadowloop.sdk.tracing.snapshots import (
    bind_arguments,
    declared_return_kind,
    is_data,
    parameters_of,
    positional_names,
)

EFFECTS = get_args(Effect)

EffectRule = Effect | Callable[..., Effect] | None
"""A tool's effect, a function of its arguments that returns one, or None if undeclared."""

NO_STAND_IN: Any = object()
"""Means that a tool has no stub result. None cannot, because it is a valid result."""

known_tools: dict[str, "ToolDefinition"] = {}
"""Each tool by name, for a shadow that takes a framework's call before the decorator sees it."""

_CREDENTIAL = re.compile(
    r"(.*[_-])?(secret|password|credentials?|authorization|cookie|token|apikey)|.*[_-]key",
    re.IGNORECASE,
)
_NOT_CREDENTIAL = re.compile(
    r"page|next|cursor|continuation|idempotency|sort|object|issue", re.IGNORECASE
)


class ToolError(Exception):
    """Represents a failure that a framework reports as a result instead of raising it."""


class ToolDefinition:
    """A tool's name, effect, breaker and stub result. Creating one registers it in `known_tools`.

    `function` is None for a tool that is known only through a framework.
    """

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
        self.return_kind = declared_return_kind(function) if function else None
        self.stand_in = stand_in
        self.breaker = breaker
        self._effect = effect
        self.by_framework = function is None
        self._parameters = parameters_of(function) if function else {}
        self._positional = positional_names(self._parameters)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name."""
        passed = bind_arguments(self._positional, args, kwargs)
        if rest := args[len(self._positional) :]:
            passed["args"] = rest
        return passed

    def effect(self, arguments: str) -> Effect | None:
        """Return the effect of a call with these JSON arguments. A failing rule means a write."""
        if not callable(self._effect):
            return self._effect
        return self._evaluate_effect(self._effect, parse_arguments(arguments) or {}) or "write"

    def reads_with(self, passed: Mapping[str, Any]) -> bool:
        """Return whether the call is a read, going by the arguments that the function would get.

        Those need not be the arguments that a model chose.
        """
        rule = self._effect
        return (self._evaluate_effect(rule, dict(passed)) if callable(rule) else rule) == "read"

    @never_raises
    def _evaluate_effect(self, rule: Callable[..., Effect], chosen: dict[str, Any]) -> Effect:
        effect: Effect = self.apply(rule, chosen)
        if effect not in EFFECTS:
            raise ValueError(f"the effect of {self.name} must be one of {EFFECTS}, not {effect!r}")
        return effect

    def apply(self, rule: Callable[..., Any], chosen: dict[str, Any]) -> Any:
        """Call an `effect` or `stand_in` function with the tool's arguments and defaults.

        It gets the arguments that it names. If it has a single parameter that is not one of them,
        it gets them all as one dict.
        """
        own = self._parameters
        defaults = {
            name: parameter.default
            for name, parameter in own.items()
            if parameter.default is not parameter.empty
        }
        arguments = {**defaults, **chosen}
        wanted = parameters_of(rule)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values())
        if len(wanted) == 1 and not takes_any and wanted.keys().isdisjoint(arguments):
            return rule(arguments)
        return rule(**{name: arguments[name] for name in arguments if takes_any or name in wanted})


def is_credential(name: str) -> bool:
    """Return whether an argument's name suggests a secret, which must not be recorded."""
    return _CREDENTIAL.fullmatch(name) is not None and _NOT_CREDENTIAL.search(name) is None


def parse_arguments(arguments: str) -> dict[str, Any] | None:
    """Return the arguments in a JSON text, or None if that is not a JSON object."""
    parsed = parse_json(arguments)
    return parsed if isinstance(parsed, dict) else None


def argument_matches(request: ToolRequest, passed: Mapping[str, Any]) -> list[bool]:
    """Return, for each argument that the model chose, whether the call passed an equal value."""
    values = dict(passed)
    # A tool may take all its arguments as one dict or model.
    for value in passed.values():
        values = {**(fields(value) if is_data(value) else {}), **values}
    chosen = parse_arguments(request.arguments) or {}
    return [is_data(values.get(key)) and values.get(key) == chosen[key] for key in chosen]


def infer_arguments(
    passed: Mapping[str, Any], tool: str, offered: Iterable[Mapping[str, Any]]
) -> dict[str, Any] | None:
    """Return the arguments to record for a call that matches no request of a model.

    They are those that the tool's schema lists, or else those that are plain data. The result is
    None if there are arguments but none of them can be recorded.
    """
    for definition in offered:
        listed = fields(fields(definition.get("parameters")).get("properties"))
        if definition["name"] == tool and listed:
            return {name: value for name, value in passed.items() if name in listed}
    given = {name: value for name, value in passed.items() if name not in ("self", "cls")}
    chosen = {name: value for name, value in given.items() if is_data(value)}
    return None if given and not chosen else chosen
