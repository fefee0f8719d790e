"""The rules that are in use, in lanes. Each lane has a thread, so that none waits for another."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from shadowloop.alerts.alert import Signal
from shadowloop.alerts.rules import own_sql
from shadowloop.alerts.rules.divergence import divergence
from shadowloop.alerts.rules.drift import drift
from shadowloop.alerts.rules.latency import tail_latency
from shadowloop.alerts.rules.pace import Pace, PaceReader
from shadowloop.alerts.rules.rates import assertion_failures, trip_rate
from shadowloop.alerts.rules.resting import Check, Resting
from shadowloop.alerts.rules.runaways import runaway
from shadowloop.alerts.rules.shadows import shadow_stopped
from shadowloop.alerts.rules.silence import silent
from shadowloop.alerts.rules.traffic import Traffic, TrafficReader
from shadowloop.assembly.derived import Derived
from shadowloop.records.alert_settings import Rule, SqlRule

R = TypeVar("R", bound=Rule)
Seen = TypeVar("Seen", Traffic, Pace)


@dataclass(frozen=True)
class Lane:
    """Where its looks are dear, the pause between them grows up to `at_worst_s`."""

    checks: Mapping[str, Check]
    every_s: float
    at_worst_s: float


def lanes(derived: Derived) -> list[Lane]:
    settings = derived.config.alerts
    rules = settings.rules
    traffic, paces = TrafficReader(derived), PaceReader(derived)

    def on(
        read: Callable[[float], list[Seen]],
        judge: Callable[[Seen, R, float], Iterable[Signal]],
        rule: R,
    ) -> Check:
        return lambda now_s: [
            signal
            for seen in read(now_s)
            if rule.watches(seen.agent)
            for signal in judge(seen, rule.of(seen.agent), now_s)
        ]

    def on_store(judge: Callable[[Derived, str, R, float], Iterable[Signal]], rule: R) -> Check:
        """Only agents with live traffic are looked at, so that an import pages nobody."""
        return lambda now_s: [
            signal
            for agent in paces.live_agents(now_s)
            if rule.watches(agent)
            for signal in judge(derived, agent, rule.of(agent), now_s)
        ]

    def own(name: str, rule: SqlRule) -> Check:
        return lambda _: own_sql.signals_of(derived, name, rule)

    def lane(every_s: float, at_worst_s: float, /, **checks: Check) -> Lane:
        used = {name: check for name, check in checks.items() if settings.every_rule[name].is_used}
        return Lane(used, every_s, at_worst_s)

    shadows = rules.shadow_stopped
    longest_wait_s = max(each.wait_s for each in (shadows, *shadows.for_agent.values()))
    every = [
        lane(
            1,
            2,
            runaway=on(traffic.read, runaway, rules.runaway),
            trip_rate=on(traffic.read, trip_rate, rules.trip_rate),
            assertion_failures=on(traffic.read, assertion_failures, rules.assertion_failures),
            tail_latency=on(traffic.read, tail_latency, rules.tail_latency),
        ),
        lane(
            10,
            30,
            silent=on(paces.read, silent, rules.silent),
            shadow_stopped=Resting(derived, on_store(shadow_stopped, shadows), longest_wait_s),
        ),
        lane(
            15,
            60,
            divergence=on_store(divergence, rules.divergence),
            drift=Resting(derived, on_store(drift, rules.drift)),
        ),
        *(
            lane(rule.every_s, rule.every_s, **{name: own(name, rule)})
            for name, rule in settings.sql.items()
        ),
    ]
    return [each for each in every if each.checks]
