"""What the receivers share: admission control, a request's facts, and the response to it."""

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

log = logging.getLogger(__name__)

_BYTES_PER_FACT = 1_000
"""An estimate of the memory that a parsed fact takes beyond its text."""

_BURST_S = 10
_MAX_TRACKED_TRACES = 50_000

_MAX_REASONS = 10
# Protobuf merges concatenated messages, so appending this to an envelope adds the attribute.
_LIVE_MARK = ResourceSpans(
    resource=Resource(attributes=[KeyValue(key=SENT_LIVE, value=AnyValue(bool_value=True))])
).SerializeToString()


class RetryLater(Exception):
    """A request is refused for now, and will be accepted after `wait_s`.

    `status` is the HTTP status.
    """

    def __init__(self, status: int, message: str, wait_s: int = 1) -> None:
        super().__init__(message)
        self.status = status
        self.wait_s = wait_s


class AdmittedRequest:
    """One request's part of the memory in flight."""

    def __init__(self, in_flight: dict["AdmittedRequest", int]) -> None:
        self._in_flight = in_flight

    def grow_to(self, size: int) -> None:
        """Reserve `size` bytes in all. Raises `TooLarge` or `RetryLater` if that passes a limit."""
        check_bytes(size)
        self._in_flight[self] = size
        if sum(self._in_flight.copy().values()) > MAX_BYTES_IN_FLIGHT:
            self._in_flight.pop(self, None)
            limit = f"{MAX_BYTES_IN_FLIGHT // MIB} MiB"
            raise RetryLater(
                503, f"the collector is busy: requests in flight are limited to {limit}"
            )

    def add_parsed(self, batch: SpanBatch) -> None:
        """Add the memory of the parsed batch.

        It is already in use, so only later requests are refused for it.
        """
        self._in_flight[self] = self._in_flight.get(self, 0) + _BYTES_PER_FACT * batch.accepted


class Admission:
    """Limits what one process accepts over HTTP, gRPC and Kafka together.

    It limits the bytes in flight, the spans per second, and the size of each trace.
    """

    def __init__(
        self, settings: StoreSettings | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        # Parsing holds the GIL, so more threads would only use more memory.
        self.parser = ThreadPoolExecutor(1, thread_name_prefix="parser")
        self._rate = (settings or StoreSettings()).max_spans_per_second
        self._clock = clock
        # This is when the spans so far would have arrived, had they come at exactly that rate.
        self._rate_clock_s = -math.inf
        self._in_flight: dict[AdmittedRequest, int] = {}
        self._lock = threading.Lock()
        self._recent: Counter[tuple[str, str]] = Counter()
        self._earlier: Counter[tuple[str, str]] = Counter()

    def set_limits(self, settings: StoreSettings) -> None:
        """Follow new settings. Spans that came under another rate do not count against this one."""
        with self._lock:
            if settings.max_spans_per_second != self._rate:
                self._rate, self._rate_clock_s = settings.max_spans_per_second, -math.inf

    @contextmanager
    def share(self) -> Iterator[AdmittedRequest]:
        """Yield a request's reservation of memory, and release it on exit."""
        request = AdmittedRequest(self._in_flight)
        try:
            yield request
        finally:
            self._in_flight.pop(request, None)

    def wait_s(self) -> float:
        """Return how long senders must wait to be within the rate limit again."""
        return max(0.0, self._rate_clock_s - _BURST_S - self._clock())

    def check_rate(self) -> None:
        """Raise `RetryLater` if spans are arriving faster than the limit."""
        if wait_s := self.wait_s():
            raise RetryLater(
                429,
                f"spans come faster than the limit of {self._rate:,} a second; "
                "[store] max_spans_per_second sets it",
                math.ceil(wait_s),
            )

    def trim(self, batch: SpanBatch) -> None:
        """Refuse the batch's part of each trace that it would take past the limit."""
        kind, limit = batch.kind, MAX_OF_A_TRACE[batch.kind]
        recent, earlier = self._recent, self._earlier
        full = {
            trace_id
            for trace_id, count in batch.by_trace().items()
            if count + (recent.get((kind, trace_id)) or earlier[kind, trace_id]) > limit
        }
        if full:
            batch.refuse(full, f"the trace has reached the limit of {limit:,} {kind}s")

    def count_stored(self, batch: SpanBatch) -> None:
        """Count a stored batch against the limits.

        It counts only once it is stored, or a sender that retries on a full disk would use up its
        limits.
        """
        with self._lock:
            self._rate_clock_s = (
                max(self._rate_clock_s, self._clock()) + batch.accepted / self._rate
            )
            for trace_id, count in batch.by_trace().items():
                key = batch.kind, trace_id
                self._recent[key] = count + (self._recent.get(key) or self._earlier[key])
            if len(self._recent) > _MAX_TRACKED_TRACES:
                self._recent, self._earlier = Counter(), self._recent


def facts_of(batch: SpanBatch, body: bytes, masker: Masker) -> list[Fact]:
    """Return the masked facts to store for a batch, with a count of whatever was refused.

    An application's ordinary logs are dropped, but are not counted as faults.
    """
    facts = mask_facts(batch.facts(), masker)
    if batch.kind == "span":
        facts = _mark_as_live(facts)
    if faults := batch.faults:
        log.warning(
            "refused %d %ss: %s", faults.total(), batch.kind, masker.text(_describe_reasons(faults))
        )
        counts = Counter(dict(faults.most_common(_MAX_REASONS)))
        counts["other reasons"] = faults.total() - counts.total()
        request_id = derive_id(body)  # so that a retried request is counted once
        for reason, spans in (+counts).items():
            rejection = Rejection(
                request=request_id, reason=masker.text(reason), spans=spans, kind=batch.kind
            )
            facts.append(rejection.as_fact())
    return facts


def _mark_as_live(facts: list[Fact]) -> list[Fact]:
    """Return the spans with the mark by which their arrival counts, and not their own times."""
    marked = {envelope: envelope + _LIVE_MARK for envelope in {fact.envelope for fact in facts}}
    return [fact._replace(envelope=marked[fact.envelope]) for fact in facts]


def export_response(batch: SpanBatch) -> Message:
    """Return the OTLP response, which reports any rejected records as a partial success."""
    count_field = "rejected_spans" if batch.kind == "span" else "rejected_log_records"
    partial = {
        count_field: batch.rejected.total(),
        "error_message": _describe_reasons(batch.rejected),
    }
    response = ExportTraceServiceResponse if batch.kind == "span" else ExportLogsServiceResponse
    return response(partial_success=partial if batch.rejected else None)  # type: ignore[arg-type]


def _describe_reasons(rejected: Counter[str]) -> str:
    return "; ".join(f"{number} where {reason}" for reason, number in rejected.most_common(3))
