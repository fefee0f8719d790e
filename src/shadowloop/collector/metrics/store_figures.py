"""The figures that are read from the store. One process shows them, or sums would count double."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from prometheus_client.core import Metric

from shadowloop.alerts.alert import Alert
from shadowloop.alerts.state import read_alerts
from shadowloop.analytics.paced import Paced
from shadowloop.assembly.assembler import catch_up
from shadowloop.assembly.derived import Derived
from shadowloop.collector.metrics import gauges
from shadowloop.collector.metrics.families import as_families
from shadowloop.collector.metrics.scrapers import Scraper, Scrapers
from shadowloop.collector.metrics.totals import Totals, TotalsReader
from shadowloop.store.duty import Held

_TOTALS_SHARE, _GAUGES_SHARE = 0.05, 0.02  # of the time; the second is for each of the parts
_Gauges = Callable[[Derived, Totals], Iterator[Metric]]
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

    def __init__(self, derived: Derived, held: Held, *, is_alone: bool) -> None:
        self._derived = derived
        self._term = {} if is_alone else {"term": str(time.time_ns() // 10**6)}
        self._scrapers = Scrapers()
        reader = TotalsReader(derived, held.check)
        self._totals = Paced(
            reader.read, partial(catch_up, derived), _TOTALS_SHARE, outlasts_failure=True
        )
        self._alerts: Paced[list[Alert]] = Paced(
            partial(read_alerts, derived.store), lambda: None, _TOTALS_SHARE
        )
        self._gauges = {
            part: Paced(partial(self._read_gauges, read), self._totals.wait, _GAUGES_SHARE)
            for part, read in _PARTS.items()
        }
        self.readings: dict[str, Paced[Any]] = {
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
        return list(read(self._derived, totals)) if totals else []
