"""The metrics that the receivers count in memory. They start from zero with each process."""

import itertools
from concurrent.futures import Future
from time import perf_counter
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from shadowloop.server.access.tokens import Purpose, RefusalReason
from shadowloop.server.ingest.otlp import SpanBatch

_ROUTES = (
    *itertools.product(("http", "grpc"), ("span", "log")),
    ("http", "decision"),
    ("http", "feedback"),
)
_RESULTS = {200: "accepted", 400: "invalid", 413: "too_large", 429: "too_fast", 503: "unavailable"}
_COMMIT_BUCKETS_S = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Meters:
    """The counters of requests, spans and refusals, and the histogram of commit times."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._requests = self._counter(
            "ingest_requests",
            "Requests to store spans, logs, decisions or feedback.",
            "transport kind result",
        )
        spans = self._counter("spans", "Spans in the requests that were accepted.", "result")
        self._accepted_spans = spans.labels("accepted")
        self._refused_spans = spans.labels("refused")
        self._refusals = self._counter(
            "access_refusals", "Requests turned away before they were read.", "purpose reason"
        )
        self._commits = Histogram(
            "shadowloop_commit_duration_seconds",
            "From a request's being parsed to its being on disk.",
            buckets=_COMMIT_BUCKETS_S,
            registry=self.registry,
        )
        self.config_applied = Gauge(
            "shadowloop_config_last_reload_successful",
            "0 while an edit of the configuration is refused, and otherwise 1.",
            registry=self.registry,
        )
        # A series that first appeared at 1 would hide that increase from rate().
        for route, result in itertools.product(_ROUTES, _RESULTS.values()):
            self._requests.labels(*route, result)
        for labels in itertools.product(get_args(Purpose), get_args(RefusalReason)):
            self._refusals.labels(*labels)

    def _counter(self, name: str, description: str, labels: str) -> Counter:
        return Counter(f"shadowloop_{name}", description, labels.split(), registry=self.registry)

    def count_request(self, transport: str, kind: str, status: int) -> None:
        """Count a request by its HTTP status, or the equivalent for gRPC."""
        self._requests.labels(transport, kind, _RESULTS.get(status, "invalid")).inc()

    def count_spans(self, stored: SpanBatch) -> None:
        if stored.kind == "span":
            self._accepted_spans.inc(stored.accepted)
            self._refused_spans.inc(stored.rejected.total())

    def count_refusal(self, purpose: Purpose, reason: RefusalReason) -> None:
        self._refusals.labels(purpose, reason).inc()

    def timed(self, commit: Future[None]) -> Future[None]:
        """Return `commit`, and record how long it takes to complete."""
        began = perf_counter()
        commit.add_done_callback(lambda _: self._commits.observe(perf_counter() - began))
        return commit
