"""Converts between JSON Schema and Gemini's own `Schema`, which is a subset of OpenAPI's."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from shadowloop.formats.gemini_contents import Json, camel_fields
from shadowloop.formats.values import count, fields, items, json_text, parse_json, text

_SIZES = {f"{end}{what}" for end in ("min", "max") for what in ("Items", "Length", "Properties")}
_KEYWORDS = _SIZES | {
    *("type", "format", "title", "description", "nullable", "enum", "default", "example"),
    *("properties", "required", "propertyOrdering", "additionalProperties", "items", "anyOf"),
    *("minimum", "maximum", "pattern", "$ref", "$defs"),
}
_NOT_TEXT = ("integer", "number", "boolean")
_MAX_DEPTH = 64


def parse_schema(raw: Any, depth: int = 0) -> Any:
    """Return a `Schema` as JSON Schema. The client also takes a Python type for one."""
    if isinstance(raw, type) or hasattr(raw, "__args__"):
        with suppress(Exception):
            raw = sys.modules["google.genai._transformers"].t_schema(None, raw)
        if isinstance(raw, type) and hasattr(raw, "model_json_schema"):
            return raw.model_json_schema()
    if isinstance(raw, bool) or depth > _MAX_DEPTH:
        return raw is not False
    schema = camel_fields(raw)
    if "defs" in schema:
        schema["$defs"] = schema.pop("defs")
    if "ref" in schema:
        schema["$ref"] = str(schema.pop("ref")).replace("#/defs/", "#/$defs/")
    schema = with_inner(schema, lambda inner: parse_schema(inner, depth + 1))
    schema |= {name: count(schema[name]) or 0 for name in _SIZES & schema.keys()}
    if kind := text(schema.get("type")):
        kind = schema["type"] = kind.lower()
    if kind == "type_unspecified":
        del schema["type"]
    if kind in _NOT_TEXT and "enum" in schema:  # A `Schema` writes all its choices as strings.
        schema["enum"] = [parse_json(choice) for choice in items(schema["enum"])]
    if schema.pop("nullable", None):
        if "type" in schema and kind:
            schema["type"] = [kind, "null"]
        for name, null in (("enum", None), ("anyOf", {"type": "null"})):
            if name in schema:
                schema[name] = [*items(schema[name]), null]
    return schema


def dump_schema(json_schema: object) -> Any:
    """Return JSON Schema as a `Schema`. Raises `ValueError` if one cannot say the same."""
    if isinstance(json_schema, bool):
        return json_schema
    schema = dict(fields(json_schema))
    if not schema.keys() <= _KEYWORDS:
        raise ValueError(f"a Schema has no {min(schema.keys() - _KEYWORDS)}")
    for name, null in (("type", "null"), ("enum", None), ("anyOf", {"type": "null"})):
        if null in items(schema.get(name)):
            schema[name] = [choice for choice in schema[name] if choice != null]
            schema["nullable"] = True
    if "type" in schema:
        (kind,) = items(schema["type"]) or [schema["type"]]
        schema["type"] = str(kind).upper()
    if "enum" in schema:
        schema["enum"] = [json_text(choice) for choice in items(schema["enum"])]
    schema = with_inner(schema, dump_schema)
    if "$defs" in schema:
        schema["defs"] = schema.pop("$defs")
    if "$ref" in schema:
        schema["ref"] = str(schema.pop("$ref")).replace("#/$defs/", "#/defs/")
    return schema


def with_inner(schema: Json, convert: Callable[[object], object]) -> Json:
    """Return a schema with those inside it converted. The names of properties stay as they are."""
    converted = dict(schema)
    for name, value in schema.items():
        if name in ("properties", "$defs") and isinstance(value, Mapping):
            converted[name] = {key: convert(inner) for key, inner in value.items()}
        elif name == "anyOf":
            converted[name] = [convert(inner) for inner in items(value)]
        elif name in ("items", "additionalProperties"):
            converted[name] = convert(value)
    return converted
