"""What one process lets in, over HTTP, gRPC and Kafka together: how much at once, how fast, and
how much of one trace."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from shadowloop.ingest.otlp import SpanBatch
from shadowloop.ingest.sizes import check_bytes
from shadowloop.records.capacity import MIB, MOST_BYTES_IN_FLIGHT, MOST_OF_A_TRACE
from shadowloop.records.store_settings import StoreSettings

_BYTES_PER_FACT = 1_000  # the Python objects around its text
_BURST_S = 10
_TRACES_REMEMBERED = 50_000


class Later(Exception):
    """The same request will be taken after `wait_s`. `status` is HTTP's."""

    def __init__(self, status: int, message: str, wait_s: int = 1) -> None:
        super().__init__(message)
        self.status = status
        self.wait_s = wait_s


class Share:
    """One request's part of the memory in flight."""

    def __init__(self, held: dict["Share", int]) -> None:
        self._held = held

    def grow_to(self, size: int) -> None:
        check_bytes(size)
        self._held[self] = size
        if sum(self._held.copy().values()) > MOST_BYTES_IN_FLIGHT:
            self._held.pop(self, None)
            limit = f"{MOST_BYTES_IN_FLIGHT // MIB} MiB"
            raise Later(503, f"the collector is busy: requests in flight are limited to {limit}")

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
        self._held: dict[Share, int] = {}
        self._lock = threading.Lock()
        self._recent: Counter[tuple[str, str]] = Counter()
        self._earlier: Counter[tuple[str, str]] = Counter()

    @contextmanager
    def share(self) -> Iterator[Share]:
        share = Share(self._held)
        try:
            yield share
        finally:
            self._held.pop(share, None)

    def wait_s(self) -> float:
        return max(0.0, self._paid_until - _BURST_S - self._clock())

    def check_rate(self) -> None:
        if wait_s := self.wait_s():
            raise Later(
                429,
                f"spans come faster than the limit of {self._rate:,} a second; "
                "[store] max_spans_per_second sets it",
                math.ceil(wait_s),
            )

    def trim(self, batch: SpanBatch) -> None:
        """Refuse the batch's part of each trace that it would take past the limit."""
        kind, most = batch.kind, MOST_OF_A_TRACE[batch.kind]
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
