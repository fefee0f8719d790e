"""Which steps still want a shadow. It is all derived from the store, so a crash loses no work."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from shadowloop.analytics.queries import Connection, Row, sql_text
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.shadows import standing_outcomes
from shadowloop.records.outcomes import Outcome
from shadowloop.records.runs import Run
from shadowloop.shadow.kept_history import load_whole_runs
from shadowloop.shadow.mirror import Mirror, Part
from shadowloop.shadow.pairings import Pairing

_ROWS_AT_A_TIME = 2048


def pending_runs(
    connection: Connection, pairing: Pairing, **bounds: object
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
    part: Part
    earlier: Outcome | None
    """The unsettled outcome that it has."""
    control: Outcome | None
    """The control's outcome, if it has one yet."""


def load_parts(
    derived: Derived,
    pairing: Pairing,
    mirror: Mirror[Any],
    runs: Sequence[Row],
    unsettled: Collection[str],
) -> list[PendingPart]:
    """Return these runs' steps or turns that have no outcome, or an unsettled one.

    Args:
        unsettled: The results, and the starts of reasons, that are tried again.
    """
    recorded = load_whole_runs(derived, {row["trace_id"] for row in runs})
    definition, reasons = pairing.candidate.definition, tuple(unsettled)
    control = derived.config.agent(pairing.agent).control_for(pairing.name)
    control_definition = control.definition if control and not pairing.is_control else ""
    parts = []
    for run, trace in filter(None, (recorded.get(row["run_id"]) for row in runs)):
        outcomes = [outcome for outcome in trace.outcomes if outcome.run_id == run.run_id]
        standing = standing_outcomes(run, outcomes)
        for part in mirror.parts(run, trace.runs):
            known = standing.get((pairing.name, definition, part.step_id))
            if not known or known.result in unsettled or (known.reason or "").startswith(reasons):
                key = run.version or "unversioned", control_definition, part.step_id
                parts.append(PendingPart(run, part, known, standing.get(key)))
    return parts
