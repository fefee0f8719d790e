"""The rules on rates: `trip_rate`, `assertion_failures` and `tail_latency`."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from shadowloop.records.errors import counted
from shadowloop.server.alerts.alert import Signal, runs
from shadowloop.server.alerts.rules.traffic import DAY_S, LiveRun, LiveTraffic
from shadowloop.server.config.alerts import RateRule, TailLatencyRule

# Whether something happens in more of an agent's newest conversations than chance explains.
#
# Windows are counted in conversations and not in minutes, so that one test suits any traffic.


_WINDOWS = (1, 3, 10, 30, 100, 300)
_CHANCE_A_DAY = 0.02  # shared among a day's conversations, since each brings a new look


class RecentConversation(NamedTuple):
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
) -> list[RecentConversation]:
    """Each counts once, newest first: one that goes wrong tends to do so on every later turn."""
    newest: dict[str, RecentConversation] = {}
    for run in runs:
        known = newest.get(run.conversation)
        if known is None or not known.is_hit:
            if is_hit(run):
                newest[run.conversation] = RecentConversation(run, True)
            elif known is None and run.complete:
                newest[run.conversation] = RecentConversation(run, False)
    return sorted(newest.values(), key=lambda each: -each.run.active_s)


def surge_windows(conversations: Sequence[RecentConversation], since_s: float) -> Iterator[Surge]:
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


def conversations_so_far(traffic: LiveTraffic, recent: Sequence[RecentConversation]) -> int:
    newer = sum(each.run.active_s >= traffic.usual.until_s for each in recent)
    return max(traffic.usual.conversations + newer, len(recent))


def conversations_a_day(
    traffic: LiveTraffic, recent: Sequence[RecentConversation], now_s: float
) -> float:
    days = (now_s - (traffic.usual.first_s or now_s)) / DAY_S
    return conversations_so_far(traffic, recent) / max(days, 1)


def _at_least(hits: int, trials: int, rate: float) -> float:
    return sum(
        math.comb(trials, count) * rate**count * (1 - rate) ** (trials - count)
        for count in range(hits, trials + 1)
    )


_MIN_TOLERATED = 0.01
_CLEAN_PRIOR = 10  # conversations: an agent's first few trips do not make tripping usual


def trip_rate(traffic: LiveTraffic, rule: RateRule, now_s: float) -> Iterator[Signal]:
    names = _names(traffic, rule, is_assertion=False)
    if found := _surge(traffic, names, rule, now_s, is_assertion=False):
        surge, beside = found
        tripped = Counter(
            each.rule
            for run in surge.hits
            for each in run.findings
            if each.rule in names and not each.is_assertion
        )
        which = ", ".join(name for name, _ in tripped.most_common())
        yield Signal(
            rule="trip_rate",
            agent=traffic.agent,
            summary=f"{traffic.agent} tripped {which} in {_share(surge)}; {beside}",
            value=surge.rate,
            link=runs(traffic.agent, surge.started_s, flagged="trip"),
        )


def assertion_failures(traffic: LiveTraffic, rule: RateRule, now_s: float) -> Iterator[Signal]:
    for name in sorted(_names(traffic, rule, is_assertion=True)):
        if found := _surge(traffic, [name], rule, now_s, is_assertion=True):
            surge, beside = found
            yield Signal(
                rule="assertion_failures",
                agent=traffic.agent,
                labels={"assertion": name},
                summary=f"{traffic.agent} broke the assertion {name} in {_share(surge)}; {beside}",
                value=surge.rate,
                link=runs(traffic.agent, surge.started_s, rule=name),
            )


def _names(traffic: LiveTraffic, rule: RateRule, *, is_assertion: bool) -> set[str]:
    found = {
        each.rule
        for run in traffic.runs
        for each in run.findings
        if each.is_assertion == is_assertion
    }
    if not is_assertion:
        found |= {each.rule for each in traffic.usual.findings if not each.is_assertion}
    return {name for name in found if not any(fnmatchcase(name, each) for each in rule.ignore)}


def _surge(
    traffic: LiveTraffic,
    names: Collection[str],
    rule: RateRule,
    now_s: float,
    *,
    is_assertion: bool,
) -> tuple[Surge, str] | None:
    """The surge, and in words what it stands out from."""
    since_s = traffic.news_since_s(now_s, rule.window_s)
    wanted = {(name, is_assertion) for name in names}
    recent = conversations_of(
        traffic.runs,
        lambda run: any((each.rule, each.is_assertion) in wanted for each in run.findings),
    )
    windows = list(surge_windows(recent, since_s))
    if not windows:
        return None
    a_day = conversations_a_day(traffic, recent, now_s)
    if (above := rule.above) is not None:
        surge = find_surge(windows, lambda _: above, a_day)
        return (surge, f"the limit is {above:.1%}") if surge else None

    past = [each for each in traffic.usual.findings if (each.rule, each.is_assertion) in wanted]
    hits_s = [each.run.active_s for each in recent if each.is_hit]
    newer = sum(moment_s >= traffic.usual.until_s for moment_s in hits_s)
    hits = max(sum(each.conversations for each in past) + newer, len(hits_s))
    conversations = conversations_so_far(traffic, recent)

    def usual(window: Surge, prior: int = 0) -> float:
        """Before the window; or over all, where too few came before it to compare with."""
        before = conversations - window.conversations
        if before < window.conversations:
            return min(hits / (conversations + prior), 1)
        return min((hits - len(window.hits)) / (before + prior), 1)

    def tolerated(window: Surge) -> float:
        raised = rule.times_usual * usual(window, _CLEAN_PRIOR)
        return min(max(raised, _MIN_TOLERATED), rule.always_above)

    if surge := find_surge(windows, tolerated, a_day):
        if tolerated(surge) == rule.always_above:
            return surge, f"the limit is {rule.always_above:.0%}"
        return surge, f"the usual is {usual(surge):.1%}"
    if rule.first_in_a_week and min(*hits_s, *(each.first_s for each in past), now_s) >= since_s:
        return windows[-1], "it had not done so in the week before"
    return None


def _share(surge: Surge) -> str:
    return f"{len(surge.hits)} of {counted(surge.conversations, 'recent conversation')}"


_TAIL = 0.05


def tail_latency(traffic: LiveTraffic, rule: TailLatencyRule, now_s: float) -> Iterator[Signal]:
    if rule.above_s is not None:
        limit_s, beside = rule.above_s, "which is the limit for its p95"
    elif (p95_s := traffic.usual.p95_s) is not None:
        limit_s = max(rule.times_usual * p95_s, rule.at_least_s)
        beside = f"and its usual p95 is {p95_s:,.1f} s"
    else:
        return
    # A conversation's newest run stands for it. Its slowest would be in the tail too often.
    newest = {run.conversation: run for run in reversed(traffic.runs) if run.complete}
    recent = conversations_of(list(newest.values()), lambda run: (run.duration_s or 0) > limit_s)
    windows = list(surge_windows(recent, traffic.news_since_s(now_s, rule.window_s)))
    a_day = conversations_a_day(traffic, recent, now_s)
    if surge := find_surge(windows, lambda _: _TAIL, a_day):
        slowest_s = sorted((run.duration_s or 0 for run in surge.hits), reverse=True)
        yield Signal(
            rule="tail_latency",
            agent=traffic.agent,
            summary=(
                f"{traffic.agent} took over {limit_s:,.1f} s in {len(surge.hits)} of "
                f"{counted(surge.conversations, 'recent conversation')}, {beside}"
            ),
            value=slowest_s[int(_TAIL * surge.conversations)],
            link=runs(
                traffic.agent, surge.started_s, min_duration_s=str(math.floor(limit_s * 10) / 10)
            ),
        )
