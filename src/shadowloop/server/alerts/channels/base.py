"""What every channel is given, how it fails, and JSON over HTTP for those that take it."""

import ssl
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache

import httpx

from shadowloop.formats.values import retry_after_s
from shadowloop.server.alerts.alert import Alert


@dataclass(frozen=True)
class Notification:
    """One message: alerts of one rule, agent and state."""

    alerts: Sequence[Alert]
    base_url: str
    sent_at: datetime

    def url_of(self, alert: Alert) -> str:
        return self.base_url + alert.link


@dataclass(frozen=True)
class ChannelTarget:
    url: str = field(repr=False)
    token: str | None = field(repr=False)
    timeout_s: float


class DeliveryError(Exception):
    """Its text is stored and shown, so it quotes neither the address nor the reply."""

    def __init__(self, reason: str, retry_after_s: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


Send = Callable[[Notification], None]


def check_address(url: str) -> None:
    try:
        address = httpx.URL(url)
        is_valid = address.scheme in ("http", "https") and bool(address.host)
    except (httpx.InvalidURL, ValueError):
        is_valid = False
    if not is_valid:
        raise ValueError("an address that starts with http:// or https://")


def post(to: ChannelTarget, body: object, path: str = "") -> None:
    """It follows no redirect, which could take the token elsewhere, and reads no reply."""
    headers = {"authorization": f"Bearer {to.token}"} if to.token else {}
    url = httpx.URL(to.url)
    if path:
        url = url.copy_with(path=url.path.rstrip("/").removesuffix(path) + path)
    try:
        with httpx.stream(
            "POST", url, json=body, headers=headers, timeout=to.timeout_s, verify=_trusted()
        ) as reply:
            if not reply.is_success:
                wait_s = retry_after_s(reply.headers, time.time())
                raise DeliveryError(f"HTTP {reply.status_code}", wait_s)
    except httpx.TimeoutException:
        raise DeliveryError(f"no answer within {to.timeout_s:g} s") from None
    except (httpx.HTTPError, OSError, UnicodeError) as error:
        raise DeliveryError(f"the connection failed ({type(error).__name__})") from None


@cache
def _trusted() -> ssl.SSLContext:
    """Loading the certificates takes longer than a delivery."""
    return httpx.create_ssl_context()
