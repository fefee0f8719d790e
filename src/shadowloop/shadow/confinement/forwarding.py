"""The only way out: the parent copies bytes from a listener inside to its allowed endpoint."""

import asyncio
import logging
import socket
import struct
from collections.abc import Coroutine

from shadowloop.shadow.confinement import upstream
from shadowloop.shadow.confinement.launcher.protocol import Endpoint

_log = logging.getLogger(__name__)

_CHUNK = 64 * 1024
# Each connection costs the parent two descriptors, and a candidate may leak connections.
_MOST_CONNECTIONS = 256
_ACCEPT_AGAIN_AFTER_S = 0.1
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Forwarding:
    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[None], socket.socket] = {}
        self._listeners = 0

    def add(self, listener: socket.socket, endpoint: Endpoint) -> None:
        listener.setblocking(False)
        self._listeners += 1
        self._start(self._accept(listener, endpoint), listener)

    async def close(self) -> None:
        while tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _start(self, work: Coroutine[None, None, None], owned: socket.socket) -> None:
        task = asyncio.create_task(work)
        self._tasks[task] = owned
        # A task that is cancelled before its first step never runs its own clean-up.
        task.add_done_callback(lambda done: self._tasks.pop(done).close())

    async def _accept(self, listener: socket.socket, endpoint: Endpoint) -> None:
        while True:
            try:
                child, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:
                await asyncio.sleep(_ACCEPT_AGAIN_AFTER_S)
                continue
            if len(self._tasks) - self._listeners < _MOST_CONNECTIONS:
                self._start(_forward(child, endpoint), child)
            else:
                _log.warning("A candidate has %d connections open already", _MOST_CONNECTIONS)
                child.close()


async def _forward(child: socket.socket, endpoint: Endpoint) -> None:
    try:
        reader, writer = await upstream.connect(endpoint)
    except (OSError, EOFError, ValueError, asyncio.LimitOverrunError) as error:
        _log.warning("A candidate cannot reach %s: %s", endpoint, str(error) or "timed out")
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
    while data := await asyncio.get_running_loop().sock_recv(child, _CHUNK):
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
    while data := await reader.read(_CHUNK):
        await asyncio.get_running_loop().sock_sendall(child, data)
    child.shutdown(socket.SHUT_WR)
