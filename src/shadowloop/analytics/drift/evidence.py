"""The one test behind all drift: is a share higher in one sample than in another, by a margin?

Evidence is the logarithm of a likelihood ratio, against the pair of true shares within the margin
that explains both samples best. By Chernoff's bound, each sample's part of it exceeds x with a
chance of at most exp(-x). So their sum does with at most (1 + x) exp(-x), at any size of sample.
"""

import numpy as np
from numpy.typing import NDArray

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
