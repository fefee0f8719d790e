"""What the receivers share: limits on what is let in, a request's facts, and its answer."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans

from shadowloop.records.attributes import SENT_LIVE
from shadowloop.records.base import derive_id
from shadowloop.rules.masking.masker import Masker
from shadowloop.server.config.store import MAX_BYTES_IN_FLIGHT, MAX_OF_A_TRACE, MIB, StoreSettings
from shadowloop.server.facts.fact import Fact
from shadowloop.server.facts.outcomes import Rejection
from shadowloop.server.ingest.limits import check_bytes
from shadowloop.server.ingest.masking import mask_facts
from shadowloop.server.ingest.otlp import SpanBatch

# What one process lets in, over HTTP, gRPC and Kafka together: how much at once, how fast, and
# how much of one trace.


_BYTES_PER_FACT = 1_000  # the Python objects around its text
_BURST_S = 10
_TRACES_REMEMBERED = 50_000


class RetryLater(Exception):
    """The same request will be taken after `wait_s`. `status` is HTTP's."""

    def __init__(self, status: int, message: str, wait_s: int = 1) -> None:
        super().__init__(message)
        self.status = status
        self.wait_s = wait_s


class AdmittedRequest:
    """One request's part of the memory in flight."""

    def __init__(self, held: dict["AdmittedRequest", int]) -> None:
        self._held = held

    def grow_to(self, size: int) -> None:
        check_bytes(size)
        self._held[self] = size
        if sum(self._held.copy().values()) > MAX_BYTES_IN_FLIGHT:
            self._held.pop(self, None)
            limit = f"{MAX_BYTES_IN_FLIGHT // MIB} MiB"
            raise RetryLater(
                503, f"the collector is busy: requests in flight are limited to {limit}"
            )

    def add_parsed(self, batch: SpanBatch) -> None:
        """The work is done by now, so it is the next request that waits."""
        self._held[self] = self._held.get(self, 0) + _BYTES_PER_FACT * batch.accepted


class Admission:
    def __init__(
        self, settings: StoreSettings | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        # Parsing holds the interpreter, so more threads would only use more memory.
        self.parser = ThreadPoolExecutor(1, thread_name_prefix="parser")
        self._rate = (settings or StoreSettings()).max_spans_per_second
        self._clock = clock
        self._paid_until = -math.inf  # when the spans so far would have come, at that rate
        self._held: dict[AdmittedRequest, int] = {}
        self._lock = threading.Lock()
        self._recent: Counter[tuple[str, str]] = Counter()
        self._earlier: Counter[tuple[str, str]] = Counter()

    @contextmanager
    def share(self) -> Iterator[AdmittedRequest]:
        share = AdmittedRequest(self._held)
        try:
            yield share
        finally:
            self._held.pop(share, None)

    def wait_s(self) -> float:
        return max(0.0, self._paid_until - _BURST_S - self._clock())

    def check_rate(self) -> None:
        if wait_s := self.wait_s():
            raise RetryLater(
                429,
                f"spans come faster than the limit of {self._rate:,} a second; "
                "[store] max_spans_per_second sets it",
                math.ceil(wait_s),
            )

    def trim(self, batch: SpanBatch) -> None:
        """Refuse the batch's part of each trace that it would take past the limit."""
        kind, most = batch.kind, MAX_OF_A_TRACE[batch.kind]
        recent, earlier = self._recent, self._earlier
        full = {
            trace_id
            for trace_id, more in batch.by_trace().items()
            if more + (recent.get((kind, trace_id)) or earlier[kind, trace_id]) > most
        }
        if full:
            batch.refuse(full, f"the trace has reached the limit of {most:,} {kind}s")

    def count_stored(self, batch: SpanBatch) -> None:
        """Only now, or a sender that retries while the disk is full would use up its limits."""
        with self._lock:
            self._paid_until = max(self._paid_until, self._clock()) + batch.accepted / self._rate
            for trace_id, more in batch.by_trace().items():
                key = batch.kind, trace_id
                self._recent[key] = more + (self._recent.get(key) or self._earlier[key])
            if len(self._recent) > _TRACES_REMEMBERED:
                self._recent, self._earlier = Counter(), self._recent


log = logging.getLogger(__name__)

_MAX_REASONS = 10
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
        counted = Counter(dict(faults.most_common(_MAX_REASONS)))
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
