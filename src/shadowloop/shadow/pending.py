"""Which steps still want a shadow. It is all derived from the store, so a crash loses no work."""

import itertools
from collections.abc import Collection, Sequence

from filelock import Timeout

from shadowloop.analytics.queries import Row, rows, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.shadows import standing_outcomes
from shadowloop.records.runs import Run
from shadowloop.shadow.kept_history import load_whole_runs
from shadowloop.shadow.mirror import Mirror, P
from shadowloop.shadow.pairings import Pairing


def served_since_us(derived: Derived, digest: str) -> int | None:
    """When `serve` began to run with this candidate or judge, and has at each start since."""
    newest_first = with_tables(derived, ["starts"], lambda connection: rows(connection, "starts"))
    unbroken = itertools.takewhile(lambda start: digest in start["candidates"], newest_first)
    return min((start["started_us"] for start in unbroken), default=None)


def not_served(derived: Derived, digest: str, runs: list[Row]) -> list[Row]:
    """Leave to a running `serve` the runs that it will take, or they are paid for twice."""
    try:
        with derived.store.lock("serve").acquire(blocking=False):
            return runs
    except Timeout:
        since_us = served_since_us(derived, digest)
    if since_us is None:
        return runs
    return [run for run in runs if run["all_tried"] or (run["ended_us"] or 0) < since_us]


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
