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

_ROWS_PER_BATCH = 2048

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
_QUIET_US = 600 * 10**6  # An incomplete run with a newer span may still be going.


def pending_runs(
    connection: Connection, experiment: Experiment, **bounds: object
) -> tuple[list[Row], Counter[str]]:
    """Return the sampled pending runs, and a count of the others by why they are left out.

    The others are never all in memory. `bounds` are the remaining parameters of the query.
    """
    identity = {
        "agent": experiment.agent,
        "candidate": experiment.name,
        "is_control": experiment.is_control,
    }
    parameters = {**identity, "definition": experiment.candidate.definition, **bounds}
    chosen, left_out = [], Counter[str]()
    found = connection.sql(sql_text("pending"), params=parameters)
    for batch in found.to_arrow_reader(_ROWS_PER_BATCH):
        for run in batch.to_pylist():
            if reason := experiment.why_left_out(run):
                left_out[reason] += 1
            else:
                chosen.append(run)
    return chosen, left_out


class PendingPart(NamedTuple):
    """A step or turn to mirror, with its prompt."""

    run: Run
    part: MirrorPart
    earlier: Outcome | None
    """Its outcome from an earlier try, if it has one."""
    control: Outcome | None
    """The control's outcome, if it has one yet."""


def load_parts(
    warehouse: Warehouse,
    experiment: Experiment,
    mirror: Mirror[Any],
    runs: Sequence[Row],
    retryable: Collection[str],
) -> list[PendingPart]:
    """Return these runs' steps or turns that have no outcome, or a retryable one.

    Args:
        retryable: The results, and the starts of reasons, that are tried again.
    """
    recorded = load_whole_runs(warehouse, {row["trace_id"] for row in runs})
    definition, reasons = experiment.candidate.definition, tuple(retryable)
    control = warehouse.config.agent(experiment.agent).control_for(experiment.name)
    control_definition = control.definition if control and not experiment.is_control else ""
    parts = []
    for run, trace in filter(None, (recorded.get(row["run_id"]) for row in runs)):
        outcomes = [outcome for outcome in trace.outcomes if outcome.run_id == run.run_id]
        effective = effective_outcomes(run, outcomes)
        for part in mirror.parts(run, trace.runs):
            earlier = effective.get((experiment.name, definition, part.step_id))
            if (
                not earlier
                or earlier.result in retryable
                or (earlier.reason or "").startswith(reasons)
            ):
                key = run.version or "unversioned", control_definition, part.step_id
                parts.append(PendingPart(run, part, earlier, effective.get(key)))
    return parts


class Coverage(NamedTuple):
    """How much of an agent's traffic a candidate has yet to see, or will never see."""

    pending_steps: int
    passed_over: Counter[str]
    """Runs, by their key in `REASONS`."""


def unmirrorable_runs(warehouse: Warehouse, experiment: Experiment) -> Counter[str]:
    """Return the runs that are passed over for another reason than `sample` or `only`."""
    since_us = active_since_us(warehouse, experiment.digest(warehouse.config))
    return with_tables(
        warehouse, _TABLES, lambda tables: _unmirrorable(tables, experiment, since_us)
    )


def read_coverage(warehouse: Warehouse, experiment: Experiment) -> Coverage:
    """Return the steps that wait for a candidate, and the runs that are passed over."""
    since_us = active_since_us(warehouse, experiment.digest(warehouse.config))

    def read(tables: Connection) -> Coverage:
        pending, left_out = pending_runs(
            tables, experiment, unsettled=[], after_revision=0, ended_after_us=since_us
        )
        not_chosen = Counter(labels=left_out[NOT_LABELLED], sample=left_out[NOT_SAMPLED])
        return Coverage(
            sum(run["steps"] for run in pending),
            _unmirrorable(tables, experiment, since_us) + not_chosen,
        )

    return with_tables(warehouse, _TABLES, read)


def describe(experiment: Experiment, reason: str, runs: int) -> str:
    """Return a sentence on why so many runs were not mirrored. `reason` is a key of `REASONS`."""
    identity = f"{counted(runs, 'run')} of {experiment.agent}"
    return f"{identity} not mirrored to {experiment.title}: {REASONS[reason]}"


def _unmirrorable(tables: Connection, experiment: Experiment, since_us: int | None) -> Counter[str]:
    found = rows(
        tables,
        "passed_over",
        agent=experiment.agent,
        candidate=experiment.name,
        definition=experiment.candidate.definition,
        since_us=since_us,
        quiet_since_us=time.time_ns() // 1000 - _QUIET_US,
    )
    return Counter({row["reason"]: row["runs"] for row in found})
