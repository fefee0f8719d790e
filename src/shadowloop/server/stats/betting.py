"""An anytime-valid sequential test of a rate: a mixture of betting e-processes.

An ordinary test becomes unreliable if you repeat it until it passes. This one can be read as often
as you like.

Imagine several gamblers. On every conversation, each bets a fixed share of its wealth (its stake)
that the rate is not at the limit. If the rate is at the limit, the bets are fair, and by Ville's
inequality the gamblers' mean wealth ever reaches 1/alpha with a chance of at most alpha. Reaching
it is therefore evidence. Fixed stakes make the result depend on which conversations count, and not
on their order. See https://arxiv.org/abs/2010.09686.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# A stake is the share of its wealth that a gambler loses at worst, and the prior is each gambler's
# share of the starting wealth. A good candidate shows little noise, so large stakes win quickly. A
# worse candidate is usually better now and then, which would ruin large stakes. The prior for
# betting on a high rate is therefore more cautious.
_STAKES = np.array([0.97, 0.65, 0.42, 0.26, 0.14, 0.07, 0.03, 0.008])
_LOG_PRIOR = np.log([0.52, 0.17, 0.12, 0.08, 0.05, 0.03, 0.02, 0.01])
_LOG_PRIOR_MIRRORED = np.log([0.1, 0.25, 0.25, 0.2, 0.1, 0.05, 0.03, 0.02])
_RESOLUTION = 10**6
_BISECTION_STEPS = 20
_MAX_GROWTH = 10**4


_CHERNOFF_EXPONENTS = np.array([0.125, 0.25, 0.5, 1, 2, 4, 8, 16])


@dataclass(frozen=True)
class BettingTest:
    """The observations for a test of the rate `sum(amounts) / sum(weights)`.

    Equal observations are stored once, with their count.
    """

    amounts: Floats
    """Each lies between `lowest` times its weight and its weight."""
    weights: Floats
    """Each is in (0, 1]."""
    counts: Floats
    lowest: float
    """The minimum possible rate: 0 for a share, and -1 for a difference of two shares."""
    is_mirrored: bool = False

    @classmethod
    def of(cls, amounts: Floats, weights: Floats, lowest: float) -> "BettingTest":
        """Build a test from one amount and one weight for each conversation.

        Rows with no weight are left out. Few rows are distinct, so all later work is on those.
        """
        is_zero = (amounts == 0) & (weights == 1)
        rest = (weights > 0) & ~is_zero
        weights = weights[rest]
        amounts = np.clip(amounts[rest], lowest * weights, weights)
        base = _RESOLUTION + 1
        keys = np.rint(amounts * _RESOLUTION) * base + np.rint(weights * _RESOLUTION)
        distinct, counts = np.unique(keys, return_counts=True)
        quotient, remainder = np.divmod(np.append(distinct, _RESOLUTION), base)
        all_counts = np.append(counts, is_zero.sum()).astype(np.float64)
        return cls(quotient / _RESOLUTION, remainder / _RESOLUTION, all_counts, lowest)

    @property
    def size(self) -> float:
        """The total weight of the observations."""
        return float(self.counts @ self.weights)

    @property
    def rate(self) -> float:
        return float(self.counts @ self.amounts) / self.size if self.size else 0.0

    def mirrored(self) -> "BettingTest":
        """Return the same observations with the range flipped, so that a high rate becomes low."""
        amounts = (1 + self.lowest) * self.weights - self.amounts
        return BettingTest(amounts, self.weights, self.counts, self.lowest, not self.is_mirrored)


def log_wealth(test: BettingTest, limit: float) -> Floats:
    """Return the logarithm of each stake's wealth, after betting that the rate is under `limit`."""
    gains = (limit * test.weights - test.amounts) / (1 - limit)
    wealth: Floats = np.log1p(np.outer(_STAKES, gains)) @ test.counts
    return wealth


def is_below(test: BettingTest, limit: float, alpha: float, growth: float = 1.0) -> bool:
    """Return whether the rate is significantly under `limit`.

    With `growth`, pretend that there are that many times as many observations, in the same
    proportions.
    """
    if limit >= 1:
        return limit > 1 and test.size > 0
    prior = _LOG_PRIOR_MIRRORED if test.is_mirrored else _LOG_PRIOR
    mixture = np.logaddexp.reduce(growth * log_wealth(test, limit) + prior)
    return bool(mixture >= -math.log(alpha))


def is_above(test: BettingTest, limit: float, alpha: float, growth: float = 1.0) -> bool:
    """Return whether the rate is significantly over `limit`. `growth` is as in `is_below`."""
    return is_below(test.mirrored(), 1 + test.lowest - limit, alpha, growth)


def was_ever_above(values: Floats, lowest: float, limit: float, alpha: float) -> bool:
    """Return whether `is_above` held after any number of these observations, taken in order.

    That has the same error rate, and a result that is near the threshold does not come and go.
    """
    if limit <= lowest:
        return bool((values > lowest).any())
    gains = (values - limit) / (limit - lowest)
    wealth = np.log1p(np.outer(gains, _STAKES)).cumsum(axis=0) + _LOG_PRIOR_MIRRORED
    return bool((np.logaddexp.reduce(wealth, axis=1) >= -math.log(alpha)).any())


def upper_bound(test: BettingTest, alpha: float, growth: float = 1.0) -> float:
    """Return the upper end of the confidence sequence: the lowest limit that the rate is under."""
    return bisect(lambda limit: is_below(test, limit, alpha, growth), test.lowest, 1.0)


def lower_bound(test: BettingTest, alpha: float, growth: float = 1.0) -> float:
    """Return the lower end of the confidence sequence: the highest limit that the rate is over."""
    return 1 + test.lowest - upper_bound(test.mirrored(), alpha, growth)


def growth_until(is_significant: Callable[[float], bool]) -> float | None:
    """Return the factor by which the sample must grow to be significant, or None if too large."""
    if not is_significant(_MAX_GROWTH):
        return None
    return math.exp(
        bisect(lambda power: is_significant(math.exp(power)), 0.0, math.log(_MAX_GROWTH))
    )


def chernoff_bound(overall: BettingTest, totals: Floats, sizes: Floats) -> Floats:
    """Return an upper bound on the chance that random samples of `sizes` add up to `totals`."""
    moments = (
        np.exp(np.outer(_CHERNOFF_EXPONENTS, overall.amounts))
        @ overall.counts
        / overall.counts.sum()
    )
    exponents = np.outer(sizes, np.log(moments)) - np.outer(totals, _CHERNOFF_EXPONENTS)
    chances: Floats = np.exp(np.minimum(exponents.min(axis=1), 0))
    return chances


def bisect(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Return the minimum value for which `holds` is true, or `high` if there is none below it."""
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
