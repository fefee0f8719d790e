"""Matching of two versions' conversations in time, so that their differences can be tested.

Pooled rates mislead when the shares of traffic change: a version that got more of the bad hours
looks worse. A difference within a group of conversations from the same moment has the right mean
at any share. Matching looks at order and time only, and never at outcomes.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shadowloop.server.stats.betting import Floats

Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]

MAX_PARTNERS = 4
"""The most conversations of the reference in one group. More would hardly lower the noise."""

_MIN_STREAK_ALONE = 10
_TIMES_USUAL_STREAK = 5
_HOUR_S, _DAY_HOURS = 3600, 24


@dataclass(frozen=True)
class Matching:
    """Groups of conversations, each with some of the canary's and some of the reference's.

    Groups are numbered by time. A conversation in no group has the number -1.
    """

    groups: Indices
    is_canary: Flags
    side_by_side: int
    """How many of the canary's conversations were matched while both versions were live."""

    def means(self, values: Floats, of_canary: bool) -> Floats:
        """Return one side's mean in each group. It is NaN where that side has only NaN."""
        rows = (self.groups >= 0) & (self.is_canary == of_canary) & ~np.isnan(values)
        groups, size = self.groups[rows], int(self.groups.max(initial=-1)) + 1
        counts = np.bincount(groups, minlength=size)
        return np.bincount(groups, values[rows], size) / np.where(counts, counts, np.nan)

    def lasts(self, values: Floats, of_canary: bool) -> Floats:
        """Return one side's last known value in each group, or NaN."""
        rows = (self.groups >= 0) & (self.is_canary == of_canary) & ~np.isnan(values)
        found = np.full(int(self.groups.max(initial=-1)) + 1, np.nan)
        found[self.groups[rows]] = values[rows]
        return found


def match_in_time(began_s: Floats, is_canary: Flags, among: Flags) -> Matching:
    """Match the conversations that `among` marks. They are in the order in which they began.

    While the versions alternate, the canary's conversations go with the reference's just before
    them. Where the canary serves alone, they go with the reference's latest unused ones.
    """
    rows = np.flatnonzero(among)
    streaks = np.split(rows, np.flatnonzero(np.diff(is_canary[rows])) + 1) if len(rows) else []
    # Until the end, a group goes by one of its canary's rows.
    groups = np.full(len(began_s), -1, np.intp)
    is_alone = np.zeros(len(began_s), np.bool_)
    recent = deque[int](maxlen=10)
    for position, streak in enumerate(streaks):
        if not is_canary[streak[0]]:
            continue
        usual = sum(recent) / len(recent) if recent else 0
        if len(streak) >= _MIN_STREAK_ALONE + _TIMES_USUAL_STREAK * usual or not position:
            is_alone[streak] = True
        else:
            recent.append(len(streak))
            _join(groups, streak, streaks[position - 1][-MAX_PARTNERS * len(streak) :])
    last_reference = rows[~is_canary[rows]].max(initial=0)
    side_by_side = int((is_canary & (groups >= 0))[:last_reference].sum())

    alone, unused = np.flatnonzero(is_alone), rows[~is_canary[rows] & (groups[rows] < 0)]
    if len(alone) and len(unused):
        earlier = unused[unused < alone[-1]]
        _join_latest(groups, began_s, alone, earlier[::-1] if len(earlier) else unused)
    matched = groups >= 0
    groups[matched] = np.unique(groups[matched], return_inverse=True)[1]
    return Matching(groups, is_canary, side_by_side)


def _join(groups: Indices, canary: Indices, reference: Indices) -> None:
    """Deal both sides' rows evenly into as many groups as the smaller side has rows."""
    count = min(len(canary), len(reference))
    if count == 1:  # The usual case is kept quick.
        groups[canary] = groups[reference] = canary[0]
        return
    for side in (canary, reference):
        groups[side] = canary[np.arange(len(side)) * count // len(side) * len(canary) // count]


def _join_latest(groups: Indices, began_s: Floats, canary: Indices, reference: Indices) -> None:
    """Match rows with the first in `reference`: at the same hour of the day, if it spans a day."""
    hours = (began_s // _HOUR_S % _DAY_HOURS).astype(np.intp)
    if np.ptp(began_s[reference]) < (_DAY_HOURS - 1) * _HOUR_S:
        hours[:] = 0
    known = np.unique(hours[reference])
    apart = np.abs(np.arange(_DAY_HOURS)[:, None] - known)
    nearest = known[np.minimum(apart, _DAY_HOURS - apart).argmin(axis=1)][hours[canary]]
    for hour in np.unique(nearest):
        own = canary[nearest == hour]
        _join(groups, own, reference[hours[reference] == hour][: len(own)])


def chance_of_streak(streak: int, failed: int, total: int) -> float:
    """Return the chance of `streak` failures in a row, where `failed` of `total` others failed.

    This is Fisher's exact test of equal rates. A longer streak includes the shorter ones, so
    reading it after every failure adds no false alarms.
    """
    steps = np.arange(1, streak + 1)
    return float(np.exp(np.log((failed + steps) / (total + steps)).sum()))
