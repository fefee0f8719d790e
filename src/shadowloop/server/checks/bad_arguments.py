"""The assertion that finds calls which were not offered, or which their tool cannot take."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import cache
from typing import Any

from shadowloop.formats.values import fields, items, parse_json
from shadowloop.records.events import Event, PromptEvent, ToolCallEvent
from shadowloop.records.privacy import holds_mask
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.records.settings import compiled
from shadowloop.rules.assertions.base import Assertion, quote, violation
from shadowloop.rules.assertions.identifiers import CUT_MARK, cached, has_worked
from shadowloop.server.config.root import AgentConfig


@cached
def offered(tools: str) -> Mapping[str, Mapping[str, Any]]:
    """Each definition by its name, or by its type if it is a provider's own and has no name."""
    definitions = map(fields, items(parse_json(tools)))
    return {str(each.get("name") or each.get("type")): each for each in definitions}


@cached
def offers_hosted_tools(tools: str) -> bool:
    kinds = (each.get("type", "function") for each in offered(tools).values())
    return any(kind not in ("function", "custom") for kind in kinds)


# Hold a call's arguments to the JSON Schema that its tool was offered with.
#
# Schemas come with the traffic, so none may take long: RE2 runs their patterns, and steps are
# capped.


_MAX_ERRORS = 20
_MAX_STEPS = 10_000  # references can make a short schema take exponentially many
_MAX_UNIQUE_ITEMS = 200  # each is compared with every other
_steps: ContextVar[Iterator[int]] = ContextVar("steps")

_Keyword = Callable[[Any, Any, Any, Any], Any]


def breach(tools: str, tool: str, arguments: object) -> str | None:
    """The first thing that is wrong, and where. A schema that cannot be used finds nothing."""
    validators = _validators(tools)
    _steps.set(itertools.count())
    try:
        if tool not in validators:
            validators[tool] = None
            validators[tool] = _compile(offered(tools)[tool].get("parameters"))
        errors = validators[tool].iter_errors(arguments) if validators[tool] else ()
        for error in itertools.islice(errors, _MAX_ERRORS):
            is_of_the_value = error.validator not in ("required", "additionalProperties")
            if not (is_of_the_value and holds_mask(str(error.instance))):
                return f"{error.json_path}: {error.message}".encode(errors="replace").decode()
    except Exception:  # noqa: BLE001 - a broken schema makes jsonschema raise nearly anything
        return None
    return None


@cached
def _validators(tools: str) -> dict[str, Any]:
    return {}


def _compile(schema: object) -> Any:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    if not isinstance(schema, dict):
        return None
    text = repr(schema)
    if "'unevaluatedProperties':" in text and "'patternProperties':" in text:
        return None  # jsonschema would run those patterns itself
    dialect: Any = validators.validator_for(schema, default=Draft202012Validator)
    dialect.check_schema(schema, format_checker=None)
    # An empty registry fetches no remote $ref.
    return _bounded(dialect)(_without_dialects(schema), registry=Registry())


def _without_dialects(schema: Any) -> Any:
    """Wherever it meets "$schema", jsonschema goes back to its own keywords."""
    if isinstance(schema, list):
        return [_without_dialects(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_dialects(value)
        for key, value in schema.items()
        if not (key == "$schema" and isinstance(value, str))
    }


@cache
def _bounded(dialect: Any) -> Any:
    from jsonschema import ValidationError, validators

    standard = dialect.VALIDATORS

    def pattern(validator: Any, wanted: str, value: object, schema: Any) -> Iterator[Any]:
        if isinstance(value, str) and _may_match(wanted, value) is False:
            yield ValidationError(f"{value!r} does not match {wanted!r}")

    def by_pattern(validator: Any, wanted: Any, value: object, schema: Any) -> Iterator[Any]:
        for name, inner in value.items() if isinstance(value, dict) else ():
            for each in wanted:
                if _may_match(each, name):
                    yield from validator.descend(inner, wanted[each], path=name)

    def additional(validator: Any, wanted: Any, value: object, schema: Any) -> Iterator[Any]:
        if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
            value = {
                name: inner
                for name, inner in value.items()
                if all(_may_match(each, name) is False for each in patterns)
            }
            schema = {"properties": schema.get("properties", {})}
        yield from standard["additionalProperties"](validator, wanted, value, schema)

    def unique(validator: Any, wanted: object, value: object, schema: Any) -> Iterator[Any]:
        some = value[:_MAX_UNIQUE_ITEMS] if isinstance(value, list) else value
        yield from standard["uniqueItems"](validator, wanted, some, schema)

    def typed(validator: Any, wanted: object, value: object, schema: Any) -> Iterator[Any]:
        if value is not None or not schema.get("nullable"):  # OpenAPI's word, which Gemini uses
            yield from standard["type"](validator, wanted, value, schema)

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
    """None where RE2 cannot run the pattern."""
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


class BadArgumentsAssertion(Assertion):
    event_types = (ToolCallEvent,)

    def __init__(self, agent: AgentConfig) -> None:
        self._tools: str | None = None

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if not isinstance(event, ToolCallEvent) or event.call.origin != "model":
            return
        call = event.call
        if fault := self._fault(call):
            detail = f"{call.tool} {fault}"
            yield violation(
                call.step, "bad_arguments", detail, tool=call.tool, arguments=quote(call.arguments)
            )

    def observe(self, event: Event) -> None:
        if isinstance(event, PromptEvent):
            self._tools = event.shown.tools

    def _fault(self, call: ToolCall) -> str | None:
        tools = offered(self._tools or "")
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
        if definition and (fault := breach(self._tools or "", call.tool, arguments)):
            return f"was called against its schema: {quote(fault)}"
        return None

    def _lists_all(self, tools: Mapping[str, Mapping[str, Any]]) -> bool:
        is_cut = CUT_MARK in (self._tools or "")
        return bool(tools) and not is_cut and all(map(_is_function, tools.values()))

    def _has_alias(self, tool: str) -> bool:
        """Frameworks put a server's or a namespace's name before a tool's."""
        return any(
            name.endswith(tool) or tool.endswith(name) for name in offered(self._tools or "")
        )


def _is_function(definition: Mapping[str, Any]) -> bool:
    return bool(definition.get("type", "function") == "function")
