"""Taking out of the derived tables the traces whose facts were erased or have expired.

Only the holder of an assembler's lock changes its tables. So whoever removes facts posts a
`TableRemoval`, and each holder answers it at its next pass. `clear_tables` answers for the tables
that have no assembler.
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

_REQUEST_FILE = f"{REMOVALS}/tables.json"
_MAX_PENDING_NS = 86_400 * 10**9

Reassemble = Callable[[Collection[str]], None]


@dataclass(frozen=True)
class TableRemoval:
    """A request to remove traces. With `up_to`, their facts in later commits are still there."""

    id: str
    traces: list[str]
    up_to: Watermarks | None


def post(backend: StorageBackend, removal: TableRemoval, lock: Lock) -> None:
    """Post the removal unless it is posted. `lock` is the one on removals."""
    if _read(backend, _REQUEST_FILE).get("id") != removal.id:
        write_state(backend, _REQUEST_FILE, orjson.dumps(removal), lock)


def is_posted(backend: StorageBackend) -> bool:
    """Return whether a removal is waiting to be answered."""
    return bool(_read(backend, _REQUEST_FILE))


def withdraw(backend: StorageBackend) -> None:
    """Delete the posted removal, once all tables have answered it."""
    backend.delete([StorageEntry(_REQUEST_FILE)])


def register_tables(warehouse: Warehouse, answered: str | None = None) -> None:
    """Record which code makes these tables, and which removal they have answered.

    Call it before the first fact is read, so that a removal finds tables that have no rows yet.
    """
    answer = {"code": code_version(), "answered": answered}
    write_state(warehouse.store.backend, _answer_file(warehouse.segments), orjson.dumps(answer))


def has_answered(backend: StorageBackend, key: str, removal: TableRemoval) -> bool:
    """Return whether the tables with this key are rid of the removal's traces."""
    return _read(backend, _answer_file(Segments(backend, key, {}))).get("answered") == removal.id


def apply_removals(warehouse: Warehouse, reassemble: Reassemble) -> None:
    """Apply the posted removal and any deferred ones. For the holder of the assembler's lock.

    `reassemble` appends a segment that is made from the facts alone.
    """
    backend, segments = warehouse.store.backend, warehouse.segments
    if pending := segments.state().get("owed"):
        _redo(segments, pending, reassemble)
    if posted := _read(backend, _REQUEST_FILE):
        removal = TableRemoval(**posted)
        if not has_answered(backend, warehouse.key, removal):
            _redo(segments, removal.traces, reassemble)
            register_tables(warehouse, removal.id)


def clear_tables(store: Store, key: str, removal: TableRemoval) -> bool:
    """Answer for the tables of another configuration. Return False if their assembler is at work.

    What only that configuration can assemble again is deferred, under `owed` in the state. Tables
    that another release made, or that nobody has used for a day, are deleted.
    """
    lock = store.lock(f"assembler-{key}")
    try:
        with lock.acquire(blocking=False):
            segments = Segments(store.backend, key, SCHEMAS, lock)
            try:
                is_same_code = (
                    _read(store.backend, _answer_file(segments)).get("code") == code_version()
                )
                is_kept = is_same_code and _defer_reassembly(segments, removal)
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
        # Totals have fallen. Counters and cached results allow for that as they do for a rebuild.
        segments.revisions()
        segments.append({}, [], {**state, "built_ns": time.time_ns(), "owed": []})
    _drop_superseded(segments, traces)


def _defer_reassembly(segments: Segments, removal: TableRemoval) -> bool:
    """Supersede the traces' rows and their cases' comparisons, but for the index's bare keys."""
    revisions, state, now_ns = segments.revisions(), segments.state(), time.time_ns()
    pending_since_ns = state.get("owed_ns", now_ns)
    if not state or now_ns - pending_since_ns > _MAX_PENDING_NS:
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
            {
                **state,
                "owed": sorted({*state.get("owed", ()), *renumbered}),
                "owed_ns": pending_since_ns,
            },
        )
    return True


def _has_later_facts(rows: list[dict[str, Any]], up_to: Watermarks) -> bool:
    locations = (
        location for row in rows if row["places"] for location in decode_locations(row["places"])
    )
    return any(location.commit > up_to.get(location.writer, 0) for location in locations)


def _drop_superseded(segments: Segments, traces: Collection[str]) -> None:
    """Rewrite the segments without the superseded rows of these traces.

    A comparison lies no earlier than the rows by which it is found, so this can be resumed.
    """
    all_rows = segments.look_up("index", "trace_id", traces, superseded_too=True)
    current = segments.look_up("index", "trace_id", traces)
    current += _comparisons(segments, all_rows)
    all_rows += _comparisons(segments, all_rows, superseded_too=True)
    segments.drop(_revisions(all_rows) - _revisions(current))
    segments.merge_small()
    segments.sweep(grace_s=0)


def _comparisons(
    segments: Segments, rows: list[dict[str, Any]], *, superseded_too: bool = False
) -> list[dict[str, Any]]:
    """Return the index's rows for the comparisons in these rows' cases."""
    cases = {row["case_key"] for row in rows if row["case_key"]}
    found = segments.look_up("index", "case_key", cases, superseded_too=superseded_too)
    return [row for row in found if row["trace_id"] is None]


def _revisions(rows: list[dict[str, Any]]) -> set[int]:
    return {row["revision"] for row in rows}


def _answer_file(segments: Segments) -> str:
    return f"{segments.folder}/removals.json"


def _read(backend: StorageBackend, name: str) -> Mapping[str, Any]:
    try:
        return read_state(backend, name, orjson.loads) or {}
    except DamageError:
        return {}
