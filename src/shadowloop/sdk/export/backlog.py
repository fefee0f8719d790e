"""The spans that wait for export, the rules for which to send when, and the transport interface.

Nothing here has a thread, a lock or a clock. `ExportQueue` supplies those.
"""

import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

IS_SERVE_UP = (
    "check that `shadowloop serve` is running where the spans go: http://localhost:4318, unless "
    "sl.configure or OTEL_EXPORTER_OTLP_ENDPOINT names another place"
)

FIRST_PAUSE_S = 0.1
MAX_PAUSE_S = 2.0
MAX_RETRY_AFTER_S = 30.0
MAX_SOLO_FAILURES = 20

# Drawing from the global generator would change the numbers of an application that seeds it.
_jitter = random.SystemRandom()


@dataclass(frozen=True)
class Delivery:
    """The result of one attempt. Spans that are neither delivered nor to be retried are dropped."""

    delivered: int = 0
    """How many spans were acknowledged."""

    retry: Sequence[ReadableSpan] = ()
    """The spans that a later attempt may deliver."""

    retry_after_s: float = 0.0
    """How long the server asked us to stay away."""


class Transport(Protocol):
    """Sends spans to one place. Waiting and retrying are left to the queue.

    `ExporterTransport`, below, is the shortest example.
    """

    def send(self, spans: Sequence[ReadableSpan]) -> Delivery:
        """Make one attempt, which ends within a timeout."""

    def close(self) -> None:
        """Release the connections, without blocking."""


class ExporterTransport:
    """Sends through an OpenTelemetry exporter that the application owns."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def send(self, spans: Sequence[ReadableSpan]) -> Delivery:
        # An exporter does not say whether a failure is final, so the spans are kept.
        succeeded = self._exporter.export(spans) is SpanExportResult.SUCCESS
        return Delivery(len(spans)) if succeeded else Delivery(retry=spans)

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class QueueLimits:
    """The bounds of the queue and of a batch, and the usual time between exports."""

    delay_s: float = 0.5
    queue_spans: int = 32_768
    queue_bytes: int = 64 * 2**20
    batch_spans: int = 512
    batch_bytes: int = 4 * 2**20

    @property
    def run_delay_s(self) -> float:
        """The time between exports while a finished run is waiting."""
        return self.delay_s / 5


@dataclass(slots=True, eq=False)
class QueuedSpan:
    """A span in the backlog."""

    span: ReadableSpan
    size_bytes: int
    ends_run: bool
    number: int = 0
    """Its place in the order of arrival."""

    solo_failures: int = 0
    """How often it failed in a batch of its own, although other spans were getting through."""

    delivered_at_failure: int = 0
    """The backlog's count of delivered spans when this one last failed."""


@dataclass(eq=False)
class _Subqueue:
    """Entries that share a back-off. After a failure the pause doubles and the batch halves.

    Small batches make the attempts during an outage cheap, and they separate a span that the
    server cannot take from those that it can.
    """

    batch_spans: int
    entries: deque[QueuedSpan] = field(default_factory=deque)
    pause_s: float = 0.0
    due_s: float = -math.inf


@dataclass(frozen=True)
class ExportBatch:
    """The entries of one attempt, and the subqueue that they were taken from."""

    entries: Sequence[QueuedSpan]
    subqueue: _Subqueue


class Backlog:
    """Keeps each span until it is delivered or refused, for as long as there is room.

    Spans that have failed wait apart from new ones, so that they hold no others up.
    """

    def __init__(self, limits: QueueLimits, now_s: float) -> None:
        self._limits = limits
        self._new = _Subqueue(limits.batch_spans)
        self._failed = _Subqueue(limits.batch_spans)
        self._bytes = 0
        self._new_bytes = 0
        self._last_attempt_s = now_s
        self._retry_after_ends_s = -math.inf
        self._delay_s = limits.delay_s
        self.accepted = 0
        self.queued = 0
        self.queued_runs = 0
        self.delivered = 0
        self.dropped = 0

    def add(self, entry: QueuedSpan) -> bool:
        """Take the entry, or count it as dropped and return False if there is no room."""
        limits = self._limits
        if self.queued >= limits.queue_spans or self._bytes + entry.size_bytes > limits.queue_bytes:
            self.dropped += 1
            return False
        # No function is called before the `append`, so a signal handler cannot run in between.
        entry.number = self.accepted
        self.accepted += 1
        self.queued += 1
        self.queued_runs += entry.ends_run
        self._bytes += entry.size_bytes
        self._new_bytes += entry.size_bytes
        self._new.entries.append(entry)
        return True

    def shorten_delay(self, entry: QueuedSpan) -> bool:
        """Send sooner if this new entry ends a run or fills a batch. Return whether it did."""
        limits = self._limits
        if len(self._new.entries) >= limits.batch_spans or self._new_bytes >= limits.batch_bytes:
            delay_s = 0.0
        else:
            delay_s = limits.run_delay_s if entry.ends_run else limits.delay_s
        if delay_s >= self._delay_s:
            return False
        self._delay_s = delay_s
        return True

    def make_all_due(self) -> None:
        """Make everything due at once, unless the server has asked for a pause."""
        if self._new.entries:
            self._delay_s = 0.0
        for subqueue in (self._new, self._failed):
            subqueue.due_s, subqueue.pause_s = -math.inf, 0.0

    def wait_s(self, now_s: float) -> float:
        """Return the time until a batch is due, or until it is worth asking again."""
        subqueue = self._next_subqueue()
        return max(self._due_s(subqueue) - now_s, 0.0) if subqueue else self._limits.delay_s

    def take(self, now_s: float) -> ExportBatch | None:
        """Return the batch that is due, if there is one. It stays counted until `settle`."""
        subqueue = self._next_subqueue()
        if subqueue is None or self._due_s(subqueue) > now_s:
            return None
        entries: list[QueuedSpan] = []
        size = 0
        while (
            subqueue.entries
            and len(entries) < subqueue.batch_spans
            and size < self._limits.batch_bytes
        ):
            entries.append(subqueue.entries.popleft())
            size += entries[-1].size_bytes
        if subqueue is self._new:
            self._new_bytes -= size
            self._last_attempt_s = now_s
            self._delay_s = 0.0 if subqueue.entries else self._limits.delay_s
        return ExportBatch(entries, subqueue)

    def settle(
        self,
        batch: ExportBatch,
        *,
        delivered: int,
        retry: Sequence[QueuedSpan],
        retry_after_s: float,
        now_s: float,
    ) -> list[QueuedSpan]:
        """Record the result of an attempt, and return the entries that have left the backlog."""
        subqueue = batch.subqueue
        if retry:
            subqueue.batch_spans = max(len(batch.entries) // 2, 1)
            subqueue.pause_s = min(max(2 * subqueue.pause_s, FIRST_PAUSE_S), MAX_PAUSE_S)
            self._retry_after_ends_s = now_s + min(retry_after_s, MAX_RETRY_AFTER_S)
        else:
            subqueue.batch_spans = min(2 * subqueue.batch_spans, self._limits.batch_spans)
            subqueue.pause_s = 0.0
        # The jitter keeps a fleet of agents from returning to the server all at once.
        subqueue.due_s = now_s + subqueue.pause_s * _jitter.uniform(0.8, 1.2)
        if retry and not self._failed.entries:
            self._failed.due_s = subqueue.due_s

        self.delivered += delivered
        for entry in retry:
            is_alone = len(batch.entries) == 1 and subqueue is self._failed
            if is_alone and not retry_after_s and self.delivered > entry.delivered_at_failure:
                entry.solo_failures += 1
            entry.delivered_at_failure = self.delivered
        kept = [entry for entry in retry if entry.solo_failures < MAX_SOLO_FAILURES]
        self._failed.entries.extend(kept)
        retained = set(kept)
        removed = [entry for entry in batch.entries if entry not in retained]
        self._remove(removed)
        self.dropped += len(removed) - delivered
        return removed

    def clear(self) -> list[QueuedSpan]:
        """Drop and return all that is waiting."""
        removed = [*self._failed.entries, *self._new.entries]
        self._failed.entries.clear()
        self._new.entries.clear()
        self._new_bytes = 0
        self._remove(removed)
        self.dropped += len(removed)
        return removed

    def _remove(self, entries: Sequence[QueuedSpan]) -> None:
        self.queued -= len(entries)
        self.queued_runs -= sum(entry.ends_run for entry in entries)
        self._bytes -= sum(entry.size_bytes for entry in entries)

    def _next_subqueue(self) -> _Subqueue | None:
        waiting = [subqueue for subqueue in (self._failed, self._new) if subqueue.entries]
        return min(waiting, key=self._due_s, default=None)

    def _due_s(self, subqueue: _Subqueue) -> float:
        due_s = max(subqueue.due_s, self._retry_after_ends_s)
        return max(due_s, self._last_attempt_s + self._delay_s) if subqueue is self._new else due_s
