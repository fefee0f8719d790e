"""The seccomp filter, which pauses each system call that could reach beyond the sandbox.

The watcher then decides on the call. The filter is a classic BPF program, assembled here.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable

from .kernel import NEW_USER_NAMESPACE, call
from .syscalls import ARCHITECTURES, syscall_numbers

_SET_FILTER = 1
_NEW_LISTENER = 1 << 3
_IGNORE_SIGNALS_ONCE_RECEIVED = 1 << 5

_NUMBER_AT = 0
_ARCHITECTURE_AT = 4
_ARGUMENTS_AT = 16
# Later calls include new ways to change a file, and their users fall back to the old ones.
_LAST_REVIEWED_CALL = 450

LOAD = 0x20
EQUALS = 0x15
RETURN = 0x06
_AND = 0x54
_ABOVE = 0x25
_HAS_ANY = 0x45

_PR_SET_DUMPABLE = 4
_F_SETOWN, _F_SETOWN_EX = 8, 15
_TIOCSTI, _FIOSETOWN, _SIOCSPGRP = 0x5412, 0x8901, 0x8902
_IOCTL_GROUP, _TERMINAL_IOCTLS, _SOCKET_IOCTLS = 0xFF00, 0x5400, 0x8900

Program = list[bytes]


def instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> Program:
    return [struct.pack("HBBI", code, skip_if_true, skip_if_false, value)]


def when(test: int, value: int, then: Program) -> Program:
    """Return instructions that run `then` if the loaded value passes the test."""
    return instruction(test, value, skip_if_false=len(then)) + then


def pack(program: Program) -> ctypes.Array[ctypes.c_char]:
    """Return the program as the kernel takes it: a header, which points to the code after it."""
    header = struct.Struct("HP")
    packed = ctypes.create_string_buffer(bytes(header.size) + b"".join(program))
    header.pack_into(packed, 0, len(program), ctypes.addressof(packed) + header.size)
    return packed


def _fail(number: int) -> Program:
    return instruction(RETURN, 0x00050000 | number)


_ALLOW = instruction(RETURN, 0x7FFF0000)
_NOTIFY = instruction(RETURN, 0x7FC00000)

_DISABLED_SYSCALLS = (
    # These work out of the filter's sight, and their users fall back to the plain calls.
    *("io_uring_setup", "openat2", "clone3"),
    # Keyrings and message queues are shared with the machine.
    *("add_key", "request_key", "keyctl", "mq_open", "mq_unlink"),
    # These reach into other processes, or change what a path means.
    *("ptrace", "pidfd_getfd", "process_madvise", "perf_event_open", "bpf", "unshare", "setns"),
)


def install(watched: Iterable[str]) -> int:
    """Filter this thread and its descendants, and return the descriptor that reports calls."""
    program = pack(_program(_rules(watched)))

    def load(flags: int) -> int:
        arguments = syscall_numbers()["seccomp"], _SET_FILTER, flags, program
        return call("syscall", *arguments, purpose="install a seccomp filter")

    try:
        return load(_NEW_LISTENER | _IGNORE_SIGNALS_ONCE_RECEIVED)
    except OSError:
        # The second flag needs Linux 5.19.
        return load(_NEW_LISTENER)


def _program(rules: dict[str, Program]) -> Program:
    missing = _fail(errno.ENOSYS)
    program = instruction(LOAD, _ARCHITECTURE_AT)
    program += instruction(EQUALS, ARCHITECTURES[os.uname().machine], skip_if_true=1) + missing
    program += instruction(LOAD, _NUMBER_AT) + when(_ABOVE, _LAST_REVIEWED_CALL, missing)
    for name, number in syscall_numbers().items():
        if name in rules:
            program += when(EQUALS, number, rules[name])
    return program + _ALLOW


def _rules(watched: Iterable[str]) -> dict[str, Program]:
    """Return the instructions for each system call that is not simply allowed."""
    rules = dict.fromkeys(watched, _NOTIFY) | dict.fromkeys(_DISABLED_SYSCALLS, _fail(errno.ENOSYS))
    # With no address, these are ordinary calls on a connected socket.
    rules["sendto"] = _choose(5, {0: _ALLOW}) + _NOTIFY
    rules["recvfrom"] = _choose(4, {0: _ALLOW}) + _NOTIFY
    # This is how a process reads its own limits, and no caller expects that to be interrupted.
    rules["prlimit64"] = _choose(0, {0: _ALLOW}) + _NOTIFY
    rules["socketpair"] = _choose(0, {1: _ALLOW}) + _fail(errno.EACCES)  # 1 is AF_UNIX.
    rules["clone"] = _choose(0, {}) + when(_HAS_ANY, NEW_USER_NAMESPACE, _fail(errno.EPERM))
    rules["clone"] += _ALLOW
    # The watcher could not read the calls of a process that is not dumpable.
    rules["prctl"] = _choose(0, {_PR_SET_DUMPABLE: _fail(0)}) + _ALLOW
    # A descriptor's owner gets signals from it.
    rules["fcntl"] = _choose(1, {_F_SETOWN: _NOTIFY, _F_SETOWN_EX: _fail(errno.EPERM)}) + _ALLOW
    # Other groups can change a file through a descriptor that was opened for reading.
    rules["ioctl"] = (
        _choose(1, dict.fromkeys((_TIOCSTI, _FIOSETOWN, _SIOCSPGRP), _fail(errno.EPERM)))
        + instruction(_AND, _IOCTL_GROUP)
        + when(EQUALS, _TERMINAL_IOCTLS, _ALLOW)
        + when(EQUALS, _SOCKET_IOCTLS, _ALLOW)
        + _fail(errno.ENOTTY)
    )
    return rules


def _choose(position: int, cases: dict[int, Program]) -> Program:
    """Return instructions that load an argument's low 32 bits, and run the case for that value."""
    program = instruction(LOAD, _ARGUMENTS_AT + 8 * position)
    for value, then in cases.items():
        program += when(EQUALS, value, then)
    return program
