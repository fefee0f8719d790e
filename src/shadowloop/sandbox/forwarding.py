"""The sandbox's only way out: connections to the addresses on the `allow` list."""

import asyncio
import base64
import contextlib
import logging
import os
import re
import socket
import struct
from collections.abc import Sequence
from ipaddress import IPv6Address, ip_address, ip_network
from urllib.parse import SplitResult, unquote, urlsplit

from shadowloop.records.errors import InputError
from shadowloop.sandbox.launcher.protocol import Endpoint

_ENTRY = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_CONNECT_TIMEOUT_S = 30
_HAPPY_EYEBALLS_DELAY_S = 0.25

log = logging.getLogger(__name__)

_CHUNK_BYTES = 64 * 1024
# Each connection costs the parent two descriptors, and a candidate may leak connections.
_MAX_CONNECTIONS = 256
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Forwarder:
    """Relays connections from inside the sandbox to the real endpoints."""

    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[None], socket.socket] = {}

    def add(self, child: socket.socket, endpoint: Endpoint) -> None:
        """Forward the connection `child` to `endpoint`. This takes over the socket."""
        if len(self._tasks) >= _MAX_CONNECTIONS:
            log.warning("A candidate has %d connections open already", _MAX_CONNECTIONS)
            child.close()
            return
        child.setblocking(False)
        task = asyncio.create_task(_forward(child, endpoint))
        self._tasks[task] = child
        # A task that is cancelled before its first step never runs its own clean-up.
        task.add_done_callback(lambda done: self._tasks.pop(done).close())

    async def close(self) -> None:
        while tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


def parse_allow_list(entries: Sequence[str]) -> list[Endpoint]:
    """Return the endpoints in one spelling, without repeats.

    Raises `InputError` for an entry that is not a host and a port.
    """
    endpoints = dict.fromkeys(_parse(entry) for entry in entries)
    return [
        Endpoint(host, port)
        for host, port in endpoints
        if not (host in ("127.0.0.1", "::1") and ("localhost", port) in endpoints)
    ]


async def connect(endpoint: Endpoint) -> Streams:
    """Open a connection to the endpoint, through `HTTPS_PROXY` where that applies."""
    async with asyncio.timeout(_CONNECT_TIMEOUT_S):
        proxy = _proxy_variable("https_proxy")
        if not proxy or _bypasses_proxy(endpoint):
            return await _connect_directly(endpoint)
        return await _tunnel(urlsplit(proxy if "://" in proxy else f"http://{proxy}"), endpoint)


def _parse(entry: str) -> Endpoint:
    match = _ENTRY.fullmatch(entry.lower())
    try:
        if match and 0 < int(match["port"]) < 65536:
            return Endpoint(_host(match["ipv6"] or match["host"]), int(match["port"]))
    except ValueError:
        pass
    raise InputError(
        f'allow: "{entry}" is not a host and a port. '
        'Write it like "api.openai.com:443", "127.0.0.1:8000" or "[::1]:8000".'
    )


def _host(text: str) -> str:
    if ":" not in text and text.strip("0123456789."):
        return text.removesuffix(".").encode("idna").decode()
    address = ip_address(text)
    if address.is_unspecified:
        return "localhost"
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return str(address.ipv4_mapped)
    return str(address)


async def _connect_directly(endpoint: Endpoint) -> Streams:
    # Without the race, a dead IPv6 route uses up the whole timeout. uvloop does not offer it.
    if isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop):
        return await asyncio.open_connection(
            *endpoint, happy_eyeballs_delay=_HAPPY_EYEBALLS_DELAY_S
        )
    return await asyncio.open_connection(*endpoint)


def _proxy_variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.upper(), "")


def _bypasses_proxy(endpoint: Endpoint) -> bool:
    # To a proxy, loopback would mean the proxy's own machine.
    patterns = ["localhost", "127.0.0.0/8", "::1", *_proxy_variable("no_proxy").lower().split(",")]
    return any(_matches(endpoint, pattern.strip()) for pattern in patterns)


def _matches(endpoint: Endpoint, pattern: str) -> bool:
    with contextlib.suppress(ValueError):
        return ip_address(endpoint.host) in ip_network(pattern, strict=False)
    suffix = "." + pattern.lstrip("*.")
    return pattern == "*" or any(f".{name}".endswith(suffix) for name in (endpoint.host, endpoint))


async def _tunnel(proxy: SplitResult, endpoint: Endpoint) -> Streams:
    """Open a connection through a proxy, with HTTP CONNECT."""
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


async def _forward(child: socket.socket, endpoint: Endpoint) -> None:
    try:
        reader, writer = await connect(endpoint)
    except (OSError, EOFError, ValueError, asyncio.LimitOverrunError) as error:
        log.warning("A candidate cannot reach %s: %s", endpoint, str(error) or "timed out")
        child.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        return
    child.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        async with asyncio.TaskGroup() as directions:
            directions.create_task(_copy_out(child, writer))
            directions.create_task(_copy_in(reader, child))
        writer.close()
        await writer.wait_closed()
    except* OSError:
        # An orderly close would pass a broken answer off as a whole one.
        child.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    finally:
        if not writer.is_closing():
            writer.transport.abort()


async def _copy_out(child: socket.socket, writer: asyncio.StreamWriter) -> None:
    while data := await asyncio.get_running_loop().sock_recv(child, _CHUNK_BYTES):
        if writer.is_closing():
            return
        writer.write(data)
        await writer.drain()
    if writer.is_closing():
        return
    if writer.can_write_eof():
        writer.write_eof()
    else:
        writer.close()


async def _copy_in(reader: asyncio.StreamReader, child: socket.socket) -> None:
    while data := await reader.read(_CHUNK_BYTES):
        await asyncio.get_running_loop().sock_sendall(child, data)
    child.shutdown(socket.SHUT_WR)
