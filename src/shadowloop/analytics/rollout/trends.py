"""Divergence over time: the gate's rates in successive groups of its evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from shadowloop.analytics.gate.betting import Floats
from shadowloop.analytics.gate.measures import directions
from shadowloop.analytics.gate.rulings import Observed
from shadowloop.analytics.intervals import wilson_interval
from shadowloop.records.gate_limits import Evidence

_MOST_GROUPS = 12
_LEAST_IN_A_GROUP = 8


@dataclass(frozen=True, kw_only=True)
class Rate:
    """With a 95% interval for one look. The gate's own bounds are wider."""

    rate: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Group:
    """Conversations `first` to `last`, counted from 1, of which `evidence` have a say."""

    first: int
    last: int
    evidence: int
    began_at: datetime | None
    is_settled: bool
    candidate: Rate
    noise_floor: Rate | None


@dataclass(frozen=True, kw_only=True)
class Trend:
    """`name` is the limit's."""

    name: str
    groups: Sequence[Group]


def trends(
    observed: Observed, evidence: Evidence, began_s: Floats | None, settled: int
) -> list[Trend]:
    weights = observed.conversations.acted
    places = np.flatnonzero(weights > 0)
    if not len(places):
        return []
    count = min(max(len(places) // _LEAST_IN_A_GROUP, 1), _MOST_GROUPS)

    def group(members: Sequence[int], ours: Floats, floor: Floats) -> Group:
        first, last = int(members[0]), int(members[-1])
        return Group(
            first=first + 1,
            last=last + 1,
            evidence=len(members),
            began_at=None if began_s is None else datetime.fromtimestamp(began_s[first], UTC),
            is_settled=last < settled,
            candidate=_rate(ours[members], weights[members]),
            noise_floor=_rate(floor[members], weights[members]) if observed.has_control else None,
        )

    groups = [members.tolist() for members in np.array_split(places, count)]
    return [
        Trend(name=name, groups=[group(each, ours.compared, floor.compared) for each in groups])
        for name, (ours, floor) in directions(observed.conversations, evidence).items()
    ]


def _rate(amounts: Floats, weights: Floats) -> Rate:
    size = float(weights.sum())
    rate = float(np.minimum(amounts, weights).sum()) / size
    low, high = wilson_interval(rate, size)
    return Rate(rate=rate, low=low, high=high)
