"""Connecting on the child's behalf, where Landlock cannot close Unix sockets.

A filter cannot see an address, and an address that was checked can change before the kernel
reads it. So the child's own `connect` never runs: the watcher connects the child's socket to the
very copy that it checked. The socket stays in the child's network namespace.
"""

import contextlib
import errno
import os
import signal
import socket
import struct
from collections.abc import Callable
from pathlib import Path

from . import kernel
from .attempts import destination, socket_path
from .calls import PausedSyscall

# A listener with a full backlog must not stall the watcher.
_PATIENCE_S = 1.0


def connect_for(call: PausedSyscall, is_own: Callable[[Path], bool]) -> int:
    """The errno that the child's call ends with, or 0."""
    try:
        with contextlib.ExitStack() as held:
            address = destination(call, "connect")
            if path := socket_path(call, address):
                file = os.open(path, os.O_PATH)
                held.callback(os.close, file)
                pinned = Path(f"/proc/self/fd/{file}")
                if not is_own(pinned.readlink()):
                    return errno.EACCES
                address = struct.pack("H", socket.AF_UNIX) + bytes(pinned)
            borrowed = kernel.borrow_descriptor(call.process(), call.integer(0))
            held.callback(os.close, borrowed)
            _connect(borrowed, address)
    except OSError as error:
        return error.errno or errno.EACCES
    except (OverflowError, IndexError):
        return errno.EFAULT
    return 0


def _connect(descriptor: int, address: bytes) -> None:
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, _PATIENCE_S)
    try:
        kernel.call("connect", descriptor, address, len(address), purpose="connect")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
