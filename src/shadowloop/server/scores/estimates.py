"""Estimates with 95% intervals, by a Bayesian bootstrap over cases, and pass^k.

The trials of one case are correlated, so the case is the unit that is resampled. Each draw gives
every case a random weight. One pseudo-case is added: the worst possible for the lower bound, and
the best possible for the upper. With one pass or failure for each case, this is the exact
Clopper-Pearson interval, so it does not collapse at 0% or 100%, or with few cases.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import comb
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shadowloop.server.scores.scoreboard import Estimate, ScorePoint

_Floats = NDArray[np.float64]
_Fraction = tuple[float, float]
_TAIL = 0.025
_MAX_DRAWS, _MIN_DRAWS = 4000, 400
_MAX_WEIGHTS = 1_000_000
_PERCENTILE_GRID = 200
"""How many values the bounds of a percentile can take."""


@dataclass(frozen=True)
class Ratio:
    """A score's data: the sum of the cases' numerators over the sum of their denominators."""

    by_case: Mapping[str, _Fraction] = field(default_factory=dict)
    reason: str = "no trials"
    """Why there is no estimate, for when the denominator is zero."""
    lowest: _Fraction = (0.0, 1.0)
    """The pseudo-case for the lower bound."""
    highest: _Fraction = (1.0, 1.0)
    """The pseudo-case for the upper bound."""
    ceiling: float = 1.0
    """The maximum value of the ratio."""

    @property
    def has_data(self) -> bool:
        return any(denominator for _, denominator in self.by_case.values())

    def within(self, cases: Iterable[str]) -> "Ratio":
        return replace(self, by_case={case: self.by_case[case] for case in cases})


Terms = Sequence[tuple[float, Ratio]]
"""A weighted sum of ratios, as pairs of a factor and a ratio."""


def case_means(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Return the mean of each case's values."""
    grouped = defaultdict(list)
    for case, value in values:
        grouped[case].append(value)
    return {case: fmean(case_values) for case, case_values in grouped.items()}


def share(values: Iterable[tuple[str, float]], reason: str = "no trials") -> Ratio:
    """Return the mean of values between 0 and 1, in which every case has the same weight."""
    return Ratio({case: (mean, 1.0) for case, mean in case_means(values).items()}, reason)


def amount(by_case: Mapping[str, _Fraction], reason: str) -> Ratio:
    """Return the ratio of an amount such as a cost.

    An amount has no maximum, so the upper pseudo-case is twice the highest value seen.
    """
    if not by_case:
        return Ratio(reason=reason)
    mean_denominator = fmean(denominator for _, denominator in by_case.values())
    max_value = max(
        (numerator / denominator for numerator, denominator in by_case.values() if denominator),
        default=0.0,
    )
    return Ratio(
        by_case,
        reason,
        (0.0, mean_denominator),
        (2 * max_value * mean_denominator, mean_denominator),
        np.inf,
    )


def estimate(ratio: Ratio) -> Estimate:
    """Return a ratio's value and interval, or its reason if it has no data."""
    return estimate_sum([(1.0, ratio)]) if ratio.has_data else Estimate(reason=ratio.reason)


def estimate_sum(terms: Terms) -> Estimate:
    """Estimate a weighted sum of ratios that all have data.

    A case gets the same random weight in all of them.
    """
    cases = {case for _, ratio in terms for case in ratio.by_case}
    table = [[ratio.by_case.get(case, (0.0, 0.0)) for _, ratio in terms] for case in cases]
    # Cases that are alike are drawn as one, so their names and order do not matter.
    distinct, counts = np.unique(np.array(table, dtype=float), axis=0, return_counts=True)
    return _bootstrap(distinct, counts, terms)


def estimate_counted(cases: Mapping[float, int]) -> Estimate:
    """Estimate a share from how many cases have each value, which scales to millions of cases."""
    values = sorted(cases)
    distinct = np.array([[(value, 1.0)] for value in values])
    return _bootstrap(distinct, np.array([cases[value] for value in values]), [(1.0, Ratio())])


def _bootstrap(distinct: _Floats, counts: NDArray[np.int64], terms: Terms) -> Estimate:
    """Return the estimate. Each distinct case has a numerator and a denominator for each term."""
    factors = np.array([factor for factor, _ in terms])
    ceilings = np.array([ratio.ceiling for _, ratio in terms])

    def total(sums: _Floats) -> _Floats:
        totals: _Floats = np.minimum(sums[..., 0] / sums[..., 1], ceilings) @ factors
        return totals

    weights, pseudo_weights = _draw_weights(counts)
    drawn = np.tensordot(weights, distinct, 1)
    lowering = [ratio.lowest if factor > 0 else ratio.highest for factor, ratio in terms]
    raising = [ratio.highest if factor > 0 else ratio.lowest for factor, ratio in terms]
    low = np.quantile(total(drawn + np.multiply.outer(pseudo_weights, lowering)), _TAIL)
    high = np.quantile(total(drawn + np.multiply.outer(pseudo_weights, raising)), 1 - _TAIL)
    return _rounded_estimate(
        float(total(np.tensordot(counts, distinct, 1))), low, high, int(counts.sum())
    )


def estimate_difference(first: Terms, second: Terms) -> Estimate:
    """Estimate `first` minus `second`, paired term by term on the cases that both have."""
    paired = []
    for (factor, first_ratio), (_, second_ratio) in zip(first, second, strict=True):
        shared = first_ratio.by_case.keys() & second_ratio.by_case.keys()
        first_ratio, second_ratio = first_ratio.within(shared), second_ratio.within(shared)
        if first_ratio.has_data and second_ratio.has_data:
            paired += [(factor, first_ratio), (-factor, second_ratio)]
    total_factor = sum(factor for factor, _ in paired[::2])
    if not paired:
        return Estimate(reason="no case has data for both")
    return estimate_sum([(factor / total_factor, ratio) for factor, ratio in paired])


def estimate_percentile(by_case: Mapping[str, Sequence[float]], rank: float) -> Estimate:
    """Estimate a percentile of all the values.

    The pseudo-cases are at the minimum and the maximum of the values seen.
    """
    groups = sorted(sorted(values) for values in by_case.values())
    all_values = np.concatenate(groups)
    grid = np.quantile(all_values, np.linspace(0, 1, _PERCENTILE_GRID + 1), method="inverted_cdf")
    reached = np.array([np.searchsorted(values, grid, side="right") for values in groups])
    weights, pseudo_weights = _draw_weights(np.ones(len(groups), dtype=np.int64))
    drawn, extra = weights @ reached, pseudo_weights[:, None] * len(all_values) / len(groups)
    needed = rank * (drawn[:, -1:] + extra)
    lows, highs = (
        grid[np.minimum((counts < needed).sum(1), _PERCENTILE_GRID)]
        for counts in (drawn + extra, drawn)
    )
    value = float(np.quantile(all_values, rank, method="inverted_cdf"))
    return _rounded_estimate(
        value, np.quantile(lows, _TAIL), np.quantile(highs, 1 - _TAIL), len(groups)
    )


def _draw_weights(counts: NDArray[np.int64]) -> tuple[_Floats, _Floats]:
    """Return random weights for groups of `counts` cases, and for the pseudo-case, by draw."""
    draws = min(max(_MAX_WEIGHTS // len(counts), _MIN_DRAWS), _MAX_DRAWS)
    generator = np.random.default_rng(0)
    return generator.standard_gamma(counts, (draws, len(counts))), generator.standard_exponential(
        draws
    )


def _rounded_estimate(value: float, low: float, high: float, cases: int) -> Estimate:
    """Return a rounded estimate, so that float error neither passes 1 nor misses a threshold."""
    value, low, high = (round(float(number), 12) + 0.0 for number in (value, low, high))
    return Estimate(value, min(low, value), max(high, value), cases)


class CaseTrials(NamedTuple):
    """How many of one case's trials passed."""

    passed: int
    trials: int

    def chance(self, k: int) -> float:
        """Return the unbiased estimate of the chance that k trials all pass.

        It is the share of the sets of k trials that have no failure, so it needs at least k trials.
        """
        return comb(self.passed, k) / comb(self.trials, k)


def count_by_case(results: Iterable[tuple[str, bool]]) -> dict[str, CaseTrials]:
    """Return the passes and trials of each case."""
    counts = Counter(results)
    return {
        case: CaseTrials(counts[case, True], counts[case, True] + counts[case, False])
        for case, _ in counts
    }


def pass_k(cases: Mapping[str, CaseTrials], k: int) -> Ratio:
    """Return pass^k, over the cases that have at least k trials."""
    chances = ((case, counts.chance(k)) for case, counts in cases.items() if counts.trials >= k)
    return share(chances, f"no case has {k} finished clean trials")


def pass_k_curve(cases: Mapping[str, CaseTrials], max_k: int) -> tuple[ScorePoint, ...]:
    """Return pass^k for each k up to `max_k`."""
    return counted_curve(Counter(cases.values()), max_k)


def counted_curve(case_counts: Mapping[CaseTrials, int], max_k: int) -> tuple[ScorePoint, ...]:
    """Return pass^k for each k up to `max_k`, from how many cases have each result."""

    def point(k: int) -> ScorePoint:
        chances: Counter[float] = Counter()
        for counts, cases in case_counts.items():
            if counts.trials >= k:
                chances[counts.chance(k)] += cases
        return ScorePoint(x=k, label=f"pass^{k}", **vars(estimate_counted(chances)))

    last_k = min(max((counts.trials for counts in case_counts), default=0), max_k)
    return tuple(map(point, range(1, last_k + 1)))
