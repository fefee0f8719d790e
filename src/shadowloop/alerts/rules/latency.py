"""`tail_latency`: the 95th percentile of the runs' duration has risen past a limit."""

import math
from collections.abc import Iterator

from shadowloop.alerts import links
from shadowloop.alerts.alert import Signal
from shadowloop.alerts.rules import surges
from shadowloop.alerts.rules.traffic import Traffic
from shadowloop.records.alert_settings import TailLatency
from shadowloop.records.words import counted

_TAIL = 0.05


def tail_latency(traffic: Traffic, rule: TailLatency, now_s: float) -> Iterator[Signal]:
    if rule.above_s is not None:
        limit_s, beside = rule.above_s, "which is the limit for its p95"
    elif (p95_s := traffic.usual.p95_s) is not None:
        limit_s = max(rule.times_usual * p95_s, rule.at_least_s)
        beside = f"and its usual p95 is {p95_s:,.1f} s"
    else:
        return
    # A conversation's newest run stands for it. Its slowest would be in the tail too often.
    newest = {run.conversation: run for run in reversed(traffic.runs) if run.complete}
    recent = surges.conversations_of(
        list(newest.values()), lambda run: (run.duration_s or 0) > limit_s
    )
    windows = list(surges.windows(recent, traffic.news_since_s(now_s, rule.window_s)))
    a_day = surges.conversations_a_day(traffic, recent, now_s)
    if surge := surges.find_surge(windows, lambda _: _TAIL, a_day):
        slowest_s = sorted((run.duration_s or 0 for run in surge.hits), reverse=True)
        yield Signal(
            rule="tail_latency",
            agent=traffic.agent,
            summary=(
                f"{traffic.agent} took over {limit_s:,.1f} s in {len(surge.hits)} of "
                f"{counted(surge.conversations, 'recent conversation')}, {beside}"
            ),
            value=slowest_s[int(_TAIL * surge.conversations)],
            link=links.runs(
                traffic.agent, surge.started_s, min_duration_s=str(math.floor(limit_s * 10) / 10)
            ),
        )
