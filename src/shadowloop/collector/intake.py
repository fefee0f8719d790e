"""What the HTTP and gRPC receivers share: the facts of a request, and the answer to it."""

import logging
from collections import Counter

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from shadowloop.ingest.masked_facts import mask_facts
from shadowloop.ingest.otlp import SpanBatch
from shadowloop.records.facts import Fact
from shadowloop.records.ids import derive_id
from shadowloop.records.outcomes import Rejection
from shadowloop.rules.masking import Masker

log = logging.getLogger(__name__)

_MOST_REASONS = 10


def facts_of(batch: SpanBatch, body: bytes, masker: Masker) -> list[Fact]:
    """What was refused is counted in the store. An application's ordinary logs are no fault."""
    facts = mask_facts(batch.facts(), masker)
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


def answer_to(batch: SpanBatch) -> Message:
    counted = "rejected_spans" if batch.kind == "span" else "rejected_log_records"
    partial = {counted: batch.rejected.total(), "error_message": _reasons(batch.rejected)}
    response = ExportTraceServiceResponse if batch.kind == "span" else ExportLogsServiceResponse
    return response(partial_success=partial if batch.rejected else None)  # type: ignore[arg-type]


def _reasons(rejected: Counter[str]) -> str:
    return "; ".join(f"{number} where {reason}" for reason, number in rejected.most_common(3))
