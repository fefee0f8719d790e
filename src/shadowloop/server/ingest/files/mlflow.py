"""MLflow's traces: `Trace.to_json`, the results of `search_traces`, and `traces.json` artifacts."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.records.errors import InputError
from shadowloop.server.ingest.files.file_format import FileFormat, Located
from shadowloop.server.ingest.files.otlp_spans import Json, otlp_document, otlp_span, records
from shadowloop.server.ingest.files.rows import parse_cell

_FIRST_OF_A_NAME = re.compile(r'"([\w.-]+)_1"')
_SUBJECTS = {"session.id": "mlflow.trace.session", "user.id": "mlflow.trace.user"}


def _recognizes(value: Mapping[str, Any]) -> bool:
    trace = fields(next(iter(items(value.get("traces"))), value))
    first_span = fields(next(iter(items(trace.get("spans"))), trace))
    return (
        not {"trace_id", "request_id"}.isdisjoint(fields(trace.get("info")))
        or ("spans" in trace and not {"trace_metadata", "request_metadata"}.isdisjoint(trace))
        or {"trace_id", "trace"} <= trace.keys()
        or "mlflow.traceRequestId" in fields(first_span.get("attributes"))
    )


def _read(values: Iterator[Located]) -> Iterator[Located]:
    for located in records(values, "traces", column="spans"):
        with located.naming_errors():
            document = _document(located.value)
        yield Located(located.location, document)


def _document(record: Mapping[str, Any]) -> Json:
    # A row of `search_traces` has the whole trace as JSON, since version 3.
    whole = fields(parse_json(record.get("trace")))
    trace = whole if "info" in whole else record
    info = fields(trace.get("info")) or trace
    listed = [trace] if "attributes" in trace else fields(trace.get("data") or trace).get("spans")
    spans = [fields(span) for span in items(parse_cell(listed))]
    if not spans and info.get("state", info.get("status")) != "IN_PROGRESS":
        raise InputError("this trace has no spans; export it with `include_spans=True`")
    spans = _with_own_names(spans)
    tags = fields(parse_cell(info.get("tags")))
    metadata = fields(parse_cell(info.get("trace_metadata") or info.get("request_metadata")))
    # The trace's own fields go where MLflow's OTLP export would have them.
    shared = {name: metadata.get(key) or tags.get(key) for name, key in _SUBJECTS.items()}
    shared |= {f"mlflow.traceTag.{key}": tags[key] for key in tags if "mlflow." not in key}
    root = next((span for span in spans if not _parent_id(span)), {})
    service = tags.get("service.name") or tags.get("mlflow.traceName") or root.get("name")
    converted = [_span(span, {} if _parent_id(span) else shared) for span in spans]
    return otlp_document(converted, {"service.name": service}, "mlflow.tracing.provider")


def _with_own_names(spans: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return the spans without the numbers that older versions add to a name that repeats.

    A tool that really ends in a number is named so in some request or reply too.
    """
    names = [str(span.get("name")) for span in spans]
    repeated = {name[:-2] for name in names if name.endswith("_1")}
    repeated &= {name[:-2] for name in names if name.endswith("_2")}
    if not repeated or len(set(names)) < len(names):
        return spans
    content = (str(value) for span in spans for value in fields(span.get("attributes")).values())
    repeated -= {name for value in content for name in _FIRST_OF_A_NAME.findall(value)}
    parts = (name.rpartition("_") for name in names)
    return [
        {**span, "name": stem} if stem in repeated and number.isdecimal() else span
        for span, (stem, _, number) in zip(spans, parts, strict=True)
    ]


def _parent_id(span: Mapping[str, Any]) -> object:
    return span.get("parent_span_id") or span.get("parent_id")


def _span(span: Mapping[str, Any], shared: Json) -> Json:
    """Return a span of version 2, which has its ids in `context`, or of version 3."""
    ids = fields(span.get("context")) or span
    status = fields(span.get("status"))
    failed = "ERROR" in str(status.get("code") or span.get("status_code"))
    message = status.get("message") or status.get("description") or span.get("status_message")
    own = fields(span.get("attributes"))
    return otlp_span(
        trace_id=ids.get("trace_id"),
        span_id=ids.get("span_id"),
        parent_id=_parent_id(span),
        name=span.get("name"),
        start=span.get("start_time_unix_nano") or span.get("start_time"),
        end=span.get("end_time_unix_nano") or span.get("end_time"),
        attributes=shared | {name: value for name, value in own.items() if value is not None},
        error=text(message) or "" if failed else None,
        events=[
            (
                event.get("name"),
                event.get("time_unix_nano") or event.get("timestamp"),
                fields(event.get("attributes")),
            )
            for event in map(fields, items(span.get("events")))
        ],
    )


MLFLOW = FileFormat("MLflow's traces", _recognizes, _read, in_csv=True)
