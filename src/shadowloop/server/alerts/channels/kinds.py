"""The kinds of channel, and their secrets."""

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
    """`sender` raises `ValueError` with what the address should have been.

    A kind with `refresh_s` keeps alerts itself: it is told at once, and again that often.
    """

    sender: Callable[[ChannelTarget], Send]
    refresh_s: float | None = None


KINDS: dict[ChannelKind, ChannelType] = {
    "alertmanager": ChannelType(alertmanager.sender, alertmanager.REFRESH_S),
    "webhook": ChannelType(webhook.sender),
    "apprise": ChannelType(apprise_services.sender),
}


def open_channel(name: str, channel: Channel) -> Send:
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
        send = KINDS[channel.kind].sender(ChannelTarget(url, token, channel.timeout_s))
    except ValueError as expected:
        raise InputError(f"{place}: {channel.url_env or 'url'} must hold {expected}") from None
    return partial(_send_or_fail, send)


def _send_or_fail(send: Send, notice: Notification) -> None:
    """Any failure must count as an attempt, or its message would stay first in line for ever."""
    try:
        send(notice)
    except DeliveryError:
        raise
    except Exception as error:  # noqa: BLE001 (a library's own words may quote the address)
        raise DeliveryError(f"it could not be sent ({type(error).__name__})") from None
