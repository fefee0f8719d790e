"""`GET /metrics`. A scrape sets the store's reading going, and never waits long for it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from prometheus_client import ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response

from shadowloop.analytics.paced import Paced
from shadowloop.assembly.derived import Derived
from shadowloop.collector.metrics.families import Values, gauge
from shadowloop.collector.metrics.lag import assembly_lag_s
from shadowloop.collector.metrics.meters import Meters
from shadowloop.collector.metrics.scrapers import scraper_of
from shadowloop.collector.roles import Role
from shadowloop.store.duty import Duty, holding

if TYPE_CHECKING:
    from shadowloop.collector.metrics.store_figures import StoreFigures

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
        self, derived: Derived, meters: Meters, roles: frozenset[Role], *, is_alone: bool
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._meters = meters
        self._process = ProcessCollector("shadowloop", registry=None)
        self._parts = ExitStack()
        self._lag: Paced[float] | None = None
        self._figures: Duty[StoreFigures] | None = None
        # Also `web`, so that the lag is seen when no assembler is left to tell of it.
        if roles & {"assemble", "web"}:
            self._lag = Paced(partial(assembly_lag_s, derived), lambda: None, _LAG_SHARE)
            self._parts.callback(self._lag.close)
        if "web" in roles:
            from shadowloop.collector.metrics import store_figures

            self._figures = Duty(
                derived.store,
                "counting for /metrics",
                partial(holding, derived.store, "metrics"),
                lambda held: store_figures.StoreFigures(derived, held, is_alone=is_alone),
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
        readings: dict[str, Paced[Any]] = {"lag": self._lag} if self._lag else {}
        readings |= figures.readings if figures else {}
        for reading in readings.values():
            reading.renew()
        for reading in readings.values():
            reading.wait_if_quick(patience_s)
        families = [*(figures.shown_to(scraper) if figures else ()), *self._of_process(readings)]
        return Response(generate_latest(_Collected(families)), media_type=_TEXT_FORMAT)

    def _of_process(self, readings: Mapping[str, Paced[Any]]) -> Iterator[Metric]:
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
