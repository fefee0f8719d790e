"""A 95% interval for a rate whose pairs come in clusters, such as the steps of one case."""

import math
from collections.abc import Sequence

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
