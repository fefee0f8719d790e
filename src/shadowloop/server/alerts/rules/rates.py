"""The rules on findings and on speed: `trip_rate`, `assertion_failures` and `tail_latency`."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from shadowloop.server.alerts.alert import Signal, runs_link
from shadowloop.server.alerts.rules.surges import (
    Conversations,
    Surge,
    Threshold,
    evidence_needed,
    find_surge,
    week_total,
)
from shadowloop.server.alerts.rules.traffic import LiveTraffic
from shadowloop.server.config.alerts import RateRule, TailLatencyRule

_TAIL = 0.05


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
            summary=(
                f"{surge.subject(traffic.agent)} tripped {which} in {surge.share}; {comparison}"
            ),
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
                    f"{surge.subject(traffic.agent)} broke the assertion {name} in {surge.share}; "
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
    runs = [run for run in traffic.runs if newest.get(run.conversation) is run]
    recent = Conversations.of(runs, [run for run in runs if (run.duration_s or 0) > limit_s])
    since_s = traffic.window_start_s(now_s, rule.window_s)
    if surge := find_surge(recent, Threshold(_TAIL), evidence_needed(traffic, now_s), since_s):
        slowest_s = sorted((run.duration_s or 0 for run in surge.hits), reverse=True)
        yield Signal(
            rule="tail_latency",
            agent=traffic.agent,
            summary=(
                f"{surge.subject(traffic.agent)} took over {limit_s:,.1f} s in {surge.share}, "
                f"{comparison}"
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
    runs = [
        run
        for run in traffic.runs
        if run.findings and any((each.rule, each.is_assertion) in wanted for each in run.findings)
    ]
    if not runs or runs[0].active_s < since_s:
        return None
    recent = Conversations.of(traffic.runs, runs)
    past = [each for each in traffic.baseline.findings if (each.rule, each.is_assertion) in wanted]
    hits = recent.hits()
    threshold = Threshold.of(
        rule,
        week_total(traffic, sum(finding.conversations for finding in past), hits),
        week_total(traffic, traffic.baseline.conversations, recent.runs),
    )
    if surge := find_surge(recent, threshold, evidence_needed(traffic, now_s), since_s):
        if surge.usual is None:
            return surge, f"the limit is {threshold.limit:.1%}"
        return surge, f"the usual is {surge.usual:.1%}"
    if rule.above is not None or rule.first_in_a_week is False:
        return None
    firsts_s = [each.first_s if rule.first_in_a_week else each.first_ever_s for each in past]
    if min([hits[-1].active_s, *filter(None, firsts_s)]) < since_s:
        return None
    before = "in the week before" if rule.first_in_a_week else "before"
    return Surge(hits, len(recent.runs)), f"it had not done so {before}"
