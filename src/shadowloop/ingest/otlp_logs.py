"""OTLP logs to facts. Only GenAI events are kept: they carry the content of a span."""

from typing import Any, ClassVar

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from shadowloop.ingest.otlp import SpanBatch
from shadowloop.records.facts import Kind, split_body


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

    def add(self, record: Any, /, body: bytes, envelope: bytes) -> None:
        if not event_name(record).startswith("gen_ai."):
            self.rejected["the log is not a GenAI event"] += 1
        elif len(record.trace_id) != 16 or len(record.span_id) != 8:
            self.rejected["the log names no span"] += 1
        else:
            time_ns = (record.time_unix_nano or record.observed_time_unix_nano) % 2**63
            self._entries.append((record.trace_id.hex(), time_ns, split_body(body), envelope))
