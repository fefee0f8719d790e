"""Reading OTLP traces and logs in protobuf.

Each span or log is parsed by itself, so that a bad one spoils no other. Its fact keeps the bytes
that were sent.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, ClassVar

from google.protobuf import message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span

from shadowloop.records import attributes
from shadowloop.records.attributes import DECISION_SPAN, FEEDBACK_SPAN, PERSONAL_LOG
from shadowloop.records.errors import InputError
from shadowloop.rules.masking.masker import personal_kinds
from shadowloop.server.facts.fact import Fact, Kind, split_body
from shadowloop.server.ingest import decisions, feedback
from shadowloop.server.ingest.limits import SMALL_SPAN_BYTES, check_protobuf, excess_of

_SHALLOW_SCHEMA = """
name: "shallow_traces.proto" syntax: "proto3"
message_type {
  name: "Request"
  field { name: "resource_spans" number: 1 label: LABEL_REPEATED type_name: ".ResourceSpans" }
}
message_type {
  name: "ResourceSpans"
  field { name: "resource" number: 1 label: LABEL_OPTIONAL type: TYPE_BYTES }
  field { name: "scope_spans" number: 2 label: LABEL_REPEATED type_name: ".ScopeSpans" }
  field { name: "schema_url" number: 3 label: LABEL_OPTIONAL type: TYPE_STRING }
}
message_type {
  name: "ScopeSpans"
  field { name: "scope" number: 1 label: LABEL_OPTIONAL type: TYPE_BYTES }
  field { name: "spans" number: 2 label: LABEL_REPEATED type: TYPE_BYTES }
  field { name: "schema_url" number: 3 label: LABEL_OPTIONAL type: TYPE_STRING }
}
"""
_MAX_TIME_NS = 2**63 - 1
_GROUPING_KEYS = frozenset({attributes.CONVERSATION, "session.id"})

_NO_EVENT = "the log is not a GenAI event"
_NO_SPAN = "the log names no span"
_MALFORMED = "the log is malformed"
_CODE_LOCATION = ("code.function.name", "code.line.number")


@dataclass
class SpanBatch:
    """The spans of one request that were accepted, and how many were refused for each reason."""

    kind: ClassVar[Kind] = "span"
    message: ClassVar[Any] = Span
    # The lists at each level of a JSON request, by every name that senders give them.
    json_keys: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("resourceSpans", "resource_spans", "batches"),
        ("scopeSpans", "scope_spans", "instrumentationLibrarySpans"),
        ("spans",),
    )

    rejected: Counter[str] = field(default_factory=Counter)
    _entries: list[tuple[str, int, list[bytes], bytes]] = field(default_factory=list)
    _conversations: dict[str, str] = field(default_factory=dict)
    _notices: list[Fact] = field(default_factory=list)
    """Decisions and feedback, which travel as spans and are stored as facts of their own."""
    _decided_bytes: int = 0

    def read(self, body: bytes, envelope: bytes) -> None:
        """Parse one span and add it, or count it as rejected."""
        if len(body) > SMALL_SPAN_BYTES and (excess := excess_of(body, self.message.DESCRIPTOR)):
            self.rejected[f"the {self.kind} is too large: {excess}"] += 1
            return
        try:
            self.add(self.message.FromString(body), body, envelope)
        except DecodeError:
            self.rejected[f"the {self.kind} is not valid protobuf, or is over 100 levels deep"] += 1

    def add(self, span: Span, /, body: bytes, envelope: bytes) -> None:
        """Add a parsed span, or count it as rejected."""
        if reason := _why_invalid(span):
            self.rejected[reason] += 1
            return
        if span.name in (DECISION_SPAN, FEEDBACK_SPAN):
            self._add_notice(span)
            return
        trace_id = span.trace_id.hex()
        if trace_id not in self._conversations:
            for attribute in span.attributes:
                if attribute.key in _GROUPING_KEYS and attribute.value.string_value:
                    # MLflow writes every attribute as JSON.
                    group = attribute.value.string_value.strip('"')
                    self._conversations[trace_id] = group or trace_id
                    break
        self._entries.append((trace_id, span.start_time_unix_nano, split_body(body), envelope))

    @property
    def accepted(self) -> int:
        return len(self._entries) + len(self._notices)

    @property
    def faults(self) -> Counter[str]:
        """The rejections that are a loss of data, and so must be recorded."""
        return self.rejected

    def by_trace(self) -> Counter[str]:
        """Return the number of accepted spans of each trace."""
        return Counter(map(itemgetter(0), self._entries))

    def refuse(self, trace_ids: Container[str], reason: str) -> None:
        """Reject the spans of these traces that had been accepted."""
        before = len(self._entries)
        self._entries = [entry for entry in self._entries if entry[0] not in trace_ids]
        self.rejected[reason] += before - len(self._entries)

    def facts(self) -> list[Fact]:
        """Return a fact for each accepted span."""
        groups = self._conversations
        return self._notices + [
            Fact(self.kind, trace_id, groups.get(trace_id, trace_id), time_ns, pieces, envelope)
            for trace_id, time_ns, pieces, envelope in self._entries
        ]

    def _add_notice(self, span: Span) -> None:
        try:
            if span.name == FEEDBACK_SPAN:
                self._notices.append(feedback.read_span(span).as_fact())
                return
            decisions.check_decided(self._decided_bytes)
            self._notices.append(decisions.read_span(span).as_fact())
            self._decided_bytes += len(self._notices[-1].body)
        except InputError as error:
            # Reasons are counted and logged, so they hold none of the span's content.
            cause = str(error).partition(" (found ")[0]
            what = "feedback" if span.name == FEEDBACK_SPAN else "an operator's decision"
            self.rejected[f"{what} is not valid: {cause}"] += 1


class LogBatch(SpanBatch):
    """The logs of one request, which is laid out as a request of traces is.

    GenAI events are kept, since they carry the content of a span. Of an application's own log, only
    the kinds of personal data that it held are kept.
    """

    kind: ClassVar[Kind] = "log"
    message: ClassVar[Any] = LogRecord
    json_keys: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("resourceLogs",),
        ("scopeLogs",),
        ("logRecords",),
    )

    @property
    def faults(self) -> Counter[str]:
        """The rejections that are a loss, without the parser's words, which may quote a log."""
        return Counter(
            _MALFORMED if reason.startswith(_MALFORMED) else reason
            for reason in self.rejected.elements()
            if reason not in (_NO_EVENT, _NO_SPAN)
        )

    def add(self, record: Any, /, body: bytes, envelope: bytes) -> None:
        is_event = event_name(record).startswith("gen_ai.")
        names_span = len(record.trace_id) == 16 and len(record.span_id) == 8
        if not names_span:
            self.rejected[_NO_SPAN if is_event else _NO_EVENT] += 1
        elif kept := body if is_event else _personal_data_record(record):
            time_ns = (record.time_unix_nano or record.observed_time_unix_nano) % 2**63
            self._entries.append((record.trace_id.hex(), time_ns, split_body(kept), envelope))
        else:
            self.rejected[_NO_EVENT] += 1


def read_protobuf(request: bytes, kind: type[SpanBatch] = SpanBatch) -> SpanBatch:
    """Read an export request. Raises `InputError` or `TooLarge` if none of it can be used."""
    check_protobuf(request)
    batch = kind()
    try:
        for envelope, bodies in _scopes(_ShallowRequest.FromString(request)):
            for body in bodies:
                batch.read(body, envelope)
    except DecodeError:
        raise InputError("the body is not an OTLP export request in protobuf") from None
    return batch


def event_name(record: LogRecord) -> str:
    """Return a log's event name. Older senders give it as an attribute."""
    named = (pair.value.string_value for pair in record.attributes if pair.key == "event.name")
    return record.event_name or next(named, "")


def _scopes(request: Any) -> Iterator[tuple[bytes, Iterable[bytes]]]:
    """Yield the envelope of each scope, with the bytes of its spans."""
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            envelope = ResourceSpans(
                resource=Resource.FromString(resource.resource),
                schema_url=resource.schema_url,
                scope_spans=[
                    ScopeSpans(
                        scope=InstrumentationScope.FromString(scope.scope),
                        schema_url=scope.schema_url,
                    )
                ],
            )
            yield envelope.SerializeToString(), scope.spans


def _shallow_request_class() -> Any:
    """Return a class for an export request that leaves each span as the bytes that were sent."""
    schema = text_format.Parse(_SHALLOW_SCHEMA, FileDescriptorProto())
    return message_factory.GetMessages([schema], pool=DescriptorPool())["Request"]


_ShallowRequest = _shallow_request_class()


def _why_invalid(span: Span) -> str | None:
    if len(span.trace_id) != 16 or not any(span.trace_id):
        return "the trace id must be 16 bytes, not all zero"
    if len(span.span_id) != 8 or not any(span.span_id):
        return "the span id must be 8 bytes, not all zero"
    if len(span.parent_span_id) not in (0, 8):
        return "the parent span id must be 8 bytes or empty"
    if max(span.start_time_unix_nano, span.end_time_unix_nano) > _MAX_TIME_NS:
        return "a time lies after the year 2262"
    return None


def _personal_data_record(record: LogRecord) -> bytes | None:
    """Return a log that says only which kinds of personal data this one held, if any."""
    values = {pair.key: pair.value for pair in record.attributes}
    texts = [text for value in (record.body, *values.values()) for text in _texts(value)]
    kinds = personal_kinds("\n".join(texts))
    if not kinds:
        return None
    stripped = LogRecord(
        trace_id=record.trace_id,
        span_id=record.span_id,
        time_unix_nano=record.time_unix_nano or record.observed_time_unix_nano,
        event_name=PERSONAL_LOG,
        attributes=[
            KeyValue(key=key, value=values[key]) for key in _CODE_LOCATION if key in values
        ],
    )
    stripped.attributes.add(key="kinds", value=AnyValue(string_value=" ".join(kinds)))
    return stripped.SerializeToString()


def _texts(value: AnyValue) -> Iterator[str]:
    yield value.string_value
    for inner in (*value.array_value.values, *(pair.value for pair in value.kvlist_value.values)):
        yield from _texts(inner)
