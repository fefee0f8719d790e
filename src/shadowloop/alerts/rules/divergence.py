"""`divergence`: the gate rejects a configured candidate."""

from collections.abc import Iterator

from shadowloop.alerts.alert import Signal
from shadowloop.analytics.gate.reading import read_gate
from shadowloop.analytics.links import link
from shadowloop.assembly.derived import Derived
from shadowloop.records.alert_settings import Rule


def divergence(derived: Derived, agent: str, rule: Rule, now_s: float) -> Iterator[Signal]:
    for candidate in derived.config.agent(agent).candidates:
        ruling = read_gate(derived, agent, candidate, now_s=now_s)
        if ruling.verdict == "reject":
            broken = (each.estimate for each in ruling.limits if each.status == "broken")
            yield Signal(
                rule="divergence",
                agent=agent,
                labels={"candidate": candidate},
                summary=f"the gate rejects {candidate} for {agent}: {ruling.reasons[0]}",
                value=next(broken, None),
                link=link("/rollout", agent=agent, candidate=candidate),
            )
