"""Which conversations are compared with which, and what each look may spend on false alarms.

Looks follow a fixed schedule, so reading more often only repeats the same ones.
"""

import math
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shadowloop.server.config.analysis import DriftSettings
from shadowloop.server.drift import wording
from shadowloop.server.drift.samples import DriftPeriod, Rows
from shadowloop.server.stats.intervals import Numbers

DAY_S = 86400
MAX_CONVERSATIONS = 4000  # conversations on one side of a look
ALPHA = 0.05  # of a single comparison, and of all looks by order together

# Each window's length, and the time between its looks, in 288ths of the longest: by default
# 15 minutes every 5, an hour every 15 minutes, 6 hours every hour, and 24 hours every 2.
_WINDOWS = ((3, 1), (12, 3), (72, 12), (288, 24))


@dataclass(frozen=True, eq=False)
class ConversationTimeline:
    """Settled conversations, in the order in which they settled."""

    at_s: Numbers
    lots: Numbers  # a digest of each id, by which large sets are thinned
    may_be_baseline: NDArray[np.bool_]
    may_be_recent: NDArray[np.bool_]
    has_times: bool = True
    released: int = 0  # the row from which all are of one version

    @cached_property
    def baseline(self) -> Rows:
        return np.flatnonzero(self.may_be_baseline)

    @cached_property
    def baseline_s(self) -> Numbers:
        return self.at_s[self.baseline]

    def thinned(self, rows: Rows) -> Rows:
        if len(rows) <= MAX_CONVERSATIONS:
            return rows
        return np.sort(
            rows[np.argpartition(self.lots[rows], MAX_CONVERSATIONS)[:MAX_CONVERSATIONS]]
        )


@dataclass(frozen=True, eq=False)
class ScheduledTest:
    baseline: Rows
    recent: Rows
    alpha: float
    baseline_period: DriftPeriod
    recent_period: DriftPeriod


@dataclass(frozen=True)
class Window:
    length_s: float
    every_s: float

    def last_end_s(self, now_s: float) -> float:
        return now_s // self.every_s * self.every_s


def windows(settings: DriftSettings) -> list[Window]:
    tick_s = settings.window_hours * 3600 / _WINDOWS[-1][0]
    return [Window(length * tick_s, every * tick_s) for length, every in _WINDOWS]


def looks_by_clock(
    timeline: ConversationTimeline, settings: DriftSettings, now_s: float, is_stale: bool = False
) -> list[ScheduledTest]:
    """The shortest first. The windows of traffic that has stopped end where it did."""
    if not timeline.has_times or not len(timeline.at_s):
        return []
    looks = [
        look_at(timeline, settings, each, timeline.at_s[-1] if is_stale else each.last_end_s(now_s))
        for each in windows(settings)
    ]
    return [look for look in looks if look]


def look_at(
    timeline: ConversationTimeline, settings: DriftSettings, window: Window, end_s: float
) -> ScheduledTest | None:
    """None where either side has too few conversations."""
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

    described = wording.baseline(settings)
    same_hours = _same_hours(rows, times, start_s, window.length_s)
    if len(same_hours) >= settings.min_conversations:
        rows, described = same_hours, f"the same time of day in {described}"
    return ScheduledTest(
        baseline=timeline.thinned(rows),
        recent=timeline.thinned(recent),
        alpha=min(ALPHA, window.every_s / DAY_S / settings.days_per_false_alarm / len(_WINDOWS)),
        baseline_period=_period(timeline, rows, described, settings.baseline_version),
        recent_period=DriftPeriod(
            f"the {wording.length(window.length_s)} to {wording.moment(_time(end_s))}",
            len(recent),
            _time(start_s),
            _time(end_s),
        ),
    )


def looks_by_order(timeline: ConversationTimeline, settings: DriftSettings) -> list[ScheduledTest]:
    """The last 30, 60, 120... conversations, and those since the version last changed.

    These are for traffic that fills no window by the clock.
    """
    every = np.flatnonzero(timeline.may_be_recent)
    fewest = settings.min_conversations
    sizes = [fewest * 2**power for power in range(int(math.log2(MAX_CONVERSATIONS / fewest)) + 1)]
    since_release = int((every >= timeline.released).sum())
    if timeline.released and since_release <= MAX_CONVERSATIONS:
        sizes = sorted({*sizes, since_release})
    is_apart = not timeline.may_be_baseline[every].any()
    if is_apart:
        sizes = sorted({min(size, len(every)) for size in sizes})
    looks: list[ScheduledTest] = []
    for size in (size for size in sizes if fewest <= size <= len(every)):
        recent = every[-size:]
        span_s = timeline.at_s[recent[-1]] - timeline.at_s[recent[0]]
        if looks and span_s > settings.trailing_days * DAY_S:
            break
        rows = timeline.baseline if is_apart else timeline.baseline[timeline.baseline < recent[0]]
        rows = rows if settings.is_pinned else rows[-MAX_CONVERSATIONS:]
        if len(rows) < fewest:
            break
        described = wording.baseline(settings) if settings.is_pinned else "those before them"
        looks.append(
            ScheduledTest(
                baseline=timeline.thinned(rows),
                recent=recent,
                alpha=ALPHA,
                baseline_period=_period(timeline, rows, described, settings.baseline_version),
                recent_period=_period(timeline, recent, f"the last {size:,} conversations"),
            )
        )
    # There is a look after each conversation, and these shares of `ALPHA` add up to 1.
    share = fewest / max(len(every) * (len(every) + 1), 1)
    return [replace(look, alpha=ALPHA * share / len(looks)) for look in looks]


def single_look(
    timeline: ConversationTimeline, settings: DriftSettings, version: str
) -> list[ScheduledTest]:
    """All of one version against all of the baseline."""
    recent = np.flatnonzero(timeline.may_be_recent)
    rows = np.flatnonzero(timeline.may_be_baseline & ~timeline.may_be_recent)
    if min(len(rows), len(recent)) < settings.min_conversations:
        return []
    before = _period(timeline, rows, wording.baseline(settings), settings.baseline_version)
    after = _period(timeline, recent, f"version {version}", version)
    return [ScheduledTest(timeline.thinned(rows), timeline.thinned(recent), ALPHA, before, after)]


def _same_hours(rows: Rows, times: Numbers, start_s: float, length_s: float) -> Rows:
    """Those at the window's time of day, so that a daily cycle is not drift."""
    if length_s >= DAY_S or start_s - times[0] < DAY_S - length_s:
        return rows[:0]
    days = np.arange((times[0] - start_s) // DAY_S, (times[-1] - start_s) // DAY_S + 1)
    firsts = times.searchsorted(start_s + days * DAY_S, "right")
    lasts = times.searchsorted(start_s + days * DAY_S + length_s, "right")
    return np.concatenate([rows[first:last] for first, last in zip(firsts, lasts, strict=True)])


def _period(
    timeline: ConversationTimeline, rows: Rows, description: str, version: str | None = None
) -> DriftPeriod:
    if not timeline.has_times:
        return DriftPeriod(description, len(rows), version=version)
    since, until = _time(timeline.at_s[rows[0]]), _time(timeline.at_s[rows[-1]])
    return DriftPeriod(description, len(rows), since, until, version)


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
