"""Give each log record that held personal data to the run and the step in which it was written."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from shadowloop.assembly.spans import Event
from shadowloop.records.runs import Logged, Run


def with_logged(runs: Sequence[Run], records: Collection[Event]) -> list[Run]:
    """One that was written around the runs, as by a web handler, goes to the first."""
    logged: dict[str, list[Logged]] = {run.run_id: [] for run in runs}
    for record in sorted(records, key=lambda each: each.time_ns) if runs else ():
        at_ns, values = record.time_ns, record.values
        under_way = (
            run for run in runs if (run.started_ns or 0) <= at_ns <= (run.ended_ns or at_ns)
        )
        run = max(under_way, key=lambda run: run.started_ns or 0, default=runs[0])
        step = max(
            (each.number for each in run.steps if (each.started_ns or 0) <= at_ns), default=1
        )
        place = ":".join(str(values[key]) for key in sorted(values) if key.startswith("code."))
        kinds = tuple(str(values.get("kinds")).split())
        logged[run.run_id].append(Logged(step, kinds, place or None))
    return [replace(run, logged=tuple(logged[run.run_id])) for run in runs]
