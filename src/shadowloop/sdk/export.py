"""A bounded, fork-aware span queue that never blocks the agent and knows what it delivered.

The OpenTelemetry SDK's batch processor bounds the number of spans but not their size, and its
`force_flush` reports success after a failed export.
"""

import contextlib
import queue
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opentelemetry import context as otel
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from shadowloop.sdk.boundary import guarded, warn_once
from shadowloop.sdk.masked_spans import masked_spans, plain_attributes
from shadowloop.sdk.settings import settings
from shadowloop.sdk.snapshots import valid_text

_SPAN_OVERHEAD_BYTES = 1_000
IS_SERVE_UP = (
    "check that `shadowloop serve` is running where the spans go: http://localhost:4318, unless "
    "sl.configure or OTEL_EXPORTER_OTLP_ENDPOINT names another place"
)


@dataclass(frozen=True)
class QueueLimits:
    delay_s: float = 0.5
    queue_spans: int = 32_768
    queue_bytes: int = 64 * 2**20
    batch_spans: int = 512
    batch_bytes: int = 4 * 2**20


class CountingExporter(ABC):
    """An exporter of our own, which can deliver a part of a batch. Its queue closes it."""

    @abstractmethod
    def deliver(self, spans: Sequence[ReadableSpan]) -> int:
        """How many of them were acknowledged."""

    @abstractmethod
    def close(self) -> None:
        """Must not block."""


Exporter = SpanExporter | CountingExporter


class ExportQueue:
    """Belongs to one process: a forked child makes its own with `fresh`."""

    def __init__(self, make_exporter: Callable[[], Exporter], limits: QueueLimits) -> None:
        self._make_exporter = make_exporter
        self._limits = limits
        self._spans: deque[tuple[ReadableSpan, int]] = deque()
        self._bytes = 0
        self._accepted = 0
        self._settled = 0
        self._reported_drops = 0
        self._healthy = True
        self._exporter: Exporter | None = None
        self.delivered = 0
        self.dropped = 0
        # The garbage collector can end a span at any moment, so both of these are re-entrant.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None

    def fresh(self) -> "ExportQueue":
        return ExportQueue(self._make_exporter, self._limits)

    @guarded
    def prepare(self) -> None:
        """Making an exporter imports modules, which a fork at that moment would leave half done."""
        self._exporter = self._exporter or self._make_exporter()

    @property
    def queued(self) -> int:
        return self._accepted - self._settled

    def put(self, span: ReadableSpan) -> None:
        size = _SPAN_OVERHEAD_BYTES + _text_size(span)
        limits = self._limits
        with self._lock:
            if self.queued >= limits.queue_spans or self._bytes + size > limits.queue_bytes:
                self._drop(1, "the queue is full")
                return
            self._spans.append((span, size))
            self._bytes += size
            self._accepted += 1
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, name="shadowloop", daemon=True)
                self._worker.start()
            # Only the span that fills a batch wakes the worker.
            fills_bytes = self._bytes - size < limits.batch_bytes <= self._bytes
            if fills_bytes or len(self._spans) == limits.batch_spans:
                self._wake.put(True)

    def drain(self, timeout_s: float) -> bool:
        """Wait for what is queued now. True if nothing was dropped since the last `flush`."""
        with self._changed:
            target, reported = self._accepted, self._reported_drops
            if self._settled < target:
                self._wake.put(True)
            settled = self._changed.wait_for(lambda: self._settled >= target, timeout_s)
            return settled and self.dropped == reported

    def drain_if_healthy(self, timeout_s: float) -> None:
        """After one wait in vain, wait no more until the collector has caught up."""
        if self._healthy:
            self.drain(timeout_s)
            self._healthy = self._healthy and not self.queued

    def flush(self, timeout_s: float) -> bool:
        with self._changed:
            delivered = self.drain(timeout_s)
            self._reported_drops = self.dropped
            return delivered

    def retire(self) -> None:
        """Let the worker send what is left, and end."""
        self._wake.put(False)
        with self._changed:
            if self._worker is None:
                self._close()

    @guarded
    def _close(self) -> None:
        exporter = self._exporter
        if isinstance(exporter, CountingExporter):
            self._exporter = None
            exporter.close()

    def _work(self) -> None:
        # Otherwise an instrumented HTTP client would trace each export, for ever.
        otel.attach(otel.set_value(otel._SUPPRESS_INSTRUMENTATION_KEY, True))
        self.prepare()
        working = True
        while working:
            with contextlib.suppress(queue.Empty):
                working = self._wake.get(timeout=self._limits.delay_s)
            while self._spans:
                self._send_batch()
        self._close()

    def _send_batch(self) -> None:
        limits = self._limits
        batch: list[ReadableSpan] = []
        batch_bytes = 0
        while self._spans and len(batch) < limits.batch_spans and batch_bytes < limits.batch_bytes:
            span, size = self._spans.popleft()
            batch.append(span)
            batch_bytes += size
        sent = (_export(self._exporter, batch) if self._exporter else 0) or 0
        with self._changed:
            self._bytes -= batch_bytes
            self._settled += len(batch)
            self.delivered += sent
            self._healthy = sent == len(batch) and (self._healthy or not self.queued)
            if sent < len(batch):
                self._drop(len(batch) - sent, "the export failed")
            self._changed.notify_all()

    def _drop(self, spans: int, reason: str) -> None:
        self.dropped += spans
        warn_once("shadowloop is dropping spans (%s). shadowloop.stats() has the count.", reason)


def _text_size(span: ReadableSpan) -> int:
    values = plain_attributes(span).values()
    return sum([len(value) for value in values if isinstance(value, str)])


@guarded
def _export(exporter: Exporter, batch: list[ReadableSpan]) -> int:
    encodable = [span for span in masked_spans(batch, settings.masker) if _is_encodable(span)]
    if isinstance(exporter, CountingExporter):
        return exporter.deliver(encodable)
    return len(encodable) if exporter.export(encodable) is SpanExportResult.SUCCESS else 0


def _is_encodable(span: ReadableSpan) -> bool:
    """A lone surrogate in the name or status of someone else's span would cost the batch."""
    text = span.name + (span.status.description or "")
    for event in span.events:
        text += event.name
    return valid_text(text) == text
