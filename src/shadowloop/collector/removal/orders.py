"""One removal, written down before it begins, so that the next process finishes it after a crash.

Every step can be done again.
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from shadowloop.analytics.queries import Connection
from shadowloop.assembly.derived import decode_places
from shadowloop.collector.removal.queries import select
from shadowloop.records.outcomes import Charge, utc_day
from shadowloop.store.erased import REMOVALS
from shadowloop.store.fact_reader import Watermarks
from shadowloop.store.locks import Lock
from shadowloop.store.notes import read_note, write_note
from shadowloop.store.shelf import Entry, Shelf

_NOTE = f"{REMOVALS}/order.json"


@dataclass(frozen=True)
class Erasure:
    """What an erasure has that expiry has not. All are digests, as in `assembly/subjects.py`.

    `names` are refused for ever, and of `users` whatever began before `asked_ns`. `words` find
    the alerts that quote what goes. `notes` are files that go with it.
    """

    asked_ns: int
    names: list[str]
    users: list[str]
    words: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Order:
    """`commits` are, for each writer, those up to `known_to` that hold facts of the traces."""

    id: str
    traces: list[str]
    commits: dict[str, list[int]]
    known_to: dict[str, int]
    charges: list[Charge]
    erasure: Erasure | None = None


_FORMAT = TypeAdapter(Order)


def order_for(connection: Connection, traces: Collection[str], known_to: Watermarks) -> Order:
    """Leaves the table `leaving` on the connection."""
    order_id = uuid.uuid4().hex
    select(connection, "leaving", traces=list(traces))
    commits = defaultdict(set)
    for row in select(connection, "places"):
        for place in decode_places(row["places"]):
            commits[place.writer].add(place.commit)
    charges = select(connection, "charges", today=utc_day(time.time_ns()))
    return Order(
        order_id,
        sorted(traces),
        {writer: sorted(numbers) for writer, numbers in commits.items()},
        dict(known_to),
        [Charge(removal=order_id, **row) for row in charges],
    )


def unfinished_order(shelf: Shelf) -> Order | None:
    advice = "Delete it and the store's derived/ folder, and repeat the last `erase`."
    return read_note(shelf, _NOTE, _FORMAT.validate_json, advice)


def write_order(shelf: Shelf, order: Order, lock: Lock) -> None:
    write_note(shelf, _NOTE, _FORMAT.dump_json(order), lock)


def delete_order(shelf: Shelf) -> None:
    shelf.discard_drafts(REMOVALS)
    shelf.delete([Entry(_NOTE)])
