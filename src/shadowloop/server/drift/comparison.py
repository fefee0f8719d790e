"""Compare any two sets of conversations, with one chance of a false alarm for all metrics together.

An amount is tested as shares too: of the conversations beyond each of a few cuts, once the minimum
change is taken out of the recent ones. So ties do no harm, and an outlier counts as one.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shadowloop.server.config.analysis import DriftSettings
from shadowloop.server.drift import wording
from shadowloop.server.drift.samples import AMOUNTS, MetricSeries, Rows, Sample, Shift
from shadowloop.server.stats.intervals import Numbers, chance_of, evidence_of_rise

Unit = Literal["share", "count", "seconds", "usd"]

_AMOUNTS = tuple(AMOUNTS.values())
_UNITS: dict[str, Unit] = {"latency": "seconds", "cost": "usd"}
_CUTS = np.array([0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99])  # quantiles of both sides together
_FEWEST_MARKED = 3
_PARTS = 7  # of a baseline, in its order: about a day each

# A test is a row: its series (an amount's column, or a mark's place after those), 1 for a rise or
# -1 for a fall, an amount's cut, and the hits and size of each side.
_SERIES, _SIGN, _CUT, _COUNTS = 0, 1, 2, slice(3, 7)


@dataclass(frozen=True, eq=False)
class SampleComparison:
    sample: Sample
    baseline: Rows
    recent: Rows
    settings: DriftSettings
    tests: Numbers
    evidence: Numbers
    alpha: float  # of each test

    @property
    def has_drift(self) -> bool:
        return bool((chance_of(self.evidence) <= self.alpha).any())

    def evidence_for(self, series: MetricSeries, direction: str | None) -> float:
        return float(self.evidence[self._tests_of(series, direction)].max(initial=0))

    def is_against_most(self, series: MetricSeries, direction: str | None) -> bool:
        """Whether at least half of the change remains against the median part of the baseline."""
        own = self._tests_of(series, direction)
        test = self.tests[own[self.evidence[own].argmax()]]
        hits_before, size_before, hits_after, size_after = test[_COUNTS]
        parts = [self._share(test, rows) for rows in np.array_split(self.baseline, _PARTS)]
        halfway = (hits_before / size_before + hits_after / size_after) / 2
        return bool(np.median([share for share in parts if share is not None]) <= halfway)

    def _tests_of(self, series: MetricSeries, direction: str | None) -> Rows:
        place = (*_AMOUNTS, *self.sample.series).index(series)
        sign = 1 if direction == "rose" else -1
        return np.flatnonzero((self.tests[:, _SERIES] == place) & (self.tests[:, _SIGN] == sign))

    def _share(self, test: Numbers, rows: Rows) -> float | None:
        """Of these rows of the baseline, what the test counts."""
        place, sign = int(test[_SERIES]), test[_SIGN]
        if place < len(_AMOUNTS):
            amounts = _known(self.sample.amounts[rows, place]).astype(np.float32)
            hits, size = (sign * amounts > sign * test[_CUT]).sum(), len(amounts)
        else:
            hits, size = (each[place - len(_AMOUNTS)] for each in self.sample.count(rows))
            hits = hits if sign > 0 else size - hits
        return float(hits / size) if size else None

    def shifts(self) -> dict[MetricSeries, Shift]:
        """The strongest test of each series."""
        needed = _evidence_needed(self.alpha)
        order = np.argsort(-self.evidence, kind="stable")
        places, firsts = np.unique(self.tests[order, _SERIES].astype(np.intp), return_index=True)
        every = (*_AMOUNTS, *self.sample.series)
        return {
            every[place]: self._shift(every[place], test, needed)
            for place, test in zip(places, order[firsts], strict=True)
        }

    def _shift(self, series: MetricSeries, test: int, needed: float) -> Shift:
        _, sign, cut, hits_before, size_before, hits_after, size_after = self.tests[test].tolist()
        evidence = float(self.evidence[test])
        unit: Unit = "share"
        if series in _AMOUNTS:
            title, unit, before, after = self._amount(series, sign, cut, evidence >= needed / 4)
        else:
            title = wording.mark_title(series)
            before, after = hits_before / size_before, hits_after / size_after
            before, after = (before, after) if sign > 0 else (1 - before, 1 - after)
        return Shift(
            metric=series.metric,
            subject=series.subject,
            value=series.value if series.metric in ("labels", "errors") else None,
            title=title,
            unit=unit,
            before=before,
            after=after,
            baseline_conversations=int(size_before),
            recent_conversations=int(size_after),
            direction=None if not evidence else "rose" if sign > 0 else "fell",
            strength=evidence / needed,
            drifted=bool(chance_of(self.evidence[test]) <= self.alpha),
            sentence=wording.sentence(title, unit, before, after),
        )

    def _amount(
        self, series: MetricSeries, sign: float, cut: float, is_notable: bool
    ) -> tuple[str, Unit, float, float]:
        """The median, unless what moved is a tail that the median does not show."""
        column, unit = _AMOUNTS.index(series), _UNITS.get(series.metric, "count")
        sides = [_known(self.sample.amounts[rows, column]) for rows in (self.baseline, self.recent)]
        before, after = (float(np.quantile(side, 0.5, method="lower")) for side in sides)
        discounted = after / _ratio(series, self.settings) ** sign
        if not is_notable or sign * discounted > sign * before:
            return wording.median_title(series), unit, before, after
        if series.metric in ("steps", "context"):  # whole numbers: the same set, a rounder cut
            cut = math.floor(cut) if sign > 0 else math.ceil(cut)
        before, after = (float(np.mean(sign * side > sign * cut)) for side in sides)
        return wording.tail_title(series, unit, cut, sign > 0), "share", before, after


def compare(
    sample: Sample, baseline: Rows, recent: Rows, settings: DriftSettings, alpha: float
) -> SampleComparison:
    """Where nothing moved by the minimum effect, the chance of drift is at most `alpha`."""
    tests = np.concatenate(
        [
            *_amount_tests(sample.amounts[baseline], sample.amounts[recent], settings),
            *_mark_tests(sample, baseline, recent, settings),
        ]
    )
    hits_before, size_before, hits_after, size_after = tests[:, _COUNTS].T
    evidence = evidence_of_rise(
        hits_before, size_before, hits_after, size_after, settings.min_share_change
    )
    each_alpha = alpha / max(len(tests), 1)
    return SampleComparison(sample, baseline, recent, settings, tests, evidence, each_alpha)


def _amount_tests(baseline: Numbers, recent: Numbers, settings: DriftSettings) -> list[Numbers]:
    tests = []
    for column, series in enumerate(_AMOUNTS):
        before, after = np.sort(_known(baseline[:, column])), np.sort(_known(recent[:, column]))
        too_few = min(len(before), len(after)) < settings.min_conversations
        if too_few or series.matches(settings.ignore):
            continue
        ratio = _ratio(series, settings)
        # A fall is a rise of the negated amounts. Rounding must not make 6 / 1.2 more than 5.
        for sign, low, high in ((1, before, after / ratio), (-1, -before, -after * ratio)):
            low, high = low[::sign].astype(np.float32), high[::sign].astype(np.float32)
            pooled = np.sort(np.concatenate([low, high]))
            cuts = pooled[(_CUTS * len(pooled)).astype(np.intp)]
            # If nearly all are tied at the top, only a cut below the tie can part the sides.
            cuts[0] = pooled[max(pooled.searchsorted(cuts[0]) - 1, 0)]
            above_before = len(low) - low.searchsorted(cuts, "right")
            above_after = len(high) - high.searchsorted(cuts, "right")
            counts = (above_before, len(low), above_after, len(high))
            tests.append(_rows(len(cuts), column, sign, sign * cuts, *counts))
    return tests


def _mark_tests(
    sample: Sample, baseline: Rows, recent: Rows, settings: DriftSettings
) -> list[Numbers]:
    before, size_before = sample.count(baseline)
    after, size_after = sample.count(recent)
    smaller = np.minimum(size_before, size_after)
    # A mark too rare to reach the minimum effect on either side costs the others nothing.
    fewest = np.maximum(_FEWEST_MARKED, settings.min_share_change * smaller)
    is_common = (before + after >= fewest) | sample.is_divergence
    is_population = sample.populations == np.arange(len(sample.series))
    testable = (smaller >= settings.min_conversations) & is_common & ~is_population
    places = np.flatnonzero(testable)
    if settings.ignore:
        places = places[
            [not sample.series[each].matches(settings.ignore) for each in places.tolist()]
        ]
    before, size_before, after, size_after = (
        each[places] for each in (before, size_before, after, size_after)
    )
    size, series = len(places), places + len(_AMOUNTS)
    return [
        _rows(size, series, 1, 0, before, size_before, after, size_after),
        _rows(
            size, series, -1, 0, size_before - before, size_before, size_after - after, size_after
        ),
    ]


def _rows(size: int, *columns: float | NDArray[Any]) -> Numbers:
    rows = np.empty((size, len(columns)))
    for place, column in enumerate(columns):
        rows[:, place] = column
    return rows


def _known(amounts: Numbers) -> Numbers:
    return amounts[np.isfinite(amounts)]


def _ratio(series: MetricSeries, settings: DriftSettings) -> float:
    return 1 + (settings.min_latency_change if series.metric == "latency" else settings.min_change)


def _evidence_needed(alpha: float) -> float:
    """The inverse of `chance_of`."""
    needed = -math.log(alpha)
    for _ in range(20):
        needed = math.log((1 + needed) / alpha)
    return needed
