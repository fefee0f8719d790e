"""`trip_rate` and `assertion_failures`: findings in more conversations than usual."""

from collections import Counter
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from shadowloop.alerts import links
from shadowloop.alerts.alert import Signal
from shadowloop.alerts.rules import surges
from shadowloop.alerts.rules.surges import Surge
from shadowloop.alerts.rules.traffic import Traffic
from shadowloop.records.alert_settings import Rate
from shadowloop.records.words import counted

_LEAST_TOLERATED = 0.01
_CLEAN_PRIOR = 10  # conversations: an agent's first few trips do not make tripping usual


def trip_rate(traffic: Traffic, rule: Rate, now_s: float) -> Iterator[Signal]:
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
            link=links.runs(traffic.agent, surge.started_s, flagged="trip"),
        )


def assertion_failures(traffic: Traffic, rule: Rate, now_s: float) -> Iterator[Signal]:
    for name in sorted(_names(traffic, rule, is_assertion=True)):
        if found := _surge(traffic, [name], rule, now_s, is_assertion=True):
            surge, beside = found
            yield Signal(
                rule="assertion_failures",
                agent=traffic.agent,
                labels={"assertion": name},
                summary=f"{traffic.agent} broke the assertion {name} in {_share(surge)}; {beside}",
                value=surge.rate,
                link=links.runs(traffic.agent, surge.started_s, rule=name),
            )


def _names(traffic: Traffic, rule: Rate, *, is_assertion: bool) -> set[str]:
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
    traffic: Traffic, names: Collection[str], rule: Rate, now_s: float, *, is_assertion: bool
) -> tuple[Surge, str] | None:
    """The surge, and in words what it stands out from."""
    since_s = traffic.news_since_s(now_s, rule.window_s)
    wanted = {(name, is_assertion) for name in names}
    recent = surges.conversations_of(
        traffic.runs,
        lambda run: any((each.rule, each.is_assertion) in wanted for each in run.findings),
    )
    windows = list(surges.windows(recent, since_s))
    if not windows:
        return None
    a_day = surges.conversations_a_day(traffic, recent, now_s)
    if (above := rule.above) is not None:
        surge = surges.find_surge(windows, lambda _: above, a_day)
        return (surge, f"the limit is {above:.1%}") if surge else None

    past = [each for each in traffic.usual.findings if (each.rule, each.is_assertion) in wanted]
    hits_s = [each.run.active_s for each in recent if each.is_hit]
    newer = sum(moment_s >= traffic.usual.until_s for moment_s in hits_s)
    hits = max(sum(each.conversations for each in past) + newer, len(hits_s))
    conversations = surges.conversations_so_far(traffic, recent)

    def usual(window: Surge, prior: int = 0) -> float:
        """Before the window; or over all, where too few came before it to compare with."""
        before = conversations - window.conversations
        if before < window.conversations:
            return min(hits / (conversations + prior), 1)
        return min((hits - len(window.hits)) / (before + prior), 1)

    def tolerated(window: Surge) -> float:
        raised = rule.times_usual * usual(window, _CLEAN_PRIOR)
        return min(max(raised, _LEAST_TOLERATED), rule.always_above)

    if surge := surges.find_surge(windows, tolerated, a_day):
        if tolerated(surge) == rule.always_above:
            return surge, f"the limit is {rule.always_above:.0%}"
        return surge, f"the usual is {usual(surge):.1%}"
    if rule.first_in_a_week and min(*hits_s, *(each.first_s for each in past), now_s) >= since_s:
        return windows[-1], "it had not done so in the week before"
    return None


def _share(surge: Surge) -> str:
    return f"{len(surge.hits)} of {counted(surge.conversations, 'recent conversation')}"
