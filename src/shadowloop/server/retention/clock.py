"""The clock that retention uses, which protects data from a wrong system clock.

No process can tell a long shutdown from a clock that jumped. So each gap between two clean-ups
counts for at most a quarter of the retention period, and data from before a longer gap is deleted
later than usual. Before the first clean-up, the times at which traces arrived stand in for earlier
clean-ups.
"""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from pydantic import TypeAdapter

from shadowloop.records.errors import duration
from shadowloop.server.storage.backend import StorageBackend
from shadowloop.server.storage.state_files import REMOVALS, read_state, write_state

log = logging.getLogger(__name__)

_CLOCK_FILE = f"{REMOVALS}/clock.json"

_MAX_GAP_SHARE = 1 / 4
"""The most that one gap between clean-ups counts for, as a share of the retention period."""


class ClockGap(NamedTuple):
    """A jump of the system clock.

    Until `ended_s` in counted time, it was `ahead_s` ahead of that.
    """

    ahead_s: float
    ended_s: float


@dataclass(frozen=True)
class RetentionClock:
    """The time as retention counts it. The field names are stored."""

    said_s: float
    """What the system clock said at the last clean-up."""

    counted_s: float = 0.0
    """The time that had been counted by then."""

    earlier: tuple[ClockGap, ...] = ()
    """The jumps within the last retention period."""

    def at(self, now_s: float, keep_s: float) -> "RetentionClock":
        """Return the clock after a clean-up at `now_s`."""
        gap_s = now_s - self.said_s
        passed_s = min(max(gap_s, 0), _MAX_GAP_SHARE * keep_s)
        counted_s, earlier = self.counted_s + passed_s, self.earlier
        if passed_s != gap_s:
            earlier += (ClockGap(self.said_s - self.counted_s, counted_s),)
        recent = tuple(gap for gap in earlier if gap.ended_s > counted_s - keep_s)
        return RetentionClock(now_s, counted_s, recent)

    def cutoff_s(self, keep_s: float) -> float:
        """Return the time before which traces expire, going by the earliest that it can be now."""
        earliest_s = min([self.said_s, *(self.counted_s + gap.ahead_s for gap in self.earlier)])
        return earliest_s - keep_s


_CLOCK_CODEC = TypeAdapter(RetentionClock)


class RetentionPeriod(NamedTuple):
    """The period whose traces are kept."""

    cutoff: datetime
    now: datetime


def retention_period(
    backend: StorageBackend,
    keep: timedelta,
    arrivals_s: Callable[[float], Iterable[float]],
    *,
    is_trusted: bool,
    save_clock: bool,
) -> RetentionPeriod:
    """Return the period whose traces are kept.

    `arrivals_s` returns, in order, the first and last time of receipt in each interval of the given
    length. Only the holder of the lock on removals may pass `save_clock`.
    """
    now_s, keep_s = min(time.time(), backend.now_s()), keep.total_seconds()
    advice = "Check the clock, and run `shadowloop compact --trust-clock`."
    before = (
        None if is_trusted else read_state(backend, _CLOCK_FILE, _CLOCK_CODEC.validate_json, advice)
    )
    if before is None and not is_trusted:
        for at_s in arrivals_s(_MAX_GAP_SHARE * keep_s):
            if at_s < now_s:
                before = before.at(at_s, keep_s) if before else RetentionClock(at_s)
    clock = before.at(now_s, keep_s) if before else RetentionClock(now_s)
    if save_clock:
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
