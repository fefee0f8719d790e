"""The ASGI application behind `shadow_app`. It checks the token and relays bytes, and no more.

Turns go to a supervisor process (`shadowloop.sandbox.supervisor`), which runs the workers and
forwards their connections. So a shadow runs no code in the service, and patches nothing in it.

Each request gets a socket pair, of which one end is passed over the supervisor's control socket.
The request on it is a line with the method, then the body. The answer is a line with the status,
then the body. The supervisor exits when the control socket closes, however the service ended.
"""

import asyncio
import contextlib
import hmac
import json
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shadowloop.sdk.candidate.entry_source import EntrySource
from shadowloop.sdk.tracing.interceptor import process

AsgiMessage = Mapping[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]

MAX_REQUEST_BYTES = 64 * 2**20
SETTINGS_VARIABLE = "SHADOWLOOP_SERVICE"


class ShadowService:
    """The ASGI application that `shadow_app` returns."""

    def __init__(
        self,
        source: EntrySource,
        token: str | None,
        *,
        allow: Sequence[str] | None,
        env: Sequence[str] | None,
        unconfined: bool,
    ) -> None:
        self._token = token
        self._settings = {"source": source, "allow": allow, "env": env, "unconfined": unconfined}
        self._port: int | None = None
        self._control: socket.socket | None = None
        self._lock = threading.Lock()

    async def __call__(
        self, scope: AsgiMessage, receive: Receive, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        if scope["type"] != "http":
            return
        status, body = await self._respond(scope, receive)
        kind = b"application/json" if status == 200 else b"text/plain; charset=utf-8"
        headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _respond(self, scope: AsgiMessage, receive: Receive) -> tuple[int, bytes]:
        headers = dict(scope["headers"])
        if self._token is not None and not hmac.compare_digest(
            headers.get(b"authorization", b""), f"Bearer {self._token}".encode()
        ):
            return 401, b"the token is missing or wrong"
        is_turn = scope["method"] == "POST"
        if is_turn and not headers.get(b"content-type", b"").startswith(b"application/json"):
            return 415, b"Content-Type must be application/json"
        if process.interceptor is not None:
            return 503, b"this is a shadow worker, which starts no workers of its own"
        if os.name != "posix":
            return 503, b"shadow_app cannot start its workers on Windows. Use a Linux container."
        _, self._port = scope.get("server") or (None, None)
        try:
            return await self._relay(receive if is_turn else None)
        except OSError as error:
            return 503, f"the shadow's supervisor process failed: {error}".encode()

    async def _relay(self, receive: Receive | None) -> tuple[int, bytes]:
        reader, writer = await asyncio.open_connection(sock=self._connect())
        with contextlib.closing(writer):
            writer.write(b"POST\n" if receive else b"GET\n")
            size, message = 0, {"more_body": True}
            while receive and message.get("more_body"):
                message = dict(await receive())
                chunk: Any = message.get("body", b"")
                size += len(chunk)
                if size > MAX_REQUEST_BYTES:
                    return 413, b"the turn is over %d MiB" % (MAX_REQUEST_BYTES // 2**20)
                writer.write(chunk)
                await writer.drain()
            writer.write_eof()
            if not (status := await reader.readline()):
                raise ConnectionError("it gave no answer; see the service's standard error")
            return int(status), await reader.read()

    def _connect(self) -> socket.socket:
        """Return a new connection to the supervisor, which is started if it is not running."""
        local_end, remote_end = socket.socketpair()
        with remote_end, contextlib.ExitStack() as on_failure, self._lock:
            on_failure.enter_context(local_end)
            if self._control is None or _has_closed(self._control):
                self._control = self._start_supervisor()
            socket.send_fds(self._control, [b"."], [remote_end.fileno()])
            on_failure.pop_all()
        return local_end

    def _start_supervisor(self) -> socket.socket:
        """Start the supervisor, and return its control socket.

        This happens at the first request, so that a service which forks has already done so.
        """
        path = [str(Path(folder).absolute()) for folder in sys.path]
        settings = {
            **self._settings,
            "path": path,
            "port": self._port,
            "argv": sys.argv,
            "token_variables": [name for name, value in os.environ.items() if value == self._token],
        }
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(path),
            SETTINGS_VARIABLE: json.dumps(settings, default=_as_json),
        }
        local_end, remote_end = socket.socketpair()
        weakref.finalize(self, local_end.close)
        with remote_end:
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "shadowloop.sandbox.supervisor"],
                env=environment,
                stdin=remote_end.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        threading.Thread(target=supervisor.wait, name="shadow-supervisor", daemon=True).start()
        local_end.setblocking(False)
        return local_end


def _has_closed(control: socket.socket) -> bool:
    """Return whether the supervisor has exited. It never writes, so a readable socket means so."""
    with contextlib.suppress(ConnectionError):
        try:
            control.recv(1)
        except BlockingIOError:
            return False
    control.close()
    return True


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, (set, frozenset)) else str(value)
