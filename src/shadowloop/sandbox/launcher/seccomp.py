"""The seccomp filter, which pauses each system call that could have a side effect.

The watcher then inspects the call. The filter is a classic BPF program, assembled here.
"""

import ctypes
import errno
import os
import socket
import struct

from .kernel import call
from .syscalls import ARCHITECTURES, SYSCALLS, syscall_numbers

_SET_FILTER = 1
_NEW_LISTENER = 1 << 3
_IGNORE_SIGNALS_ONCE_RECEIVED = 1 << 5

_NUMBER_AT = 0
_ARCHITECTURE_AT = 4
_ARGUMENTS_AT = 16
_X32_CALL = 0x40000000
_SOCKET_TYPE = 0xF

_LOAD = 0x20
_AND = 0x54
_EQUALS = 0x15
_HAS_ANY = 0x45
_RETURN = 0x06

Program = list[bytes]


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> Program:
    return [struct.pack("HBBI", code, skip_if_true, skip_if_false, value)]


_ALLOW = _instruction(_RETURN, 0x7FFF0000)
_NOTIFY = _instruction(_RETURN, 0x7FC00000)
_NOT_IMPLEMENTED = _instruction(_RETURN, 0x00050000 | errno.ENOSYS)
_DENY = _instruction(_RETURN, 0x00050000 | errno.EACCES)

# io_uring and openat2 do their work out of the filter's sight, and their users fall back to the
# plain calls. Keyrings are shared with the machine.
_DISABLED_SYSCALLS = ("io_uring_setup", "openat2", "add_key", "request_key", "keyctl")
# Some others, such as vsock, lead out of a network namespace.
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)


def install(*, unix_datagrams: bool) -> int:
    """Filter this process and its descendants, and return the descriptor that reports calls."""
    program = _program(unix_datagrams)
    code = ctypes.create_string_buffer(b"".join(program))
    sock_fprog = struct.pack("HP", len(program), ctypes.addressof(code))

    def load(flags: int) -> int:
        arguments = syscall_numbers()["seccomp"], _SET_FILTER, flags, sock_fprog
        return call("syscall", *arguments, purpose="install a seccomp filter")

    try:
        return load(_NEW_LISTENER | _IGNORE_SIGNALS_ONCE_RECEIVED)
    except OSError:
        # The second flag needs Linux 5.19.
        return load(_NEW_LISTENER)


def _program(unix_datagrams: bool) -> Program:
    rules = _rules(unix_datagrams)
    program = _instruction(_LOAD, _ARCHITECTURE_AT)
    program += (
        _instruction(_EQUALS, ARCHITECTURES[os.uname().machine], skip_if_true=1) + _NOT_IMPLEMENTED
    )
    program += _instruction(_LOAD, _NUMBER_AT) + _when(_HAS_ANY, _X32_CALL, _NOT_IMPLEMENTED)
    for name, number in syscall_numbers().items():
        if name in rules:
            program += _when(_EQUALS, number, rules[name])
    return program + _ALLOW


def _rules(unix_datagrams: bool) -> dict[str, Program]:
    """Return the instructions for each system call that is not simply allowed."""
    rules = dict.fromkeys(_DISABLED_SYSCALLS, _NOT_IMPLEMENTED)
    rules |= dict.fromkeys(("connect", "sendmsg", "sendmmsg"), _NOTIFY)
    rules |= dict.fromkeys(("socket", "socketpair"), _socket_rule(unix_datagrams))
    # With no address, sendto is an ordinary send on a connected socket.
    rules["sendto"] = _argument(5) + _when(_EQUALS, 0, _ALLOW) + _NOTIFY
    writing = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
    for name, syscall in SYSCALLS.items():
        if syscall.open_flags is not None:
            rules[name] = _argument(syscall.open_flags) + _when(_HAS_ANY, writing, _NOTIFY) + _ALLOW
        elif syscall.targets:
            rules[name] = _NOTIFY
    return rules


def _socket_rule(unix_datagrams: bool) -> Program:
    rule = _argument(0)
    if not unix_datagrams:
        # A datagram socket, even one of a pair, can send to any path without connecting.
        connected_only = _argument(1) + _instruction(_AND, _SOCKET_TYPE)
        for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
            connected_only += _when(_EQUALS, kind, _ALLOW)
        rule += _when(_EQUALS, socket.AF_UNIX, connected_only + _DENY)
    for family in (*_FAMILIES, socket.AF_NETLINK):
        rule += _when(_EQUALS, family, _ALLOW)
    return rule + _DENY


def _argument(position: int) -> Program:
    """Load an argument's low 32 bits."""
    return _instruction(_LOAD, _ARGUMENTS_AT + 8 * position)


def _when(test: int, value: int, then: Program) -> Program:
    """Return instructions that run `then` if the loaded value passes the test."""
    return _instruction(test, value, skip_if_false=len(then)) + then
