"""Any HTTP endpoint. docs/alerts.md describes the JSON."""

from shadowloop.server.alerts.channels.base import (
    ChannelTarget,
    Notification,
    Send,
    check_address,
    post,
)


def sender(to: ChannelTarget) -> Send:
    check_address(to.url)
    return lambda notice: post(to, _body(notice))


def _body(notice: Notification) -> dict[str, object]:
    first = notice.alerts[0]
    alerts = [{**alert.as_json(), "link": notice.url_of(alert)} for alert in notice.alerts]
    for alert in alerts:
        del alert["deliveries"]
    return {
        "version": 1,
        "state": first.state,
        "rule": first.rule,
        "agent": first.agent,
        "alerts": alerts,
    }
