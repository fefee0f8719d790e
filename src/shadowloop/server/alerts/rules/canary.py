"""The rule that fires when the gate rejects a version that has live traffic."""

from collections.abc import Iterator

from shadowloop.server.alerts.alert import Signal
from shadowloop.server.analytics.links import link
from shadowloop.server.config.alerts import AlertRule
from shadowloop.server.gate.canary.query import recent_canaries
from shadowloop.server.pipeline.warehouse import Warehouse

_ALPHA = 0.001
"""The chance of a false alarm in one deploy. It is stricter than the gate's, since it wakes people.
"""

_ROLLED_BACK_AFTER_S = 3600


def canary(warehouse: Warehouse, agent: str, rule: AlertRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal for each new version that is live and does harm, configured or not."""
    for found in recent_canaries(warehouse, agent, now_s, _ROLLED_BACK_AFTER_S):
        if found.is_rejected_at(_ALPHA):
            result, target = found.result, found.result.subject
            yield Signal(
                rule="canary",
                agent=agent,
                labels={"version": result.version or target.candidate},
                summary=f"{agent}: {result.reasons[0]} Roll it back.",
                value=found.comparison.broken[0].result.estimate,
                link=link("/rollout", agent=agent, candidate=target.candidate),
            )
