"""The time by which retention goes, which a clock that jumps cannot hurry.

No process can tell a long rest from a jump. So each gap between two looks counts for at most a
share of the period, and what was stored before a longer one is kept for the rest of its time.
Before the first look, the times at which traces were received stand for earlier looks.
"""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from pydantic import TypeAdapter

from shadowloop.records.words import duration
from shadowloop.store.erased import REMOVALS
from shadowloop.store.notes import read_note, write_note
from shadowloop.store.shelf import Shelf

log = logging.getLogger(__name__)

_NOTE = f"{REMOVALS}/clock.json"
_LONGEST_GAP = 1 / 4  # of the period


class Stretch(NamedTuple):
    """Until `ended_s` by the counted time, the clock was `ahead_s` of that."""

    ahead_s: float
    ended_s: float


@dataclass(frozen=True)
class Clock:
    """What the clock `said_s` at the last look, and the time that had been `counted_s` by then."""

    said_s: float
    counted_s: float = 0.0
    earlier: tuple[Stretch, ...] = ()

    def at(self, now_s: float, keep_s: float) -> "Clock":
        gap_s = now_s - self.said_s
        passed_s = min(max(gap_s, 0), _LONGEST_GAP * keep_s)
        counted_s, earlier = self.counted_s + passed_s, self.earlier
        if passed_s != gap_s:
            earlier += (Stretch(self.said_s - self.counted_s, counted_s),)
        recent = tuple(each for each in earlier if each.ended_s > counted_s - keep_s)
        return Clock(now_s, counted_s, recent)

    def cutoff_s(self, keep_s: float) -> float:
        """The least that the clock can have said in the last period."""
        least_s = min([self.said_s, *(self.counted_s + each.ahead_s for each in self.earlier)])
        return least_s - keep_s


_FORMAT = TypeAdapter(Clock)


class Period(NamedTuple):
    cutoff: datetime
    now: datetime


def kept_period(
    shelf: Shelf,
    keep: timedelta,
    arrivals_s: Callable[[float], Iterable[float]],
    *,
    is_trusted: bool,
    is_noted: bool,
) -> Period:
    """Return the period whose traces stay.

    `arrivals_s` gives, in order, the first and last time of receipt in each stretch of so many
    seconds. Only the holder of the lock on removals may have its look noted.
    """
    now_s, keep_s = min(time.time(), shelf.now_s()), keep.total_seconds()
    advice = "Check the clock, and run `shadowloop compact --trust-clock`."
    before = None if is_trusted else read_note(shelf, _NOTE, _FORMAT.validate_json, advice)
    if before is None and not is_trusted:
        for at_s in arrivals_s(_LONGEST_GAP * keep_s):
            if at_s < now_s:
                before = before.at(at_s, keep_s) if before else Clock(at_s)
    clock = before.at(now_s, keep_s) if before else Clock(now_s)
    if is_noted:
        write_note(shelf, _NOTE, _FORMAT.dump_json(clock))
    cutoff_s = clock.cutoff_s(keep_s)
    if (late_s := now_s - keep_s - cutoff_s) > 1:
        log.warning(
            "retention is %s behind, since the clock jumped or the store lay unused. It catches "
            "up by itself; if the clock is right, `shadowloop compact --trust-clock` does so now",
            duration(late_s),
        )
    epoch = datetime.fromtimestamp(0, UTC)
    return Period(epoch + timedelta(seconds=cutoff_s), epoch + timedelta(seconds=now_s))
