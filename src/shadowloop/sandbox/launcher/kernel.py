"""System calls that the standard library does not offer: namespaces, capabilities and pidfds."""

import ctypes
import functools
import os
import struct
from pathlib import Path

# These three have one number on every architecture.
_PIDFD_OPEN = 434
_PIDFD_GETFD = 438
MOUNT_SETATTR = 442

Argument = int | bytes | ctypes.Array[ctypes.c_char] | None

_NEW_MOUNTS = 0x00020000
_NEW_IPC = 0x08000000
_NEW_USERS = 0x10000000
_NEW_PIDS = 0x20000000
_NEW_NETWORK = 0x40000000

_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: Argument, purpose: str) -> int:
    """Call a function of the C library. A failure is an `OSError` that reads "cannot <purpose>"."""
    # A bare int is passed as 32 bits, which leaves half of a variadic argument undefined.
    words = [
        ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments
    ]
    result: int = getattr(_libc(), function)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot {purpose}: {os.strerror(number)}")
    return result


def prctl(option: int, value: int, *, purpose: str) -> None:
    call("prctl", option, value, 0, 0, 0, purpose=purpose)


def open_process(pid: int) -> int:
    """Return a descriptor that becomes readable when the process ends."""
    return call("syscall", _PIDFD_OPEN, pid, 0, purpose="watch a process")


def duplicate_descriptor(pid: int, descriptor: int) -> int:
    """Return a duplicate of another process's descriptor."""
    process = open_process(pid)
    try:
        return call("syscall", _PIDFD_GETFD, process, descriptor, 0, purpose="inspect the child")
    finally:
        os.close(process)


def enter_namespaces() -> None:
    """Move the caller into new namespaces, in which it has the capabilities for the set-up.

    The caller keeps its user id. Its next child is process 1 of the new PID namespace.
    """
    user, group = os.geteuid(), os.getegid()
    everything = _NEW_USERS | _NEW_MOUNTS | _NEW_NETWORK | _NEW_PIDS | _NEW_IPC
    call("unshare", everything, purpose="create a user namespace")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def separate_mounts() -> None:
    """Give the caller a mount namespace of its own."""
    call("unshare", _NEW_MOUNTS, purpose="create a mount namespace")


def drop_capabilities() -> None:
    """Give up every capability, for this process and all that it starts."""
    # Root regains whatever is in the bounding set each time that it runs a program.
    last = int(Path("/proc/sys/kernel/cap_last_cap").read_text())
    for capability in range(last + 1):
        prctl(_PR_CAPBSET_DROP, capability, purpose="drop a capability")
    this_process = struct.pack("Ii", _CAPABILITY_VERSION_3, 0)
    call("capset", this_process, bytes(24), purpose="drop capabilities")
    prctl(_PR_SET_NO_NEW_PRIVS, 1, purpose="forbid new privileges")
