"""Delivering each channel's alerts at least once, and sending a test alert."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from shadowloop.records.errors import InputError
from shadowloop.server.alerts.alert import Alert, ChannelDelivery
from shadowloop.server.alerts.channels.base import DeliveryError, Notification
from shadowloop.server.alerts.channels.kinds import CHANNEL_TYPES, open_channel
from shadowloop.server.alerts.state import (
    AlertState,
    ChannelPause,
    edit_alert_state,
    read_alert_state,
)
from shadowloop.server.config.alerts import AlertSettings, Channel
from shadowloop.server.storage.store import Store

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 1.0
_MAX_RETRY_S = 30.0
MAX_RETRY_AFTER_S = 3600.0

_TEST_DURATION = timedelta(minutes=2)
"""How long the test alert stays active.

This is longer than Alertmanager usually waits before it notifies.
"""


class Notifier:
    """Delivers the alerts of one channel.

    It pauses the channel while it sends, so that no other process sends the same message.
    """

    def __init__(
        self,
        store: Store,
        settings: AlertSettings,
        name: str,
        base_url: str,
        clock: Callable[[], datetime],
    ) -> None:
        """Open the channel. Raises `InputError` if its secrets are missing."""
        channel = settings.channels[name]
        refresh_s = CHANNEL_TYPES[channel.kind].refresh_s
        self._store = store
        self._name = name
        self._base_url = settings.base_url or base_url
        self._clock = clock
        self._send = open_channel(name, channel)
        self._lease = timedelta(seconds=3 * channel.timeout_s)
        self._is_refreshed = bool(refresh_s)
        self._group_s = 0 if refresh_s else settings.group_s
        self._repeat_s = refresh_s or settings.repeat_s
        self._unrecorded: tuple[list[Alert], str | None, ChannelPause] | None = None

    def deliver_next(self) -> bool:
        """Try to send the next message that is due, and return whether there was one."""
        # If the store failed after the last attempt, record it now, or the message is sent twice.
        if self._unrecorded:
            self._record_attempt(*self._unrecorded)
        if not self._due_alerts(read_alert_state(self._store)):
            return False
        with edit_alert_state(self._store, tolerate_full_disk=True) as state:
            if not (group := self._due_alerts(state)):
                return False
            failures = state.pauses[self._name].failures if self._name in state.pauses else 0
            lease = ChannelPause(self._clock() + self._lease, failures)
            state.pauses = {**state.pauses, self._name: lease}
        try:
            self._send(Notification(group, self._base_url, self._clock()))
        except DeliveryError as failure:
            if not failures:
                log.warning("alerts to %s will be tried again: %s", self._name, failure)
            wait = timedelta(seconds=backoff_s(failures + 1, failure.retry_after_s))
            self._record_attempt(
                group, str(failure), ChannelPause(self._clock() + wait, failures + 1)
            )
        else:
            self._record_attempt(group, None, ChannelPause(self._clock()))
        return True

    def _due_alerts(self, state: AlertState) -> list[Alert]:
        now, pause = self._clock(), state.pauses.get(self._name)
        # A pause that is longer than any that we set means that the clock was set back.
        if pause and now < pause.until <= now + self._max_pause(pause):
            return []
        alerts = state.alerts
        if self._is_refreshed:
            alerts = tuple(_ended_if_silenced(alert, self._name, now) for alert in alerts)
        return next_group(alerts, self._name, now, group_s=self._group_s, repeat_s=self._repeat_s)

    def _max_pause(self, pause: ChannelPause) -> timedelta:
        return max(self._lease, timedelta(seconds=MAX_RETRY_AFTER_S if pause.failures else 0))

    def _record_attempt(self, group: list[Alert], error: str | None, pause: ChannelPause) -> None:
        self._unrecorded = group, error, pause
        with edit_alert_state(self._store, tolerate_full_disk=True) as state:
            state.alerts = after_attempt(state.alerts, group, self._name, self._clock(), error)
            state.pauses = {**state.pauses, self._name: pause}
        self._unrecorded = None


def _ended_if_silenced(alert: Alert, channel: str, now: datetime) -> Alert:
    """Return a silenced alert as resolved, for a channel that would go on repeating it."""
    delivery = alert.deliveries.get(channel)
    if delivery is None or delivery.held != "silenced" or delivery.told != "firing":
        return alert
    deliveries = {channel: replace(delivery, held=None)}
    return replace(alert, state="resolved", since=now, deliveries=deliveries)


def next_group(
    alerts: Sequence[Alert], channel: str, now: datetime, *, group_s: float, repeat_s: float
) -> list[Alert]:
    """Return the alerts for the channel's next message, or none if nothing is due.

    The alerts of one message share their rule, agent and state.
    """
    groups: dict[object, list[Alert]] = defaultdict(list)
    for alert in alerts:
        if channel in alert.deliveries and not alert.deliveries[channel].held:
            groups[alert.rule, alert.agent, alert.state].append(alert)
    firing = {alert.id for alert in alerts if alert.state == "firing"}

    def age_s(alert: Alert) -> float:
        told_at = alert.deliveries[channel].told_at
        return abs((now - told_at).total_seconds()) if told_at else 0.0

    def is_delivered(alert: Alert) -> bool:
        return alert.deliveries[channel].told == alert.state

    due = []
    for group in groups.values():
        delivered = list(filter(is_delivered, group))
        # An old episode's end would close the incident that a newer one has opened.
        changes = [
            alert
            for alert in group
            if not is_delivered(alert) and (alert.state == "firing" or alert.id not in firing)
        ]
        if any(age_s(alert) < group_s for alert in delivered):
            changes = []
        repeats = [alert for alert in delivered if alert.state == "firing"]
        if changes or any(age_s(alert) >= repeat_s for alert in repeats):
            # Repeats that are due soon are included, so that a group's repeats stay together.
            due.append(changes + [alert for alert in repeats if age_s(alert) >= repeat_s / 2])

    def urgency(group: list[Alert]) -> tuple[int, bool]:
        """A message that keeps being refused goes last, so that it holds up no other."""
        return min(alert.deliveries[channel].attempts for alert in group), all(
            map(is_delivered, group)
        )

    return min(due, key=urgency, default=[])


def after_attempt(
    alerts: Sequence[Alert], sent: Sequence[Alert], channel: str, now: datetime, error: str | None
) -> tuple[Alert, ...]:
    """Return the alerts with the result of one delivery attempt recorded.

    If an alert resolved while its message was in flight, its resolution is still to be sent.
    """
    states = {(alert.id, alert.fired_at): alert.state for alert in sent}

    def updated(alert: Alert) -> Alert:
        before = alert.deliveries.get(channel)
        if before is None or (state := states.get((alert.id, alert.fired_at))) is None:
            return alert
        failed = replace(before, attempts=before.attempts + 1, error=error)
        delivery = failed if error else ChannelDelivery(told=state, told_at=now, held=before.held)
        return replace(alert, deliveries={**alert.deliveries, channel: delivery})

    return tuple(map(updated, alerts))


def backoff_s(failures: int, retry_after_s: float) -> float:
    """Return the wait before the next attempt. It doubles, and honours Retry-After."""
    doubled = min(_FIRST_RETRY_S * 2.0 ** min(failures - 1, 20), _MAX_RETRY_S)
    return max(doubled, min(retry_after_s, MAX_RETRY_AFTER_S))


def send_test_alert(channels: Mapping[str, Channel], base_url: str) -> dict[str, str | None]:
    """Send a test alert to each channel, and return each channel's error, or None.

    The alert is resolved too, so that it leaves no open incident.
    """
    with ThreadPoolExecutor() as pool:
        errors = pool.map(lambda name: _test_channel(name, channels[name], base_url), channels)
        return dict(zip(channels, errors, strict=True))


def _test_channel(name: str, channel: Channel, base_url: str) -> str | None:
    now = datetime.now(UTC)
    firing = Alert(
        rule="test",
        summary="a test from `shadowloop alerts --test`; nothing is wrong",
        state="firing",
        severity=next(iter(channel.severities), "critical"),
        since=now,
        fired_at=now,
    )
    if CHANNEL_TYPES[channel.kind].refresh_s:
        messages = [
            replace(firing, state="resolved", since=now + _TEST_DURATION)
        ]  # It fires until then.
    else:
        messages = [firing, replace(firing, state="resolved")]
    try:
        send = open_channel(name, channel)
        for alert in messages:
            send(Notification([alert], base_url, now))
    except (InputError, DeliveryError) as error:
        return str(error)
    return None
