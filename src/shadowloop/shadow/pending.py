"""Which steps still want a shadow. It is all derived from the store, so a crash loses no work."""

from collections import Counter
from collections.abc import Collection, Sequence

from shadowloop.analytics.queries import Connection, Row, sql_text
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.shadows import standing_outcomes
from shadowloop.records.runs import Run
from shadowloop.shadow.kept_history import load_whole_runs
from shadowloop.shadow.mirror import Mirror, P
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


def load_parts(
    derived: Derived,
    pairing: Pairing,
    mirror: Mirror[P],
    runs: Sequence[Row],
    unsettled: Collection[str],
) -> list[tuple[Run, P]]:
    """These runs' steps or turns, with their prompts, that have no outcome or an unsettled one."""
    recorded = load_whole_runs(derived, {row["trace_id"] for row in runs})
    definition = pairing.candidate.definition
    parts = []
    for run, trace in filter(None, (recorded.get(row["run_id"]) for row in runs)):
        outcomes = [outcome for outcome in trace.outcomes if outcome.run_id == run.run_id]
        standing = standing_outcomes(run, outcomes)
        for part in mirror.parts(run, trace.runs):
            known = standing.get((pairing.name, definition, part.step_id))
            if known is None or known.result in unsettled:
                parts.append((run, part))
    return parts
