"""Jaeger's traces: the download of its UI, and the responses of its HTTP APIs."""

from collections.abc import Iterator, Mapping
from typing import Any

from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.records.errors import InputError
from shadowloop.server.ingest.files.file_format import FileFormat, Located
from shadowloop.server.ingest.files.otlp_spans import Json, otlp_document, otlp_span, records
from shadowloop.server.ingest.otlp_json import signal_of

# Jaeger has no lists, and keeps one as JSON text. The dialects read these as lists.
_LISTS = {
    *(names.FINISH_REASONS, names.UNRECORDED, names.REQUEST_PARAMETERS["stop"]),
    *("ai.prompt.tools", "ai.settings.stopSequences"),
}
_KINDS = ("server", "client", "producer", "consumer")


def _recognizes(value: Mapping[str, Any]) -> bool:
    trace = fields(next(iter(items(value.get("data"))), value))
    return ("traceID" in trace and "spans" in trace) or signal_of(value.get("result")) is not None


def _read(values: Iterator[Located]) -> Iterator[Located]:
    for located in records(values, "data"):
        trace = located.value
        if signal_of(trace.get("result")):  # Version 3 of the API only wraps OTLP.
            yield Located(located.location, trace["result"])
            continue
        with located.naming_errors():
            if not isinstance(trace.get("spans"), list):
                raise InputError('a Jaeger trace must have a list of "spans"')
            processes = fields(trace.get("processes"))
            documents = [_document(fields(span), processes) for span in trace["spans"]]
        yield from (Located(located.location, document) for document in documents)


def _document(span: Mapping[str, Any], processes: Mapping[str, Any]) -> Json:
    tags = _tags(span.get("tags"))
    process = fields(span.get("process") or processes.get(text(span.get("processID")) or ""))
    start, duration = span.get("startTime"), span.get("duration") or 0
    if not isinstance(start, (int, float)) or not isinstance(duration, (int, float)):
        raise InputError('a span\'s "startTime" and "duration" must be numbers of microseconds')
    failed = tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR"
    logs = [(_tags(log.get("fields")), log) for log in map(fields, items(span.get("logs")))]
    converted = otlp_span(
        trace_id=span.get("traceID"),
        span_id=span.get("spanID"),
        parent_id=_parent_id(span),
        name=span.get("operationName"),
        start=start,
        end=start + duration,
        attributes=tags,
        error=text(tags.get("otel.status_description")) or "" if failed else None,
        events=[(values.pop("event", None), log.get("timestamp"), values) for values, log in logs],
        kind=tags["span.kind"] if tags.get("span.kind") in _KINDS else "internal",
    )
    converted["droppedAttributesCount"] = tags.get("otel.dropped_attributes_count")
    converted["droppedEventsCount"] = tags.get("otel.dropped_events_count")
    resource = _tags(process.get("tags")) | {"service.name": process.get("serviceName")}
    scope = text(tags.get("otel.scope.name") or tags.get("otel.library.name"))
    return otlp_document([converted], resource, scope or "")


def _parent_id(span: Mapping[str, Any]) -> object:
    """Return the id of a span's parent. References of another type are links."""
    for reference in map(fields, items(span.get("references"))):
        is_local = reference.get("traceID", span.get("traceID")) == span.get("traceID")
        if is_local and reference.get("refType") == "CHILD_OF":
            return reference.get("spanID")
    return span.get("parentSpanID")


def _tags(listed: object) -> Json:
    tags: Json = {}
    for tag in map(fields, items(listed)):
        key, value = str(tag.get("key")), tag.get("value")
        # Some versions write every value as text, whatever its type.
        is_typed = key in _LISTS or tag.get("type") in ("bool", "int64", "float64")
        parsed = parse_json(value) if is_typed else None
        if tag.get("type") == "float64" and isinstance(parsed, int):
            parsed = float(parsed)
        tags[key] = value if parsed is None else parsed
    return tags


JAEGER = FileFormat("Jaeger's traces", _recognizes, _read)
