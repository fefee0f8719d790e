"""Tests of a rate that stay valid however often they are read.

A gambler who starts with 1 and bets against a true claim ever reaches 1/alpha with a chance of at
most alpha (Ville's inequality). Ours splits the 1 among fixed stakes, so the result depends on
which conversations count and not on their order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The share of its wealth that each stake loses at worst. The large ones win quickly where there is
# no noise, and the small ones where there is much.
_STAKES = np.array([0.9, 0.6, 0.35, 0.18, 0.09, 0.045, 0.02, 0.005])
_GRAIN = 10**6
_HALVINGS = 20
_MOST_GROWTH = 10**4


@dataclass(frozen=True)
class Tally:
    """Observations of the rate `sum(amounts) / sum(weights)`, with how often each was seen.

    A weight is in (0, 1], and its amount lies between `lowest` times the weight and the weight.
    """

    amounts: Floats
    weights: Floats
    counts: Floats
    lowest: float

    @classmethod
    def of(cls, amounts: Floats, weights: Floats, lowest: float) -> "Tally":
        """A million conversations have few distinct values, so all later work is on those."""
        base = _GRAIN + 1
        keys = np.rint(amounts * _GRAIN) * base + np.rint(weights * _GRAIN)
        distinct, counts = np.unique(keys, return_counts=True)
        whole, rest = np.divmod(distinct, base)
        return cls(whole / _GRAIN, rest / _GRAIN, counts.astype(np.float64), lowest)

    @property
    def rate(self) -> float:
        return float(self.counts @ self.amounts / (self.counts @ self.weights))

    def mirrored(self) -> "Tally":
        """The tally whose rate is as far from the top of the range as this is from the bottom."""
        amounts = (1 + self.lowest) * self.weights - self.amounts
        return Tally(amounts, self.weights, self.counts, self.lowest)


def winnings_below(tally: Tally, limit: float) -> Floats:
    """The logarithm of each stake's wealth, after betting that the rate is under `limit`."""
    gains = (limit * tally.weights - tally.amounts) / (1 - limit)
    winnings: Floats = np.log1p(np.outer(_STAKES, gains)) @ tally.counts
    return winnings


def winnings_above(tally: Tally, limit: float) -> Floats:
    return winnings_below(tally.mirrored(), 1 + tally.lowest - limit)


def has_won(winnings: Floats, alpha: float) -> NDArray[np.bool_]:
    """Whether the stakes, along the last axis, hold 1/alpha between them."""
    return np.asarray(np.logaddexp.reduce(winnings, axis=-1) >= math.log(len(_STAKES) / alpha))


def is_below(tally: Tally, limit: float, alpha: float, growth: float = 1.0) -> bool:
    """Whether the rate is shown to be under `limit`, or would be by `growth` times the tally."""
    return bool(has_won(growth * winnings_below(tally, limit), alpha))


def is_above(tally: Tally, limit: float, alpha: float, growth: float = 1.0) -> bool:
    return bool(has_won(growth * winnings_above(tally, limit), alpha))


def upper_bound(tally: Tally, alpha: float) -> float:
    return _least(lambda limit: is_below(tally, limit, alpha), tally.lowest, 1.0)


def lower_bound(tally: Tally, alpha: float) -> float:
    return 1 + tally.lowest - upper_bound(tally.mirrored(), alpha)


def growth_until(is_shown: Callable[[float], bool]) -> float | None:
    """How many times the tally it takes, if it goes on as it has. None if that is out of reach."""
    if not is_shown(_MOST_GROWTH):
        return None
    return math.exp(_least(lambda power: is_shown(math.exp(power)), 0.0, math.log(_MOST_GROWTH)))


def _least(holds: Callable[[float], bool], low: float, high: float) -> float:
    """The least value for which `holds` does, or `high` if there is none below it."""
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
