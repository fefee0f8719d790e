"""Serve an ASGI application from a thread."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from shadowloop.collector.access.policy import LOCAL, LOOPBACK, Access
from shadowloop.records.errors import InputError

# Longer than the Collector (90 s) and load balancers keep a connection, so that they end it.
# With uvicorn's 5 s, an exporter that sends every 5 s writes into one that is being closed.
_KEEP_ALIVE_S = 95


def listen(port: int, address: str = LOOPBACK) -> socket.socket:
    """Port 0 takes a free one."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    both = address == "::" and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            (address, port), family=family, backlog=1024, dualstack_ipv6=both
        )
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port} of {address}: {os.strerror(error.errno or 0)}; "
            "--port and --host name others"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(app: ASGIApp, listener: socket.socket, access: Access = LOCAL) -> Iterator[str]:
    """Yields the address. On leaving, requests under way are given time to finish."""
    settings = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=10,
        timeout_keep_alive=_KEEP_ALIVE_S,
        ws="none",
        ssl_certfile=access.tls.certificate if access.tls else None,
        ssl_keyfile=access.tls.key if access.tls else None,
    )
    server = uvicorn.Server(settings)
    url = access.url(listener.getsockname()[1])
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    while thread.is_alive() and not server.started:
        time.sleep(0.01)
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
