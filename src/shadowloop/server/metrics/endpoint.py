"""`GET /metrics`. A scrape starts a reading of the store, and never waits long for it."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from prometheus_client import ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response

from shadowloop.server.alerts.alert import Alert
from shadowloop.server.alerts.state import read_alerts
from shadowloop.server.analytics.cache import BackgroundRefresh
from shadowloop.server.config.roles import Role
from shadowloop.server.metrics import gauges
from shadowloop.server.metrics.families import Series, Values, as_families, gauge
from shadowloop.server.metrics.gauges import assembly_lag_s
from shadowloop.server.metrics.meters import Meters
from shadowloop.server.metrics.totals import Totals, TotalsReader
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.tasks import Leadership, LeaderTask, hold_lock

_MAX_SCRAPERS = 16
_RESPONSE_DEADLINE_SHARE = 0.6
"""The share of a scraper's timeout within which it is sure to get the response."""

_TOTALS_SHARE, _GAUGES_SHARE = 0.05, 0.02  # Shares of time; the second is for each part.
_Gauges = Callable[[Warehouse, Totals], Iterator[Metric]]
_PARTS: dict[str, _Gauges] = {
    "gate": gauges.gate_gauges,
    "drift": gauges.drift_gauges,
    "pending": gauges.pending_gauges,
    "size": gauges.size_gauges,
}

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_MAX_WAIT_S = 4.0
_LAG_SHARE = 0.05
"""The share of time that may be spent on measuring the assembly lag."""


class Scraper(NamedTuple):
    """A client that scrapes regularly, such as Prometheus."""

    identity: Hashable
    started_s: float
    timeout_s: float


def scraper_of(request: Request) -> Scraper | None:
    """Return the scraper that sent a request, or None if it lacks Prometheus's timeout header."""
    try:
        timeout_s = float(request.headers["x-prometheus-scrape-timeout-seconds"])
    except (KeyError, ValueError):
        return None
    identity = request.client and request.client.host, request.headers.get("user-agent")
    return Scraper(identity, time.monotonic(), timeout_s) if timeout_s > 0 else None


class ScraperHistory:
    """Remembers which series each scraper has seen, so that a new series is first shown as 0.

    Without that, `rate()` would miss the first increase of every series.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, Set[Series]] = {}
        self._lock = threading.Lock()

    def shown_to(self, scraper: Scraper, counts: Mapping[Series, float]) -> Mapping[Series, float]:
        """Return the counts to show.

        A new scraper sees them as they are, or the past would look like a burst.
        """
        may_have_timed_out = (
            time.monotonic() - scraper.started_s > _RESPONSE_DEADLINE_SHARE * scraper.timeout_s
        )
        with self._lock:
            known = self._known.pop(scraper.identity, counts.keys())
            self._known[scraper.identity] = known if may_have_timed_out else counts.keys()
            if len(self._known) > _MAX_SCRAPERS:
                del self._known[next(iter(self._known))]
        return {series: count if series in known else 0 for series, count in counts.items()}


class StoreMetrics:
    """The metrics that are read from the store, by the process that is the leader.

    Among replicas, counters have the label `term`, which changes with the leader. Without it, a
    replica that became the leader again would seem to count the others' runs a second time.
    """

    def __init__(self, warehouse: Warehouse, leadership: Leadership, *, is_alone: bool) -> None:
        self._warehouse = warehouse
        self._term = {} if is_alone else {"term": str(time.time_ns() // 10**6)}
        self._scrapers = ScraperHistory()
        reader = TotalsReader(warehouse, leadership.check)
        self._totals = BackgroundRefresh(
            reader.read, partial(catch_up, warehouse), _TOTALS_SHARE, outlasts_failure=True
        )
        self._alerts: BackgroundRefresh[list[Alert]] = BackgroundRefresh(
            partial(read_alerts, warehouse.store), lambda: None, _TOTALS_SHARE
        )
        self._gauges = {
            part: BackgroundRefresh(
                partial(self._read_gauges, read), self._totals.wait, _GAUGES_SHARE
            )
            for part, read in _PARTS.items()
        }
        self.readings: dict[str, BackgroundRefresh[Any]] = {
            "totals": self._totals,
            "alerts": self._alerts,
            **self._gauges,
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for reading in self.readings.values():
            reading.close()

    def shown_to(self, scraper: Scraper | None) -> Iterator[Metric]:
        if totals := self._totals.value:
            counts = self._scrapers.shown_to(scraper, totals.counts) if scraper else totals.counts
            for family in as_families({key: counts[key] for key in counts.keys() - totals.retired}):
                for sample in family.samples:
                    sample.labels.update(self._term)
                yield family
            yield from gauges.activity_gauges(totals.activity)
        for reading in self._gauges.values():
            yield from reading.value or ()
        if (alerts := self._alerts.value) is not None:
            yield from gauges.alert_gauges(alerts, totals.agents if totals else ())

    def _read_gauges(self, read: _Gauges) -> list[Metric]:
        totals = self._totals.value
        return list(read(self._warehouse, totals)) if totals else []


class Metrics:
    """The `/metrics` endpoint. It reads nothing from the store unless it is scraped."""

    def __init__(
        self, warehouse: Warehouse, meters: Meters, roles: frozenset[Role], *, is_alone: bool
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._meters = meters
        self._process = ProcessCollector("shadowloop", registry=None)
        self._parts = ExitStack()
        self._lag: BackgroundRefresh[float] | None = None
        self._store_metrics: LeaderTask[StoreMetrics] | None = None
        # Also `web`, so that the lag is seen when no assembler is left to tell of it.
        if roles & {"assemble", "web"}:
            self._lag = BackgroundRefresh(
                partial(assembly_lag_s, warehouse), lambda: None, _LAG_SHARE
            )
            self._parts.callback(self._lag.close)
        if "web" in roles:
            self._store_metrics = LeaderTask(
                warehouse.store,
                "counting for /metrics",
                partial(hold_lock, warehouse.store, "metrics"),
                lambda leadership: StoreMetrics(warehouse, leadership, is_alone=is_alone),
            )

    def __enter__(self) -> Self:
        if self._store_metrics:
            self._parts.enter_context(self._store_metrics)
        return self

    def __exit__(self, *_: object) -> None:
        self._parts.close()

    def scrape(self, request: Request) -> Response:
        """Start new readings, wait briefly for the quick ones, and return the latest values."""
        scraper = scraper_of(request)
        wait_s = min(_MAX_WAIT_S, scraper.timeout_s / 4) if scraper else _MAX_WAIT_S
        store_metrics = self._store_metrics.current if self._store_metrics else None
        readings: dict[str, BackgroundRefresh[Any]] = {"lag": self._lag} if self._lag else {}
        readings |= store_metrics.readings if store_metrics else {}
        for reading in readings.values():
            reading.renew()
        for reading in readings.values():
            reading.wait_if_quick(wait_s)
        families = [
            *(store_metrics.shown_to(scraper) if store_metrics else ()),
            *self._process_metrics(readings),
        ]
        return Response(generate_latest(_Collected(families)), media_type=_TEXT_FORMAT)

    def _process_metrics(self, readings: Mapping[str, BackgroundRefresh[Any]]) -> Iterator[Metric]:
        yield from self._meters.registry.collect()
        yield from self._process.collect()
        if self._lag and (lag_s := self._lag.value) is not None:
            description = "How long the oldest commit that is not yet in the tables has waited."
            yield gauge("assembly_lag_seconds", description, "", {(): lag_s})
        ages: Values = {(part,): reading.age_s for part, reading in readings.items()}
        yield gauge("metrics_age_seconds", "The age of what is read from the store.", "part", ages)
        failures = CounterMetricFamily(
            "shadowloop_metrics_failures", "Readings of the store that failed.", labels=["part"]
        )
        for part, reading in readings.items():
            failures.add_metric([part], reading.failures)
        yield failures


@dataclass(frozen=True)
class _Collected:
    families: Sequence[Metric]

    def collect(self) -> Sequence[Metric]:
        return self.families
