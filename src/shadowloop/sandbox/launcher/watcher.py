"""Reporting the child's attempts to the parent, each one before the child sees it fail."""

import contextlib
import errno
import select
import socket
import struct
from collections.abc import Sequence

from . import calls, landlock
from .attempts import Attempts
from .connecting import connect_for
from .protocol import Plan, tell
from .resolver import Resolver
from .syscalls import SYSCALLS, numbers

# The caller may pass a bad pointer, or die while it is being read.
_UNREADABLE = (OSError, ValueError, OverflowError, struct.error)


class Watcher:
    def __init__(self, plan: Plan, channel: socket.socket, resolver: Resolver) -> None:
        self._channel = channel
        self._resolver = resolver
        self._attempts = Attempts(plan, resolver)
        self._landlock_version = plan.landlock_version
        self._subprocesses_connect = plan.subprocesses_connect
        self._names = {number: name for name, number in numbers().items()}

    def watch(self, listener: int, until: Sequence[int]) -> None:
        """Return once any descriptor in `until` is readable."""
        queries = self._resolver.socket.fileno()
        waiting = select.poll()
        for descriptor in (listener, queries, *until):
            waiting.register(descriptor, select.POLLIN)
        while True:
            for descriptor, events in waiting.poll():
                if descriptor in until:
                    return
                if descriptor == queries:
                    self._resolver.answer()
                elif not events & select.POLLIN:
                    waiting.unregister(listener)
                elif call := calls.receive(listener):
                    calls.finish(listener, call, self._inspect(call))

    def _inspect(self, call: calls.PausedSyscall) -> int | None:
        name = self._names[call.number]
        if SYSCALLS[name].targets:
            return self._inspect_write(call, name)
        with contextlib.suppress(*_UNREADABLE):
            if detail := self._attempts.connection(call, name):
                tell(self._channel, "blocked_connection", detail)
                if not self._subprocesses_connect and not call.is_by_command():
                    return errno.ECONNREFUSED  # an allowed address would answer
        if name == "connect" and self._landlock_version < landlock.COVERS_UNIX_SOCKETS:
            return connect_for(call, self._attempts.is_writable)
        return None

    def _inspect_write(self, call: calls.PausedSyscall, name: str) -> int | None:
        with contextlib.suppress(*_UNREADABLE):
            for path in self._attempts.writes(call, name, SYSCALLS[name]):
                tell(self._channel, "blocked_write", str(path))
                if self._landlock_version < landlock.COVERS_FIFOS and path.is_fifo():
                    return errno.EACCES
        return None
