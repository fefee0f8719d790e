"""Confidence intervals at 95%, for one fixed sample.

They are too narrow for deciding when to stop a rollout. Use `betting` for that.
"""

import math
from collections.abc import Sequence

_Z = 1.959964


def clustered_interval(
    hits: int, total: int, clusters: int, products: Sequence[float]
) -> tuple[float, float]:
    """Return the Wilson interval for a rate whose observations come in correlated clusters.

    With d hits among n observations in each cluster, `products` are the sums of d*d, d*n and n*n
    over the clusters.
    """
    rate = hits / total
    return wilson_interval(rate, effective_size(rate, total, clusters, products))


def wilson_interval(rate: float, size: float) -> tuple[float, float]:
    """Return the Wilson score interval for a rate among `size` independent observations."""
    spread = _Z * _Z / size
    centre = (rate + spread / 2) / (1 + spread)
    half = math.sqrt(spread * rate * (1 - rate) + spread * spread / 4) / (1 + spread)
    return min(max(centre - half, 0.0), rate), max(min(centre + half, 1.0), rate)


def effective_size(rate: float, total: int, clusters: int, products: Sequence[float]) -> float:
    """Return the effective sample size: how many independent observations the clusters equal.

    The arguments are as in `clustered_interval`.
    """
    if clusters < 2 or rate in (0, 1):
        # Nothing shows how alike the observations in a cluster are, so assume the worst.
        return clusters
    dd, dn, nn = products
    residual = dd - 2 * rate * dn + rate * rate * nn
    variance = residual * clusters / (clusters - 1) / total**2
    if clusters == total or variance <= 0:
        return total
    return min(max(rate * (1 - rate) / variance, 1.0), total)


def poisson_interval(count: float) -> tuple[float, float]:
    """Return Byar's approximate interval for the mean of a Poisson count."""

    def bound(events: float, z: float) -> float:
        return events * (1 - 1 / (9 * events) + z / (3 * math.sqrt(events))) ** 3

    return bound(count, -_Z), bound(count + 1, _Z)
