"""All that alerting remembers, in one file that is read and replaced whole under a lock."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime

from pydantic import TypeAdapter

from shadowloop.alerts.alert import Alert
from shadowloop.records.errors import DamageError
from shadowloop.store.folder import Store
from shadowloop.store.notes import read_note, write_note
from shadowloop.store.shelf import Entry

log = logging.getLogger(__name__)

_NOTE, _DAMAGED_NOTE = "alerts/state.json", "alerts/state.damaged"
_ORDER = ("firing", "pending", "resolved")


@dataclass(frozen=True)
class Pause:
    """A channel is left alone until then: it failed, or someone is sending to it."""

    until: datetime
    failures: int = 0


@dataclass
class Memory:
    """`alerts` are oldest first, and `pauses` by channel."""

    alerts: tuple[Alert, ...] = ()
    pauses: Mapping[str, Pause] = field(default_factory=dict)


_FORMAT = TypeAdapter(Memory)


def read_alerts(store: Store) -> list[Alert]:
    """Firing, then pending, then resolved, and the newest first in each. It takes no lock."""
    alerts = read_memory(store).alerts
    return sorted(alerts, key=lambda alert: (_ORDER.index(alert.state), -alert.since.timestamp()))


def read_memory(store: Store) -> Memory:
    advice = "`serve` sets it aside, and starts again."
    return read_note(store.shelf, _NOTE, _FORMAT.validate_json, advice) or Memory()


@contextmanager
def changing(store: Store) -> Iterator[Memory]:
    """What the block assigns to the memory is durable when it ends. Nobody writes meanwhile."""
    shelf = store.shelf
    with store.lock("alerts") as lock:
        try:
            before = read_memory(store)
        except DamageError:
            before = Memory()
            shelf.write(_DAMAGED_NOTE, shelf.read(_NOTE))
            write_note(shelf, _NOTE, _FORMAT.dump_json(before))
            aside = f"{store.place}/{_DAMAGED_NOTE}"
            log.error("the alerts' state was damaged, and starts again; the old one is %s", aside)
        memory = Memory(before.alerts, before.pauses)
        yield memory
        if memory != before:
            lock.check()
            write_note(shelf, _NOTE, _FORMAT.dump_json(memory))


def forget_damaged(store: Store) -> None:
    """Delete states that were set aside or half written. Call it inside `changing`."""
    store.shelf.delete([Entry(_DAMAGED_NOTE)])
    store.shelf.discard_drafts("alerts", "state.")
