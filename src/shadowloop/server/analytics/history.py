"""Each candidate's history, as it is stored in `history/`.

It holds names, digests and the gate's reasons, and so no text from a conversation. That is why it
outlasts retention and erasure.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import pyarrow as pa
from pydantic import TypeAdapter

from shadowloop.records.base import derive_id
from shadowloop.records.errors import DamageError
from shadowloop.server.storage.backend import Lock
from shadowloop.server.storage.state_files import read_state, write_state
from shadowloop.server.storage.store import Store

log = logging.getLogger(__name__)

_FOLDER = "history"

HistoryEvent = Literal["added", "redefined", "removed", "verdict"]


@dataclass(frozen=True, kw_only=True)
class HistoryEntry:
    """A change of a candidate's definition or of its verdict. The field names are stored."""

    changed_at: datetime
    event: HistoryEvent
    reason: str
    definition: str | None = None
    verdict: str | None = None
    reference: str | None = None
    basis: str | None = None


@dataclass(frozen=True)
class History:
    """One candidate's entries, the oldest first. The field names are stored."""

    agent: str
    candidate: str
    entries: tuple[HistoryEntry, ...] = ()
    definition: str | None = None
    """The definition that was last configured, or None if the candidate is not configured now."""
    parts: Mapping[str, str] = field(default_factory=dict)
    """A digest of each key of that definition, to tell later which keys were edited."""


_CODEC = TypeAdapter(History)
_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("agent", "candidate"), pa.string()),
        "changed_at": pa.timestamp("us", "UTC"),
        **dict.fromkeys(("event", "verdict", "reason", "definition"), pa.string()),
        **dict.fromkeys(("reference", "basis"), pa.string()),
    }
)


def read_history(store: Store, agent: str, candidate: str) -> History:
    """Return a candidate's history, which is empty if none was recorded."""
    return _read(store, _file(agent, candidate)) or History(agent, candidate)


def read_histories(store: Store) -> list[History]:
    """Return the history of every candidate that has one."""
    names = sorted(entry.last_part for entry in store.backend.listing(_FOLDER))
    found = (_read(store, f"{_FOLDER}/{name}") for name in names if name.endswith(".json"))
    return [history for history in found if history]


def write_history(store: Store, history: History, lock: Lock) -> None:
    name = _file(history.agent, history.candidate)
    write_state(store.backend, name, _CODEC.dump_json(history), lock)


def history_table(store: Store) -> pa.Table:
    """Return the rows of the view `candidate_history`."""
    rows = [
        {"agent": history.agent, "candidate": history.candidate, **vars(entry)}
        for history in read_histories(store)
        for entry in history.entries
    ]
    return pa.Table.from_pylist(rows, _SCHEMA)


def _file(agent: str, candidate: str) -> str:
    return f"{_FOLDER}/{derive_id(agent, candidate)}.json"


def _read(store: Store, name: str) -> History | None:
    """Return a file's history. A damaged one must not take the candidate's page with it."""
    try:
        advice = "That candidate's history starts again."
        return read_state(store.backend, name, _CODEC.validate_json, advice)
    except DamageError as error:
        log.warning("%s", error)
        return None
