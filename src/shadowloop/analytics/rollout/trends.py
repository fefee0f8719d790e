"""Divergence over time: the gate's rates in successive groups of its evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from shadowloop.analytics.gate.assessment import Assessment
from shadowloop.analytics.gate.betting import Floats
from shadowloop.analytics.gate.conversations import Indices
from shadowloop.analytics.gate.measures import DIFFERENCES, WRITES, Measure, Measures
from shadowloop.analytics.intervals import wilson_interval
from shadowloop.rules.decisions import Aspect

_MAX_TRENDS = 4
_MAX_GROUPS = 12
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


def trends(assessment: Assessment) -> list[Trend]:
    """Return the trends of writes, and of the other limits in which the candidate differs most."""
    evidence = assessment.evidence
    whatever_the_outcome = assessment.limits.model_copy(update={"max_success_loss": None})
    measures = Measures(evidence, evidence.conversations, whatever_the_outcome)
    every = (measures.difference(Aspect(name)) for name in DIFFERENCES)
    shown = [
        measure
        for measure in every
        if measure.worst.size and (measure.aspect.limit in WRITES or measure.own.any())
    ]
    shown.sort(key=lambda measure: 0 if measure.aspect.limit in WRITES else 2 - measure.worst.rate)
    return [_trend(measure, assessment) for measure in shown[:_MAX_TRENDS]]


def _trend(measure: Measure, assessment: Assessment) -> Trend:
    rows, weights, noise = assessment.evidence.conversations, measure.weights, measure.noise
    own = measure.at_worst if noise is None else measure.at_worst + noise
    has_times = rows.flags("has_times").all()

    def group(members: Indices) -> Group:
        first, last = int(members[0]), int(members[-1])
        return Group(
            first=first + 1,
            last=last + 1,
            evidence=len(members),
            began_at=datetime.fromtimestamp(rows["began_s"][first], UTC) if has_times else None,
            is_settled=last < len(assessment.settled),
            candidate=_rate(own[members], weights[members]),
            noise_floor=None if noise is None else _rate(noise[members], weights[members]),
        )

    places = np.flatnonzero(measure.counted)
    count = min(max(len(places) // _LEAST_IN_A_GROUP, 1), _MAX_GROUPS)
    return Trend(name=measure.aspect.limit, groups=list(map(group, np.array_split(places, count))))


def _rate(amounts: Floats, weights: Floats) -> Rate:
    size = float(weights.sum())
    rate = float(np.clip(amounts, 0, weights).sum()) / size
    low, high = wilson_interval(rate, size)
    return Rate(rate=rate, low=low, high=high)
