"""The overview of each agent: its figures, its trend over time and its versions."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime

from shadowloop.records.runs import Mode, Source
from shadowloop.server.analytics.browsing.runs import RuleCount
from shadowloop.server.analytics.queries import BROWSING, Connection, Queries, Row, with_tables
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.stats.labels import are_complaints

_SQL = Queries("shadowloop.server.analytics.browsing")
BUCKETS = 24


@dataclass(frozen=True)
class RunFigures:
    """Totals of a set of runs."""

    runs: int = 0
    labelled_runs: int = 0
    success_rate: float | None = None
    """The rate among the runs that have a success label."""
    errors: int = 0
    tripped_runs: int | None = 0
    """None for step-mode shadows, which cannot loop."""
    assertion_runs: int = 0
    p95_s: float | None = None
    priced_runs: int = 0
    cost_usd: float | None = None
    """The sum over the runs that have a price."""

    @property
    def failed_runs(self) -> int:
        """How many are labelled a failure."""
        return round(self.labelled_runs * (1 - (self.success_rate or 0)))

    @property
    def has_only_complaints(self) -> bool:
        """Whether only failures get a label, so that `success_rate` says nothing."""
        return are_complaints(self.failed_runs, self.labelled_runs, self.runs)


@dataclass(frozen=True)
class TimeBucket:
    """The figures of one interval of a trend."""

    since: datetime
    until: datetime
    figures: RunFigures


@dataclass(frozen=True)
class VersionFigures:
    """The figures of one version, from one source and in one mode."""

    version: str
    source: Source
    mode: Mode | None
    figures: RunFigures


@dataclass(frozen=True)
class AgentOverview:
    """One agent's overview. Its `figures`, `trend` and `rules` cover live runs only."""

    agent: str
    reference: str | None
    since: datetime | None
    """The start of the period, or None for all time."""
    last_seen: datetime | None
    figures: RunFigures
    trend: list[TimeBucket]
    """Empty if no run has a start time."""
    rules: list[RuleCount]
    versions: list[VersionFigures]
    candidates: list[str]


def read_overview(
    warehouse: Warehouse, since: datetime | None, now: datetime, *, agent: str | None, widen: bool
) -> list[AgentOverview]:
    """Return the overview of one agent or of all, for the period from `since`.

    With `widen`, an agent that has no live run in the period is shown over all time.
    """

    def read(connection: Connection) -> list[AgentOverview]:
        _SQL.execute(connection, "views")
        _SQL.execute(connection, "periods", agent=agent, since=since, now=now, widen=widen)
        _SQL.execute(connection, "period_runs", buckets=BUCKETS)
        figures = _by_agent(_SQL.rows(connection, "figures"))
        rules = _by_agent(_SQL.rows(connection, "period_rules"))
        return [
            _overview(row, figures[name], rules[name], warehouse.config.agent(name))
            for row in _SQL.rows(connection, "period_agents")
            for name in [row["agent"]]
        ]

    return with_tables(warehouse, ("runs", "findings", "agents"), read, BROWSING)


def _by_agent(found: Sequence[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in found:
        grouped[row.pop("agent")].append(row)
    return grouped


def _overview(
    period: Row, figures: list[Row], rules: list[Row], settings: AgentConfig
) -> AgentOverview:
    versions = [
        VersionFigures(row["version"], row["source"], row["mode"], _figures(row))
        for row in figures
        if row["level"] == "version"
    ]
    retired = period["retired_versions"]
    in_traffic = [
        entry.version
        for entry in versions
        if entry.source != "replay" and entry.version not in retired
    ]
    named = dict.fromkeys([*settings.candidates, *in_traffic])
    return AgentOverview(
        agent=period["agent"],
        reference=period["reference"],
        since=period["since"],
        last_seen=period["last_seen"],
        figures=next((_figures(row) for row in figures if row["level"] == "whole"), RunFigures()),
        trend=_trend(period, [row for row in figures if row["level"] == "bucket"]),
        rules=[RuleCount(**row) for row in rules],
        versions=versions,
        candidates=[
            name for name in named if name not in (period["reference"], "human", "unversioned")
        ],
    )


def _figures(row: Row) -> RunFigures:
    return RunFigures(**{field.name: row[field.name] for field in fields(RunFigures)})


def _trend(period: Row, buckets: list[Row]) -> list[TimeBucket]:
    known = {row["bucket"]: _figures(row) for row in buckets if row["bucket"] is not None}
    if not known:
        return []
    first_s, length_s = period["first_s"], period["last_s"] - period["first_s"]
    width_s = math.ceil(length_s / BUCKETS)

    def edge(index: int) -> datetime:
        return datetime.fromtimestamp(first_s + index * width_s, UTC)

    return [
        TimeBucket(edge(index), edge(index + 1), known.get(index, RunFigures()))
        for index in range(math.ceil(length_s / width_s))
    ]
