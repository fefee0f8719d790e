"""Hold a call's arguments to the JSON Schema that its tool was offered with."""

import itertools
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from shadowloop.records.privacy import holds_mask
from shadowloop.rules.assertions.offers import offered
from shadowloop.rules.assertions.remembered import remembered

_REPEATED_GROUP = re.compile(r"\)[*+{]")  # which can take exponential time
_LONGEST_MATCHED = 200
_MOST_ERRORS = 20


def breach(tools: str, tool: str, arguments: object) -> str | None:
    """The first thing that is wrong, and where. A schema that cannot be used finds nothing."""
    validators = _validators(tools)
    try:
        if tool not in validators:
            validators[tool] = None
            validators[tool] = _compile(offered(tools)[tool].get("parameters"))
        errors = validators[tool].iter_errors(arguments) if validators[tool] else ()
        for error in itertools.islice(errors, _MOST_ERRORS):
            is_of_the_value = error.validator not in ("required", "additionalProperties")
            if not (is_of_the_value and holds_mask(str(error.instance))):
                return f"{error.json_path}: {error.message}".encode(errors="replace").decode()
    except Exception:  # noqa: BLE001 - a broken schema makes jsonschema raise nearly anything
        return None
    return None


@remembered
def _validators(tools: str) -> dict[str, Any]:
    return {}


def _compile(schema: object) -> Any:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    if not isinstance(schema, dict):
        return None
    dialect = validators.validator_for(schema, default=Draft202012Validator)
    dialect.check_schema(schema)
    return _lenient(dialect)(schema, registry=Registry())  # an empty one fetches no remote $ref


@cache
def _lenient(dialect: Any) -> Any:
    from jsonschema import validators

    def pattern(validator: Any, wanted: str, value: object, schema: Any) -> Iterator[Any]:
        if len(str(value)) <= _LONGEST_MATCHED and not _REPEATED_GROUP.search(wanted):
            yield from dialect.VALIDATORS["pattern"](validator, wanted, value, schema)

    def typed(validator: Any, wanted: object, value: object, schema: Any) -> Iterator[Any]:
        if value is not None or not schema.get("nullable"):  # OpenAPI's word, which Gemini uses
            yield from dialect.VALIDATORS["type"](validator, wanted, value, schema)

    return validators.extend(dialect, {"pattern": pattern, "type": typed})  # type: ignore[no-untyped-call]
