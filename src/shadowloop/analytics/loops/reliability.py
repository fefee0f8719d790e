"""The per-step reliability r under which a task of n steps succeeds with chance r ** n."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shadowloop.analytics.loops.figures import Reliability

_HALF_CHI_SQUARE = 1.920729  # at 95%, with one degree of freedom
_EDGE = 1e-12  # keeps logarithms finite


class Length(NamedTuple):
    """The tasks that took this many steps. One that `crashed` ended at the step that went wrong."""

    steps: int
    succeeded: int
    failed: int
    crashed: int


def estimate(lengths: Sequence[Length], worth: float = 1.0) -> Reliability | None:
    """By maximum likelihood, with a likelihood-ratio interval.

    `worth` is what one task counts for: less than 1 where the trials of a case are alike.
    """
    if not lengths:
        return None
    steps, succeeded, failed, crashed = np.array(lengths, dtype=float).T
    good_steps = steps @ succeeded + (steps - 1) @ crashed

    def likelihood(r: float) -> float:
        failures = failed @ np.log1p(-(r**steps)) + crashed.sum() * math.log1p(-r)
        return worth * float(good_steps * math.log(r) + failures)

    def is_rising(r: float) -> bool:
        """The slope in log r, in which the likelihood is concave."""
        failures = failed @ (steps * r**steps / (1 - r**steps)) + crashed.sum() * r / (1 - r)
        return bool(good_steps > failures)

    best = _last_where(is_rising, _EDGE, 1 - _EDGE)
    floor = likelihood(best) - _HALF_CHI_SQUARE

    def fit(chance: np.ndarray) -> float:
        chance = np.clip(chance, _EDGE, 1 - _EDGE)
        return float(succeeded @ np.log(chance) + (failed + crashed) @ np.log1p(-chance))

    tasks = int((succeeded + failed + crashed).sum())
    flat = np.full_like(steps, succeeded.sum() / tasks)
    return Reliability(
        per_step=round(best, 9),
        low=round(_last_where(lambda r: likelihood(r) < floor, _EDGE, best), 9),
        high=round(_last_where(lambda r: likelihood(r) >= floor, best, 1 - _EDGE), 9),
        tasks=tasks,
        beats_flat_rate=fit(best**steps) > fit(flat) + 1e-6,
    )


def implied_success(lengths: Sequence[Length], per_step: float) -> float | None:
    """The share of these tasks that would succeed at this reliability."""
    counts = [(each.steps, each.succeeded + each.failed + each.crashed) for each in lengths]
    tasks = sum(count for _, count in counts)
    return sum(count * per_step**steps for steps, count in counts) / tasks if tasks else None


def _last_where(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Bisect for the end of the stretch from `low` in which `holds` is true."""
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
