"""A price that the user gives for a model."""

import math
from dataclasses import asdict, dataclass


@dataclass(frozen=True, kw_only=True)
class Price:
    """US dollars for a million tokens. Cached tokens cost as `input` unless given."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name, usd in asdict(self).items():
            if usd is not None and not 0 <= usd < math.inf:
                raise ValueError(f"{name} must be 0 or more, not {usd!r}")
