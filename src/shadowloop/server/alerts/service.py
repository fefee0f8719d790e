"""Alerting in `serve`: a thread for each group of rules and for each channel."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from shadowloop.records.errors import ShadowloopError, StoreError
from shadowloop.server.alerts.alert import MAX_OF_A_RULE, Alert, Signal, advance, retire
from shadowloop.server.alerts.notifier import Notifier
from shadowloop.server.alerts.rules.groups import Check, RuleGroup, lanes
from shadowloop.server.alerts.state import changing, is_saved, read_memory
from shadowloop.server.analytics.cache import TimeAllowance
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.tasks import Leadership, LeaderTask, PeriodicTask, hold_lock

log = logging.getLogger(__name__)

_LONGEST_SUMMARY = 500
_LONGEST_NAME = 200
_LONGEST_LINK = 2000


def evaluate(
    warehouse: Warehouse,
    lane: RuleGroup,
    now: datetime,
    check_duty: Callable[[], None] = lambda: None,
) -> None:
    """A rule that fails resolves none of its alerts, and raises one that says so."""
    settings = warehouse.config.alerts
    erasures = 0
    with suppress(StoreError):
        erasures = read_memory(warehouse.store).erasures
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
        before = read_memory(warehouse.store).alerts
        if advanced(before) == before and is_saved(warehouse.store):
            return
    with changing(warehouse.store, outlasts_full_disk=True) as memory:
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
    if len(signals) > MAX_OF_A_RULE:
        return signals, f"it gives over {MAX_OF_A_RULE} alerts at once, and the rest are left out"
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


_SHARE_OF_TIME = 0.05  # that a lane spends looking, as far as its `at_worst_s` allows
_COURIER_PAUSE_S = 0.5
_FINISH_S = 30.0


def _now() -> datetime:
    return datetime.now(UTC)


class AlertService(LeaderTask[PeriodicTask]):
    """`base_url` is where `serve` listens. Links use it unless the configuration has its own."""

    def __init__(self, warehouse: Warehouse, base_url: str) -> None:
        """Raises `InputError` for a channel whose secrets are missing."""
        store, settings = warehouse.store, warehouse.config.alerts
        super().__init__(store, "alerting", partial(hold_lock, store, "alerting"), self._begin)
        self._warehouse = warehouse
        self._couriers = [
            Notifier(store, settings, name, base_url, _now) for name in settings.channels
        ]

    def _begin(self, held: Leadership) -> PeriodicTask:
        with changing(self._warehouse.store, outlasts_full_disk=True) as memory:
            memory.alerts = retire(memory.alerts, self._warehouse.config.alerts, _now())
        return PeriodicTask(
            "alerting",
            *(
                partial(self._look, lane, TimeAllowance(_SHARE_OF_TIME, lane.at_worst_s), held)
                for lane in lanes(self._warehouse)
            ),
            *(partial(self._deliver, courier, held) for courier in self._couriers),
            finish_s=_FINISH_S,
        )

    def _look(self, lane: RuleGroup, allowance: TimeAllowance, held: Leadership) -> float:
        began = time.monotonic()
        evaluate(self._warehouse, lane, _now(), held.check)
        pause_s = allowance.spend(began, time.monotonic())
        return max(pause_s, lane.every_s, self._warehouse.store.poll_s)

    def _deliver(self, courier: Notifier, held: Leadership) -> float:
        held.check()
        return 0 if courier.deliver_next() else max(_COURIER_PAUSE_S, self._warehouse.store.poll_s)
