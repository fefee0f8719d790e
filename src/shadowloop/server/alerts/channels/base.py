"""The interface of a channel, and a helper for channels that post JSON over HTTP.

A kind of channel is a module with a `sender` function. It takes a `ChannelTarget`, and returns a
function that delivers one `Notification` or raises `DeliveryError`. Grouping, retries and secrets
are handled for it. For example, a `chat.py`::

    def sender(target: ChannelTarget) -> Send:
        check_address(target.url)

        def send(notification: Notification) -> None:
            lines = [alert.summary for alert in notification.alerts]
            post(target, {"text": "; ".join(lines)})

        return send

Then add "chat" to `ChannelKind` in `config/alerts.py`, and `"chat": ChannelType(chat.sender)` to
`CHANNEL_TYPES` in `kinds.py`.
"""

import ssl
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache

import httpx2

from shadowloop.formats.values import retry_after_s
from shadowloop.server.alerts.alert import Alert


@dataclass(frozen=True)
class Notification:
    """One message to a channel. Its alerts share their rule, agent and state."""

    alerts: Sequence[Alert]
    base_url: str
    sent_at: datetime

    def url_of(self, alert: Alert) -> str:
        """Return the absolute address of the page that shows an alert's evidence."""
        return self.base_url + alert.link


@dataclass(frozen=True)
class ChannelTarget:
    """A channel's address and bearer token, with its secrets read from the environment."""

    url: str = field(repr=False)
    token: str | None = field(repr=False)
    timeout_s: float


class DeliveryError(Exception):
    """A message could not be delivered, and will be tried again.

    Its text is stored and shown, so it must quote neither the address nor the reply.
    """

    def __init__(self, reason: str, retry_after_s: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


Send = Callable[[Notification], None]


def check_address(url: str) -> None:
    """Raise `ValueError`, saying what was expected, unless `url` is an HTTP address."""
    try:
        address = httpx2.URL(url)
        is_valid = address.scheme in ("http", "https") and bool(address.host)
    except (httpx2.InvalidURL, ValueError):
        is_valid = False
    if not is_valid:
        raise ValueError("an address that starts with http:// or https://")


def post(target: ChannelTarget, body: object, path: str = "") -> None:
    """Post `body` as JSON, and raise `DeliveryError` if that fails.

    `path` is appended to the address unless it is there already. Redirects are not followed, since
    they could take the token elsewhere.
    """
    headers = {"authorization": f"Bearer {target.token}"} if target.token else {}
    url = httpx2.URL(target.url)
    if path:
        url = url.copy_with(path=url.path.rstrip("/").removesuffix(path) + path)
    try:
        with httpx2.stream(
            "POST", url, json=body, headers=headers, timeout=target.timeout_s, verify=_ssl_context()
        ) as reply:
            if not reply.is_success:
                wait_s = retry_after_s(reply.headers, time.time())
                raise DeliveryError(f"HTTP {reply.status_code}", wait_s)
    except httpx2.TimeoutException:
        raise DeliveryError(f"no answer within {target.timeout_s:g} s") from None
    except (httpx2.HTTPError, OSError, UnicodeError) as error:
        raise DeliveryError(f"the connection failed ({type(error).__name__})") from None


@cache
def _ssl_context() -> ssl.SSLContext:
    """Return a shared TLS context, since loading the certificates takes longer than a delivery."""
    return httpx2.create_ssl_context()
