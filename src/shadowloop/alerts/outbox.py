"""What a channel is owed. There is no queue: it follows from what each alert last told it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from shadowloop.alerts.alert import Alert, Delivery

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
        delivery = failed if error else Delivery(told=state, told_at=now)
        return replace(alert, deliveries={**alert.deliveries, channel: delivery})

    return tuple(map(noted, alerts))


def backoff_s(failures: int, retry_after_s: float) -> float:
    doubled = min(_FIRST_RETRY_S * 2.0 ** min(failures - 1, 20), _LONGEST_RETRY_S)
    return max(doubled, min(retry_after_s, LONGEST_RETRY_AFTER_S))
