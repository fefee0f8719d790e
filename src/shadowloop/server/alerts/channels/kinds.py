"""The registry of channel kinds, and opening a configured channel with its secrets."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from shadowloop.records.errors import InputError
from shadowloop.server.alerts.channels import alertmanager, apprise_services, webhook
from shadowloop.server.alerts.channels.base import ChannelTarget, DeliveryError, Notification, Send
from shadowloop.server.config.alerts import Channel, ChannelKind


@dataclass(frozen=True)
class ChannelType:
    """One kind of channel. `base.py` shows how to add one."""

    sender: Callable[[ChannelTarget], Send]
    """Returns the function that delivers.

    For a bad address it raises `ValueError`, saying what was expected.
    """

    refresh_s: float | None = None
    """Set for a service that groups and repeats alerts itself.

    It is told at once, and again at this interval.
    """


CHANNEL_TYPES: dict[ChannelKind, ChannelType] = {
    "alertmanager": ChannelType(alertmanager.sender, alertmanager.REFRESH_S),
    "webhook": ChannelType(webhook.sender),
    "apprise": ChannelType(apprise_services.sender),
}


def open_channel(name: str, channel: Channel) -> Send:
    """Return the function that sends to a channel.

    Raises `InputError` if a secret is missing or malformed.
    """
    place = f'"alerts.channels.{name}"'

    def secret(variable: str) -> str:
        if not (value := os.environ.get(variable, "").strip()):
            raise InputError(f"{place}: the environment variable {variable} is not set")
        return value

    token = secret(channel.token_env) if channel.token_env else None
    if token and not (token.isascii() and token.isprintable()):
        raise InputError(f"{place}: {channel.token_env} does not hold a token")
    url = channel.url or secret(channel.url_env or "")
    try:
        send = CHANNEL_TYPES[channel.kind].sender(ChannelTarget(url, token, channel.timeout_s))
    except ValueError as expected:
        raise InputError(f"{place}: {channel.url_env or 'url'} must hold {expected}") from None
    return partial(_send_or_fail, send)


def _send_or_fail(send: Send, notification: Notification) -> None:
    """Send, and turn any failure into a `DeliveryError`.

    A failure that did not count as an attempt would keep its message first in line for ever.
    """
    try:
        send(notification)
    except DeliveryError:
        raise
    except Exception as error:  # noqa: BLE001 (a library's own words may quote the address)
        raise DeliveryError(f"it could not be sent ({type(error).__name__})") from None
