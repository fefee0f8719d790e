"""The entry point of loop analytics, which loads the figures and adds notes on their limits."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from datetime import datetime
from itertools import groupby

from shadowloop.records.errors import InputError, counted
from shadowloop.server.analytics.loops.figures import Loops, Projection, Reliability, Slice
from shadowloop.server.analytics.loops.slices import (
    DAY_S,
    DEPTH_EDGES,
    MAX_SLICES,
    SHARE_EDGES,
    SliceRows,
    Slicing,
    build_slice,
    length_of_time,
    why_no_projection,
)
from shadowloop.server.analytics.notes import no_such_agent
from shadowloop.server.analytics.queries import ANALYSING, Connection, Queries, Row, with_tables
from shadowloop.server.config.root import Config
from shadowloop.server.pipeline.warehouse import Warehouse

_NESTED_TABLES = ("by_steps", "by_turns", "by_window_share", "by_tool")


_SQL = Queries("shadowloop.server.analytics.loops")
_MAX_LABELS = 20
_BAND_EDGES_BY_MEASURE = {
    **dict.fromkeys(("success", "after_error", "without_error", "recovered"), ()),
    "steps": DEPTH_EDGES,
    "turns": DEPTH_EDGES,
    "window_share": SHARE_EDGES,
}


def live_agents(warehouse: Warehouse) -> list[str]:
    """Return the agents that have live runs, the busiest first."""
    known = with_tables(warehouse, ("runs",), lambda connection: _SQL.rows(connection, "agents"))
    return [row["agent"] for row in known if row["live_runs"]]


def read_loops(
    warehouse: Warehouse,
    agent: str | None = None,
    since: datetime | None = None,
    by: str = "version",
) -> list[Loops]:
    """Return the loop figures of one agent or of all, sliced by `by`.

    Raises `InputError` if `agent` has no runs.
    """
    slicing = Slicing(by)

    def query(connection: Connection) -> list[Loops]:
        if agent is not None:
            known = _SQL.rows(connection, "agents")
            if all(row["agent"] != agent for row in known):
                raise InputError(no_such_agent(agent, known))
        return query_loops(connection, warehouse.config, agent, since, slicing)

    return with_tables(warehouse, ("runs", "trial_runs", "steps", "tool_calls"), query, ANALYSING)


def query_loops(
    connection: Connection,
    config: Config,
    agent: str | None,
    since: datetime | None,
    slicing: Slicing,
) -> list[Loops]:
    """Like `read_loops`, for a caller that already has the tables open."""
    since_us = int(since.timestamp() * 1e6) if since else None
    _SQL.execute(connection, "scope_runs", agent=agent)
    _SQL.execute(
        connection,
        "scope_tasks",
        since_us=since_us,
        by=slicing.by,
        label_pointer=slicing.label_pointer,
    )
    _SQL.execute(connection, "scope_slice_ranks", max_slices=MAX_SLICES)
    _SQL.execute(connection, "scope_slices")
    _SQL.execute(connection, "scope_calls")

    labels = {
        row["agent"]: row["names"]
        for row in _SQL.rows(connection, "labels", max_labels=_MAX_LABELS)
    }
    agents = [row["agent"] for row in _SQL.rows(connection, "agents")]
    costs = [config.agent(name).failure_cost_usd for name in agents]
    slices = {
        (row["agent"], row["slice_rank"]): SliceRows(row)
        for row in _SQL.rows(connection, "slices", agents=agents, failure_costs=costs)
    }
    for measure, edges in _BAND_EDGES_BY_MEASURE.items():
        for row in _SQL.rows(connection, "rates", measure=measure, edges=edges):
            slices[row["agent"], row["slice_rank"]].rates.append(row)
    for row in _SQL.rows(connection, "lengths"):
        slices[row["agent"], row["slice_rank"]].lengths.append(row)
    for row in _SQL.rows(connection, "retries"):
        slices[row["agent"], row["slice_rank"]].retries.append(row)
    return [
        _loops(
            name,
            list(agent_rows),
            config.agent(name).failure_cost_usd,
            slicing,
            labels.get(name, []),
        )
        for name, agent_rows in groupby(slices.values(), lambda rows: rows.totals["agent"])
    ]


def flat_tables(agents: Sequence[Loops]) -> dict[str, list[Row]]:
    """Return the figures as flat tables.

    Each row begins with its `agent`, and with the `kind` and `name` of its slice.
    """
    tables: dict[str, list[Row]] = {name: [] for name in ("slices", *_NESTED_TABLES, "notes")}
    for loops in agents:
        for part in (loops.overall, *loops.slices):
            row = asdict(part)
            key = {"agent": loops.agent, "kind": part.kind, "name": part.name}
            for name in _NESTED_TABLES:
                tables[name] += [{**key, **item} for item in row.pop(name)]
            # Absent parts keep their columns, so that a frame has the same ones on any data.
            row["reliability"] = row["reliability"] or _blank(Reliability)
            row["costs"]["projection"] = row["costs"]["projection"] or _blank(Projection)
            tables["slices"].append({**key, "basis": loops.basis, **row})
        notes = list(loops.notes)
        if loops.why_no_projection:
            notes.append(f"No projection: {loops.why_no_projection}.")
        tables["notes"] += [{"agent": loops.agent, "note": note} for note in notes]
    return tables


def _loops(
    agent: str,
    rows: Sequence[SliceRows],
    failure_cost_usd: float | None,
    slicing: Slicing,
    labels: list[str],
) -> Loops:
    """Return one agent's figures. The first of `rows` covers the whole agent.

    Every slice uses the agent's time span, so that their projections add up.
    """
    totals = rows[0].totals
    why_not = why_no_projection(totals["span_s"], totals["timed"])
    span_s = None if why_not else totals["span_s"]
    overall, *slices = (build_slice(slice_rows, failure_cost_usd, span_s) for slice_rows in rows)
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
            *_outcome_notes(overall),
            *_cost_notes(overall, totals["timed"]),
            *_slice_notes(slicing, totals["names"], labels, slices),
        ],
        overall=overall,
        slices=slices,
    )


def _blank(record: type[Reliability | Projection]) -> Row:
    return dict.fromkeys(field.name for field in fields(record))


def _outcome_notes(overall: Slice) -> Iterator[str]:
    unknown = overall.tasks - overall.success.total
    if not overall.labelled:
        yield (
            "No run has a success label, so success here only means ending without an error or a "
            "trip. Label runs with sl.annotate(success=...)."
        )
    elif unknown:
        min_rate = overall.success.hits / overall.tasks
        max_rate = 1 - overall.costs.failures / overall.tasks
        yield (
            f"Success rates leave out {counted(unknown, 'task')} with no label. "
            f"Of all {overall.tasks:,}, between {min_rate:.1%} and {max_rate:.1%} succeeded."
        )


def _cost_notes(overall: Slice, timed_tasks: int) -> Iterator[str]:
    costs = overall.costs
    if costs.priced_tasks < overall.tasks and (costs.priced_tasks or costs.failures_usd):
        yield (
            f"Model spend leaves out {counted(overall.tasks - costs.priced_tasks, 'task')} with no "
            f"usage or no known price, {costs.failures - costs.priced_failures:,} of them failed."
        )
    if costs.projection and timed_tasks < overall.tasks:
        untimed = counted(overall.tasks - timed_tasks, "task")
        yield f"Projections leave out {untimed} with no time."
    if costs.projection and costs.projection.span_s < 7 * DAY_S:
        span = length_of_time(costs.projection.span_s)
        yield f"Projections rest on {span}: less than a week, so other weekdays may differ."


def _slice_notes(
    slicing: Slicing, names: int, labels: Sequence[str], slices: Sequence[Slice]
) -> Iterator[str]:
    if names > MAX_SLICES:
        yield (
            f"{slicing.noun} has {names:,} values: the {MAX_SLICES} with most tasks are shown, "
            "and the others together."
        )
    if slicing.label and all(part.kind == "unknown" for part in slices):
        present = f"The labels are {', '.join(labels)}." if labels else "No run has any."
        yield f'No run has the label "{slicing.label}". {present}'
