"""All that alerting remembers, in one file that is read and replaced whole under a lock."""

import errno
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter

from shadowloop.records.errors import DamageError
from shadowloop.server.alerts.alert import Alert
from shadowloop.server.storage.backend import StorageEntry
from shadowloop.server.storage.state_files import read_state, write_state
from shadowloop.server.storage.store import Store

log = logging.getLogger(__name__)

_NOTE, _DAMAGED_NOTE = "alerts/state.json", "alerts/state.damaged"
_ORDER = ("firing", "pending", "resolved")


@dataclass(frozen=True)
class AlertingPause:
    """A channel is left alone until then: it failed, or someone is sending to it."""

    until: datetime
    failures: int = 0


@dataclass
class AlertState:
    """`alerts` are oldest first, and `pauses` by channel.

    `erasures` counts those that have gone through the alerts. What a rule saw before one of them
    may quote what it erased.
    """

    alerts: tuple[Alert, ...] = ()
    pauses: Mapping[str, AlertingPause] = field(default_factory=dict)
    erasures: int = 0


class _Unsaved(NamedTuple):
    """A state that a full disk refused. It stands for as long as the file still holds `stored`."""

    stored: AlertState
    memory: AlertState


_FORMAT = TypeAdapter(AlertState)
_UNSAVED: WeakKeyDictionary[Store, _Unsaved] = WeakKeyDictionary()


def read_alerts(store: Store) -> list[Alert]:
    """Firing, then pending, then resolved, and the newest first in each. It takes no lock."""
    alerts = read_memory(store).alerts
    return sorted(alerts, key=lambda alert: (_ORDER.index(alert.state), -alert.since.timestamp()))


def read_memory(store: Store) -> AlertState:
    return _with_unsaved(store, _read_stored(store))


def is_saved(store: Store) -> bool:
    return store not in _UNSAVED


@contextmanager
def changing(store: Store, *, outlasts_full_disk: bool = False) -> Iterator[AlertState]:
    """What the block assigns to the memory is durable when it ends. Nobody writes meanwhile.

    With `outlasts_full_disk`, this process keeps a change that there is no room for, and saves it
    with the next one. Alerts must still be sent then, and only once.
    """
    backend = store.backend
    with store.lock("alerts") as lock:
        try:
            stored = _read_stored(store)
        except DamageError:
            stored = AlertState()
            backend.write(_DAMAGED_NOTE, backend.read(_NOTE), lock)
            write_state(backend, _NOTE, _FORMAT.dump_json(stored), lock)
            aside = f"{store.place}/{_DAMAGED_NOTE}"
            log.error("the alerts' state was damaged, and starts again; the old one is %s", aside)
        before = _with_unsaved(store, stored)
        memory = replace(before)
        yield memory
        if memory != stored:
            try:
                write_state(backend, _NOTE, _FORMAT.dump_json(memory), lock)
            except OSError as error:
                if not outlasts_full_disk or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if is_saved(store):
                    log.error("the alerts' state is kept in memory until there is room: %s", error)
                _UNSAVED[store] = _Unsaved(stored, memory)
                return
        _UNSAVED.pop(store, None)


def _read_stored(store: Store) -> AlertState:
    advice = "`serve` sets it aside, and starts again."
    return read_state(store.backend, _NOTE, _FORMAT.validate_json, advice) or AlertState()


def _with_unsaved(store: Store, stored: AlertState) -> AlertState:
    unsaved = _UNSAVED.get(store)
    return unsaved.memory if unsaved and unsaved.stored == stored else stored


def forget_damaged(store: Store) -> None:
    """Delete states that were set aside or half written. Call it inside `changing`."""
    store.backend.delete([StorageEntry(_DAMAGED_NOTE)])
    store.backend.discard_drafts("alerts", "state.")
