"""The channel for Prometheus's Alertmanager, which does its own grouping and repeating."""

from datetime import timedelta

from shadowloop.server.alerts.alert import Alert
from shadowloop.server.alerts.channels.base import (
    ChannelTarget,
    Notification,
    Send,
    check_address,
    post,
)

REFRESH_S = 60.0
# Alertmanager resolves an alert at its `endsAt`. This much outlasts a restart of `serve`.
_VALID_FOR = timedelta(minutes=15)


def sender(target: ChannelTarget) -> Send:
    """Return a function that posts each notification to Alertmanager's API."""
    check_address(target.url)
    return lambda notification: post(
        target,
        [_alert_body(alert, notification) for alert in notification.alerts],
        "/api/v2/alerts",
    )


def _alert_body(alert: Alert, notification: Notification) -> dict[str, object]:
    """Return an alert in Alertmanager's form.

    Labels identify an alert there, so whatever can change is an annotation.
    """
    labels = {
        **alert.labels,
        "agent": alert.agent,
        "alertname": alert.rule,
        "severity": alert.severity,
        "service": "shadowloop",
    }
    annotations = {"summary": alert.summary, "link": notification.url_of(alert)}
    if alert.value is not None:
        annotations["value"] = f"{alert.value:g}"
    if alert.silenced_until:
        annotations["silenced_until"] = alert.silenced_until.isoformat(timespec="seconds")
    starts_at = alert.fired_at or alert.since
    ends_at = alert.resolved_at or notification.sent_at + _VALID_FOR
    return {
        "labels": {name: value for name, value in labels.items() if value},
        "annotations": annotations,
        "startsAt": starts_at.isoformat(),
        "endsAt": max(starts_at, ends_at).isoformat(),
        "generatorURL": notification.url_of(alert),
    }
