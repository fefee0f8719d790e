"""The schedule of drift tests: which conversations each compares, and its share of alpha.

The schedule is fixed, so asking more often only repeats the same tests and adds no false alarms.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shadowloop.server.config.analysis import DriftSettings
from shadowloop.server.drift import wording
from shadowloop.server.drift.samples import DriftPeriod, RowIndices
from shadowloop.server.stats.likelihood import Floats

DAY_S = 86400
MAX_CONVERSATIONS = 4000
"""The largest sample on one side of a test."""
ALPHA = 0.05
"""The chance of a false alarm in a single comparison, and in all tests by order together."""

# Each window's length, and the time between its tests, in 288ths of the longest: by default
# 15 minutes every 5, an hour every 15 minutes, 6 hours every hour, and 24 hours every 2.
_WINDOWS = ((3, 1), (12, 3), (72, 12), (288, 24))


@dataclass(frozen=True, eq=False)
class ConversationTimeline:
    """Settled conversations, in the order in which they settled."""

    at_s: Floats
    hashes: Floats
    """A hash of each conversation's id, by which large sets are subsampled."""
    may_be_baseline: NDArray[np.bool_]
    may_be_recent: NDArray[np.bool_]
    has_times: bool = True
    release_row: int = 0
    """The first row from which all conversations are of the newest version."""

    @cached_property
    def baseline(self) -> RowIndices:
        return np.flatnonzero(self.may_be_baseline)

    @cached_property
    def baseline_s(self) -> Floats:
        return self.at_s[self.baseline]

    def subsample(self, rows: RowIndices) -> RowIndices:
        """Return at most `MAX_CONVERSATIONS` of these rows, chosen by hash and kept in order."""
        if len(rows) <= MAX_CONVERSATIONS:
            return rows
        return np.sort(
            rows[np.argpartition(self.hashes[rows], MAX_CONVERSATIONS)[:MAX_CONVERSATIONS]]
        )


@dataclass(frozen=True, eq=False)
class ScheduledTest:
    """One comparison to make: the rows of each side, and its chance of a false alarm."""

    baseline: RowIndices
    recent: RowIndices
    alpha: float
    baseline_period: DriftPeriod
    recent_period: DriftPeriod
    periods_at: Callable[[int], tuple[DriftPeriod, DriftPeriod]] | None = None
    """Returns both periods if the baseline had this many of the rows, where those are unbroken."""


@dataclass(frozen=True)
class Window:
    """A sliding window of `length_s`, which is tested once in `every_s`."""

    length_s: float
    every_s: float

    def last_end_s(self, now_s: float) -> float:
        return now_s // self.every_s * self.every_s


def windows(settings: DriftSettings) -> list[Window]:
    """Return the windows, the shortest first."""
    tick_s = settings.window_hours * 3600 / _WINDOWS[-1][0]
    return [Window(length * tick_s, candidates * tick_s) for length, candidates in _WINDOWS]


def tests_by_clock(
    timeline: ConversationTimeline, settings: DriftSettings, now_s: float, is_stale: bool = False
) -> list[ScheduledTest]:
    """Return the latest test of each window, the shortest first.

    If the traffic has stopped, the windows end where it did.
    """
    if not timeline.has_times or not len(timeline.at_s):
        return []
    tests = [
        test_for_window(
            timeline, settings, window, timeline.at_s[-1] if is_stale else window.last_end_s(now_s)
        )
        for window in windows(settings)
    ]
    return [test for test in tests if test]


def test_for_window(
    timeline: ConversationTimeline, settings: DriftSettings, window: Window, end_s: float
) -> ScheduledTest | None:
    """Return the test of the window that ends at `end_s`, or None if a side is too small."""
    start_s = end_s - window.length_s
    first, last = timeline.at_s.searchsorted([start_s, end_s], "right")
    recent = first + np.flatnonzero(timeline.may_be_recent[first:last])
    if len(recent) < settings.min_conversations:
        return None
    rows, times = timeline.baseline, timeline.baseline_s
    if not settings.is_pinned:
        low, high = times.searchsorted([start_s - settings.trailing_days * DAY_S, start_s], "right")
        rows, times = rows[low:high], times[low:high]
    elif timeline.may_be_baseline[recent].any():
        rows, times = rows[times <= start_s], times[times <= start_s]
    if len(rows) < settings.min_conversations:
        return None

    description = wording.baseline(settings)
    same_hours = _same_hours(rows, times, start_s, window.length_s)
    is_unbroken = len(same_hours) < settings.min_conversations
    if not is_unbroken:
        rows, description = same_hours, f"the same time of day in {description}"
    return ScheduledTest(
        baseline=timeline.subsample(rows),
        recent=timeline.subsample(recent),
        alpha=min(ALPHA, window.every_s / DAY_S / settings.days_per_false_alarm / len(_WINDOWS)),
        baseline_period=_period(timeline, rows, description, settings.baseline_version),
        recent_period=DriftPeriod(
            f"the {wording.length(window.length_s)} to {wording.moment(_utc(end_s))}",
            len(recent),
            _utc(start_s),
            _utc(end_s),
        ),
        periods_at=_periods_at(timeline, settings, rows, recent) if is_unbroken else None,
    )


def tests_by_order(timeline: ConversationTimeline, settings: DriftSettings) -> list[ScheduledTest]:
    """Return tests of the last 30, 60, 120... conversations, and of those since a release.

    These are for traffic that is too light to fill a window by the clock.
    """
    candidates = np.flatnonzero(timeline.may_be_recent)
    min_size = settings.min_conversations
    sizes = [
        min_size * 2**power for power in range(int(math.log2(MAX_CONVERSATIONS / min_size)) + 1)
    ]
    since_release = int((candidates >= timeline.release_row).sum())
    if timeline.release_row and since_release <= MAX_CONVERSATIONS:
        sizes = sorted({*sizes, since_release})
    is_disjoint = not timeline.may_be_baseline[candidates].any()
    if is_disjoint:
        sizes = sorted({min(size, len(candidates)) for size in sizes})
    tests: list[ScheduledTest] = []
    for size in (size for size in sizes if min_size <= size <= len(candidates)):
        recent = candidates[-size:]
        span_s = timeline.at_s[recent[-1]] - timeline.at_s[recent[0]]
        if tests and span_s > settings.trailing_days * DAY_S:
            break
        rows = (
            timeline.baseline if is_disjoint else timeline.baseline[timeline.baseline < recent[0]]
        )
        rows = rows if settings.is_pinned else rows[-MAX_CONVERSATIONS:]
        if len(rows) < min_size:
            break
        description = wording.baseline(settings) if settings.is_pinned else "those before them"
        tests.append(
            ScheduledTest(
                baseline=timeline.subsample(rows),
                recent=recent,
                alpha=ALPHA,
                baseline_period=_period(timeline, rows, description, settings.baseline_version),
                recent_period=_period(timeline, recent, f"the last {size:,} conversations"),
                periods_at=_periods_at(timeline, settings, rows, recent),
            )
        )
    # There is a test after each conversation, and these shares of `ALPHA` add up to 1.
    share = min_size / max(len(candidates) * (len(candidates) + 1), 1)
    return [replace(test, alpha=ALPHA * share / len(tests)) for test in tests]


def version_test(
    timeline: ConversationTimeline, settings: DriftSettings, version: str
) -> list[ScheduledTest]:
    """Return the one test of a whole version against the whole baseline, if both are big enough."""
    recent = np.flatnonzero(timeline.may_be_recent)
    rows = np.flatnonzero(timeline.may_be_baseline & ~timeline.may_be_recent)
    if min(len(rows), len(recent)) < settings.min_conversations:
        return []
    before = _period(timeline, rows, wording.baseline(settings), settings.baseline_version)
    after = _period(timeline, recent, f"version {version}", version)
    return [
        ScheduledTest(timeline.subsample(rows), timeline.subsample(recent), ALPHA, before, after)
    ]


def _periods_at(
    timeline: ConversationTimeline, settings: DriftSettings, before: RowIndices, after: RowIndices
) -> Callable[[int], tuple[DriftPeriod, DriftPeriod]] | None:
    """Return a test's `periods_at`. A pinned baseline and a subsample are not parted anew."""
    if settings.is_pinned or max(len(before), len(after)) > MAX_CONVERSATIONS:
        return None

    def periods(onset: int) -> tuple[DriftPeriod, DriftPeriod]:
        baseline, recent = np.split(np.append(before, after), [onset])
        return (
            _period(timeline, baseline, "those before them"),
            _period(timeline, recent, f"the last {len(recent):,} conversations"),
        )

    return periods


def _same_hours(rows: RowIndices, times: Floats, start_s: float, length_s: float) -> RowIndices:
    """Return the rows at the window's time of day, so that a daily cycle is not drift."""
    if length_s >= DAY_S or start_s - times[0] < DAY_S - length_s:
        return rows[:0]
    days = np.arange((times[0] - start_s) // DAY_S, (times[-1] - start_s) // DAY_S + 1)
    firsts = times.searchsorted(start_s + days * DAY_S, "right")
    lasts = times.searchsorted(start_s + days * DAY_S + length_s, "right")
    return np.concatenate([rows[first:last] for first, last in zip(firsts, lasts, strict=True)])


def _period(
    timeline: ConversationTimeline, rows: RowIndices, description: str, version: str | None = None
) -> DriftPeriod:
    if not timeline.has_times:
        return DriftPeriod(description, len(rows), version=version)
    since, until = _utc(timeline.at_s[rows[0]]), _utc(timeline.at_s[rows[-1]])
    return DriftPeriod(description, len(rows), since, until, version)


def _utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
