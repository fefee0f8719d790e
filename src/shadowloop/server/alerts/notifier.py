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
from shadowloop.server.alerts.channels.kinds import KINDS, open_channel
from shadowloop.server.alerts.state import AlertingPause, AlertState, changing, read_memory
from shadowloop.server.config.alerts import AlertSettings, Channel
from shadowloop.server.storage.store import Store

_FIRST_RETRY_S = 1.0
_LONGEST_RETRY_S = 30.0
LONGEST_RETRY_AFTER_S = 3600.0


def next_group(
    alerts: Sequence[Alert], channel: str, now: datetime, *, group_s: float, repeat_s: float
) -> list[Alert]:
    """The alerts for the channel's next message, all of one rule, agent and state; or none."""
    groups: dict[object, list[Alert]] = defaultdict(list)
    for alert in alerts:
        if channel in alert.deliveries:
            groups[alert.rule, alert.agent, alert.state].append(alert)
    firing = {alert.id for alert in alerts if alert.state == "firing"}

    def age_s(alert: Alert) -> float:
        told_at = alert.deliveries[channel].told_at
        return abs((now - told_at).total_seconds()) if told_at else 0.0

    def is_told(alert: Alert) -> bool:
        return alert.deliveries[channel].told == alert.state

    due = []
    for group in groups.values():
        told = list(filter(is_told, group))
        # An old episode's end would close the incident that a newer one has opened.
        news = [
            alert
            for alert in group
            if not is_told(alert) and (alert.state == "firing" or alert.id not in firing)
        ]
        if any(age_s(alert) < group_s for alert in told):
            news = []
        repeats = [alert for alert in told if alert.state == "firing"]
        if news or any(age_s(alert) >= repeat_s for alert in repeats):
            # Repeats that are due soon come along, so that a group falls into step.
            due.append(news + [alert for alert in repeats if age_s(alert) >= repeat_s / 2])

    def urgency(group: list[Alert]) -> tuple[int, bool]:
        """A message that keeps being refused goes last, so that it holds up no other."""
        return min(alert.deliveries[channel].attempts for alert in group), all(map(is_told, group))

    return min(due, key=urgency, default=[])


def after_attempt(
    alerts: Sequence[Alert], sent: Sequence[Alert], channel: str, now: datetime, error: str | None
) -> tuple[Alert, ...]:
    """An alert may have resolved while it was on its way: then its end is still owed."""
    states = {(alert.id, alert.fired_at): alert.state for alert in sent}

    def noted(alert: Alert) -> Alert:
        before = alert.deliveries.get(channel)
        if before is None or (state := states.get((alert.id, alert.fired_at))) is None:
            return alert
        failed = replace(before, attempts=before.attempts + 1, error=error)
        delivery = failed if error else ChannelDelivery(told=state, told_at=now)
        return replace(alert, deliveries={**alert.deliveries, channel: delivery})

    return tuple(map(noted, alerts))


def backoff_s(failures: int, retry_after_s: float) -> float:
    doubled = min(_FIRST_RETRY_S * 2.0 ** min(failures - 1, 20), _LONGEST_RETRY_S)
    return max(doubled, min(retry_after_s, LONGEST_RETRY_AFTER_S))


log = logging.getLogger(__name__)


class Notifier:
    """It pauses the channel while it sends, so that no second courier sends the same."""

    def __init__(
        self,
        store: Store,
        settings: AlertSettings,
        name: str,
        base_url: str,
        clock: Callable[[], datetime],
    ) -> None:
        """Raises `InputError` where the channel's secrets are missing."""
        channel = settings.channels[name]
        refresh_s = KINDS[channel.kind].refresh_s
        self._store = store
        self._name = name
        self._base_url = settings.base_url or base_url
        self._clock = clock
        self._send = open_channel(name, channel)
        self._lease = timedelta(seconds=3 * channel.timeout_s)
        self._group_s = 0 if refresh_s else settings.group_s
        self._repeat_s = refresh_s or settings.repeat_s
        self._unnoted: tuple[list[Alert], str | None, AlertingPause] | None = None

    def deliver_next(self) -> bool:
        """Whether there was a message to try."""
        if self._unnoted:  # the store went away, and the message must not be sent again for that
            self._note(*self._unnoted)
        if not self._due(read_memory(self._store)):
            return False
        with changing(self._store, outlasts_full_disk=True) as memory:
            if not (group := self._due(memory)):
                return False
            failures = memory.pauses[self._name].failures if self._name in memory.pauses else 0
            lease = AlertingPause(self._clock() + self._lease, failures)
            memory.pauses = {**memory.pauses, self._name: lease}
        try:
            self._send(Notification(group, self._base_url, self._clock()))
        except DeliveryError as failure:
            if not failures:
                log.warning("alerts to %s will be tried again: %s", self._name, failure)
            wait = timedelta(seconds=backoff_s(failures + 1, failure.retry_after_s))
            self._note(group, str(failure), AlertingPause(self._clock() + wait, failures + 1))
        else:
            self._note(group, None, AlertingPause(self._clock()))
        return True

    def _due(self, memory: AlertState) -> list[Alert]:
        now, pause = self._clock(), memory.pauses.get(self._name)
        # A longer pause than any that is given comes of a clock that was set back.
        if pause and now < pause.until <= now + self._longest(pause):
            return []
        return next_group(
            memory.alerts, self._name, now, group_s=self._group_s, repeat_s=self._repeat_s
        )

    def _longest(self, pause: AlertingPause) -> timedelta:
        return max(self._lease, timedelta(seconds=LONGEST_RETRY_AFTER_S if pause.failures else 0))

    def _note(self, group: list[Alert], error: str | None, pause: AlertingPause) -> None:
        self._unnoted = group, error, pause
        with changing(self._store, outlasts_full_disk=True) as memory:
            memory.alerts = after_attempt(memory.alerts, group, self._name, self._clock(), error)
            memory.pauses = {**memory.pauses, self._name: pause}
        self._unnoted = None


_LASTS = timedelta(minutes=2)  # longer than Alertmanager's usual wait before it notifies


def rehearse(channels: Mapping[str, Channel], base_url: str) -> dict[str, str | None]:
    """Each channel's error, or None. The alert is resolved too, so that it leaves no incident."""
    with ThreadPoolExecutor() as pool:
        errors = pool.map(lambda name: _attempt(name, channels[name], base_url), channels)
        return dict(zip(channels, errors, strict=True))


def _attempt(name: str, channel: Channel, base_url: str) -> str | None:
    now = datetime.now(UTC)
    firing = Alert(
        rule="test",
        summary="a test from `shadowloop alerts --test`; nothing is wrong",
        state="firing",
        severity=next(iter(channel.severities), "critical"),
        since=now,
        fired_at=now,
    )
    if KINDS[channel.kind].refresh_s:
        messages = [replace(firing, state="resolved", since=now + _LASTS)]  # active until then
    else:
        messages = [firing, replace(firing, state="resolved")]
    try:
        send = open_channel(name, channel)
        for alert in messages:
            send(Notification([alert], base_url, now))
    except (InputError, DeliveryError) as error:
        return str(error)
    return None
