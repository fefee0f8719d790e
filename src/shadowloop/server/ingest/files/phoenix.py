"""Arize Phoenix's spans: its dataframe in any kind of file, its REST API, and its downloads."""

from collections.abc import Iterator, Mapping
from typing import Any

from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.server.ingest.files.file_format import FileFormat, Located
from shadowloop.server.ingest.files.otlp_spans import Json, otlp_document, otlp_span, records
from shadowloop.server.ingest.files.rows import parse_cell

_WRAPPERS = ("data", "spans")
_ID_COLUMN = "context.trace_id"
# These attributes are JSON text on a span, though an export may have them parsed.
_JSON_TEXT = (
    *("put.value", "json_schema", "invocation_parameters", "function.arguments"),
    *("message.content", "tool.parameters"),
)
_LISTS = ("llm.input_messages", "llm.output_messages", "llm.tools", "retrieval.documents")


def _recognizes(value: Mapping[str, Any]) -> bool:
    span = fields(next((first for key in _WRAPPERS for first in items(value.get(key))), value))
    is_rest = "span_kind" in span and "span_id" in fields(span.get("context"))
    return is_rest or _ID_COLUMN in span or ("next_cursor" in value and _is_otlp(span))


def _is_otlp(span: Mapping[str, Any]) -> bool:
    return "start_time_unix_nano" in span


def _read(values: Iterator[Located]) -> Iterator[Located]:
    for located in records(values, *_WRAPPERS, column=_ID_COLUMN):
        with located.naming_errors():
            span = located.value if _is_otlp(located.value) else _span(located.value)
        yield Located(located.location, otlp_document([span], {}))


def _span(record: Mapping[str, Any]) -> Json:
    context = fields(record.get("context"))
    given = dict(fields(parse_cell(record.get("attributes"))))
    for column, cell in record.items():
        if (name := column.removeprefix("attributes.")) != column:
            given[name] = _typed(name, cell)
    attributes = dict(pair for name, value in given.items() for pair in _flatten(name, value))
    if (kind := record.get("span_kind")) != "UNKNOWN":
        attributes.setdefault("openinference.span.kind", kind)
    failed = record.get("status_code") == "ERROR"
    return otlp_span(
        trace_id=record.get(_ID_COLUMN) or context.get("trace_id"),
        span_id=record.get("context.span_id") or context.get("span_id"),
        parent_id=record.get("parent_id"),
        name=record.get("name"),
        start=record.get("start_time"),
        end=record.get("end_time"),
        attributes=attributes,
        error=text(record.get("status_message")) or "" if failed else None,
        events=[
            (event.get("name"), event.get("timestamp"), fields(event.get("attributes")))
            for event in map(fields, items(parse_cell(record.get("events"))))
        ],
    )


def _typed(name: str, cell: object) -> object:
    """Return the value of an attribute's cell, which in CSV is text whatever its type."""
    if "token_count" in name:
        return parse_json(cell)
    # A column without a dot holds all the attributes that begin with its name, such as `gen_ai`.
    holds_many = name in _LISTS or ("." not in name and str(cell).startswith("{"))
    return parse_cell(cell) if holds_many else cell


def _flatten(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield the attributes in a value that Phoenix has nested, under their names on the span."""
    if isinstance(value, dict) and not name.endswith(_JSON_TEXT):
        for key, inner in value.items():
            yield from _flatten(f"{name}.{key}", inner)
    elif any(isinstance(item, dict) for item in items(value)) and not name.endswith(_JSON_TEXT):
        for index, item in enumerate(items(value)):
            yield from _flatten(f"{name}.{index}", item)
    elif value is not None:
        yield name, value


PHOENIX = FileFormat("Phoenix's spans", _recognizes, _read, in_csv=True)
