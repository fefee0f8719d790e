"""A bounded span queue that never blocks the agent and knows what it delivered.

The OpenTelemetry SDK's batch processor bounds the number of spans but not their size, drops a
batch after a short outage, and its `force_flush` reports success after a failed export.
"""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from opentelemetry import context as otel
from opentelemetry.sdk.trace import ReadableSpan

from shadowloop.formats.values import valid_text
from shadowloop.sdk.errors import never_raises, warn_once
from shadowloop.sdk.export.backlog import (
    Backlog,
    Delivery,
    ExportBatch,
    QueuedSpan,
    QueueLimits,
    Transport,
)
from shadowloop.sdk.export.redaction import plain_attributes

RETIRED_RETRY_S = 10.0
_SPAN_OVERHEAD_BYTES = 1_000

Redact = Callable[[Sequence[ReadableSpan]], Iterable[ReadableSpan]]


@dataclass(eq=False)
class _Waiter:
    """A caller that waits for the entries numbered below `end`."""

    end: int
    remaining: int


class ExportQueue:
    """Sends a backlog from a thread of its own. A forked child makes its own with `fresh`.

    Args:
        make_transport: Called once in each process.
        redact: Returns the copies of spans that may leave the process, in the same order.
        on_settled: Called on the export thread after each attempt.
    """

    def __init__(
        self,
        make_transport: Callable[[], Transport],
        limits: QueueLimits,
        redact: Redact,
        on_settled: Callable[[], object],
    ) -> None:
        self._make_transport = make_transport
        self._limits = limits
        self._redact = redact
        self._on_settled = on_settled
        self.backlog = Backlog(limits, time.monotonic())
        self._waiters: list[_Waiter] = []
        self._reported_drops = 0
        self._give_up_s = math.inf
        self._transport: Transport | None = None
        # The garbage collector can end a span at any moment, so both of these are re-entrant.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None

    def fresh(self) -> "ExportQueue":
        """Return an empty queue with the same settings."""
        return ExportQueue(self._make_transport, self._limits, self._redact, self._on_settled)

    @never_raises
    def prepare(self) -> None:
        """Make the transport now. That imports modules, which a fork could leave half done."""
        self._transport = self._transport or self._make_transport()

    def put(self, span: ReadableSpan, *, ends_run: bool) -> None:
        """Queue a span, or drop it if there is no room. This never waits for the network."""
        entry = QueuedSpan(span, _SPAN_OVERHEAD_BYTES + _content_size(span), ends_run)
        with self._lock:
            if not self.backlog.add(entry):
                _warn_of_drop("the queue is full")
                return
            if self.backlog.shorten_delay(entry):
                self._wake.put(None)
            if self._worker is None:
                # If gevent has patched the process since, the older queue would block it.
                self._wake = queue.SimpleQueue()
                self._worker = threading.Thread(
                    target=self._run_worker, name="shadowloop", daemon=True
                )
                self._worker.start()

    def drain(self, timeout_s: float) -> bool:
        """Wait for what is queued now. Return True if it and all since the last `flush` arrived."""
        with self._changed:
            reported = self._reported_drops
            waiter = _Waiter(self.backlog.accepted, self.backlog.queued)
            self._waiters.append(waiter)
            try:
                if waiter.remaining:
                    self.backlog.make_all_due()
                    self._wake.put(None)
                settled = self._changed.wait_for(lambda: not waiter.remaining, timeout_s)
            finally:
                self._waiters.remove(waiter)
            return settled and self.backlog.dropped == reported

    def flush(self, timeout_s: float) -> bool:
        """Do as `drain` does, and count drops from now on for the next call."""
        with self._changed:
            delivered = self.drain(timeout_s)
            self._reported_drops = self.backlog.dropped
            return delivered

    def retire(self) -> None:
        """Let the worker send what is left, and end. A server that is away is soon given up."""
        with self._lock:
            self._give_up_s = time.monotonic() + RETIRED_RETRY_S
            self.backlog.make_all_due()
            self._wake.put(None)
            if self._worker is None:
                self._close()

    @never_raises
    def _close(self) -> None:
        transport, self._transport = self._transport, None
        if transport:
            transport.close()

    def _run_worker(self) -> None:
        # Otherwise an instrumented HTTP client would trace each export, for ever.
        otel.attach(otel.set_value(otel._SUPPRESS_INSTRUMENTATION_KEY, True))
        while self.backlog.queued or self._give_up_s == math.inf:
            with self._lock:
                now_s = time.monotonic()
                batch = self.backlog.take(now_s)
                wait_s = 0.0 if batch else self.backlog.wait_s(now_s)
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=wait_s)
            if batch:
                self._send(batch)
                self._on_settled()
        self._close()

    def _send(self, batch: ExportBatch) -> None:
        copies = self._exportable(batch.entries) or {}
        self.prepare()
        spans = list(copies.values())
        delivery = (self._attempt(spans) or Delivery(retry=spans)) if spans else Delivery()
        failed = set(map(id, delivery.retry))
        with self._changed:
            now_s = time.monotonic()
            removed = self.backlog.settle(
                batch,
                delivered=delivery.delivered,
                retry=[entry for entry, copy in copies.items() if id(copy) in failed],
                retry_after_s=delivery.retry_after_s,
                now_s=now_s,
            )
            if failed and now_s >= self._give_up_s:
                removed += self.backlog.clear()
            for waiter in self._waiters:
                waiter.remaining -= sum(entry.number < waiter.end for entry in removed)
            if len(removed) > delivery.delivered:
                _warn_of_drop("the export failed")
            self._changed.notify_all()

    @never_raises
    def _exportable(self, entries: Sequence[QueuedSpan]) -> dict[QueuedSpan, ReadableSpan]:
        """Return the redacted copy of each entry that can be encoded."""
        copies = zip(entries, self._redact([entry.span for entry in entries]), strict=True)
        return {entry: copy for entry, copy in copies if _is_encodable(copy)}

    @never_raises
    def _attempt(self, spans: Sequence[ReadableSpan]) -> Delivery | None:
        return self._transport.send(spans) if self._transport else None


def _warn_of_drop(reason: str) -> None:
    warn_once("shadowloop is dropping spans (%s). shadowloop.stats() has the count.", reason)


def _content_size(span: ReadableSpan) -> int:
    """Estimate the bytes that a span holds. Other instrumentation keeps prompts in events too."""
    values = list(plain_attributes(span).values())
    for event in span.events:
        values += (event.attributes or {}).values()
    size = 0
    for value in values:
        if isinstance(value, (str, bytes)):
            size += len(value)
        elif type(value) is tuple:
            size += sum([len(item) if isinstance(item, (str, bytes)) else 32 for item in value])
    return size


def _is_encodable(span: ReadableSpan) -> bool:
    """Return False for a lone surrogate in a name or status, which would fail the whole batch."""
    text = span.name + (span.status.description or "")
    for event in span.events:
        text += event.name
    return valid_text(text) == text
