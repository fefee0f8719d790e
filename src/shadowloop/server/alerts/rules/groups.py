"""The rules that are in use, in groups. Each group has a thread, so that none waits for another."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from shadowloop.server.alerts.alert import Signal
from shadowloop.server.alerts.rules.activity import runaway, shadow_stopped, silent
from shadowloop.server.alerts.rules.analyses import divergence, drift, signals_of
from shadowloop.server.alerts.rules.rates import assertion_failures, tail_latency, trip_rate
from shadowloop.server.alerts.rules.traffic import (
    LiveTraffic,
    TrafficRate,
    TrafficRateReader,
    TrafficReader,
)
from shadowloop.server.config.alerts import AlertRule, SqlRule
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import Warehouse

Check = Callable[[float], list[Signal]]  # of the time, in seconds since 1970

_KEPT_S = 60  # Conversations settle and windows end with time alone.


class IdleSkip:
    """A check whose answer stands for a while once the store has not changed for `settle_s`."""

    def __init__(self, warehouse: Warehouse, check: Check, settle_s: float = 0) -> None:
        self._warehouse = warehouse
        self._check = check
        self._settle_s = settle_s
        self._progress: object = None
        self._changed_s = self._checked_s = 0.0
        self._signals: list[Signal] | None = None

    def __call__(self, now_s: float) -> list[Signal]:
        catch_up(self._warehouse)
        if (progress := self._warehouse.progress()) != self._progress:
            self._progress, self._changed_s, self._signals = progress, now_s, None
        is_settled = self._checked_s >= self._changed_s + self._settle_s
        if self._signals is None or not is_settled or abs(now_s - self._checked_s) > _KEPT_S:
            self._signals, self._checked_s = self._check(now_s), now_s
        return self._signals


R = TypeVar("R", bound=AlertRule)
Seen = TypeVar("Seen", LiveTraffic, TrafficRate)


@dataclass(frozen=True)
class RuleGroup:
    """Where its looks are dear, the pause between them grows up to `at_worst_s`."""

    checks: Mapping[str, Check]
    every_s: float
    at_worst_s: float


def lanes(warehouse: Warehouse) -> list[RuleGroup]:
    settings = warehouse.config.alerts
    rules = settings.rules
    traffic, paces = TrafficReader(warehouse), TrafficRateReader(warehouse)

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

    def on_store(judge: Callable[[Warehouse, str, R, float], Iterable[Signal]], rule: R) -> Check:
        """Only agents with live traffic are looked at, so that an import pages nobody."""
        return lambda now_s: [
            signal
            for agent in paces.live_agents(now_s)
            if rule.watches(agent)
            for signal in judge(warehouse, agent, rule.of(agent), now_s)
        ]

    def own(name: str, rule: SqlRule) -> Check:
        return lambda _: signals_of(warehouse, name, rule)

    def lane(every_s: float, at_worst_s: float, /, **checks: Check) -> RuleGroup:
        used = {name: check for name, check in checks.items() if settings.every_rule[name].is_used}
        return RuleGroup(used, every_s, at_worst_s)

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
            shadow_stopped=IdleSkip(warehouse, on_store(shadow_stopped, shadows), longest_wait_s),
        ),
        lane(
            15,
            60,
            divergence=on_store(divergence, rules.divergence),
            drift=IdleSkip(warehouse, on_store(drift, rules.drift)),
        ),
        *(
            lane(rule.every_s, rule.every_s, **{name: own(name, rule)})
            for name, rule in settings.sql.items()
        ),
    ]
    return [each for each in every if each.checks]
