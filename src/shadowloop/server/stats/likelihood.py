"""A likelihood-ratio test of whether a share is higher in one sample than in another.

This is the one test behind all drift. Its statistic, called the evidence, is the logarithm of a
likelihood ratio. The null hypothesis is the pair of true shares, within a margin of each other,
that explains both samples best. By Chernoff's bound, each sample's part of the evidence exceeds x
with a chance of at most exp(-x). Their sum therefore does so with a chance of at most (1 + x)
exp(-x), whatever the sizes of the samples.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_BISECTION_STEPS = 14
_EPSILON = 1e-12


def log_likelihood_ratio(
    hits_before: Floats,
    size_before: Floats,
    hits_after: Floats,
    size_after: Floats,
    margin: float,
) -> Floats:
    """Return the evidence that each share rose by more than `margin`, or 0 where it did not."""
    before, after = hits_before / size_before, hits_after / size_after
    rose = after - margin > before + _EPSILON
    before, after, n_before, n_after = (
        values[rose] for values in (before, after, size_before, size_after)
    )
    # Bisect for the most likely earlier share, at which the slopes of the two samples cancel.
    low, width = before, after - margin - before
    for _ in range(_BISECTION_STEPS if rose.any() else 0):
        width = width / 2
        middle = low + width
        too_low = (
            n_before * _kl_slope(before, middle) + n_after * _kl_slope(after, middle + margin) < 0
        )
        low = np.where(too_low, middle, low)
    best = low + width / 2
    evidence = np.zeros(len(rose))
    evidence[rose] = n_before * kl_divergence(before, best) + n_after * kl_divergence(
        after, best + margin
    )
    return np.maximum(evidence, 0)


def p_value_bound(evidence: Floats) -> Floats:
    """Return an upper bound on the chance of this much evidence when there is no such rise."""
    return (1 + evidence) * np.exp(-evidence)


def _kl_slope(observed: Floats, true: Floats) -> Floats:
    return (true - observed) / (true * (1 - true) + _EPSILON)


def kl_divergence(observed: Floats, true: Floats) -> Floats:
    """Return the Kullback-Leibler divergence of two shares."""
    hits = observed * np.log((observed + _EPSILON) / (true + _EPSILON))
    misses = (1 - observed) * np.log((1 - observed + _EPSILON) / (1 - true + _EPSILON))
    return np.asarray(hits + misses)
