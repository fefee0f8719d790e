"""The stored state of alerting: one file, which is read and replaced whole under a lock."""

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
from shadowloop.server.alerts.holds import Silence, harm_order
from shadowloop.server.storage.backend import StorageEntry
from shadowloop.server.storage.state_files import read_state, write_state
from shadowloop.server.storage.store import Store

log = logging.getLogger(__name__)

_STATE_FILE, _DAMAGED_FILE = "alerts/state.json", "alerts/state.damaged"
_STATE_ORDER = ("firing", "pending", "resolved")


@dataclass(frozen=True)
class ChannelPause:
    """A time until which nothing is sent to a channel, because it failed or is being sent to."""

    until: datetime
    failures: int = 0


@dataclass
class AlertState:
    """Everything that alerting stores. The field names are the file's format."""

    alerts: tuple[Alert, ...] = ()
    """The alerts, oldest first."""

    pauses: Mapping[str, ChannelPause] = field(default_factory=dict)
    """The pause of each channel, by name."""

    silences: tuple[Silence, ...] = ()

    erasures: int = 0
    """How many erasures have been applied to the alerts.

    A signal that was found before an erasure may quote what was erased.
    """


class _Unsaved(NamedTuple):
    """A state that could not be written to a full disk.

    It is valid while the file still holds `stored`.
    """

    stored: AlertState
    state: AlertState


_CODEC = TypeAdapter(AlertState)
_UNSAVED: WeakKeyDictionary[Store, _Unsaved] = WeakKeyDictionary()


def read_alerts(store: Store) -> list[Alert]:
    """Return the alerts: those that fire by their harm, then the pending, then the resolved.

    Otherwise the newest come first. This takes no lock.
    """
    alerts = read_alert_state(store).alerts
    return sorted(
        alerts,
        key=lambda alert: (
            _STATE_ORDER.index(alert.state),
            harm_order(alert) if alert.state == "firing" else (),
            -alert.since.timestamp(),
        ),
    )


def read_alert_state(store: Store) -> AlertState:
    """Return the current state, including a change that this process could not save."""
    return _with_unsaved(store, _read_stored(store))


def is_saved(store: Store) -> bool:
    """Return whether all of this process's changes have reached the disk."""
    return store not in _UNSAVED


@contextmanager
def edit_alert_state(store: Store, *, tolerate_full_disk: bool = False) -> Iterator[AlertState]:
    """Lock the state and yield it. Whatever the block assigns to it is durable when the block ends.

    With `tolerate_full_disk`, a change that does not fit on the disk is kept in memory and saved
    with the next one, because alerts must still be sent then, and only once.
    """
    backend = store.backend
    with store.lock("alerts") as lock:
        try:
            stored = _read_stored(store)
        except DamageError:
            stored = AlertState()
            backend.write(_DAMAGED_FILE, backend.read(_STATE_FILE), lock)
            write_state(backend, _STATE_FILE, _CODEC.dump_json(stored), lock)
            copy_path = f"{store.place}/{_DAMAGED_FILE}"
            log.error(
                "the alerts' state was damaged, and starts again; the old one is %s", copy_path
            )
        before = _with_unsaved(store, stored)
        state = replace(before)
        yield state
        if state != stored:
            try:
                write_state(backend, _STATE_FILE, _CODEC.dump_json(state), lock)
            except OSError as error:
                if not tolerate_full_disk or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if is_saved(store):
                    log.error("the alerts' state is kept in memory until there is room: %s", error)
                _UNSAVED[store] = _Unsaved(stored, state)
                return
        _UNSAVED.pop(store, None)


def delete_damaged_state(store: Store) -> None:
    """Delete states that were set aside or half written. Call it inside `edit_alert_state`."""
    store.backend.delete([StorageEntry(_DAMAGED_FILE)])
    store.backend.discard_drafts("alerts", "state.")


def _read_stored(store: Store) -> AlertState:
    advice = "`serve` sets it aside, and starts again."
    return read_state(store.backend, _STATE_FILE, _CODEC.validate_json, advice) or AlertState()


def _with_unsaved(store: Store, stored: AlertState) -> AlertState:
    unsaved = _UNSAVED.get(store)
    return unsaved.state if unsaved and unsaved.stored == stored else stored
