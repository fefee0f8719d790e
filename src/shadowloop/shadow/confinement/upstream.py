"""The parent's connection to an allowed endpoint: direct, or through its own HTTPS_PROXY."""

import asyncio
import base64
import contextlib
import os
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, unquote, urlsplit

from shadowloop.shadow.confinement.launcher.protocol import Endpoint

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_CONNECT_TIMEOUT_S = 30
_NEXT_ADDRESS_AFTER_S = 0.25


async def connect(endpoint: Endpoint) -> Streams:
    async with asyncio.timeout(_CONNECT_TIMEOUT_S):
        proxy = _setting("https_proxy")
        if not proxy or _is_exempt(endpoint):
            return await _connect_directly(endpoint)
        return await _tunnel(urlsplit(proxy if "://" in proxy else f"http://{proxy}"), endpoint)


async def _connect_directly(endpoint: Endpoint) -> Streams:
    # Without the race, a dead IPv6 route uses up the whole timeout. uvloop does not offer it.
    if isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop):
        return await asyncio.open_connection(*endpoint, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER_S)
    return await asyncio.open_connection(*endpoint)


def _setting(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.upper(), "")


def _is_exempt(endpoint: Endpoint) -> bool:
    # To a proxy, loopback would mean the proxy's own machine.
    patterns = ["localhost", "127.0.0.0/8", "::1", *_setting("no_proxy").lower().split(",")]
    return any(_matches(endpoint, pattern.strip()) for pattern in patterns)


def _matches(endpoint: Endpoint, pattern: str) -> bool:
    with contextlib.suppress(ValueError):
        return ip_address(endpoint.host) in ip_network(pattern, strict=False)
    suffix = "." + pattern.lstrip("*.")
    return pattern == "*" or any(f".{name}".endswith(suffix) for name in (endpoint.host, endpoint))


async def _tunnel(proxy: SplitResult, endpoint: Endpoint) -> Streams:
    if proxy.scheme not in ("http", "https") or not proxy.hostname:
        raise ConnectionError("HTTPS_PROXY must be an http:// or https:// address")
    lines = [f"CONNECT {endpoint} HTTP/1.1", f"Host: {endpoint}"]
    if proxy.username:
        login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
        lines.append(f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}")

    secure = proxy.scheme == "https"
    port = proxy.port or (443 if secure else 80)
    reader, writer = await asyncio.open_connection(proxy.hostname, port, ssl=secure or None)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(writer.close)
        writer.write("\r\n".join([*lines, "", ""]).encode())
        head = await reader.readuntil(b"\r\n\r\n")
        status = head.splitlines()[0].decode(errors="replace").partition(" ")[2]
        if not status.startswith("2"):
            raise ConnectionError(f"HTTPS_PROXY answered {status}")
        on_failure.pop_all()
    return reader, writer
