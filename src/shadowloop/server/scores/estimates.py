"""Estimates with 95% intervals for trials that are alike within a case, pass^k among them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import comb
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shadowloop.server.scores.scoreboard import Estimate, ScorePoint

# Estimates with 95% intervals, for trials that are alike within a case.
#
# The cases get random weights (a Bayesian bootstrap), beside one imagined case that is as bad
# as can
# be for the lower bound, and as good for the upper. With one pass or failure a case, that is the
# exact Clopper-Pearson interval, so it does not collapse at 0% and 100% or with few cases.


_Floats = NDArray[np.float64]
_Fraction = tuple[float, float]
_TAIL = 0.025
_MAX_DRAWS, _FEWEST_DRAWS = 4000, 400
_MAX_WEIGHTS = 1_000_000
_GRID = 200  # of the values that a percentile's bounds can take


@dataclass(frozen=True)
class Ratio:
    """The sum of the cases' numerators over that of their denominators, and at most `ceiling`.

    `lowest` and `highest` are the imagined cases. `reason` is for when it has no denominator.
    """

    by_case: Mapping[str, _Fraction] = field(default_factory=dict)
    reason: str = "no trials"
    lowest: _Fraction = (0.0, 1.0)
    highest: _Fraction = (1.0, 1.0)
    ceiling: float = 1.0

    @property
    def has_data(self) -> bool:
        return any(below for _, below in self.by_case.values())

    def within(self, cases: Iterable[str]) -> "Ratio":
        return replace(self, by_case={case: self.by_case[case] for case in cases})


Terms = Sequence[tuple[float, Ratio]]


def case_means(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    grouped = defaultdict(list)
    for case, value in values:
        grouped[case].append(value)
    return {case: fmean(own) for case, own in grouped.items()}


def share(values: Iterable[tuple[str, float]], reason: str = "no trials") -> Ratio:
    """Each case counts the same, however many values it has."""
    return Ratio({case: (mean, 1.0) for case, mean in case_means(values).items()}, reason)


def amount(by_case: Mapping[str, _Fraction], reason: str) -> Ratio:
    """An amount has no highest, so the imagined case is taken for twice the highest seen."""
    if not by_case:
        return Ratio(reason=reason)
    usual = fmean(below for _, below in by_case.values())
    most = max((above / below for above, below in by_case.values() if below), default=0.0)
    return Ratio(by_case, reason, (0.0, usual), (2 * most * usual, usual), np.inf)


def estimate(ratio: Ratio) -> Estimate:
    return estimate_sum([(1.0, ratio)]) if ratio.has_data else Estimate(reason=ratio.reason)


def estimate_sum(terms: Terms) -> Estimate:
    """Of ratios with data, each times its factor. A case has one weight in them all."""
    cases = {case for _, ratio in terms for case in ratio.by_case}
    table = [[ratio.by_case.get(case, (0.0, 0.0)) for _, ratio in terms] for case in cases]
    # Cases that are alike are drawn as one, so their names and order do not matter.
    kinds, counts = np.unique(np.array(table, dtype=float), axis=0, return_counts=True)
    return _estimate_kinds(kinds, counts, terms)


def estimate_counted(cases: Mapping[float, int]) -> Estimate:
    """A share, from how many cases have each value. There may be millions."""
    values = sorted(cases)
    kinds = np.array([[(value, 1.0)] for value in values])
    return _estimate_kinds(kinds, np.array([cases[value] for value in values]), [(1.0, Ratio())])


def _estimate_kinds(kinds: _Floats, counts: NDArray[np.int64], terms: Terms) -> Estimate:
    """A kind of case has a numerator and a denominator for each term."""
    factors = np.array([factor for factor, _ in terms])
    ceilings = np.array([ratio.ceiling for _, ratio in terms])

    def total(sums: _Floats) -> _Floats:
        totals: _Floats = np.minimum(sums[..., 0] / sums[..., 1], ceilings) @ factors
        return totals

    weights, imagined = _weights(counts)
    drawn = np.tensordot(weights, kinds, 1)
    lowering = [ratio.lowest if factor > 0 else ratio.highest for factor, ratio in terms]
    raising = [ratio.highest if factor > 0 else ratio.lowest for factor, ratio in terms]
    low = np.quantile(total(drawn + np.multiply.outer(imagined, lowering)), _TAIL)
    high = np.quantile(total(drawn + np.multiply.outer(imagined, raising)), 1 - _TAIL)
    return _bounded(float(total(np.tensordot(counts, kinds, 1))), low, high, int(counts.sum()))


def estimate_difference(first: Terms, second: Terms) -> Estimate:
    """Term by term, on the cases that both have."""
    paired = []
    for (factor, ours), (_, theirs) in zip(first, second, strict=True):
        shared = ours.by_case.keys() & theirs.by_case.keys()
        ours, theirs = ours.within(shared), theirs.within(shared)
        if ours.has_data and theirs.has_data:
            paired += [(factor, ours), (-factor, theirs)]
    whole = sum(factor for factor, _ in paired[::2])
    if not paired:
        return Estimate(reason="no case has data for both")
    return estimate_sum([(factor / whole, ratio) for factor, ratio in paired])


def estimate_percentile(by_case: Mapping[str, Sequence[float]], rank: float) -> Estimate:
    """Of all the values. The imagined cases are at the least and the greatest of those seen."""
    groups = sorted(sorted(values) for values in by_case.values())
    every = np.concatenate(groups)
    grid = np.quantile(every, np.linspace(0, 1, _GRID + 1), method="inverted_cdf")
    reached = np.array([np.searchsorted(values, grid, side="right") for values in groups])
    weights, imagined = _weights(np.ones(len(groups), dtype=np.int64))
    drawn, extra = weights @ reached, imagined[:, None] * len(every) / len(groups)
    needed = rank * (drawn[:, -1:] + extra)
    lows, highs = (
        grid[np.minimum((each < needed).sum(1), _GRID)] for each in (drawn + extra, drawn)
    )
    value = float(np.quantile(every, rank, method="inverted_cdf"))
    return _bounded(value, np.quantile(lows, _TAIL), np.quantile(highs, 1 - _TAIL), len(groups))


def _weights(counts: NDArray[np.int64]) -> tuple[_Floats, _Floats]:
    """A row for each draw: the weights of the groups of this many cases, and the imagined one's."""
    draws = min(max(_MAX_WEIGHTS // len(counts), _FEWEST_DRAWS), _MAX_DRAWS)
    chance = np.random.default_rng(0)
    return chance.standard_gamma(counts, (draws, len(counts))), chance.standard_exponential(draws)


def _bounded(value: float, low: float, high: float, cases: int) -> Estimate:
    """Rounded, so that a sum of floats neither passes 1 nor misses a threshold that it equals."""
    value, low, high = (round(float(each), 12) + 0.0 for each in (value, low, high))
    return Estimate(value, min(low, value), max(high, value), cases)


class CaseTrials(NamedTuple):
    passed: int
    trials: int

    def chance(self, k: int) -> float:
        """Unbiased: the share of its sets of k trials with no failure. It needs k trials."""
        return comb(self.passed, k) / comb(self.trials, k)


def tally(results: Iterable[tuple[str, bool]]) -> dict[str, CaseTrials]:
    counts = Counter(results)
    return {
        case: CaseTrials(counts[case, True], counts[case, True] + counts[case, False])
        for case, _ in counts
    }


def pass_k(cases: Mapping[str, CaseTrials], k: int) -> Ratio:
    chances = ((case, each.chance(k)) for case, each in cases.items() if each.trials >= k)
    return share(chances, f"no case has {k} finished clean trials")


def pass_k_curve(cases: Mapping[str, CaseTrials], most: int) -> tuple[ScorePoint, ...]:
    return counted_curve(Counter(cases.values()), most)


def counted_curve(alike: Mapping[CaseTrials, int], most: int) -> tuple[ScorePoint, ...]:
    """`alike` says how many cases came to each tally."""

    def point(k: int) -> ScorePoint:
        chances: Counter[float] = Counter()
        for each, cases in alike.items():
            if each.trials >= k:
                chances[each.chance(k)] += cases
        return ScorePoint(x=k, label=f"pass^{k}", **vars(estimate_counted(chances)))

    deepest = min(max((each.trials for each in alike), default=0), most)
    return tuple(map(point, range(1, deepest + 1)))
