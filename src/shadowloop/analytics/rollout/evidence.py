"""One reading of the gate, kept with the pairs that it went by."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from shadowloop.analytics import queries
from shadowloop.analytics.gate.betting import Floats
from shadowloop.analytics.gate.decision import Decider
from shadowloop.analytics.gate.kept import Kept
from shadowloop.analytics.gate.reading import TRIP_RULES, observe
from shadowloop.analytics.gate.rulings import Ruling, Subject
from shadowloop.analytics.patterns import describe
from shadowloop.analytics.queries import ANALYSING, Connection, Queries, with_tables, with_views
from shadowloop.assembly.derived import Derived
from shadowloop.records.config import Agent

_SQL = Queries("shadowloop.analytics.rollout")


@dataclass(frozen=True)
class Evidence:
    """`pairs` has the columns of pairs.sql, and is None where there is nothing to judge.

    `began_s` is of each conversation, and None where the runs have no times.
    """

    decider: Decider
    pairs: pa.Table | None = None
    patterns: Mapping[str, str] = field(default_factory=dict)
    began_s: Floats | None = None


_KEPT: Kept[Evidence] = Kept(most=4)


def read_evidence(derived: Derived, subject: Subject) -> Evidence:
    settings = derived.config.agent(subject.agent)

    def read() -> Evidence:
        return with_views(
            derived, lambda views: _evidence(views, subject, settings, time.time()), ANALYSING
        )

    return _KEPT.get(derived, subject, read, lambda kept: kept.decider.holds_at(time.time()))


def candidates(derived: Derived, agent: str | None) -> list[Subject]:
    """Those that are configured, and those that have been compared."""
    stored = with_tables(
        derived, ["comparisons"], lambda tables: _SQL.table(tables, "candidates", agent=agent)
    )
    names = {(row["agent"], row["candidate"]) for row in stored.to_pylist()}
    for name in {agent} if agent else {*derived.config.agents, *(name for name, _ in names)}:
        if name != "*":
            names.update((name, each) for each in derived.config.agent(name).candidates)
    return [Subject(agent=name, candidate=candidate) for name, candidate in sorted(names)]


def _evidence(connection: Connection, subject: Subject, settings: Agent, now_s: float) -> Evidence:
    found = observe(connection, subject, settings, now_s)
    decider = Decider(found, settings.gate, now_s)
    if isinstance(found, Ruling):
        return Evidence(decider)
    _SQL.execute(connection, "gated_pairs")
    queries.execute(connection, "scope_divergences")
    queries.execute(connection, "scope_shapes")
    starts = _SQL.table(connection, "starts")
    return Evidence(
        decider,
        _SQL.table(connection, "pairs", evidence=settings.gate.evidence, trip_rules=TRIP_RULES),
        {
            row["pattern"]: describe({**row, "reference": found.subject.reference})
            for row in _SQL.table(connection, "patterns").to_pylist()
        },
        np.asarray(starts["began_s"], np.float64) if starts["has_times"][0].as_py() else None,
    )
