"""The watcher, which decides on each system call that the filter pauses.

It reports an attempt at a side effect to the parent before the command sees it fail. A call that it
cannot read fails too, and so does every paused call once the watcher is gone.
"""

import errno
import select
import socket
import struct
from collections.abc import Callable, Sequence

from . import kernel
from .files import FILE_CALLS, Files
from .names import system_files
from .network import NETWORK_CALLS, Network
from .paths import Paths
from .processes import IPC_CALLS, PROCESS_CALLS, Processes, SystemVObjects
from .protocol import LaunchPlan, send_message
from .syscalls import Listener, PausedSyscall

WATCHED_CALLS = (*FILE_CALLS, *NETWORK_CALLS, *PROCESS_CALLS, *IPC_CALLS)


class Watcher:
    """Passes each paused call to the part of the sandbox that decides on it."""

    def __init__(
        self, plan: LaunchPlan, channel: socket.socket, processes: Processes, ipc: SystemVObjects
    ) -> None:
        paths = Paths(plan.scratch, processes)
        files = Files(
            paths,
            system_files(plan.allow),
            lambda path: send_message(channel, "blocked_write", path),
            has_landlock=plan.landlock_version > 0,
        )
        network = Network(plan, channel, processes, paths, files)
        self._readers = network.readers()
        self._handlers: dict[str, Callable[[PausedSyscall], None]] = {
            **dict.fromkeys(FILE_CALLS, files.handle),
            **dict.fromkeys(NETWORK_CALLS, network.handle),
            **dict.fromkeys(PROCESS_CALLS, processes.handle),
            **dict.fromkeys(IPC_CALLS, ipc.handle),
        }

    def watch(self, listener: Listener, until: Sequence[int]) -> None:
        """Serve the command until any descriptor in `until` is readable."""
        poller = select.poll()
        for descriptor in (*self._readers, listener.descriptor, *until):
            poller.register(descriptor, select.POLLIN)
        while True:
            for descriptor, events in poller.poll():
                if descriptor in until:
                    return
                if descriptor in self._readers:
                    self._readers[descriptor]()
                elif not events & select.POLLIN:
                    poller.unregister(descriptor)
                elif call := listener.receive():
                    self._decide(call)

    def _decide(self, call: PausedSyscall) -> None:
        try:
            self._handlers[call.name](call)
        except OSError as error:
            call.fail(error)
        except (ValueError, OverflowError, struct.error):
            # The caller passed a bad pointer or address, or died while it was being read.
            call.fail(kernel.refusal(errno.EINVAL))
