"""`GET /metrics`. A scrape sets the store's reading going, and never waits long for it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response

from shadowloop.alerts.state import read_alerts
from shadowloop.analytics.paced import Paced
from shadowloop.assembly.assembler import catch_up
from shadowloop.assembly.derived import Derived
from shadowloop.collector.metrics import gauges
from shadowloop.collector.metrics.families import as_families
from shadowloop.collector.metrics.gauges import gauge
from shadowloop.collector.metrics.meters import Meters
from shadowloop.collector.metrics.scrapers import Scraper, Scrapers, scraper_of
from shadowloop.collector.metrics.totals import Totals, TotalsReader
from shadowloop.records.errors import StoreError

log = logging.getLogger(__name__)

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_PATIENCE_S = 4.0
_TOTALS_SHARE, _GAUGES_SHARE = 0.05, 0.02  # of the time; the second is for each of the parts
_Gauges = Callable[[Derived, Totals], Iterator[Metric]]
_PARTS: dict[str, _Gauges] = {
    "gate": gauges.gate_gauges,
    "drift": gauges.drift_gauges,
    "pending": gauges.pending_gauges,
    "size": gauges.size_gauges,
}


@dataclass(frozen=True)
class _Collected:
    families: Sequence[Metric]

    def collect(self) -> Sequence[Metric]:
        return self.families


class Metrics:
    """Does no work on the store unless it is scraped."""

    def __init__(self, derived: Derived, meters: Meters, lag_s: Callable[[], float]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._derived = derived
        self._meters = meters
        self._lag_s = lag_s
        self._process = ProcessCollector("shadowloop", registry=None)
        self._scrapers = Scrapers()
        self._totals = Paced(TotalsReader(derived).read, partial(catch_up, derived), _TOTALS_SHARE)
        self._gauges = {
            part: Paced(partial(self._read_gauges, read), self._totals.wait, _GAUGES_SHARE)
            for part, read in _PARTS.items()
        }
        self._readings: dict[str, Paced[Any]] = {"totals": self._totals, **self._gauges}

    def __enter__(self) -> "Metrics":
        return self

    def __exit__(self, *_: object) -> None:
        for reading in self._readings.values():
            reading.close()

    def scrape(self, request: Request) -> Response:
        scraper = scraper_of(request)
        patience_s = min(_PATIENCE_S, scraper.timeout_s / 4) if scraper else _PATIENCE_S
        for reading in self._readings.values():
            reading.renew()
        for reading in self._readings.values():
            reading.wait_if_quick(patience_s)
        families = [*self._of_store(scraper), *self._of_alerts(), *self._of_collector()]
        return Response(generate_latest(_Collected(families)), media_type=_TEXT_FORMAT)

    def _read_gauges(self, read: _Gauges) -> list[Metric]:
        totals = self._totals.value
        return list(read(self._derived, totals)) if totals else []

    def _of_store(self, scraper: Scraper | None) -> Iterator[Metric]:
        if totals := self._totals.value:
            counts = self._scrapers.shown_to(scraper, totals.counts) if scraper else totals.counts
            yield from as_families({key: counts[key] for key in counts.keys() - totals.retired})
            yield from gauges.activity_gauges(totals.activity)
        for reading in self._gauges.values():
            yield from reading.value or ()

    def _of_alerts(self) -> Iterator[Metric]:
        try:
            alerts = read_alerts(self._derived.store)
        except (StoreError, OSError) as error:
            log.error("/metrics leaves out the alerts: %s", error)
            return
        totals = self._totals.value
        yield from gauges.alert_gauges(alerts, totals.agents if totals else ())

    def _of_collector(self) -> Iterator[Metric]:
        yield from self._meters.registry.collect()
        yield from self._process.collect()
        meaning = "How long the oldest commit that is not yet in the tables has waited."
        yield gauge("assembly_lag_seconds", meaning, "", {(): self._lag_s()})
        ages: gauges.Values = {(part,): each.age_s for part, each in self._readings.items()}
        yield gauge("metrics_age_seconds", "The age of what is read from the store.", "part", ages)
        failures = CounterMetricFamily(
            "shadowloop_metrics_failures", "Readings of the store that failed.", labels=["part"]
        )
        for part, reading in self._readings.items():
            failures.add_metric([part], reading.failures)
        yield failures
