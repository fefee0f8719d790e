"""What the HTTP and gRPC receivers share: the facts of a request, and the answer to it."""

import logging
from collections import Counter

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans

from shadowloop.ingest.masked_facts import mask_facts
from shadowloop.ingest.otlp import SpanBatch
from shadowloop.records.attributes import SENT_LIVE
from shadowloop.records.facts import Fact
from shadowloop.records.ids import derive_id
from shadowloop.records.outcomes import Rejection
from shadowloop.rules.masking import Masker

log = logging.getLogger(__name__)

_MOST_REASONS = 10
# Protobuf merges concatenated messages, so appending this to an envelope adds the attribute.
_LIVE_MARK = ResourceSpans(
    resource=Resource(attributes=[KeyValue(key=SENT_LIVE, value=AnyValue(bool_value=True))])
).SerializeToString()


def facts_of(batch: SpanBatch, body: bytes, masker: Masker) -> list[Fact]:
    """What was refused is counted in the store. An application's ordinary logs are no fault."""
    facts = mask_facts(batch.facts(), masker)
    if batch.kind == "span":
        facts = _marked_as_live(facts)
    if faults := batch.faults:
        log.warning("refused %d %ss: %s", faults.total(), batch.kind, masker.text(_reasons(faults)))
        counted = Counter(dict(faults.most_common(_MOST_REASONS)))
        counted["other reasons"] = faults.total() - counted.total()
        request_id = derive_id(body)  # so that a retried request is counted once
        for reason, spans in (+counted).items():
            rejection = Rejection(
                request=request_id, reason=masker.text(reason), spans=spans, kind=batch.kind
            )
            facts.append(rejection.as_fact())
    return facts


def _marked_as_live(facts: list[Fact]) -> list[Fact]:
    """Return the spans with the mark by which their arrival counts, and not their own times."""
    marked = {envelope: envelope + _LIVE_MARK for envelope in {fact.envelope for fact in facts}}
    return [fact._replace(envelope=marked[fact.envelope]) for fact in facts]


def answer_to(batch: SpanBatch) -> Message:
    counted = "rejected_spans" if batch.kind == "span" else "rejected_log_records"
    partial = {counted: batch.rejected.total(), "error_message": _reasons(batch.rejected)}
    response = ExportTraceServiceResponse if batch.kind == "span" else ExportLogsServiceResponse
    return response(partial_success=partial if batch.rejected else None)  # type: ignore[arg-type]


def _reasons(rejected: Counter[str]) -> str:
    return "; ".join(f"{number} where {reason}" for reason, number in rejected.most_common(3))
