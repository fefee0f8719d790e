"""Take out of the derived tables the traces whose facts were erased or have expired.

Only the holder of an assembler's lock changes its tables. So whoever removes facts posts a
`TableRemoval`, and each holder answers it at its next pass. `clear_tables` stands in for the
absent.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import orjson
from filelock import Timeout

from shadowloop.records.errors import DamageError, StoreError
from shadowloop.server.pipeline.tables import SCHEMAS
from shadowloop.server.pipeline.warehouse import Warehouse, code_version, decode_locations
from shadowloop.server.storage.backend import Lock, StorageBackend, StorageEntry
from shadowloop.server.storage.fact_reader import Watermarks
from shadowloop.server.storage.segments import Segments
from shadowloop.server.storage.state_files import REMOVALS, read_state, write_state
from shadowloop.server.storage.store import Store

_POSTED = f"{REMOVALS}/tables.json"
_LONGEST_DEBT_NS = 86_400 * 10**9

Reassemble = Callable[[Collection[str]], None]


@dataclass(frozen=True)
class TableRemoval:
    """With `up_to`, the traces' facts in later commits are still there."""

    id: str
    traces: list[str]
    up_to: Watermarks | None


def post(backend: StorageBackend, removal: TableRemoval, lock: Lock) -> None:
    """Post the removal unless it is posted. `lock` is the one on removals."""
    if _read(backend, _POSTED).get("id") != removal.id:
        write_state(backend, _POSTED, orjson.dumps(removal), lock)


def is_posted(backend: StorageBackend) -> bool:
    return bool(_read(backend, _POSTED))


def withdraw(backend: StorageBackend) -> None:
    backend.delete([StorageEntry(_POSTED)])


def enrol(warehouse: Warehouse, answered: str | None = None) -> None:
    """Before the first fact is read, so that a removal finds tables that have no rows yet."""
    note = {"code": code_version(), "answered": answered}
    write_state(warehouse.store.backend, _own_note(warehouse.segments), orjson.dumps(note))


def has_answered(backend: StorageBackend, key: str, removal: TableRemoval) -> bool:
    return _read(backend, _own_note(Segments(backend, key, {}))).get("answered") == removal.id


def follow_removals(warehouse: Warehouse, reassemble: Reassemble) -> None:
    """For the holder of the lock. `reassemble` appends a segment, from the facts alone."""
    backend, segments = warehouse.store.backend, warehouse.segments
    if owed := segments.state().get("owed"):
        _redo(segments, owed, reassemble)
    if posted := _read(backend, _POSTED):
        removal = TableRemoval(**posted)
        if not has_answered(backend, warehouse.key, removal):
            _redo(segments, removal.traces, reassemble)
            enrol(warehouse, removal.id)


def clear_tables(store: Store, key: str, removal: TableRemoval) -> bool:
    """Answer for tables of another configuration. False if their assembler is at work.

    What only that configuration can judge anew is left `owed`. Tables that another release made,
    or that nobody has used for a day, are deleted.
    """
    lock = store.lock(f"assembler-{key}")
    try:
        with lock.acquire(blocking=False):
            segments = Segments(store.backend, key, SCHEMAS, lock)
            try:
                is_ours = _read(store.backend, _own_note(segments)).get("code") == code_version()
                is_kept = is_ours and _leave_owed(segments, removal)
            except StoreError:
                is_kept = False  # they are damaged
            if is_kept:
                _drop_superseded(segments, removal.traces)
            else:
                segments.clear()
            return True
    except Timeout:
        return False


def _redo(segments: Segments, traces: Collection[str], reassemble: Reassemble) -> None:
    reassemble({row["trace_id"] for row in segments.look_up("index", "trace_id", traces)})
    if state := segments.state():
        # Totals have fallen. Counters and kept readings allow for that as they do for a rebuild.
        segments.revisions()
        segments.append({}, [], {**state, "built_ns": time.time_ns(), "owed": []})
    _drop_superseded(segments, traces)


def _leave_owed(segments: Segments, removal: TableRemoval) -> bool:
    """Supersede the traces' rows and their cases' comparisons, but for the index's bare keys."""
    revisions, state, now_ns = segments.revisions(), segments.state(), time.time_ns()
    owed_ns = state.get("owed_ns", now_ns)
    if not state or now_ns - owed_ns > _LONGEST_DEBT_NS:
        return False
    rows = segments.look_up("index", "trace_id", removal.traces)
    if removal.up_to is not None and _has_later_facts(rows, removal.up_to):
        return False
    if rows:
        renumbered: dict[str, int] = defaultdict(lambda: next(revisions))
        emptied = {"summary": None, "mark": None, "conversation_id": None}
        bare = [{**row, **emptied, "revision": renumbered[row["trace_id"]]} for row in rows]
        segments.append(
            {"index": bare},
            _revisions(rows) | _revisions(_comparisons(segments, rows)),
            {**state, "owed": sorted({*state.get("owed", ()), *renumbered}), "owed_ns": owed_ns},
        )
    return True


def _has_later_facts(rows: list[dict[str, Any]], up_to: Watermarks) -> bool:
    places = (place for row in rows if row["places"] for place in decode_locations(row["places"]))
    return any(place.commit > up_to.get(place.writer, 0) for place in places)


def _drop_superseded(segments: Segments, traces: Collection[str]) -> None:
    """A comparison lies no earlier than the rows by which it is found, so this can be resumed."""
    every = segments.look_up("index", "trace_id", traces, superseded_too=True)
    current = segments.look_up("index", "trace_id", traces)
    current += _comparisons(segments, every)
    every += _comparisons(segments, every, superseded_too=True)
    segments.drop(_revisions(every) - _revisions(current))
    segments.merge_small()
    segments.sweep(grace_s=0)


def _comparisons(
    segments: Segments, rows: list[dict[str, Any]], *, superseded_too: bool = False
) -> list[dict[str, Any]]:
    """The index's rows for the comparisons in these rows' cases."""
    cases = {row["case_key"] for row in rows if row["case_key"]}
    found = segments.look_up("index", "case_key", cases, superseded_too=superseded_too)
    return [row for row in found if row["trace_id"] is None]


def _revisions(rows: list[dict[str, Any]]) -> set[int]:
    return {row["revision"] for row in rows}


def _own_note(segments: Segments) -> str:
    return f"{segments.folder}/removals.json"


def _read(backend: StorageBackend, name: str) -> Mapping[str, Any]:
    try:
        return read_state(backend, name, orjson.loads) or {}
    except DamageError:
        return {}
