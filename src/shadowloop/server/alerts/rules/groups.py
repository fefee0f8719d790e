"""The enabled rules, in groups.

Each group has a thread, so that a slow rule delays no quick one.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from shadowloop.server.alerts.alert import Signal
from shadowloop.server.alerts.rules import quality
from shadowloop.server.alerts.rules.activity import runaway, shadow_stopped, silent
from shadowloop.server.alerts.rules.analyses import divergence, drift, sql_signals
from shadowloop.server.alerts.rules.canary import canary
from shadowloop.server.alerts.rules.rates import assertion_failures, tail_latency, trip_rate
from shadowloop.server.alerts.rules.traffic import (
    LiveTraffic,
    TrafficRate,
    TrafficRateReader,
    TrafficReader,
)
from shadowloop.server.analytics.cache import QueryCache
from shadowloop.server.config.alerts import AlertRule, SqlRule
from shadowloop.server.pipeline.warehouse import Warehouse

Check = Callable[[float], list[Signal]]
"""One rule, ready to run: a function from seconds since 1970 to the rule's signals."""

_MAX_CACHE_AGE_S = 60
"""Even in an idle store, conversations settle and windows end as time passes."""

R = TypeVar("R", bound=AlertRule)
AgentData = TypeVar("AgentData", LiveTraffic, TrafficRate)


@dataclass(frozen=True)
class RuleGroup:
    """Rules that are evaluated together, on one thread."""

    checks: Mapping[str, Check]
    every_s: float
    """The usual pause between evaluations."""

    max_interval_s: float
    """How far that pause may grow when the evaluations are slow."""


def rule_groups(warehouse: Warehouse) -> list[RuleGroup]:
    """Return the enabled rules in groups, by how often they run. Each SQL rule is a group."""
    settings = warehouse.config.alerts
    rules = settings.rules
    traffic, rates = TrafficReader(warehouse), TrafficRateReader(warehouse)

    def per_agent(
        read: Callable[[float], list[AgentData]],
        evaluate: Callable[[AgentData, R, float], Iterable[Signal]],
        rule: R,
    ) -> Check:
        return lambda now_s: [
            signal
            for data in read(now_s)
            if rule.watches(data.agent)
            for signal in evaluate(data, rule.of(data.agent), now_s)
        ]

    def per_live_agent(
        evaluate: Callable[[Warehouse, str, R, float], Iterable[Signal]], rule: R
    ) -> Check:
        """Return a check of each agent that has live traffic, so that an import pages nobody."""
        return lambda now_s: [
            signal
            for agent in rates.live_agents(now_s)
            if rule.watches(agent)
            for signal in evaluate(warehouse, agent, rule.of(agent), now_s)
        ]

    def on_change(evaluate: Callable[[LiveTraffic, R, float], Iterable[Signal]], rule: R) -> Check:
        """Return a check of the traffic whose window is so long that only new runs matter."""
        return _cached(warehouse, per_agent(traffic.read, evaluate, rule))

    def sql_check(name: str, rule: SqlRule) -> Check:
        return lambda _: sql_signals(warehouse, name, rule)

    def group(every_s: float, max_interval_s: float, /, **checks: Check) -> RuleGroup:
        used = {name: check for name, check in checks.items() if settings.every_rule[name].is_used}
        return RuleGroup(used, every_s, max_interval_s)

    shadows = rules.shadow_stopped
    min_wait_s = min(rule.wait_s for rule in (shadows, *shadows.for_agent.values()))
    groups = [
        group(
            1,
            2,
            runaway=per_agent(traffic.read, runaway, rules.runaway),
            trip_rate=per_agent(traffic.read, trip_rate, rules.trip_rate),
            assertion_failures=per_agent(
                traffic.read, assertion_failures, rules.assertion_failures
            ),
            tail_latency=per_agent(traffic.read, tail_latency, rules.tail_latency),
            success_rate=per_agent(traffic.read, quality.success_rate, rules.success_rate),
            error_rate=on_change(quality.error_rate, rules.error_rate),
            refusals=on_change(quality.refusals, rules.refusals),
            empty_replies=on_change(quality.empty_replies, rules.empty_replies),
            new_error=on_change(quality.new_error, rules.new_error),
            call_errors=on_change(quality.call_errors, rules.call_errors),
            reply_length=on_change(quality.reply_length, rules.reply_length),
        ),
        group(
            10,
            30,
            silent=per_agent(rates.read, silent, rules.silent),
            shadow_stopped=_cached(
                warehouse,
                per_live_agent(shadow_stopped, shadows),
                min(min_wait_s / 10, _MAX_CACHE_AGE_S),
            ),
        ),
        group(
            15,
            60,
            canary=per_live_agent(canary, rules.canary),
            divergence=per_live_agent(divergence, rules.divergence),
            drift=_cached(warehouse, per_live_agent(drift, rules.drift)),
        ),
        *(
            group(rule.every_s, rule.every_s, **{name: sql_check(name, rule)})
            for name, rule in settings.sql.items()
        ),
    ]
    return [built for built in groups if built.checks]


def _cached(warehouse: Warehouse, check: Check, max_age_s: float = _MAX_CACHE_AGE_S) -> Check:
    """Return a check that reuses its signals for up to `max_age_s`, while no table changes."""
    cache = QueryCache[tuple[float, list[Signal]]](max_entries=1)
    return lambda now_s: cache.get_current(
        warehouse,
        None,
        lambda: (now_s, check(now_s)),
        lambda last: abs(now_s - last[0]) <= max_age_s,
    )[1]
