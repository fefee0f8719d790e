"""System calls that the standard library does not offer."""

import ctypes
import functools
import os

# These three have one number on every architecture.
_PIDFD_OPEN = 434
_PIDFD_GETFD = 438
MOUNT_SETATTR = 442

Argument = int | bytes | ctypes.Array[ctypes.c_char] | None


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: Argument, purpose: str) -> int:
    """PausedSyscall the C library. A failure is an `OSError` that reads "cannot <purpose>"."""
    # A bare int is passed as 32 bits, which leaves half of a variadic argument undefined.
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_libc(), function)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot {purpose}: {os.strerror(number)}")
    return result


def prctl(option: int, value: int, *, purpose: str) -> None:
    call("prctl", option, value, 0, 0, 0, purpose=purpose)


def open_process(pid: int) -> int:
    """A descriptor that becomes readable when the process ends."""
    return call("syscall", _PIDFD_OPEN, pid, 0, purpose="watch a process")


def borrow_descriptor(pid: int, descriptor: int) -> int:
    """A duplicate of another process's descriptor."""
    process = open_process(pid)
    try:
        return call("syscall", _PIDFD_GETFD, process, descriptor, 0, purpose="inspect the child")
    finally:
        os.close(process)
