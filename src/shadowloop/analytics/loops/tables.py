"""The loop figures as flat tables, for pandas."""

from collections.abc import Sequence
from dataclasses import asdict, fields

from shadowloop.analytics.loops.figures import Loops, Projection, Reliability
from shadowloop.analytics.queries import Row

_LISTS = ("by_steps", "by_turns", "by_window_share", "by_tool")


def flat_tables(every: Sequence[Loops]) -> dict[str, list[Row]]:
    """Each row begins with its `agent` and with the `kind` and `name` of its slice."""
    tables: dict[str, list[Row]] = {name: [] for name in ("slices", *_LISTS, "notes")}
    for loops in every:
        for part in (loops.overall, *loops.slices):
            row = asdict(part)
            key = {"agent": loops.agent, "kind": part.kind, "name": part.name}
            for name in _LISTS:
                tables[name] += [{**key, **each} for each in row.pop(name)]
            # Absent parts keep their columns, so that a frame has the same ones on any data.
            row["reliability"] = row["reliability"] or _blank(Reliability)
            row["costs"]["projection"] = row["costs"]["projection"] or _blank(Projection)
            tables["slices"].append({**key, "basis": loops.basis, **row})
        notes = list(loops.notes)
        if loops.why_no_projection:
            notes.append(f"No projection: {loops.why_no_projection}.")
        tables["notes"] += [{"agent": loops.agent, "note": note} for note in notes]
    return tables


def _blank(record: type[Reliability | Projection]) -> Row:
    return dict.fromkeys(field.name for field in fields(record))
