"""`drift`: an agent's recent traffic has moved from its baseline."""

from collections.abc import Iterator
from datetime import UTC, datetime

from shadowloop.alerts.alert import Signal
from shadowloop.analytics.drift.reading import read_drift
from shadowloop.analytics.links import link
from shadowloop.assembly.derived import Derived
from shadowloop.records.alert_settings import Rule

_NAMED = 3


def drift(derived: Derived, agent: str, rule: Rule, now_s: float) -> Iterator[Signal]:
    """One alert for the agent, since one cause moves many metrics."""
    [reading] = read_drift(derived, agent, datetime.fromtimestamp(now_s, UTC))
    if reading.drifted and not reading.is_stale:
        named = [shift.sentence.rstrip(".") for shift in reading.moved[:_NAMED]]
        more = [f"and {len(reading.moved) - _NAMED} more"] if reading.moved[_NAMED:] else []
        yield Signal(
            rule="drift",
            agent=agent,
            summary=f"{agent} has drifted: {'; '.join(named + more)}",
            value=len(reading.moved),
            link=link("/drift", agent=agent),
        )
