"""Whether something happens in more of an agent's newest conversations than chance explains.

Windows are counted in conversations and not in minutes, so that one test suits any traffic.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shadowloop.alerts.rules.traffic import DAY_S, LiveRun, Traffic

_WINDOWS = (1, 3, 10, 30, 100, 300)
_CHANCE_A_DAY = 0.02  # shared among a day's conversations, since each brings a new look


class Conversation(NamedTuple):
    """`run` is its newest that was hit, or else its newest."""

    run: LiveRun
    is_hit: bool


@dataclass(frozen=True)
class Surge:
    """`hits` are among the `conversations` up to the newest hit, and newest first."""

    hits: Sequence[LiveRun]
    conversations: int

    @property
    def rate(self) -> float:
        return len(self.hits) / self.conversations

    @property
    def started_s(self) -> float:
        return min(run.started_s for run in self.hits)


def conversations_of(
    runs: Sequence[LiveRun], is_hit: Callable[[LiveRun], bool]
) -> list[Conversation]:
    """Each counts once, newest first: one that goes wrong tends to do so on every later turn."""
    newest: dict[str, Conversation] = {}
    for run in runs:
        known = newest.get(run.conversation)
        if known is None or not known.is_hit:
            if is_hit(run):
                newest[run.conversation] = Conversation(run, True)
            elif known is None and run.complete:
                newest[run.conversation] = Conversation(run, False)
    return sorted(newest.values(), key=lambda each: -each.run.active_s)


def windows(conversations: Sequence[Conversation], since_s: float) -> Iterator[Surge]:
    """Ever longer windows that end with the newest hit, if that is no older than `since_s`."""
    end = next((index for index, each in enumerate(conversations) if each.is_hit), None)
    if end is None or conversations[end].run.active_s < since_s:
        return
    for size in sorted({min(size, len(conversations) - end) for size in _WINDOWS}):
        yield Surge([each.run for each in conversations[end : end + size] if each.is_hit], size)


def find_surge(
    candidates: Sequence[Surge], tolerated: Callable[[Surge], float], a_day: float
) -> Surge | None:
    """The least likely window. The next shorter must be high too, or the surge is over."""
    best, best_chance = None, _CHANCE_A_DAY / max(a_day, 2)
    for shorter, window in zip([*candidates[:1], *candidates], candidates, strict=False):
        limit = tolerated(window)
        if min(window.rate, shorter.rate) > limit and (len(window.hits) > 1 or limit == 0):
            chance = _at_least(len(window.hits), window.conversations, limit)
            if chance <= best_chance:
                best, best_chance = window, chance
    return best


def conversations_so_far(traffic: Traffic, recent: Sequence[Conversation]) -> int:
    newer = sum(each.run.active_s >= traffic.usual.until_s for each in recent)
    return max(traffic.usual.conversations + newer, len(recent))


def conversations_a_day(traffic: Traffic, recent: Sequence[Conversation], now_s: float) -> float:
    days = (now_s - (traffic.usual.first_s or now_s)) / DAY_S
    return conversations_so_far(traffic, recent) / max(days, 1)


def _at_least(hits: int, trials: int, rate: float) -> float:
    return sum(
        math.comb(trials, count) * rate**count * (1 - rate) ** (trials - count)
        for count in range(hits, trials + 1)
    )
