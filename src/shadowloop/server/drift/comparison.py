"""The comparison of two sets of conversations, with one false-alarm rate for all metrics.

Every metric is tested as a share. An amount becomes several shares: those of the conversations
beyond each of a few cut points, after the minimum change is taken out of the recent amounts. Ties
therefore do no harm, and an outlier counts as one conversation.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shadowloop.server.config.analysis import DriftSettings
from shadowloop.server.drift import wording
from shadowloop.server.drift.samples import (
    AMOUNTS,
    COMPLAINT,
    SUCCESS,
    MetricSeries,
    RowIndices,
    Sample,
    Shift,
)
from shadowloop.server.stats.labels import USUAL_COVERAGE
from shadowloop.server.stats.likelihood import Floats, log_likelihood_ratio, p_value_bound

Unit = Literal["share", "count", "seconds", "usd"]

_AMOUNTS = tuple(AMOUNTS.values())
_UNITS: dict[str, Unit] = {"latency": "seconds", "cost": "usd"}
_CUT_QUANTILES = np.array([0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99])
"""Where amounts are cut, as quantiles of both sides together."""
_MIN_OCCURRENCES = 3
_BAD_METRICS = ("errors", "replies")
_BASELINE_PARTS = 7
"""A baseline is split into this many consecutive parts, of about a day each."""

# Each test is a row of numbers: the index of its series (amounts first, then indicators), 1 for a
# rise or -1 for a fall, an amount's cut point, and the hits and size of each side.
_SERIES, _SIGN, _CUT, _COUNTS = 0, 1, 2, slice(3, 7)


@dataclass(frozen=True, eq=False)
class SampleComparison:
    """The tests of every metric between a baseline and the recent conversations."""

    sample: Sample
    baseline: RowIndices
    recent: RowIndices
    settings: DriftSettings
    tests: Floats
    evidence: Floats
    """The log-likelihood ratio of each row of `tests`."""
    alpha: float
    """The chance of a false alarm that each single test is allowed."""

    @property
    def has_drift(self) -> bool:
        return bool((p_value_bound(self.evidence) <= self.alpha).any())

    def evidence_for(self, series: MetricSeries, direction: str | None) -> float:
        """Return the strongest evidence that this series moved in this direction."""
        return float(self.evidence[self._tests_of(series, direction)].max(initial=0))

    def differs_from_median_part(self, series: MetricSeries, direction: str | None) -> bool:
        """Return whether half of the change remains against the median part of the baseline."""
        test = self._strongest_test(series, direction)
        hits_before, size_before, hits_after, size_after = test[_COUNTS]
        parts = map(_finite, np.array_split(self._hits(test)[self.baseline], _BASELINE_PARTS))
        halfway = (hits_before / size_before + hits_after / size_after) / 2
        return bool(np.median([part.mean() for part in parts if len(part)]) <= halfway)

    def split_at_onset(self, series: MetricSeries, direction: str | None) -> "SampleComparison":
        """Return the comparison of the same rows, parted where this change most likely began."""
        rows, fewest = np.append(self.baseline, self.recent), self.settings.min_conversations
        values = self._hits(self._strongest_test(series, direction))[rows]
        hits, sizes = np.nancumsum(values), np.cumsum(~np.isnan(values))
        ends = np.flatnonzero((sizes >= fewest) & (sizes[-1] - sizes >= fewest))
        hits_before, size_before = hits[ends], sizes[ends].astype(np.float64)
        evidence = log_likelihood_ratio(
            hits_before, size_before, hits[-1] - hits_before, sizes[-1] - size_before, 0
        )
        onset = ends[evidence.argmax()] + 1
        alpha = self.alpha * len(self.tests)
        return compare(self.sample, rows[:onset], rows[onset:], self.settings, alpha)

    def _strongest_test(self, series: MetricSeries, direction: str | None) -> Floats:
        rows = self._tests_of(series, direction)
        test: Floats = self.tests[rows[self.evidence[rows].argmax()]]
        return test

    def _tests_of(self, series: MetricSeries, direction: str | None) -> RowIndices:
        index = (*_AMOUNTS, *self.sample.series).index(series)
        sign = 1 if direction == "rose" else -1
        return np.flatnonzero((self.tests[:, _SERIES] == index) & (self.tests[:, _SIGN] == sign))

    def _hits(self, test: Floats) -> Floats:
        """Return 1 for each row that the test counts, 0 for the others, and NaN where unknown."""
        index, sign = int(test[_SERIES]), test[_SIGN]
        if index >= len(_AMOUNTS):
            has = self.sample.has(index - len(_AMOUNTS))
            return has if sign > 0 else 1 - has
        amounts = self.sample.amounts[:, index].astype(np.float32)
        return np.where(np.isfinite(amounts), sign * amounts > sign * test[_CUT], np.nan)

    def shifts(self) -> dict[MetricSeries, Shift]:
        """Return the shift of each series, from its strongest test."""
        needed = _evidence_needed(self.alpha)
        order = np.argsort(-self.evidence, kind="stable")
        indices, firsts = np.unique(self.tests[order, _SERIES].astype(np.intp), return_index=True)
        all_series = (*_AMOUNTS, *self.sample.series)
        return {
            all_series[index]: self._shift(all_series[index], test, needed)
            for index, test in zip(indices, order[firsts], strict=True)
        }

    def _shift(self, series: MetricSeries, test: int, needed: float) -> Shift:
        _, sign, cut, hits_before, size_before, hits_after, size_after = self.tests[test].tolist()
        evidence = float(self.evidence[test])
        unit: Unit = "share"
        if series in _AMOUNTS:
            title, unit, before, after = self._amount(series, sign, cut, evidence >= needed / 4)
        else:
            title = wording.indicator_title(series)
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
            drifted=bool(p_value_bound(self.evidence[test]) <= self.alpha),
            sentence=wording.sentence(title, unit, before, after),
            is_harm=bool(evidence) and self._is_harm(series, sign > 0),
        )

    def _is_harm(self, series: MetricSeries, rose: bool) -> bool:
        if series.metric == "tools":
            return series.subject in self.sample.acting_tools
        is_bad = series == COMPLAINT or series.metric in _BAD_METRICS
        return not rose if series == SUCCESS else rose and is_bad

    def _amount(
        self, series: MetricSeries, sign: float, cut: float, is_notable: bool
    ) -> tuple[str, Unit, float, float]:
        """Return an amount's title, unit, and figures before and after.

        They are of the median, unless what moved is a tail that the median does not show.
        """
        column, unit = _AMOUNTS.index(series), _UNITS.get(series.metric, "count")
        sides = [
            _finite(self.sample.amounts[rows, column]) for rows in (self.baseline, self.recent)
        ]
        before, after = (float(np.quantile(side, 0.5, method="lower")) for side in sides)
        discounted = after / _min_ratio(series, self.settings) ** sign
        if not is_notable or sign * discounted > sign * before:
            return wording.median_title(series), unit, before, after
        if series.metric in ("steps", "context"):
            # These are whole numbers, so a rounder cut selects the same conversations.
            cut = math.floor(cut) if sign > 0 else math.ceil(cut)
        before, after = (float(np.mean(sign * side > sign * cut)) for side in sides)
        return wording.tail_title(series, unit, cut, sign > 0), "share", before, after


def compare(
    sample: Sample, baseline: RowIndices, recent: RowIndices, settings: DriftSettings, alpha: float
) -> SampleComparison:
    """Test every metric between two sets of rows.

    If nothing moved by the minimum effect, the chance of finding drift is at most `alpha`.
    """
    tests = np.concatenate(
        [
            *_amount_tests(sample.amounts[baseline], sample.amounts[recent], settings),
            *_indicator_tests(sample, baseline, recent, settings),
        ]
    )
    hits_before, size_before, hits_after, size_after = tests[:, _COUNTS].T
    evidence = log_likelihood_ratio(
        hits_before, size_before, hits_after, size_after, settings.min_share_change
    )
    if SUCCESS in sample.series:
        # Complaints may come sooner than praise, or later. While labels are missing, the change
        # must also show among all conversations.
        sizes = np.ones((len(tests), 2)) * (len(baseline), len(recent))
        rows = tests[:, _SERIES] == len(_AMOUNTS) + sample.series.index(SUCCESS)
        rows &= size_after < USUAL_COVERAGE * size_before * len(recent) / max(len(baseline), 1)
        counts = (hits_before[rows], sizes[rows, 0], hits_after[rows], sizes[rows, 1])
        evidence[rows] = np.minimum(evidence[rows], log_likelihood_ratio(*counts, 0))
    if COMPLAINT in sample.series:
        # Fewer complaints may only mean that they are yet to come.
        rows = tests[:, _SERIES] == len(_AMOUNTS) + sample.series.index(COMPLAINT)
        evidence[rows & (tests[:, _SIGN] < 0)] = 0
    test_alpha = alpha / max(len(tests), 1)
    return SampleComparison(sample, baseline, recent, settings, tests, evidence, test_alpha)


def _amount_tests(baseline: Floats, recent: Floats, settings: DriftSettings) -> list[Floats]:
    tests = []
    for column, series in enumerate(_AMOUNTS):
        before, after = np.sort(_finite(baseline[:, column])), np.sort(_finite(recent[:, column]))
        too_few = min(len(before), len(after)) < settings.min_conversations
        if too_few or series.matches(settings.ignore):
            continue
        ratio = _min_ratio(series, settings)
        # A fall is a rise of the negated amounts. Rounding must not make 6 / 1.2 more than 5.
        for sign, low, high in ((1, before, after / ratio), (-1, -before, -after * ratio)):
            low, high = low[::sign].astype(np.float32), high[::sign].astype(np.float32)
            pooled = np.sort(np.concatenate([low, high]))
            cuts = pooled[(_CUT_QUANTILES * len(pooled)).astype(np.intp)]
            # If nearly all are tied at the top, only a cut below the tie can part the sides.
            cuts[0] = pooled[max(pooled.searchsorted(cuts[0]) - 1, 0)]
            above_before = len(low) - low.searchsorted(cuts, "right")
            above_after = len(high) - high.searchsorted(cuts, "right")
            counts = (above_before, len(low), above_after, len(high))
            tests.append(_test_rows(len(cuts), column, sign, sign * cuts, *counts))
    return tests


def _indicator_tests(
    sample: Sample, baseline: RowIndices, recent: RowIndices, settings: DriftSettings
) -> list[Floats]:
    before, size_before = sample.count(baseline)
    after, size_after = sample.count(recent)
    smaller = np.minimum(size_before, size_after)
    # An indicator that is too rare to reach the minimum effect takes no share of alpha.
    min_occurrences = np.maximum(_MIN_OCCURRENCES, settings.min_share_change * smaller)
    is_common = (before + after >= min_occurrences) | sample.is_divergence
    is_population = sample.populations == np.arange(len(sample.series))
    testable = (smaller >= settings.min_conversations) & is_common & ~is_population
    indices = np.flatnonzero(testable & sample.is_watched)
    if settings.ignore:
        indices = indices[
            [not sample.series[index].matches(settings.ignore) for index in indices.tolist()]
        ]
    before, size_before, after, size_after = (
        counts[indices] for counts in (before, size_before, after, size_after)
    )
    size, series = len(indices), indices + len(_AMOUNTS)
    return [
        _test_rows(size, series, 1, 0, before, size_before, after, size_after),
        _test_rows(
            size, series, -1, 0, size_before - before, size_before, size_after - after, size_after
        ),
    ]


def _test_rows(size: int, *columns: float | NDArray[Any]) -> Floats:
    rows = np.empty((size, len(columns)))
    for index, column in enumerate(columns):
        rows[:, index] = column
    return rows


def _finite(amounts: Floats) -> Floats:
    return amounts[np.isfinite(amounts)]


def _min_ratio(series: MetricSeries, settings: DriftSettings) -> float:
    return 1 + (settings.min_latency_change if series.metric == "latency" else settings.min_change)


def _evidence_needed(alpha: float) -> float:
    """Return the evidence that is significant at `alpha`: the inverse of `p_value_bound`."""
    needed = -math.log(alpha)
    for _ in range(20):
        needed = math.log((1 + needed) / alpha)
    return needed
