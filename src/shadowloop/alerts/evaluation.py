"""One look by a lane's rules, and what it does to their alerts."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from shadowloop.alerts.alert import Alert, Signal
from shadowloop.alerts.lifecycle import MOST_OF_A_RULE, advance
from shadowloop.alerts.rules.resting import Check
from shadowloop.alerts.rules.table import Lane
from shadowloop.alerts.state import changing
from shadowloop.assembly.derived import Derived
from shadowloop.records.errors import ShadowloopError

log = logging.getLogger(__name__)

_LONGEST_SUMMARY = 500
_LONGEST_NAME = 200
_LONGEST_LINK = 2000


def evaluate(derived: Derived, lane: Lane, now: datetime) -> None:
    """A rule that fails resolves none of its alerts, and raises one that says so."""
    settings = derived.config.alerts
    for name, check in lane.checks.items():
        signals, problem = _look(check, now)
        failure = _bounded(
            Signal(
                rule="rule_failed",
                labels={"failed_rule": name},
                summary=f"the alert rule {name} failed: {problem}",
            )
        )
        with changing(derived.store) as memory:
            before = memory.alerts
            alerts = advance(before, name, signals, settings, now, () if problem else None)
            failures = [failure] if problem else []
            memory.alerts = advance(alerts, "rule_failed", failures, settings, now, [failure.id])
        _log_changes(before, memory.alerts)


def _look(check: Check, now: datetime) -> tuple[list[Signal], str | None]:
    try:
        signals = list(map(_bounded, check(now.timestamp())))
    except (ShadowloopError, OSError) as error:
        return [], str(error)
    except Exception as error:  # noqa: BLE001 (it is reported, and the other rules must go on)
        return [], f"{type(error).__name__}: {error}"
    if len(signals) > MOST_OF_A_RULE:
        return signals, f"it gives over {MOST_OF_A_RULE} alerts at once, and the rest are left out"
    return signals, None


def _bounded(signal: Signal) -> Signal:
    """Clients choose these texts, and the state is written whole."""
    return replace(
        signal,
        agent=signal.agent and signal.agent[:_LONGEST_NAME],
        summary=" ".join(signal.summary[:_LONGEST_SUMMARY].split()),
        link=signal.link if len(signal.link) <= _LONGEST_LINK else "/runs",
    )


def _log_changes(before: Sequence[Alert], after: Sequence[Alert]) -> None:
    if before != after:
        known = {(alert.id, alert.fired_at, alert.state) for alert in before}
        for alert in after:
            if alert.state != "pending" and (alert.id, alert.fired_at, alert.state) not in known:
                log.info("alert %s is %s: %s", alert.rule, alert.state, alert.summary)
