"""Anytime-valid tests of a rate: a mixture of betting e-processes.

Each stake bets a fixed share of its wealth, on every conversation, that the rate is not at the
limit. If it is, the mixture's wealth ever reaches 1/alpha with a chance of at most alpha (Ville's
inequality), so the test can be read as often as one likes. Fixed stakes make the result depend on
which conversations count, and not on their order. See https://arxiv.org/abs/2010.09686.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The share of its wealth that each stake loses at worst, and the share of the mixture that it
# starts with. A good candidate shows little noise, where large stakes win quickly. A worse one is
# usually better now and then, which would ruin them, so betting on a high rate is more careful.
_STAKES = np.array([0.97, 0.65, 0.42, 0.26, 0.14, 0.07, 0.03, 0.008])
_LOG_PRIOR = np.log([0.52, 0.17, 0.12, 0.08, 0.05, 0.03, 0.02, 0.01])
_LOG_PRIOR_MIRRORED = np.log([0.1, 0.25, 0.25, 0.2, 0.1, 0.05, 0.03, 0.02])
_GRAIN = 10**6
_HALVINGS = 20
_MAX_GROWTH = 10**4


@dataclass(frozen=True)
class BettingTest:
    """Observations of the rate `sum(amounts) / sum(weights)`, with how often each was seen.

    A weight is in (0, 1], and its amount lies between `lowest` times the weight and the weight.
    """

    amounts: Floats
    weights: Floats
    counts: Floats
    lowest: float
    is_mirrored: bool = False

    @classmethod
    def of(cls, amounts: Floats, weights: Floats, lowest: float) -> "BettingTest":
        """Count the rows that have a weight. Few are distinct, so all later work is on those."""
        is_plain = (amounts == 0) & (weights == 1)
        rest = (weights > 0) & ~is_plain
        weights = weights[rest]
        amounts = np.clip(amounts[rest], lowest * weights, weights)
        base = _GRAIN + 1
        keys = np.rint(amounts * _GRAIN) * base + np.rint(weights * _GRAIN)
        distinct, counts = np.unique(keys, return_counts=True)
        whole, remainder = np.divmod(np.append(distinct, _GRAIN), base)
        seen = np.append(counts, is_plain.sum()).astype(np.float64)
        return cls(whole / _GRAIN, remainder / _GRAIN, seen, lowest)

    @property
    def size(self) -> float:
        return float(self.counts @ self.weights)

    @property
    def rate(self) -> float:
        return float(self.counts @ self.amounts) / self.size if self.size else 0.0

    def mirrored(self) -> "BettingTest":
        """The tally whose rate is as far from the top of the range as this is from the bottom."""
        amounts = (1 + self.lowest) * self.weights - self.amounts
        return BettingTest(amounts, self.weights, self.counts, self.lowest, not self.is_mirrored)


def log_wealth(tally: BettingTest, limit: float) -> Floats:
    """Return the logarithm of each stake's wealth, after betting that the rate is under `limit`."""
    gains = (limit * tally.weights - tally.amounts) / (1 - limit)
    wealth: Floats = np.log1p(np.outer(_STAKES, gains)) @ tally.counts
    return wealth


def is_below(tally: BettingTest, limit: float, alpha: float, growth: float = 1.0) -> bool:
    """Whether the rate is shown to be under `limit`, or would be by `growth` times the tally."""
    if limit >= 1:
        return limit > 1 and tally.size > 0
    prior = _LOG_PRIOR_MIRRORED if tally.is_mirrored else _LOG_PRIOR
    mixture = np.logaddexp.reduce(growth * log_wealth(tally, limit) + prior)
    return bool(mixture >= -math.log(alpha))


def is_above(tally: BettingTest, limit: float, alpha: float, growth: float = 1.0) -> bool:
    return is_below(tally.mirrored(), 1 + tally.lowest - limit, alpha, growth)


def upper_bound(tally: BettingTest, alpha: float, growth: float = 1.0) -> float:
    return _least(lambda limit: is_below(tally, limit, alpha, growth), tally.lowest, 1.0)


def lower_bound(tally: BettingTest, alpha: float, growth: float = 1.0) -> float:
    return 1 + tally.lowest - upper_bound(tally.mirrored(), alpha, growth)


def growth_until(is_shown: Callable[[float], bool]) -> float | None:
    """How many times the tally it takes, if it goes on as it has. None if that is out of reach."""
    if not is_shown(_MAX_GROWTH):
        return None
    return math.exp(_least(lambda power: is_shown(math.exp(power)), 0.0, math.log(_MAX_GROWTH)))


def _least(holds: Callable[[float], bool], low: float, high: float) -> float:
    """The least value for which `holds` does, or `high` if there is none below it."""
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
