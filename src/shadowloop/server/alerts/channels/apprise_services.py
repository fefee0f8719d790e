"""The channel for Slack, PagerDuty, e-mail and the other services that Apprise supports."""

import logging
import re
from collections.abc import Callable
from typing import Any

from shadowloop.records.errors import counted
from shadowloop.server.alerts.alert import Alert
from shadowloop.server.alerts.channels.base import ChannelTarget, DeliveryError, Notification, Send

_MAX_LISTED = 10
_NOTIFY_TYPES = {"critical": "failure", "warning": "warning", "info": "info"}
# Chat services differ in what they escape, so what could ping or link is made inert for all.
_DEFANGED = str.maketrans(
    {
        "@": "@\N{ZERO WIDTH SPACE}",
        "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
        ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
        "]": "]\N{ZERO WIDTH SPACE}",
    }
)


def sender(target: ChannelTarget) -> Send:
    """Return a function that sends each notification to the target's Apprise address."""
    import apprise  # It is slow to import, and most configurations do not need it.
    from apprise.conversion import convert_between

    # Apprise's warnings quote keys and addresses.
    logging.getLogger("apprise").propagate = False
    service: Any = apprise.Apprise.instantiate(target.url)
    if service is None:
        raise ValueError("an address that Apprise knows, with all of its parts")
    service.socket_connect_timeout = service.socket_read_timeout = target.timeout_s
    services = apprise.Apprise(service)

    # Left to convert text to Markdown, Apprise would escape the links too.
    is_markdown = service.resolve_format("text") == "markdown"

    def linked(text: str, url: str) -> str:
        if is_markdown:
            escaped = convert_between("text", "markdown", text)  # type: ignore[no-untyped-call]
            return f"{escaped} [Open]({url})"
        return f"{text}\n{url}"

    def notify(alert: Alert, body: str, title: str = "") -> None:
        kind = "success" if alert.state == "resolved" else _NOTIFY_TYPES[alert.severity]
        markup = "markdown" if is_markdown else "text"
        if not services.notify(body, title, kind, body_format=markup, interpret_escapes=False):
            raise DeliveryError(f"{service.service_name} refused it, or could not be reached")

    def as_message(notification: Notification) -> None:
        notify(notification.alerts[0], _body(notification, linked), _title(notification.alerts[0]))

    def as_incidents(notification: Notification) -> None:
        """Open or resolve one incident for each alert.

        By default Apprise would only ever open them.
        """
        for alert in notification.alerts:
            service.action = "resolve" if alert.state == "resolved" else "trigger"
            service.dedup = f"shadowloop-{alert.id}"
            service.click = notification.url_of(alert)
            notify(alert, f"{_title(alert)}: {_defang(alert.summary)}")

    return as_incidents if service.secure_protocol == "pagerduty" else as_message


def _title(alert: Alert) -> str:
    agent = f" for {alert.agent}" if alert.agent else ""
    return _defang(f"{alert.state.upper()}: {alert.rule}{agent}")


def _body(notification: Notification, linked: Callable[[str, str], str]) -> str:
    parts = [
        linked(_defang(alert.summary), notification.url_of(alert))
        for alert in notification.alerts[:_MAX_LISTED]
    ]
    if rest := notification.alerts[_MAX_LISTED:]:
        parts.append(
            linked(f"And {counted(len(rest), 'more alert')}:", f"{notification.base_url}/alerts")
        )
    return "\n\n".join(parts)


def _defang(text: str) -> str:
    """Return `text` on one line, changed so that it cannot mention anyone or form a link."""
    one_line = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)
    # "=?" would open an encoded word in a mail's subject.
    return one_line.translate(_DEFANGED).replace("=?", "=\N{ZERO WIDTH SPACE}?")
