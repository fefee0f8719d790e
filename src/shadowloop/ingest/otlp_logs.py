"""OTLP logs to facts. GenAI events are kept, since they carry the content of a span.

Of an application's own record nothing is, but for the kinds of personal data that it held.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from shadowloop.ingest.otlp import SpanBatch
from shadowloop.records.attributes import PERSONAL_LOG
from shadowloop.records.facts import Kind, split_body
from shadowloop.rules.personal import personal_kinds

_NO_EVENT = "the log is not a GenAI event"
_NO_SPAN = "the log names no span"
_MALFORMED = "the log is malformed"
_PLACE = ("code.function.name", "code.line.number")


def event_name(record: LogRecord) -> str:
    """Older senders give the name as an attribute."""
    named = (each.value.string_value for each in record.attributes if each.key == "event.name")
    return record.event_name or next(named, "")


class LogBatch(SpanBatch):
    """A request of logs is laid out as one of traces is."""

    kind: ClassVar[Kind] = "log"
    message: ClassVar[Any] = LogRecord
    json_keys: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("resourceLogs",),
        ("scopeLogs",),
        ("logRecords",),
    )

    @property
    def faults(self) -> Counter[str]:
        """A parser's words may quote an application's own record, so they are left out."""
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
        elif kept := body if is_event else _trace_of_personal_data(record):
            time_ns = (record.time_unix_nano or record.observed_time_unix_nano) % 2**63
            self._entries.append((record.trace_id.hex(), time_ns, split_body(kept), envelope))
        else:
            self.rejected[_NO_EVENT] += 1


def _trace_of_personal_data(record: LogRecord) -> bytes | None:
    values = {each.key: each.value for each in record.attributes}
    texts = [text for value in (record.body, *values.values()) for text in _texts(value)]
    kinds = personal_kinds("\n".join(texts))
    if not kinds:
        return None
    stripped = LogRecord(
        trace_id=record.trace_id,
        span_id=record.span_id,
        time_unix_nano=record.time_unix_nano or record.observed_time_unix_nano,
        event_name=PERSONAL_LOG,
        attributes=[KeyValue(key=key, value=values[key]) for key in _PLACE if key in values],
    )
    stripped.attributes.add(key="kinds", value=AnyValue(string_value=" ".join(kinds)))
    return stripped.SerializeToString()


def _texts(value: AnyValue) -> Iterator[str]:
    yield value.string_value
    for inner in (*value.array_value.values, *(each.value for each in value.kvlist_value.values)):
        yield from _texts(inner)
