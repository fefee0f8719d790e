"""The rules on rates: `trip_rate`, `assertion_failures` and `tail_latency`.

Each asks whether something happens in more of an agent's newest conversations than chance explains,
with a binomial test. Windows are counted in conversations and not in minutes, so that one test
suits any amount of traffic.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from shadowloop.records.errors import counted
from shadowloop.server.alerts.alert import Signal, runs_link
from shadowloop.server.alerts.rules.traffic import DAY_S, LiveRun, LiveTraffic
from shadowloop.server.config.alerts import RateRule, TailLatencyRule

_WINDOWS = (1, 3, 10, 30, 100, 300)
_FALSE_ALARMS_PER_DAY = 0.02
"""The chance of a false alarm in a day.

It is divided among the day's conversations, since each brings a new test.
"""

_MIN_THRESHOLD = 0.01
_CLEAN_PRIOR = 10
"""Clean conversations that are added to the baseline, so that an agent's first few trips do not
make tripping usual.
"""

_TAIL = 0.05


class RecentConversation(NamedTuple):
    """A conversation, and whether it is a hit: one that shows what the rule looks for."""

    run: LiveRun
    """Its newest run that is a hit, or else its newest run."""

    is_hit: bool


@dataclass(frozen=True)
class Surge:
    """A window of conversations that ends with the newest hit."""

    hits: Sequence[LiveRun]
    """The hits in the window, newest first."""

    conversations: int

    @property
    def rate(self) -> float:
        return len(self.hits) / self.conversations

    @property
    def started_s(self) -> float:
        return min(run.started_s for run in self.hits)


def trip_rate(traffic: LiveTraffic, rule: RateRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal if more conversations trip a breaker rule than usual."""
    names = _finding_rules(traffic, rule, is_assertion=False)
    if found := _find_finding_surge(traffic, names, rule, now_s, is_assertion=False):
        surge, comparison = found
        tripped = Counter(
            finding.rule
            for run in surge.hits
            for finding in run.findings
            if finding.rule in names and not finding.is_assertion
        )
        which = ", ".join(name for name, _ in tripped.most_common())
        yield Signal(
            rule="trip_rate",
            agent=traffic.agent,
            summary=f"{traffic.agent} tripped {which} in {_describe_share(surge)}; {comparison}",
            value=surge.rate,
            link=runs_link(traffic.agent, surge.started_s, flagged="trip"),
        )


def assertion_failures(traffic: LiveTraffic, rule: RateRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal for each assertion that more conversations break than usual."""
    for name in sorted(_finding_rules(traffic, rule, is_assertion=True)):
        if found := _find_finding_surge(traffic, [name], rule, now_s, is_assertion=True):
            surge, comparison = found
            yield Signal(
                rule="assertion_failures",
                agent=traffic.agent,
                labels={"assertion": name},
                summary=(
                    f"{traffic.agent} broke the assertion {name} in {_describe_share(surge)}; "
                    f"{comparison}"
                ),
                value=surge.rate,
                link=runs_link(traffic.agent, surge.started_s, rule=name),
            )


def tail_latency(traffic: LiveTraffic, rule: TailLatencyRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal if significantly more than 5% of the conversations are too slow."""
    if rule.above_s is not None:
        limit_s, comparison = rule.above_s, "which is the limit for its p95"
    elif (p95_s := traffic.baseline.p95_s) is not None:
        limit_s = max(rule.times_usual * p95_s, rule.at_least_s)
        comparison = f"and its usual p95 is {p95_s:,.1f} s"
    else:
        return
    # A conversation's newest run stands for it. Its slowest would be in the tail too often.
    newest = {run.conversation: run for run in reversed(traffic.runs) if run.complete}
    recent = conversations_of(list(newest.values()), lambda run: (run.duration_s or 0) > limit_s)
    windows = list(surge_windows(recent, traffic.window_start_s(now_s, rule.window_s)))
    per_day = conversations_per_day(traffic, recent, now_s)
    if surge := find_surge(windows, lambda _: _TAIL, per_day):
        slowest_s = sorted((run.duration_s or 0 for run in surge.hits), reverse=True)
        yield Signal(
            rule="tail_latency",
            agent=traffic.agent,
            summary=(
                f"{traffic.agent} took over {limit_s:,.1f} s in {len(surge.hits)} of "
                f"{counted(surge.conversations, 'recent conversation')}, {comparison}"
            ),
            value=slowest_s[int(_TAIL * surge.conversations)],
            link=runs_link(
                traffic.agent, surge.started_s, min_duration_s=str(math.floor(limit_s * 10) / 10)
            ),
        )


def _finding_rules(traffic: LiveTraffic, rule: RateRule, *, is_assertion: bool) -> set[str]:
    found = {
        finding.rule
        for run in traffic.runs
        for finding in run.findings
        if finding.is_assertion == is_assertion
    }
    if not is_assertion:
        found |= {finding.rule for finding in traffic.baseline.findings if not finding.is_assertion}
    return {name for name in found if not any(fnmatchcase(name, glob) for glob in rule.ignore)}


def _find_finding_surge(
    traffic: LiveTraffic,
    names: Collection[str],
    rule: RateRule,
    now_s: float,
    *,
    is_assertion: bool,
) -> tuple[Surge, str] | None:
    """Return a surge in findings of these rules, with words for what it is compared with."""
    since_s = traffic.window_start_s(now_s, rule.window_s)
    wanted = {(name, is_assertion) for name in names}
    recent = conversations_of(
        traffic.runs,
        lambda run: any((finding.rule, finding.is_assertion) in wanted for finding in run.findings),
    )
    windows = list(surge_windows(recent, since_s))
    if not windows:
        return None
    per_day = conversations_per_day(traffic, recent, now_s)
    if (above := rule.above) is not None:
        surge = find_surge(windows, lambda _: above, per_day)
        return (surge, f"the limit is {above:.1%}") if surge else None

    past = [
        finding
        for finding in traffic.baseline.findings
        if (finding.rule, finding.is_assertion) in wanted
    ]
    hits_s = [conversation.run.active_s for conversation in recent if conversation.is_hit]
    newer = sum(moment_s >= traffic.baseline.until_s for moment_s in hits_s)
    hits = max(sum(finding.conversations for finding in past) + newer, len(hits_s))
    conversations = conversations_so_far(traffic, recent)

    def baseline_rate(window: Surge, prior: int = 0) -> float:
        """Return the rate before the window, or the overall rate if too little came before it."""
        before = conversations - window.conversations
        if before < window.conversations:
            return min(hits / (conversations + prior), 1)
        return min((hits - len(window.hits)) / (before + prior), 1)

    def threshold(window: Surge) -> float:
        raised = rule.times_usual * baseline_rate(window, _CLEAN_PRIOR)
        return min(max(raised, _MIN_THRESHOLD), rule.always_above)

    if surge := find_surge(windows, threshold, per_day):
        if threshold(surge) == rule.always_above:
            return surge, f"the limit is {rule.always_above:.0%}"
        return surge, f"the usual is {baseline_rate(surge):.1%}"
    if (
        rule.first_in_a_week
        and min(*hits_s, *(finding.first_s for finding in past), now_s) >= since_s
    ):
        return windows[-1], "it had not done so in the week before"
    return None


def _describe_share(surge: Surge) -> str:
    return f"{len(surge.hits)} of {counted(surge.conversations, 'recent conversation')}"


def conversations_of(
    runs_link: Sequence[LiveRun], is_hit: Callable[[LiveRun], bool]
) -> list[RecentConversation]:
    """Return the conversations of `runs`, newest first.

    Each counts once, because one that goes wrong tends to do so on every later turn.
    """
    newest: dict[str, RecentConversation] = {}
    for run in runs_link:
        known = newest.get(run.conversation)
        if known is None or not known.is_hit:
            if is_hit(run):
                newest[run.conversation] = RecentConversation(run, True)
            elif known is None and run.complete:
                newest[run.conversation] = RecentConversation(run, False)
    return sorted(newest.values(), key=lambda conversation: -conversation.run.active_s)


def surge_windows(conversations: Sequence[RecentConversation], since_s: float) -> Iterator[Surge]:
    """Yield ever longer windows that end with the newest hit, unless it is before `since_s`."""
    end = next(
        (index for index, conversation in enumerate(conversations) if conversation.is_hit), None
    )
    if end is None or conversations[end].run.active_s < since_s:
        return
    for size in sorted({min(size, len(conversations) - end) for size in _WINDOWS}):
        yield Surge(
            [
                conversation.run
                for conversation in conversations[end : end + size]
                if conversation.is_hit
            ],
            size,
        )


def find_surge(
    windows: Sequence[Surge], threshold: Callable[[Surge], float], per_day: float
) -> Surge | None:
    """Return the window that is most significantly over its threshold, or None.

    The next shorter window must be over it too, or else the surge has ended.
    """
    best, best_p_value = None, _FALSE_ALARMS_PER_DAY / max(per_day, 2)
    for shorter, window in zip([*windows[:1], *windows], windows, strict=False):
        limit = threshold(window)
        if min(window.rate, shorter.rate) > limit and (len(window.hits) > 1 or limit == 0):
            p_value = _binomial_tail(len(window.hits), window.conversations, limit)
            if p_value <= best_p_value:
                best, best_p_value = window, p_value
    return best


def conversations_so_far(traffic: LiveTraffic, recent: Sequence[RecentConversation]) -> int:
    """Return how many conversations the baseline and the recent runs hold together."""
    newer = sum(conversation.run.active_s >= traffic.baseline.until_s for conversation in recent)
    return max(traffic.baseline.conversations + newer, len(recent))


def conversations_per_day(
    traffic: LiveTraffic, recent: Sequence[RecentConversation], now_s: float
) -> float:
    days = (now_s - (traffic.baseline.first_s or now_s)) / DAY_S
    return conversations_so_far(traffic, recent) / max(days, 1)


def _binomial_tail(hits: int, trials: int, rate: float) -> float:
    """Return the chance of at least `hits` in `trials`, at the given rate."""
    return sum(
        math.comb(trials, count) * rate**count * (1 - rate) ** (trials - count)
        for count in range(hits, trials + 1)
    )
