"""Read the loop figures of each agent that has live runs."""

from collections.abc import Sequence
from datetime import datetime
from itertools import groupby

from shadowloop.analytics.loops import caveats, projection
from shadowloop.analytics.loops.figures import Loops
from shadowloop.analytics.loops.slices import DEPTH_EDGES, SHARE_EDGES, SliceRows, build_slice
from shadowloop.analytics.loops.slicing import MOST_SLICES, Slicing
from shadowloop.analytics.notes import no_such_agent
from shadowloop.analytics.queries import ANALYSING, Connection, Queries, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.records.config import Config
from shadowloop.records.errors import InputError

_SQL = Queries("shadowloop.analytics.loops")
_MOST_LABELS = 20
_MEASURES = {
    **dict.fromkeys(("success", "after_error", "without_error", "recovered"), ()),
    "steps": DEPTH_EDGES,
    "turns": DEPTH_EDGES,
    "window_share": SHARE_EDGES,
}


def live_agents(derived: Derived) -> list[str]:
    """The busiest first."""
    known = with_tables(derived, ("runs",), lambda connection: _SQL.rows(connection, "agents"))
    return [row["agent"] for row in known if row["live_runs"]]


def read_loops(
    derived: Derived, agent: str | None = None, since: datetime | None = None, by: str = "version"
) -> list[Loops]:
    slicing = Slicing(by)

    def query(connection: Connection) -> list[Loops]:
        if agent is not None:
            known = _SQL.rows(connection, "agents")
            if all(row["agent"] != agent for row in known):
                raise InputError(no_such_agent(agent, known))
        return query_loops(connection, derived.config, agent, since, slicing)

    return with_tables(derived, ("runs", "trial_runs", "steps", "tool_calls"), query, ANALYSING)


def query_loops(
    connection: Connection,
    config: Config,
    agent: str | None,
    since: datetime | None,
    slicing: Slicing,
) -> list[Loops]:
    """For a caller that has the tables open already."""
    since_us = int(since.timestamp() * 1e6) if since else None
    _SQL.execute(connection, "scope_runs", agent=agent)
    _SQL.execute(
        connection,
        "scope_tasks",
        since_us=since_us,
        by=slicing.by,
        label_pointer=slicing.label_pointer,
    )
    _SQL.execute(connection, "scope_places", most_slices=MOST_SLICES)
    _SQL.execute(connection, "scope_slices")
    _SQL.execute(connection, "scope_calls")

    labels = {
        row["agent"]: row["names"]
        for row in _SQL.rows(connection, "labels", most_labels=_MOST_LABELS)
    }
    agents = [row["agent"] for row in _SQL.rows(connection, "agents")]
    costs = [config.agent(name).failure_cost_usd for name in agents]
    slices = {
        (row["agent"], row["place"]): SliceRows(row)
        for row in _SQL.rows(connection, "slices", agents=agents, failure_costs=costs)
    }
    for measure, edges in _MEASURES.items():
        for row in _SQL.rows(connection, "rates", measure=measure, edges=edges):
            slices[row["agent"], row["place"]].rates.append(row)
    for row in _SQL.rows(connection, "lengths"):
        slices[row["agent"], row["place"]].lengths.append(row)
    for row in _SQL.rows(connection, "retries"):
        slices[row["agent"], row["place"]].retries.append(row)
    return [
        _loops(name, list(own), config.agent(name).failure_cost_usd, slicing, labels.get(name, []))
        for name, own in groupby(slices.values(), lambda rows: rows.totals["agent"])
    ]


def _loops(
    agent: str,
    rows: Sequence[SliceRows],
    failure_cost_usd: float | None,
    slicing: Slicing,
    labels: list[str],
) -> Loops:
    """The first of `rows` is of the whole agent. Every slice takes its span, so they add up."""
    whole = rows[0].totals
    why_not = projection.why_not(whole["span_s"], whole["timed"])
    span_s = None if why_not else whole["span_s"]
    overall, *slices = (build_slice(each, failure_cost_usd, span_s) for each in rows)
    if not (why_not or overall.costs.projection):
        why_not = "no failure has a known price, and failure_cost_usd is not set"
    return Loops(
        agent=agent,
        by=slicing.by,
        labels=labels,
        basis="labels" if overall.labelled else "endings",
        failure_cost_usd=failure_cost_usd,
        why_no_projection=why_not,
        notes=[
            *caveats.on_outcomes(overall),
            *caveats.on_costs(overall, whole["timed"]),
            *caveats.on_slices(slicing, whole["names"], labels, slices),
        ],
        overall=overall,
        slices=slices,
    )
