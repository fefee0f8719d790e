"""A stored span as plain Python values, ready for a dialect to read."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1 import trace_pb2

from shadowloop.ingest.otlp_logs import event_name
from shadowloop.records.attributes import SENT_LIVE
from shadowloop.records.facts import Fact
from shadowloop.records.formats.values import fields
from shadowloop.records.ids import derive_id

_PARENT_IS_REMOTE = 0x300
_ENTRY_KINDS = (trace_pb2.Span.SPAN_KIND_SERVER, trace_pb2.Span.SPAN_KIND_CONSUMER)


class Event(NamedTuple):
    """An event of a span, or a log that names the span."""

    time_ns: int
    name: str
    values: Mapping[str, Any]


class Span(NamedTuple):
    """`is_entry` marks a span whose parent, if any, is in a process that may never report."""

    group: str
    span_id: str
    parent_id: str | None
    name: str
    start_ns: int | None
    end_ns: int | None
    is_entry: bool
    failed: bool
    status_message: str
    lost_attributes: int
    lost_events: int
    attributes: Mapping[str, Any]
    resource: Mapping[str, Any]
    scope: str
    events: Sequence[Event]
    sender: str | None = None
    """A digest of its resource, if it was sent live."""


def decode_span(fact: Fact) -> Span:
    span = trace_pb2.Span.FromString(fact.body)
    parent_id = span.parent_span_id.hex() if any(span.parent_span_id) else None
    is_remote = span.flags & _PARENT_IS_REMOTE == _PARENT_IS_REMOTE
    status = span.status
    resource, scope, sender = _open_envelope(fact.envelope)
    return Span(
        group=fact.group,
        span_id=span.span_id.hex(),
        parent_id=parent_id,
        name=span.name,
        start_ns=span.start_time_unix_nano or None,
        end_ns=span.end_time_unix_nano or None,
        is_entry=parent_id is None or is_remote or span.kind in _ENTRY_KINDS,
        failed=status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        status_message=status.message,
        lost_attributes=span.dropped_attributes_count,
        lost_events=span.dropped_events_count,
        attributes=_values(span.attributes),
        resource=resource,
        scope=scope,
        sender=sender,
        events=[
            Event(each.time_unix_nano, each.name, _values(each.attributes)) for each in span.events
        ],
    )


def decode_log(fact: Fact) -> tuple[str, Event]:
    """The id of the span that a log belongs to, and the log as its event."""
    record = LogRecord.FromString(fact.body)
    values = {**_values(record.attributes), **fields(_value(record.body))}
    return record.span_id.hex(), Event(fact.time_ns, event_name(record), values)


@lru_cache(maxsize=256)
def _open_envelope(envelope: bytes) -> tuple[Mapping[str, Any], str, str | None]:
    parsed = trace_pb2.ResourceSpans.FromString(envelope)
    resource = _values(parsed.resource.attributes)
    sender = derive_id(parsed.resource.SerializeToString()) if SENT_LIVE in resource else None
    return resource, parsed.scope_spans[0].scope.name, sender


def _values(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    # Nearly all values are text or whole numbers, and asking for the kind first is slow.
    return {
        pair.key: (value := pair.value).string_value or value.int_value or _value(value)
        for pair in pairs
    }


def _value(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(each) for each in value.array_value.values]
    if kind == "kvlist_value":
        return _values(value.kvlist_value.values)
    if kind == "bytes_value":
        return base64.b64encode(value.bytes_value).decode()
    return getattr(value, kind) if kind else None
