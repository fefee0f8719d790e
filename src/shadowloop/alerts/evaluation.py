"""One look by a lane's rules, and what it does to their alerts."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from shadowloop.alerts.alert import Alert, Signal
from shadowloop.alerts.lifecycle import MOST_OF_A_RULE, advance
from shadowloop.alerts.rules.resting import Check
from shadowloop.alerts.rules.table import Lane
from shadowloop.alerts.state import changing, is_saved, read_memory
from shadowloop.assembly.derived import Derived
from shadowloop.records.errors import ShadowloopError, StoreError

log = logging.getLogger(__name__)

_LONGEST_SUMMARY = 500
_LONGEST_NAME = 200
_LONGEST_LINK = 2000


def evaluate(
    derived: Derived, lane: Lane, now: datetime, check_duty: Callable[[], None] = lambda: None
) -> None:
    """A rule that fails resolves none of its alerts, and raises one that says so."""
    settings = derived.config.alerts
    erasures = 0
    with suppress(StoreError):
        erasures = read_memory(derived.store).erasures
    looks = {name: _look(check, now) for name, check in lane.checks.items()}

    def advanced(alerts: tuple[Alert, ...]) -> tuple[Alert, ...]:
        for name, (signals, problem) in looks.items():
            alerts = advance(alerts, name, signals, settings, now, () if problem else None)
            failure = _failure(name, problem)
            failures = [failure] if problem else []
            alerts = advance(alerts, "rule_failed", failures, settings, now, [failure.id])
        return alerts

    # Most looks change nothing, and a lock on S3 takes several requests.
    with suppress(StoreError):  # `changing` sets a damaged state aside
        before = read_memory(derived.store).alerts
        if advanced(before) == before and is_saved(derived.store):
            return
    with changing(derived.store, outlasts_full_disk=True) as memory:
        check_duty()
        if memory.erasures > erasures:
            return  # The signals may quote what was erased, and the next look finds the rest again.
        before = memory.alerts
        memory.alerts = advanced(before)
    _log_changes(before, memory.alerts)


def _failure(name: str, problem: str | None) -> Signal:
    summary = f"the alert rule {name} failed: {problem}"
    return _bounded(Signal(rule="rule_failed", labels={"failed_rule": name}, summary=summary))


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
                # No erasure reaches a log.
                said = "see `shadowloop alerts`" if alert.may_quote_content else alert.summary
                log.info("alert %s is %s: %s", alert.rule, alert.state, said)
