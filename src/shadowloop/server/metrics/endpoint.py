"""`GET /metrics`. A scrape starts a reading of the store, and never waits long for it."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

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
_IN_TIME = 0.6  # of its timeout, which leaves the rest for writing the answer


class Scraper(NamedTuple):
    identity: Hashable
    asked_s: float
    timeout_s: float


def scraper_of(request: Request) -> Scraper | None:
    """Prometheus and its like send this header. Anything else is shown the counts as they are."""
    try:
        timeout_s = float(request.headers["x-prometheus-scrape-timeout-seconds"])
    except (KeyError, ValueError):
        return None
    identity = request.client and request.client.host, request.headers.get("user-agent")
    return Scraper(identity, time.monotonic(), timeout_s) if timeout_s > 0 else None


class Scrapers:
    def __init__(self) -> None:
        self._known: dict[Hashable, Set[Series]] = {}
        self._lock = threading.Lock()

    def shown_to(self, scraper: Scraper, counts: Mapping[Series, float]) -> Mapping[Series, float]:
        """To a new scraper all is as it stands: from zero, the past would look like a burst."""
        may_have_left = time.monotonic() - scraper.asked_s > _IN_TIME * scraper.timeout_s
        with self._lock:
            known = self._known.pop(scraper.identity, counts.keys())
            self._known[scraper.identity] = known if may_have_left else counts.keys()
            if len(self._known) > _MAX_SCRAPERS:
                del self._known[next(iter(self._known))]
        return {series: count if series in known else 0 for series, count in counts.items()}


_TOTALS_SHARE, _GAUGES_SHARE = 0.05, 0.02  # of the time; the second is for each of the parts
_Gauges = Callable[[Warehouse, Totals], Iterator[Metric]]
_PARTS: dict[str, _Gauges] = {
    "gate": gauges.gate_gauges,
    "drift": gauges.drift_gauges,
    "pending": gauges.pending_gauges,
    "size": gauges.size_gauges,
}


class StoreFigures:
    """Among replicas, counters have the label `term`, which is new whenever the duty passes.

    Without it, a replica that got the duty back would seem to have counted the others' runs again.
    """

    def __init__(self, warehouse: Warehouse, held: Leadership, *, is_alone: bool) -> None:
        self._warehouse = warehouse
        self._term = {} if is_alone else {"term": str(time.time_ns() // 10**6)}
        self._scrapers = Scrapers()
        reader = TotalsReader(warehouse, held.check)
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


if TYPE_CHECKING:
    pass

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_PATIENCE_S = 4.0
_LAG_SHARE = 0.05  # of the time


@dataclass(frozen=True)
class _Collected:
    families: Sequence[Metric]

    def collect(self) -> Sequence[Metric]:
        return self.families


class Metrics:
    """Reads nothing from the store unless it is scraped."""

    def __init__(
        self, warehouse: Warehouse, meters: Meters, roles: frozenset[Role], *, is_alone: bool
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._meters = meters
        self._process = ProcessCollector("shadowloop", registry=None)
        self._parts = ExitStack()
        self._lag: BackgroundRefresh[float] | None = None
        self._figures: LeaderTask[StoreFigures] | None = None
        # Also `web`, so that the lag is seen when no assembler is left to tell of it.
        if roles & {"assemble", "web"}:
            self._lag = BackgroundRefresh(
                partial(assembly_lag_s, warehouse), lambda: None, _LAG_SHARE
            )
            self._parts.callback(self._lag.close)
        if "web" in roles:
            self._figures = LeaderTask(
                warehouse.store,
                "counting for /metrics",
                partial(hold_lock, warehouse.store, "metrics"),
                lambda held: StoreFigures(warehouse, held, is_alone=is_alone),
            )

    def __enter__(self) -> Self:
        if self._figures:
            self._parts.enter_context(self._figures)
        return self

    def __exit__(self, *_: object) -> None:
        self._parts.close()

    def scrape(self, request: Request) -> Response:
        scraper = scraper_of(request)
        patience_s = min(_PATIENCE_S, scraper.timeout_s / 4) if scraper else _PATIENCE_S
        figures = self._figures.current if self._figures else None
        readings: dict[str, BackgroundRefresh[Any]] = {"lag": self._lag} if self._lag else {}
        readings |= figures.readings if figures else {}
        for reading in readings.values():
            reading.renew()
        for reading in readings.values():
            reading.wait_if_quick(patience_s)
        families = [*(figures.shown_to(scraper) if figures else ()), *self._of_process(readings)]
        return Response(generate_latest(_Collected(families)), media_type=_TEXT_FORMAT)

    def _of_process(self, readings: Mapping[str, BackgroundRefresh[Any]]) -> Iterator[Metric]:
        yield from self._meters.registry.collect()
        yield from self._process.collect()
        if self._lag and (lag_s := self._lag.value) is not None:
            meaning = "How long the oldest commit that is not yet in the tables has waited."
            yield gauge("assembly_lag_seconds", meaning, "", {(): lag_s})
        ages: Values = {(part,): each.age_s for part, each in readings.items()}
        yield gauge("metrics_age_seconds", "The age of what is read from the store.", "part", ages)
        failures = CounterMetricFamily(
            "shadowloop_metrics_failures", "Readings of the store that failed.", labels=["part"]
        )
        for part, reading in readings.items():
            failures.add_metric([part], reading.failures)
        yield failures
