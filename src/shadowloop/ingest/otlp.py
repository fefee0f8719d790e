"""OTLP trace requests in protobuf to facts, span by span so that a bad one spoils no other."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span

from shadowloop.records import attributes
from shadowloop.records.errors import InputError
from shadowloop.records.facts import Fact, split_body

_LENGTH_DELIMITED = 2
_LATEST_TIME_NS = 2**63 - 1
_GROUPING_KEYS = frozenset({attributes.CONVERSATION, "session.id"})


@dataclass
class SpanBatch:
    """The spans of one request that were accepted, and how many were refused for each reason."""

    rejected: Counter[str] = field(default_factory=Counter)
    _spans: list[tuple[str, int, list[bytes], bytes]] = field(default_factory=list)
    _conversations: dict[str, str] = field(default_factory=dict)

    def add(self, span: Span, body: bytes, envelope: bytes) -> None:
        if reason := _fault(span):
            self.rejected[reason] += 1
            return
        trace_id = span.trace_id.hex()
        if trace_id not in self._conversations:
            for attribute in span.attributes:
                if attribute.key in _GROUPING_KEYS and attribute.value.string_value:
                    self._conversations[trace_id] = attribute.value.string_value
                    break
        self._spans.append((trace_id, span.start_time_unix_nano, split_body(body), envelope))

    def facts(self) -> list[Fact]:
        groups = self._conversations
        return [
            Fact("span", trace_id, groups.get(trace_id, trace_id), time_ns, pieces, envelope)
            for trace_id, time_ns, pieces, envelope in self._spans
        ]


def read_protobuf(request: bytes) -> SpanBatch:
    batch = SpanBatch()
    try:
        for resource_spans in _split(request, repeated=1)[0]:
            for envelope, bodies in _scopes(resource_spans):
                for body in bodies:
                    try:
                        batch.add(Span.FromString(body), body, envelope)
                    except DecodeError:
                        batch.rejected["the span is not valid protobuf"] += 1
    except DecodeError:
        raise InputError("the body is not an OTLP ExportTraceServiceRequest in protobuf") from None
    return batch


def _scopes(resource_spans: bytes) -> Iterator[tuple[bytes, list[bytes]]]:
    scopes, resource_fields = _split(resource_spans, repeated=2)
    for scope_spans in scopes:
        bodies, scope_fields = _split(scope_spans, repeated=2)
        scope = ScopeSpans(schema_url=scope_fields.get(3, b"").decode(errors="replace"))
        scope.scope.MergeFromString(scope_fields.get(1, b""))
        envelope = ResourceSpans(
            scope_spans=[scope], schema_url=resource_fields.get(3, b"").decode(errors="replace")
        )
        envelope.resource.MergeFromString(resource_fields.get(1, b""))
        yield envelope.SerializeToString(), bodies


def _split(message: bytes, repeated: int) -> tuple[list[bytes], dict[int, bytes]]:
    """One repeated field's entries, and the other fields by number, all still encoded."""
    entries, others = [], {}
    encoded_fields: Any = UnknownFieldSet(Empty.FromString(message))
    for each in encoded_fields:
        if each.wire_type != _LENGTH_DELIMITED:
            continue
        if each.field_number == repeated:
            entries.append(each.data)
        else:
            others[each.field_number] = each.data
    return entries, others


def _fault(span: Span) -> str | None:
    if len(span.trace_id) != 16 or not any(span.trace_id):
        return "the trace id must be 16 bytes, not all zero"
    if len(span.span_id) != 8 or not any(span.span_id):
        return "the span id must be 8 bytes, not all zero"
    if len(span.parent_span_id) not in (0, 8):
        return "the parent span id must be 8 bytes or empty"
    if max(span.start_time_unix_nano, span.end_time_unix_nano) > _LATEST_TIME_NS:
        return "a time lies after the year 2262"
    return None
