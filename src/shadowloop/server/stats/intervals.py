"""The confidence interval for a clustered rate, and the test of whether one share is above
another.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Z = 1.959964


def clustered_interval(
    hits: int, total: int, clusters: int, products: Sequence[float]
) -> tuple[float, float]:
    """Wilson's interval on the number of independent pairs that the clusters are worth.

    With d hits among n pairs in each cluster, `products` are the sums of d*d, d*n and n*n.
    It is for one look at the data, and is too narrow for deciding when to stop a rollout.
    """
    rate = hits / total
    return wilson_interval(rate, effective_size(rate, total, clusters, products))


def wilson_interval(rate: float, size: float) -> tuple[float, float]:
    spread = _Z * _Z / size
    centre = (rate + spread / 2) / (1 + spread)
    half = math.sqrt(spread * rate * (1 - rate) + spread * spread / 4) / (1 + spread)
    return min(max(centre - half, 0.0), rate), max(min(centre + half, 1.0), rate)


def effective_size(rate: float, total: int, clusters: int, products: Sequence[float]) -> float:
    if clusters < 2 or rate in (0, 1):
        return clusters  # nothing shows how alike a cluster's pairs are, so assume the worst
    dd, dn, nn = products
    residual = dd - 2 * rate * dn + rate * rate * nn
    variance = residual * clusters / (clusters - 1) / total**2
    if clusters == total or variance <= 0:
        return total
    return min(max(rate * (1 - rate) / variance, 1.0), total)


# The one test behind all drift: is a share higher in one sample than in another, by a margin?
#
# Evidence is the logarithm of a likelihood ratio, against the pair of true shares within the margin
# that explains both samples best. By Chernoff's bound, each sample's part of it exceeds x with a
# chance of at most exp(-x). So their sum does with at most (1 + x) exp(-x), at any size of sample.


Numbers = NDArray[np.float64]

_HALVINGS = 14
_TINY = 1e-12


def evidence_of_rise(
    hits_before: Numbers,
    size_before: Numbers,
    hits_after: Numbers,
    size_after: Numbers,
    margin: float,
) -> Numbers:
    """For each element; 0 where the share did not rise by more than `margin`."""
    before, after = hits_before / size_before, hits_after / size_after
    rose = after - margin > before + _TINY
    before, after, n_before, n_after = (
        each[rose] for each in (before, after, size_before, size_after)
    )
    # The best true share before is where the two samples pull equally hard.
    low, width = before, after - margin - before
    for _ in range(_HALVINGS if rose.any() else 0):
        width = width / 2
        middle = low + width
        too_low = n_before * _slope(before, middle) + n_after * _slope(after, middle + margin) < 0
        low = np.where(too_low, middle, low)
    best = low + width / 2
    evidence = np.zeros(len(rose))
    evidence[rose] = n_before * _surprise(before, best) + n_after * _surprise(after, best + margin)
    return np.maximum(evidence, 0)


def chance_of(evidence: Numbers) -> Numbers:
    """At most this often does so much evidence come about where there is no such rise."""
    return (1 + evidence) * np.exp(-evidence)


def _slope(seen: Numbers, true: Numbers) -> Numbers:
    return (true - seen) / (true * (1 - true) + _TINY)


def _surprise(seen: Numbers, true: Numbers) -> Numbers:
    """The Kullback-Leibler divergence of two shares."""
    hits = seen * np.log((seen + _TINY) / (true + _TINY))
    misses = (1 - seen) * np.log((1 - seen + _TINY) / (1 - true + _TINY))
    return np.asarray(hits + misses)
