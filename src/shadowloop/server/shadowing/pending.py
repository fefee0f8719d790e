"""Which steps still need a shadow, and why other runs are passed over."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from shadowloop.records.errors import counted
from shadowloop.records.runs import Run
from shadowloop.server.analytics.queries import Connection, Row, rows, sql_text, with_tables
from shadowloop.server.candidates.requests import load_whole_runs
from shadowloop.server.facts.outcomes import Outcome
from shadowloop.server.pipeline.shadows import effective_outcomes
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import (
    NOT_LABELLED,
    NOT_SAMPLED,
    Experiment,
    active_since_us,
)
from shadowloop.server.shadowing.mirror import Mirror, MirrorPart

_ROWS_AT_A_TIME = 2048


def pending_runs(
    connection: Connection, pairing: Experiment, **bounds: object
) -> tuple[list[Row], Counter[str]]:
    """The runs that it takes, and why it leaves out the others, which are never all in memory."""
    whose = {"agent": pairing.agent, "candidate": pairing.name, "is_control": pairing.is_control}
    parameters = {**whose, "definition": pairing.candidate.definition, **bounds}
    chosen, left_out = [], Counter[str]()
    found = connection.sql(sql_text("pending"), params=parameters)
    for batch in found.to_arrow_reader(_ROWS_AT_A_TIME):
        for run in batch.to_pylist():
            if reason := pairing.why_left_out(run):
                left_out[reason] += 1
            else:
                chosen.append(run)
    return chosen, left_out


class PendingPart(NamedTuple):
    """A step or turn to mirror, with its prompt."""

    run: Run
    part: MirrorPart
    earlier: Outcome | None
    """The unsettled outcome that it has."""
    control: Outcome | None
    """The control's outcome, if it has one yet."""


def load_parts(
    warehouse: Warehouse,
    pairing: Experiment,
    mirror: Mirror[Any],
    runs: Sequence[Row],
    unsettled: Collection[str],
) -> list[PendingPart]:
    """Return these runs' steps or turns that have no outcome, or an unsettled one.

    Args:
        unsettled: The results, and the starts of reasons, that are tried again.
    """
    recorded = load_whole_runs(warehouse, {row["trace_id"] for row in runs})
    definition, reasons = pairing.candidate.definition, tuple(unsettled)
    control = warehouse.config.agent(pairing.agent).control_for(pairing.name)
    control_definition = control.definition if control and not pairing.is_control else ""
    parts = []
    for run, trace in filter(None, (recorded.get(row["run_id"]) for row in runs)):
        outcomes = [outcome for outcome in trace.outcomes if outcome.run_id == run.run_id]
        standing = effective_outcomes(run, outcomes)
        for part in mirror.parts(run, trace.runs):
            known = standing.get((pairing.name, definition, part.step_id))
            if not known or known.result in unsettled or (known.reason or "").startswith(reasons):
                key = run.version or "unversioned", control_definition, part.step_id
                parts.append(PendingPart(run, part, known, standing.get(key)))
    return parts


REASONS = {
    "earlier": "they came before it was added; `shadowloop shadow` mirrors them",
    "history": (
        "they were imported, or their sender's clock is over 26 hours behind; "
        "`shadowloop shadow` mirrors them"
    ),
    "incomplete": "some of their spans never came",
    "no_steps": "they have no model calls",
    "other_version": "they are of another version than the reference",
    "labels": NOT_LABELLED,
    "sample": NOT_SAMPLED,
}
"""The explanation of each reason, by the name that `/metrics` gives it."""

_TABLES = ("runs", "agents", "shadow_steps")
_QUIET_US = 600 * 10**6  # An incomplete run that was heard of since may still be going.


class Coverage(NamedTuple):
    pending_steps: int
    passed_over: Counter[str]
    """Runs, by their key in `REASONS`."""


def unmirrorable_runs(warehouse: Warehouse, pairing: Experiment) -> Counter[str]:
    """Return the runs that are passed over for another reason than `sample` or `only`."""
    since_us = active_since_us(warehouse, pairing.digest(warehouse.config))
    return with_tables(warehouse, _TABLES, lambda tables: _unmirrorable(tables, pairing, since_us))


def read_coverage(warehouse: Warehouse, pairing: Experiment) -> Coverage:
    """Return the steps that wait for a candidate, and the runs that are passed over."""
    since_us = active_since_us(warehouse, pairing.digest(warehouse.config))

    def read(tables: Connection) -> Coverage:
        pending, left_out = pending_runs(
            tables, pairing, unsettled=[], after_revision=0, ended_after_us=since_us
        )
        not_chosen = Counter(labels=left_out[NOT_LABELLED], sample=left_out[NOT_SAMPLED])
        return Coverage(
            sum(run["steps"] for run in pending),
            _unmirrorable(tables, pairing, since_us) + not_chosen,
        )

    return with_tables(warehouse, _TABLES, read)


def describe(pairing: Experiment, reason: str, runs: int) -> str:
    whose = f"{counted(runs, 'run')} of {pairing.agent}"
    return f"{whose} not mirrored to {pairing.title}: {REASONS[reason]}"


def _unmirrorable(tables: Connection, pairing: Experiment, since_us: int | None) -> Counter[str]:
    found = rows(
        tables,
        "passed_over",
        agent=pairing.agent,
        candidate=pairing.name,
        definition=pairing.candidate.definition,
        since_us=since_us,
        quiet_since_us=time.time_ns() // 1000 - _QUIET_US,
    )
    return Counter({row["reason"]: row["runs"] for row in found})
