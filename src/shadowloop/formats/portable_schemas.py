"""Makes the schemas that were written for one API ask the same of another."""

from collections.abc import Mapping
from typing import Any

from shadowloop.formats.gemini_schemas import with_inner
from shadowloop.formats.requests import OutgoingPrompt
from shadowloop.formats.values import fields, items
from shadowloop.records.messages import Api

_ALWAYS_ENFORCING = ("anthropic", "bedrock", "gemini")
_STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "properties", "required", "additionalProperties"),
    *("items", "anyOf", "$defs", "minimum", "maximum", "minItems", "maxItems"),
}


def fit_schemas(prompt: OutgoingPrompt, api: Api) -> None:
    """Rewrite the schemas of a prompt's tools and reply for the API that it is sent to."""
    if prompt.recorded_api not in _ALWAYS_ENFORCING or api == prompt.recorded_api:
        return
    prompt.tools = [
        tool | {"parameters": _in_order(tool["parameters"])} if "parameters" in tool else tool
        for tool in prompt.tools
    ]
    wanted = fields(prompt.unsent.get("response_format"))
    named = dict(fields(wanted.get("json_schema")))
    if "schema" not in named:
        return
    named["schema"] = _in_order(named["schema"])
    if api not in _ALWAYS_ENFORCING:  # OpenAI's APIs enforce only a strict schema.
        try:
            named |= {"schema": _strict(named["schema"], is_root=True), "strict": True}
        except ValueError:
            prompt.leave_out("the enforcement of the reply's schema")
    prompt.unsent["response_format"] = {**wanted, "json_schema": named}


def _in_order(schema: Any) -> Any:
    """Return a schema whose properties stand in Gemini's `propertyOrdering`, without that key."""
    if not isinstance(schema, Mapping):
        return schema
    ordered = with_inner(dict(schema), _in_order)
    order = items(ordered.pop("propertyOrdering", None))
    if properties := fields(ordered.get("properties")):
        first = {name: properties[name] for name in map(str, order) if name in properties}
        ordered["properties"] = {**first, **properties}
    return ordered


def _strict(schema: Any, *, is_root: bool = False) -> Any:
    """Return a schema as strict mode takes it. Raises `ValueError` if that cannot say the same."""
    given = dict(fields(schema))
    if given.keys() == {"$ref"} and not is_root:
        return given
    kinds = items(given.get("type")) or [given.get("type")]
    is_open = given.pop("additionalProperties", False) is not False
    has_optionals = fields(given.get("properties")).keys() != set(
        map(str, items(given.get("required")))
    )
    if (
        not given.keys() <= _STRICT_KEYWORDS
        or given.keys().isdisjoint(("type", "anyOf"))
        or (is_root and (kinds != ["object"] or "anyOf" in given))
        or ("array" in kinds and "items" not in given)
        or ("object" in kinds and (is_open or has_optionals or not given.get("properties")))
    ):
        raise ValueError("strict mode cannot say this")
    closed = {"additionalProperties": False} if "object" in kinds else {}
    return with_inner(given, _strict) | closed
