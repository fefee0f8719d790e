"""System calls that the standard library does not offer."""

import contextlib
import ctypes
import functools
import os
import struct

Argument = int | bytes | ctypes.Array[ctypes.c_char] | None

_PIDFD_OPEN = 434  # It has one number on every architecture.
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
NEW_USER_NAMESPACE = 0x10000000
_CAP_SYS_PTRACE = 1 << 19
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


def refusal(number: int) -> OSError:
    """Return the error that makes a paused system call fail with this errno."""
    return OSError(number, os.strerror(number))


def prctl(option: int, value: int, *, purpose: str) -> None:
    call("prctl", option, value, 0, 0, 0, purpose=purpose)


def open_process(pid: int) -> int:
    """Return a descriptor that becomes readable when the process ends."""
    return call("syscall", _PIDFD_OPEN, pid, 0, purpose="watch a process")


def gain_right_to_trace() -> None:
    """Let this process read its descendants' memory where Yama asks for a capability for that."""
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        return
    call("unshare", NEW_USER_NAMESPACE, purpose="get the right to read the command's memory")
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def drop_capabilities(*, keep_tracing: bool = False) -> None:
    """Give up every capability, for this process and all that it starts."""
    prctl(_PR_SET_NO_NEW_PRIVS, 1, purpose="forbid new privileges")
    # Only root may empty the bounding set, and the loop ends past the last capability.
    with contextlib.suppress(OSError):
        for capability in range(64):
            prctl(_PR_CAPBSET_DROP, capability, purpose="drop a capability")
    this_process = struct.pack("Ii", _CAPABILITY_VERSION_3, 0)
    kept = _CAP_SYS_PTRACE if keep_tracing else 0
    call("capset", this_process, struct.pack("II16x", kept, kept), purpose="drop capabilities")
