"""What the rollout page shows: the candidates, each verdict, and divergence over time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np

from shadowloop.server.analytics.queries import Queries, with_tables
from shadowloop.server.comparison.decisions import Aspect
from shadowloop.server.config.root import DEFAULTS
from shadowloop.server.gate.assessment import Assessment
from shadowloop.server.gate.evidence import Indices
from shadowloop.server.gate.measures import DIFFERENCES, WRITES, Measure, Measures
from shadowloop.server.gate.query import assess
from shadowloop.server.gate.results import GateResult, GateTarget
from shadowloop.server.gate.rollout.pairs import (
    DivergencePattern,
    PairFilter,
    PairList,
    ReviewQueue,
    read_pairs,
)
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.stats.betting import Floats
from shadowloop.server.stats.intervals import wilson_interval

_SQL = Queries("shadowloop.server.gate.rollout")


def candidates(warehouse: Warehouse, agent: str | None) -> list[GateTarget]:
    """Return those that are configured, and those that have been compared with the reference."""
    stored = with_tables(
        warehouse,
        ["agents", "pair_summaries"],
        lambda tables: _SQL.rows(tables, "candidates", agent=agent),
    )
    names = {(row["agent"], row["candidate"]) for row in stored}
    agents = {agent} if agent else {*warehouse.config.agents, *(name for name, _ in names)}
    for name in agents - {DEFAULTS}:
        names.update((name, candidate) for candidate in warehouse.config.agent(name).candidates)
    return [GateTarget(agent=name, candidate=candidate) for name, candidate in sorted(names)]


_MAX_TRENDS = 4
_MAX_GROUPS = 12
_MIN_IN_A_GROUP = 8


@dataclass(frozen=True, kw_only=True)
class TrendRate:
    """With a 95% interval for one look. The gate's own bounds are wider."""

    rate: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class TrendGroup:
    """Conversations `first` to `last`, counted from 1, of which `evidence` have a say."""

    first: int
    last: int
    evidence: int
    began_at: datetime | None
    is_settled: bool
    candidate: TrendRate
    noise_floor: TrendRate | None


@dataclass(frozen=True, kw_only=True)
class Trend:
    """`name` is the limit's."""

    name: str
    groups: Sequence[TrendGroup]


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

    def group(members: Indices) -> TrendGroup:
        first, last = int(members[0]), int(members[-1])
        return TrendGroup(
            first=first + 1,
            last=last + 1,
            evidence=len(members),
            began_at=datetime.fromtimestamp(rows["began_s"][first], UTC) if has_times else None,
            is_settled=last < len(assessment.settled),
            candidate=_rate(own[members], weights[members]),
            noise_floor=None if noise is None else _rate(noise[members], weights[members]),
        )

    places = np.flatnonzero(measure.counted)
    count = min(max(len(places) // _MIN_IN_A_GROUP, 1), _MAX_GROUPS)
    return Trend(name=measure.aspect.limit, groups=list(map(group, np.array_split(places, count))))


def _rate(amounts: Floats, weights: Floats) -> TrendRate:
    size = float(weights.sum())
    rate = float(np.clip(amounts, 0, weights).sum()) / size
    low, high = wilson_interval(rate, size)
    return TrendRate(rate=rate, low=low, high=high)


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """The verdict is on settled conversations. The rest also has those that are waited for."""

    ruling: GateResult
    to_review: int = 0
    trends: Sequence[Trend] = ()
    patterns: Sequence[DivergencePattern] = ()
    pairs: PairList = field(default_factory=PairList)


def read_rollout(
    warehouse: Warehouse, target: GateTarget, selection: PairFilter, page: int
) -> Rollout:
    result, assessment = assess(warehouse, target)
    if assessment is None:
        return Rollout(ruling=result)
    pairs = read_pairs(warehouse, assessment)
    return Rollout(
        ruling=result,
        to_review=len(ReviewQueue(assessment)),
        trends=trends(assessment),
        patterns=pairs.commonest_patterns(),
        pairs=pairs.select(selection, len(assessment.settled), page),
    )
