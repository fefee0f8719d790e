"""A removal request, which is written down before it begins, and the clock that retention goes
by.
"""

import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from pydantic import TypeAdapter

from shadowloop.records.errors import duration
from shadowloop.server.analytics.queries import Connection, Row, fetch_rows, sql_text
from shadowloop.server.facts.outcomes import ChargeFact, utc_day
from shadowloop.server.pipeline.warehouse import decode_locations
from shadowloop.server.storage.backend import Lock, StorageBackend, StorageEntry
from shadowloop.server.storage.fact_reader import Watermarks
from shadowloop.server.storage.state_files import REMOVALS, read_state, write_state

# Those that `words.sql` reads.
WORD_TABLES = ("runs", "steps", "tool_calls", "findings", "shadow_steps", "judged_runs", "reviews")


def select(connection: Connection, name: str, **parameters: object) -> list[Row]:
    text = sql_text(name, "shadowloop.server.retention")
    return fetch_rows(connection.execute(text, parameters))


# The time by which retention goes, which a clock that jumps cannot hurry.
#
# No process can tell a long rest from a jump. So each gap between two looks counts for at most a
# share of the period, and what was stored before a longer one is kept for the rest of its time.
# Before the first look, the times at which traces were received stand for earlier looks.


log = logging.getLogger(__name__)

_CLOCK_FILE = f"{REMOVALS}/clock.json"
_LONGEST_GAP = 1 / 4  # of the period


class ClockGap(NamedTuple):
    """Until `ended_s` by the counted time, the clock was `ahead_s` of that."""

    ahead_s: float
    ended_s: float


@dataclass(frozen=True)
class RetentionClock:
    """What the clock `said_s` at the last look, and the time that had been `counted_s` by then."""

    said_s: float
    counted_s: float = 0.0
    earlier: tuple[ClockGap, ...] = ()

    def at(self, now_s: float, keep_s: float) -> "RetentionClock":
        gap_s = now_s - self.said_s
        passed_s = min(max(gap_s, 0), _LONGEST_GAP * keep_s)
        counted_s, earlier = self.counted_s + passed_s, self.earlier
        if passed_s != gap_s:
            earlier += (ClockGap(self.said_s - self.counted_s, counted_s),)
        recent = tuple(each for each in earlier if each.ended_s > counted_s - keep_s)
        return RetentionClock(now_s, counted_s, recent)

    def cutoff_s(self, keep_s: float) -> float:
        """The least that the clock can have said in the last period."""
        least_s = min([self.said_s, *(self.counted_s + each.ahead_s for each in self.earlier)])
        return least_s - keep_s


_CLOCK_CODEC = TypeAdapter(RetentionClock)


class RetentionPeriod(NamedTuple):
    cutoff: datetime
    now: datetime


def kept_period(
    backend: StorageBackend,
    keep: timedelta,
    arrivals_s: Callable[[float], Iterable[float]],
    *,
    is_trusted: bool,
    is_noted: bool,
) -> RetentionPeriod:
    """Return the period whose traces stay.

    `arrivals_s` gives, in order, the first and last time of receipt in each stretch of so many
    seconds. Only the holder of the lock on removals may have its look noted.
    """
    now_s, keep_s = min(time.time(), backend.now_s()), keep.total_seconds()
    advice = "Check the clock, and run `shadowloop compact --trust-clock`."
    before = (
        None if is_trusted else read_state(backend, _CLOCK_FILE, _CLOCK_CODEC.validate_json, advice)
    )
    if before is None and not is_trusted:
        for at_s in arrivals_s(_LONGEST_GAP * keep_s):
            if at_s < now_s:
                before = before.at(at_s, keep_s) if before else RetentionClock(at_s)
    clock = before.at(now_s, keep_s) if before else RetentionClock(now_s)
    if is_noted:
        write_state(backend, _CLOCK_FILE, _CLOCK_CODEC.dump_json(clock))
    cutoff_s = clock.cutoff_s(keep_s)
    if (late_s := now_s - keep_s - cutoff_s) > 1:
        log.warning(
            "retention is %s behind, since the clock jumped or the store lay unused. It catches "
            "up by itself; if the clock is right, `shadowloop compact --trust-clock` does so now",
            duration(late_s),
        )
    epoch = datetime.fromtimestamp(0, UTC)
    return RetentionPeriod(epoch + timedelta(seconds=cutoff_s), epoch + timedelta(seconds=now_s))


# One removal, written down before it begins, so that the next process finishes it after a crash.
#
# Every step can be done again.


_REQUEST_FILE = f"{REMOVALS}/order.json"


@dataclass(frozen=True)
class Erasure:
    """What an erasure has that expiry has not. All are digests, as in
    `server/pipeline/subjects.py`.

    `names` are refused for ever, and of `users` whatever began before `asked_ns`. `words` find
    the alerts that quote what goes. `notes` are files that go with it.
    """

    asked_ns: int
    names: list[str]
    users: list[str]
    words: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RemovalRequest:
    """`commits` are, for each writer, those up to `known_to` that hold facts of the traces."""

    id: str
    traces: list[str]
    commits: dict[str, list[int]]
    known_to: dict[str, int]
    charges: list[ChargeFact]
    erasure: Erasure | None = None


_REQUEST_CODEC = TypeAdapter(RemovalRequest)


def order_for(
    connection: Connection, traces: Collection[str], known_to: Watermarks
) -> RemovalRequest:
    """Leaves the table `leaving` on the connection."""
    order_id = uuid.uuid4().hex
    select(connection, "leaving", traces=list(traces))
    commits = defaultdict(set)
    for row in select(connection, "places"):
        for place in decode_locations(row["places"]):
            commits[place.writer].add(place.commit)
    charges = select(connection, "charges", today=utc_day(time.time_ns()))
    return RemovalRequest(
        order_id,
        sorted(traces),
        {writer: sorted(numbers) for writer, numbers in commits.items()},
        dict(known_to),
        [ChargeFact(removal=order_id, **row) for row in charges],
    )


def unfinished_order(backend: StorageBackend) -> RemovalRequest | None:
    advice = "Delete it and the store's derived/ folder, and repeat the last `erase`."
    return read_state(backend, _REQUEST_FILE, _REQUEST_CODEC.validate_json, advice)


def write_order(backend: StorageBackend, order: RemovalRequest, lock: Lock) -> None:
    write_state(backend, _REQUEST_FILE, _REQUEST_CODEC.dump_json(order), lock)


def delete_order(backend: StorageBackend) -> None:
    backend.discard_drafts(REMOVALS)
    backend.delete([StorageEntry(_REQUEST_FILE)])
