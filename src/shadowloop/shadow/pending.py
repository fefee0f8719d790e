"""Which steps still want a shadow. It is all derived from the store, so a crash loses no work."""

from collections.abc import Collection, Sequence

from shadowloop.analytics.queries import Row
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.shadows import standing_outcomes
from shadowloop.records.runs import Run
from shadowloop.shadow.kept_history import load_whole_runs
from shadowloop.shadow.mirror import Mirror, P
from shadowloop.shadow.pairings import Pairing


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
