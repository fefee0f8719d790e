"""Slack, PagerDuty, e-mail and the other services that Apprise knows."""

import logging
import re
from collections.abc import Callable
from typing import Any

from shadowloop.records.errors import counted
from shadowloop.server.alerts.alert import Alert
from shadowloop.server.alerts.channels.base import ChannelTarget, DeliveryError, Notification, Send

_LISTED = 10
_TYPES = {"critical": "failure", "warning": "warning", "info": "info"}
# Chat services differ in what they escape, so what could ping or link is made inert for all.
_INERT = str.maketrans(
    {
        "@": "@\N{ZERO WIDTH SPACE}",
        "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
        ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
        "]": "]\N{ZERO WIDTH SPACE}",
    }
)


def sender(to: ChannelTarget) -> Send:
    import apprise  # it takes a while, and most configurations do without it
    from apprise.conversion import convert_between

    logging.getLogger("apprise").propagate = False  # its warnings quote keys and addresses
    service: Any = apprise.Apprise.instantiate(to.url)
    if service is None:
        raise ValueError("an address that Apprise knows, with all of its parts")
    service.socket_connect_timeout = service.socket_read_timeout = to.timeout_s
    services = apprise.Apprise(service)

    # Left to convert text to Markdown, Apprise would escape the links too.
    is_markdown = service.resolve_format("text") == "markdown"

    def linked(text: str, url: str) -> str:
        if is_markdown:
            escaped = convert_between("text", "markdown", text)  # type: ignore[no-untyped-call]
            return f"{escaped} [Open]({url})"
        return f"{text}\n{url}"

    def notify(alert: Alert, body: str, title: str = "") -> None:
        kind = "success" if alert.state == "resolved" else _TYPES[alert.severity]
        markup = "markdown" if is_markdown else "text"
        if not services.notify(body, title, kind, body_format=markup, interpret_escapes=False):
            raise DeliveryError(f"{service.service_name} refused it, or could not be reached")

    def as_message(notice: Notification) -> None:
        notify(notice.alerts[0], _body(notice, linked), _title(notice.alerts[0]))

    def as_incidents(notice: Notification) -> None:
        """Left to itself, Apprise opens a new incident for every message, and resolves none."""
        for alert in notice.alerts:
            service.action = "resolve" if alert.state == "resolved" else "trigger"
            service.dedup = f"shadowloop-{alert.id}"
            service.click = notice.url_of(alert)
            notify(alert, f"{_title(alert)}: {_inert(alert.summary)}")

    return as_incidents if service.secure_protocol == "pagerduty" else as_message


def _title(alert: Alert) -> str:
    agent = f" for {alert.agent}" if alert.agent else ""
    return _inert(f"{alert.state.upper()}: {alert.rule}{agent}")


def _body(notice: Notification, linked: Callable[[str, str], str]) -> str:
    parts = [linked(_inert(each.summary), notice.url_of(each)) for each in notice.alerts[:_LISTED]]
    if rest := notice.alerts[_LISTED:]:
        parts.append(
            linked(f"And {counted(len(rest), 'more alert')}:", f"{notice.base_url}/alerts")
        )
    return "\n\n".join(parts)


def _inert(text: str) -> str:
    one_line = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)
    # "=?" would open an encoded word in a mail's subject.
    return one_line.translate(_INERT).replace("=?", "=\N{ZERO WIDTH SPACE}?")
