"""Alerting in `serve`: a thread for each group of rules and for each channel."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from shadowloop.records.errors import ShadowloopError, StoreError
from shadowloop.server.alerts.alert import MAX_ALERTS_PER_RULE, Alert, Signal, advance, retire
from shadowloop.server.alerts.holds import apply_holds
from shadowloop.server.alerts.notifier import Notifier
from shadowloop.server.alerts.rules.groups import Check, RuleGroup, rule_groups
from shadowloop.server.alerts.state import AlertState, edit_alert_state, is_saved, read_alert_state
from shadowloop.server.analytics.cache import TimeAllowance
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.tasks import Leadership, LeaderTask, PeriodicTask, hold_lock

log = logging.getLogger(__name__)

_MAX_SUMMARY_LENGTH = 900
_MAX_NAME_LENGTH = 200
_MAX_LINK_LENGTH = 2000

_SHARE_OF_TIME = 0.05
"""The share of its time that a group spends evaluating, as far as its `max_interval_s` allows."""

_NOTIFIER_PAUSE_S = 0.5
_FINISH_S = 30.0


class AlertService(LeaderTask[PeriodicTask]):
    """Evaluates the rules and delivers alerts, in whichever process is the leader.

    `base_url` is where `serve` listens. Links use it unless the configuration has its own.
    """

    def __init__(self, warehouse: Warehouse, base_url: str) -> None:
        """Open the channels. Raises `InputError` if a channel's secrets are missing."""
        store, settings = warehouse.store, warehouse.config.alerts
        super().__init__(store, "alerting", partial(hold_lock, store, "alerting"), self._start)
        self._warehouse = warehouse
        self._notifiers = [
            Notifier(store, settings, name, base_url, _now) for name in settings.channels
        ]

    def _start(self, leadership: Leadership) -> PeriodicTask:
        with edit_alert_state(self._warehouse.store, tolerate_full_disk=True) as state:
            state.alerts = retire(state.alerts, self._warehouse.config.alerts, _now())
        return PeriodicTask(
            "alerting",
            *(
                partial(
                    self._evaluate,
                    group,
                    TimeAllowance(_SHARE_OF_TIME, group.max_interval_s),
                    leadership,
                )
                for group in rule_groups(self._warehouse)
            ),
            *(partial(self._deliver, notifier, leadership) for notifier in self._notifiers),
            finish_s=_FINISH_S,
        )

    def _evaluate(
        self, group: RuleGroup, allowance: TimeAllowance, leadership: Leadership
    ) -> float:
        began = time.monotonic()
        evaluate(self._warehouse, group, _now(), leadership.check)
        pause_s = allowance.spend(began, time.monotonic())
        return max(pause_s, group.every_s, self._warehouse.store.poll_s)

    def _deliver(self, notifier: Notifier, leadership: Leadership) -> float:
        leadership.check()
        return (
            0 if notifier.deliver_next() else max(_NOTIFIER_PAUSE_S, self._warehouse.store.poll_s)
        )


def evaluate(
    warehouse: Warehouse,
    group: RuleGroup,
    now: datetime,
    check_leadership: Callable[[], None] = lambda: None,
) -> None:
    """Evaluate a group of rules once, and store the resulting alerts.

    A rule that fails resolves none of its alerts, and raises a `rule_failed` alert.
    """
    settings = warehouse.config.alerts
    erasures = 0
    with suppress(StoreError):
        erasures = read_alert_state(warehouse.store).erasures
    results = {name: _run_check(check, now) for name, check in group.checks.items()}

    def advanced(state: AlertState) -> tuple[Alert, ...]:
        alerts = state.alerts
        for name, (signals, problem) in results.items():
            alerts = advance(alerts, name, signals, settings, now, () if problem else None)
            failure = _failure_signal(name, problem)
            failures = [failure] if problem else []
            alerts = advance(alerts, "rule_failed", failures, settings, now, [failure.id])
        return apply_holds(alerts, state.silences, now)

    # Most evaluations change nothing, and a lock on S3 takes several requests.
    with suppress(StoreError):  # `edit_alert_state` sets a damaged state aside
        stored = read_alert_state(warehouse.store)
        if advanced(stored) == stored.alerts and is_saved(warehouse.store):
            return
    with edit_alert_state(warehouse.store, tolerate_full_disk=True) as state:
        check_leadership()
        if state.erasures > erasures:
            # The signals may quote what was erased. The next evaluation finds the others again.
            return
        before = state.alerts
        state.alerts = advanced(state)
    _log_changes(before, state.alerts)


def _failure_signal(name: str, problem: str | None) -> Signal:
    summary = f"the alert rule {name} failed: {problem}"
    return _truncate(Signal(rule="rule_failed", labels={"failed_rule": name}, summary=summary))


def _run_check(check: Check, now: datetime) -> tuple[list[Signal], str | None]:
    """Return a rule's signals, and what went wrong with it, if anything."""
    try:
        signals = list(map(_truncate, check(now.timestamp())))
    except (ShadowloopError, OSError) as error:
        return [], str(error)
    except Exception as error:  # noqa: BLE001 (it is reported, and the other rules must go on)
        return [], f"{type(error).__name__}: {error}"
    if len(signals) > MAX_ALERTS_PER_RULE:
        return (
            signals,
            f"it gives over {MAX_ALERTS_PER_RULE} alerts at once, and the rest are left out",
        )
    return signals, None


def _truncate(signal: Signal) -> Signal:
    """Return `signal` with its texts cut short.

    Clients choose these texts, and the state is always written whole.
    """
    return replace(
        signal,
        agent=signal.agent and signal.agent[:_MAX_NAME_LENGTH],
        summary=" ".join(signal.summary[:_MAX_SUMMARY_LENGTH].split()),
        later_summary=signal.later_summary and signal.later_summary[:_MAX_SUMMARY_LENGTH],
        link=signal.link if len(signal.link) <= _MAX_LINK_LENGTH else "/runs",
    )


def _log_changes(before: Sequence[Alert], after: Sequence[Alert]) -> None:
    if before != after:
        known = {(alert.id, alert.fired_at, alert.state) for alert in before}
        for alert in after:
            if alert.state != "pending" and (alert.id, alert.fired_at, alert.state) not in known:
                # A log cannot be erased, so it must not quote recorded content.
                summary = "see `shadowloop alerts`" if alert.may_quote_content else alert.summary
                log.info("alert %s is %s: %s", alert.rule, alert.state, summary)


def _now() -> datetime:
    return datetime.now(UTC)
