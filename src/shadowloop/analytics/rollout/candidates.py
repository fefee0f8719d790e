"""Which candidates have a rollout."""

from shadowloop.analytics.gate.results import GateTarget
from shadowloop.analytics.queries import Queries, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.records.config import DEFAULTS

_SQL = Queries("shadowloop.analytics.rollout")


def candidates(derived: Derived, agent: str | None) -> list[GateTarget]:
    """Return those that are configured, and those that have been compared with the reference."""
    stored = with_tables(
        derived,
        ["agents", "pair_summaries"],
        lambda tables: _SQL.rows(tables, "candidates", agent=agent),
    )
    names = {(row["agent"], row["candidate"]) for row in stored}
    agents = {agent} if agent else {*derived.config.agents, *(name for name, _ in names)}
    for name in agents - {DEFAULTS}:
        names.update((name, candidate) for candidate in derived.config.agent(name).candidates)
    return [GateTarget(agent=name, candidate=candidate) for name, candidate in sorted(names)]
