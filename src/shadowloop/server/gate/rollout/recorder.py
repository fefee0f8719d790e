"""Records each candidate's history in `serve`, whether or not anyone asks for a verdict.

One process at a time records, and it compares with what is stored. A change is therefore recorded
once, however many replicas and restarts there are.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime

from shadowloop.server.analytics.cache import TimeAllowance
from shadowloop.server.analytics.history import (
    History,
    HistoryEntry,
    HistoryEvent,
    read_histories,
    write_history,
)
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.gate.query import read_gate
from shadowloop.server.gate.results import GateResult
from shadowloop.server.gate.rollout.summary import candidates
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.backend import Lock
from shadowloop.server.storage.store import Store
from shadowloop.server.storage.tasks import LeaderTask, PeriodicTask

_MAX_ENTRIES = 1000
_MAX_UNCONFIGURED = 32  # Senders choose the names of versions, so these need a bound.
_PAUSE_S = 2.0
_IDLE_S = 30.0
"""How often verdicts are read while the tables stand still. Time alone settles conversations."""
_SHARE_OF_TIME = 0.03
_FINISH_S = 5.0


def history_task(readable: Callable[[], Warehouse]) -> LeaderTask[PeriodicTask]:
    """Return the task that records, with whichever warehouse `readable` gives at the time."""
    store = readable().store

    @contextmanager
    def take() -> Iterator[Lock]:
        lock = store.lock("history")
        with lock.acquire(blocking=False):
            yield lock

    def begin(lock: Lock) -> PeriodicTask:
        recorder, allowance = HistoryRecorder(store, lock), TimeAllowance(_SHARE_OF_TIME)
        last_state: object = None

        def record() -> float:
            nonlocal last_state
            warehouse, began_s = readable(), time.monotonic()
            state = warehouse, warehouse.progress().rows, began_s // _IDLE_S
            is_edited = not isinstance(last_state, tuple) or last_state[0] is not warehouse
            if is_edited or (state != last_state and allowance.permits(began_s)):
                recorder.record(warehouse, lambda: readable() is not warehouse)
                last_state = state
                allowance.spend(began_s, time.monotonic())
            return max(_PAUSE_S, 5 * store.poll_s)

        return PeriodicTask("history", record, finish_s=_FINISH_S)

    return LeaderTask(store, "recording history", take, begin)


class HistoryRecorder:
    """Stores the changes of definitions and verdicts, for as long as `lock` is held."""

    def __init__(self, store: Store, lock: Lock) -> None:
        self._store = store
        self._lock = lock
        self._known = {(each.agent, each.candidate): each for each in read_histories(store)}

    def record(self, warehouse: Warehouse, is_outdated: Callable[[], bool] = lambda: False) -> None:
        """Store whatever has changed since the last entries. It stops once `is_outdated`."""
        listed = [(target.agent, target.candidate) for target in candidates(warehouse, None)]
        configured = {
            (agent, name): warehouse.config.agent(agent).candidates.get(name)
            for agent, name in (*listed, *self._known)
        }
        for names, candidate in configured.items():
            self._save(with_definition(self._history(names), candidate, datetime.now(UTC)))
        others = [names for names in listed if not configured[names]][-_MAX_UNCONFIGURED:]
        for names in (*filter(configured.get, configured), *others):
            if is_outdated():
                return
            result = read_gate(warehouse, *names)
            self._save(with_verdict(self._history(names), result, datetime.now(UTC)))

    def _history(self, names: tuple[str, str]) -> History:
        return self._known.get(names) or History(*names)

    def _save(self, history: History) -> None:
        names = history.agent, history.candidate
        if history != self._history(names):
            self._lock.check()
            write_history(self._store, history, self._lock)
            self._known[names] = history


def with_definition(history: History, candidate: Candidate | None, now: datetime) -> History:
    """Return the history, with an entry if the candidate was added, redefined or removed."""
    definition = candidate.definition if candidate else None
    if definition == history.definition:
        return history
    parts = candidate.definition_parts if candidate else {}
    event: HistoryEvent
    if candidate is None:
        event, reason = "removed", "It was taken out of the configuration."
    elif history.definition is None:
        event, reason = "added", f"It was added to the configuration, in {candidate.mode} mode."
    else:
        edited = sorted({key for key, _ in parts.items() ^ history.parts.items()})
        event, reason = "redefined", f"An edit of {', '.join(edited)} started a new test."
    entry = HistoryEntry(
        changed_at=now, event=event, reason=reason, definition=definition or history.definition
    )
    return replace(_with_entry(history, entry), definition=definition, parts=parts)


def with_verdict(history: History, result: GateResult, now: datetime) -> History:
    """Return the history, with an entry if this is a test's first verdict, or another one.

    A promotion or a rejection is also new where it rests on another reference or kind of evidence.
    """
    target = result.subject
    last = next((entry for entry in reversed(history.entries) if entry.event != "removed"), None)
    if last and last.verdict == result.verdict:
        is_same_test = (last.reference, last.basis) == (target.reference, target.basis)
        if is_same_test or result.verdict == "hold":
            return history
    entry = HistoryEntry(
        changed_at=now,
        event="verdict",
        reason=result.reasons[0],
        definition=target.definition or history.definition,
        verdict=result.verdict,
        reference=target.reference,
        basis=target.basis,
    )
    return _with_entry(history, entry)


def _with_entry(history: History, entry: HistoryEntry) -> History:
    return replace(history, entries=(*history.entries, entry)[-_MAX_ENTRIES:])
