"""Serve an ASGI application on this machine's loopback address, from a thread."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from shadowloop.records.errors import InputError

HOST = "127.0.0.1"


def listen(port: int) -> socket.socket:
    """Port 0 takes a free one."""
    try:
        listener = socket.create_server((HOST, port), backlog=1024)
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port}: {error.strerror}; --port names another"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(app: ASGIApp, listener: socket.socket) -> Iterator[str]:
    """Yields the address. On leaving, requests under way are given time to finish."""
    settings = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=10)
    server = uvicorn.Server(settings)
    url = f"http://{HOST}:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    while thread.is_alive() and not server.started:
        time.sleep(0.01)
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
