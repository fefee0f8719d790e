"""The `bad_arguments` assertion, which finds calls that were not offered or break their schema.

Schemas arrive with the traffic and cannot be trusted, so validation is bounded: RE2 runs their
patterns, the number of steps is capped, and remote references are never fetched. The faster
jsonschema-rs is not used, because it cannot cap the steps and it words its errors differently.
"""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import cache
from typing import Any

from shadowloop.formats.values import CUT_MARK, fields, items, parse_json
from shadowloop.records.events import Event, PromptEvent, ToolCallEvent
from shadowloop.records.privacy import contains_mask
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.records.settings import compiled
from shadowloop.rules.assertions.base import Assertion, quote, violation
from shadowloop.rules.cache import cache_by_text
from shadowloop.rules.tool_calls import has_worked
from shadowloop.server.config.root import AgentConfig

_MAX_ERRORS = 20
# References can make a short schema take exponentially many steps.
_MAX_STEPS = 10_000
# Each item is compared with every other.
_MAX_UNIQUE_ITEMS = 200
_steps: ContextVar[Iterator[int]] = ContextVar("steps")

_Keyword = Callable[[Any, Any, Any, Any], Any]


class BadArgumentsAssertion(Assertion):
    """Finds calls of tools that were not offered, and arguments that are malformed or invalid."""

    event_types = (ToolCallEvent,)

    def __init__(self, agent: AgentConfig) -> None:
        self._tools: str | None = None

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if not isinstance(event, ToolCallEvent) or event.call.origin != "model":
            return
        call = event.call
        if problem := self._find_problem(call):
            detail = f"{call.tool} {problem}"
            yield violation(
                call.step, "bad_arguments", detail, tool=call.tool, arguments=quote(call.arguments)
            )

    def observe(self, event: Event) -> None:
        if isinstance(event, PromptEvent):
            self._tools = event.prompt.tools

    def _find_problem(self, call: ToolCall) -> str | None:
        tools = offered_tools(self._tools or "")
        definition = tools.get(call.tool)
        # A provider's own tool, such as an MCP server, is called by names that are not listed.
        if definition is None and self._lists_all(tools):
            is_answered = call.executed and call.result is not None and has_worked(call)
            return None if is_answered and self._has_alias(call.tool) else "was not offered"
        if call.arguments is None or CUT_MARK in call.arguments:
            return None
        if definition and not _is_function(definition):
            return None
        try:
            arguments = json.loads(call.arguments.strip() or "{}")
        except RecursionError:
            return None
        except ValueError as error:
            takes_json = definition or call.arguments.lstrip().startswith("{")
            return f"was called with malformed JSON: {error}" if takes_json else None
        if definition and (problem := _schema_error(self._tools or "", call.tool, arguments)):
            return f"was called against its schema: {quote(problem)}"
        return None

    def _lists_all(self, tools: Mapping[str, Mapping[str, Any]]) -> bool:
        """Return whether the definitions name every tool that the model could call."""
        is_cut = CUT_MARK in (self._tools or "")
        return bool(tools) and not is_cut and all(map(_is_function, tools.values()))

    def _has_alias(self, tool: str) -> bool:
        """Return whether the tool was offered with or without a prefix, such as a server's name."""
        return any(
            name.endswith(tool) or tool.endswith(name) for name in offered_tools(self._tools or "")
        )


@cache_by_text
def offered_tools(tools: str) -> Mapping[str, Mapping[str, Any]]:
    """Return each tool's definition by its name, or by its type if it is hosted and has no name."""
    definitions = map(fields, items(parse_json(tools)))
    return {str(tool.get("name") or tool.get("type")): tool for tool in definitions}


@cache_by_text
def offers_hosted_tools(tools: str) -> bool:
    """Return whether the definitions include a tool that the provider runs."""
    kinds = (tool.get("type", "function") for tool in offered_tools(tools).values())
    return any(kind not in ("function", "custom") for kind in kinds)


def _schema_error(tools: str, tool: str, arguments: object) -> str | None:
    """Return the first way in which arguments break their tool's schema, with its JSON path.

    A schema that cannot be used gives None, as valid arguments do. A masked value is never blamed.
    """
    validators = _validators(tools)
    _steps.set(itertools.count())
    try:
        if tool not in validators:
            validators[tool] = None
            validators[tool] = _compile(offered_tools(tools)[tool].get("parameters"))
        errors = validators[tool].iter_errors(arguments) if validators[tool] else ()
        for error in itertools.islice(errors, _MAX_ERRORS):
            is_of_the_value = error.validator not in ("required", "additionalProperties")
            if not (is_of_the_value and contains_mask(str(error.instance))):
                return f"{error.json_path}: {error.message}".encode(errors="replace").decode()
    except Exception:  # noqa: BLE001 - a broken schema makes jsonschema raise nearly anything
        return None
    return None


@cache_by_text
def _validators(tools: str) -> dict[str, Any]:
    """Return the cache of compiled validators for these definitions, by tool name."""
    return {}


def _compile(schema: object) -> Any:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    if not isinstance(schema, dict):
        return None
    text = repr(schema)
    if "'unevaluatedProperties':" in text and "'patternProperties':" in text:
        return None  # The library would run those patterns itself, without RE2.
    dialect: Any = validators.validator_for(schema, default=Draft202012Validator)
    dialect.check_schema(schema, format_checker=None)
    # An empty registry fetches no remote $ref.
    return _bounded_validator(dialect)(_without_dialects(schema), registry=Registry())


def _without_dialects(schema: Any) -> Any:
    """Return a schema without "$schema", which would bring back the unbounded keywords."""
    if isinstance(schema, list):
        return [_without_dialects(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_dialects(value)
        for key, value in schema.items()
        if not (key == "$schema" and isinstance(value, str))
    }


@cache
def _bounded_validator(dialect: Any) -> Any:
    """Return a validator class for a dialect, which counts its steps and runs patterns with RE2."""
    from jsonschema import ValidationError, validators

    standard = dialect.VALIDATORS

    def pattern(validator: Any, expected: str, value: object, schema: Any) -> Iterator[Any]:
        if isinstance(value, str) and _may_match(expected, value) is False:
            yield ValidationError(f"{value!r} does not match {expected!r}")

    def by_pattern(validator: Any, expected: Any, value: object, schema: Any) -> Iterator[Any]:
        for name, inner in value.items() if isinstance(value, dict) else ():
            for regex in expected:
                if _may_match(regex, name):
                    yield from validator.descend(inner, expected[regex], path=name)

    def additional(validator: Any, expected: Any, value: object, schema: Any) -> Iterator[Any]:
        if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
            value = {
                name: inner
                for name, inner in value.items()
                if all(_may_match(regex, name) is False for regex in patterns)
            }
            schema = {"properties": schema.get("properties", {})}
        yield from standard["additionalProperties"](validator, expected, value, schema)

    def unique(validator: Any, expected: object, value: object, schema: Any) -> Iterator[Any]:
        checked = value[:_MAX_UNIQUE_ITEMS] if isinstance(value, list) else value
        yield from standard["uniqueItems"](validator, expected, checked, schema)

    def typed(validator: Any, expected: object, value: object, schema: Any) -> Iterator[Any]:
        if value is not None or not schema.get("nullable"):  # Gemini uses this OpenAPI keyword.
            yield from standard["type"](validator, expected, value, schema)

    keywords = {
        **standard,
        "pattern": pattern,
        "patternProperties": by_pattern,
        "additionalProperties": additional,
        "uniqueItems": unique,
        "type": typed,
    }
    counted = {name: _counted(keyword) for name, keyword in keywords.items()}
    return validators.extend(dialect, counted)  # type: ignore[no-untyped-call]


def _may_match(pattern: str, text: str) -> bool | None:
    """Return whether a pattern matches, or None if RE2 cannot run it."""
    _take_step()
    try:
        return compiled(pattern).is_in(text)
    except ValueError:
        return None


def _counted(keyword: _Keyword) -> _Keyword:
    def counted(validator: Any, wanted: Any, value: Any, schema: Any) -> Any:
        _take_step()
        return keyword(validator, wanted, value, schema)

    return counted


def _take_step() -> None:
    if next(_steps.get()) > _MAX_STEPS:
        raise TimeoutError("the schema takes too many steps")


def _is_function(definition: Mapping[str, Any]) -> bool:
    return bool(definition.get("type", "function") == "function")
