"""JSON over HTTP, for the channels that take it."""

import ssl
import time
from functools import cache

import httpx

from shadowloop.alerts.channels.notice import Destination, Undelivered
from shadowloop.records.formats.retry_after import retry_after_s


def check_address(url: str) -> None:
    try:
        address = httpx.URL(url)
        is_valid = address.scheme in ("http", "https") and bool(address.host)
    except (httpx.InvalidURL, ValueError):
        is_valid = False
    if not is_valid:
        raise ValueError("an address that starts with http:// or https://")


def post(to: Destination, body: object, path: str = "") -> None:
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
                raise Undelivered(f"HTTP {reply.status_code}", wait_s)
    except httpx.TimeoutException:
        raise Undelivered(f"no answer within {to.timeout_s:g} s") from None
    except (httpx.HTTPError, OSError, UnicodeError) as error:
        raise Undelivered(f"the connection failed ({type(error).__name__})") from None


@cache
def _trusted() -> ssl.SSLContext:
    """Loading the certificates takes longer than a delivery."""
    return httpx.create_ssl_context()
