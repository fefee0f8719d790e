"""The data of the rollout page: the candidates, each verdict, and divergence over time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np

from shadowloop.server.analytics.history import HistoryEntry, read_history
from shadowloop.server.analytics.queries import Queries, with_tables
from shadowloop.server.comparison.decisions import Aspect
from shadowloop.server.config.root import DEFAULTS
from shadowloop.server.gate.assessment import Assessment
from shadowloop.server.gate.canary.query import recent_canaries
from shadowloop.server.gate.evidence import Indices
from shadowloop.server.gate.measures import DIFFERENCES, WRITES, Measure, Measures
from shadowloop.server.gate.query import assess, read_gate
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


_MAX_TRENDS = 4
_MAX_GROUPS = 12
_MIN_GROUP_SIZE = 8


@dataclass(frozen=True, kw_only=True)
class TrendRate:
    """A rate with a fixed-sample 95% interval. The gate's own bounds are wider."""

    rate: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class TrendGroup:
    """One point of a trend: conversations `first` to `last`, counted from 1.

    `evidence` is how many of them count towards the limit.
    """

    first: int
    last: int
    evidence: int
    began_at: datetime | None
    is_settled: bool
    candidate: TrendRate
    noise_floor: TrendRate | None


@dataclass(frozen=True, kw_only=True)
class Trend:
    """The rate of the limit `name` over time."""

    name: str
    groups: Sequence[TrendGroup]


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """The data of one candidate's rollout page.

    The verdict is on settled conversations only. The other fields also cover those still open.
    """

    ruling: GateResult
    """The verdict. The field's name is a key of the HTTP API."""
    before_canary: GateResult | None = None
    """The verdict on shadows or trials, if `ruling` is on live traffic. The rest is about those."""
    to_review: int = 0
    trends: Sequence[Trend] = ()
    patterns: Sequence[DivergencePattern] = ()
    pairs: PairList = field(default_factory=PairList)
    history: Sequence[HistoryEntry] = ()
    """What `serve` has recorded of the candidate, the newest first."""


def read_rollout(
    warehouse: Warehouse, target: GateTarget, selection: PairFilter, page: int
) -> Rollout:
    """Return a candidate's verdict and trends, with one page of its pairs."""
    result = read_gate(warehouse, target.agent, target.candidate, target.reference)
    before, assessment = assess(warehouse, target)
    history = read_history(warehouse.store, target.agent, target.candidate).entries[::-1]
    if assessment is None:
        return Rollout(ruling=result, history=history)
    pairs = read_pairs(warehouse, assessment)
    return Rollout(
        ruling=result,
        before_canary=before if result.version else None,
        history=history,
        to_review=len(ReviewQueue(assessment)),
        trends=trends(assessment),
        patterns=pairs.commonest_patterns(),
        pairs=pairs.select(selection, len(assessment.settled), page),
    )


def candidates(warehouse: Warehouse, agent: str | None) -> list[GateTarget]:
    """Return the candidates that are configured or have been compared, and the newest canaries."""
    stored = with_tables(
        warehouse,
        ["agents", "pair_summaries"],
        lambda tables: _SQL.rows(tables, "candidates", agent=agent),
    )
    names = {(row["agent"], row["candidate"]) for row in stored}
    canaries = (found.result.subject for found in recent_canaries(warehouse, agent, time.time()))
    names.update((canary.agent, canary.candidate) for canary in canaries)
    agents = {agent} if agent else {*warehouse.config.agents, *(name for name, _ in names)}
    for name in agents - {DEFAULTS}:
        names.update((name, candidate) for candidate in warehouse.config.agent(name).candidates)
    return [GateTarget(agent=name, candidate=candidate) for name, candidate in sorted(names)]


def trends(assessment: Assessment) -> list[Trend]:
    """Return the trends of writes, and of the other limits in which the candidate differs most."""
    evidence = assessment.evidence
    ignoring_outcomes = assessment.limits.model_copy(update={"max_success_loss": None})
    measures = Measures(evidence, evidence.conversations, ignoring_outcomes)
    all_measures = (measures.difference(Aspect(name)) for name in DIFFERENCES)
    shown = [
        measure
        for measure in all_measures
        if measure.worst.size and (measure.aspect.limit in WRITES or measure.candidate.any())
    ]
    shown.sort(key=lambda measure: 0 if measure.aspect.limit in WRITES else 2 - measure.worst.rate)
    return [_trend(measure, assessment) for measure in shown[:_MAX_TRENDS]]


def _trend(measure: Measure, assessment: Assessment) -> Trend:
    rows, weights, noise = assessment.evidence.conversations, measure.weights, measure.noise
    amounts = measure.at_worst if noise is None else measure.at_worst + noise
    has_times = rows.flags("has_times").all()

    def group(members: Indices) -> TrendGroup:
        first, last = int(members[0]), int(members[-1])
        return TrendGroup(
            first=first + 1,
            last=last + 1,
            evidence=len(members),
            began_at=datetime.fromtimestamp(rows["began_s"][first], UTC) if has_times else None,
            is_settled=last < len(assessment.settled),
            candidate=_rate(amounts[members], weights[members]),
            noise_floor=None if noise is None else _rate(noise[members], weights[members]),
        )

    indices = np.flatnonzero(measure.counted)
    count = min(max(len(indices) // _MIN_GROUP_SIZE, 1), _MAX_GROUPS)
    return Trend(name=measure.aspect.limit, groups=list(map(group, np.array_split(indices, count))))


def _rate(amounts: Floats, weights: Floats) -> TrendRate:
    size = float(weights.sum())
    rate = float(np.clip(amounts, 0, weights).sum()) / size
    low, high = wilson_interval(rate, size)
    return TrendRate(rate=rate, low=low, high=high)
