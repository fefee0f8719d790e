"""The channel that posts alerts as JSON to any HTTP endpoint."""

from shadowloop.server.alerts.channels.base import (
    ChannelTarget,
    Notification,
    Send,
    check_address,
    post,
)


def sender(target: ChannelTarget) -> Send:
    """Return a function that posts each notification to the target."""
    check_address(target.url)
    return lambda notification: post(target, _body(notification))


def _body(notification: Notification) -> dict[str, object]:
    first = notification.alerts[0]
    alerts = [
        {**alert.as_json(), "link": notification.url_of(alert)} for alert in notification.alerts
    ]
    for alert in alerts:
        del alert["deliveries"]
    return {
        "version": 1,
        "state": first.state,
        "rule": first.rule,
        "agent": first.agent,
        "alerts": alerts,
    }
