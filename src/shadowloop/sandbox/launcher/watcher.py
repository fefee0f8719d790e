"""The watcher, which reports the command's attempts at side effects to the parent.

The namespaces and mounts block an attempt. The watcher tells it from a program's ordinary activity,
and reports it before the command sees it fail.
"""

import contextlib
import errno
import os
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from . import kernel, landlock, network, syscalls
from .mounts import DEVICES, writable_folders
from .network import RESOLVER_ADDRESS, Resolver
from .protocol import Endpoint, LaunchPlan, send_message
from .syscalls import SYSCALLS, PausedSyscall, Syscall, syscall_numbers

# The caller may pass a bad pointer, or die while it is being read.
_UNREADABLE = (OSError, ValueError, OverflowError, struct.error)

# These name the caller itself, and would name the watcher if they were resolved here.
_PER_PROCESS_PATHS = (
    "/proc/self",
    "/proc/thread-self",
    "/dev/fd",
    "/dev/stdout",
    "/dev/stderr",
    "/dev/tty",
)
# The C library tries these whenever it looks up a user or a host.
_LOOKUP_SERVICES = ("/run/nscd", "/var/run/nscd", "/run/systemd/userdb", "/var/lib/sss/pipes")
# Resolvers connect a UDP socket to such a port, and send nothing, to rank addresses.
_ROUTE_PROBE_PORTS = (0, 65535)
_LOCALHOST = ("localhost", "127.0.0.1", "::1")
_ACTS_ON_LINK_TARGET = ("open", "openat", "creat", "truncate", "chmod", "fchmodat", "chown")

# A listener with a full backlog must not stall the watcher.
_CONNECT_TIMEOUT_S = 1.0


class Watcher:
    """Inspects each paused system call, and answers DNS queries."""

    def __init__(self, plan: LaunchPlan, channel: socket.socket, resolver: Resolver) -> None:
        self._channel = channel
        self._resolver = resolver
        self._detector = AttemptDetector(plan, resolver)
        self._landlock_version = plan.landlock_version
        self._subprocesses_connect = plan.subprocesses_connect
        self._names = {number: name for name, number in syscall_numbers().items()}

    def watch(self, listener: int, until: Sequence[int]) -> None:
        """Serve the filter and the resolver until any descriptor in `until` is readable."""
        queries = self._resolver.socket.fileno()
        poller = select.poll()
        for descriptor in (listener, queries, *until):
            poller.register(descriptor, select.POLLIN)
        while True:
            for descriptor, events in poller.poll():
                if descriptor in until:
                    return
                if descriptor == queries:
                    self._resolver.answer()
                elif not events & select.POLLIN:
                    poller.unregister(listener)
                elif call := syscalls.receive(listener):
                    syscalls.finish(listener, call, self._inspect(call))

    def _inspect(self, call: PausedSyscall) -> int | None:
        """Report the call if it is an attempt. Return its errno, or None to let it run."""
        name = self._names[call.number]
        if SYSCALLS[name].targets:
            return self._inspect_write(call, name)
        with contextlib.suppress(*_UNREADABLE):
            if detail := self._detector.connection(call, name):
                send_message(self._channel, "blocked_connection", detail)
                if not self._subprocesses_connect and not call.is_by_command():
                    return errno.ECONNREFUSED  # An allowed address would answer.
        if name == "connect" and self._landlock_version < landlock.COVERS_UNIX_SOCKETS:
            return connect_on_behalf(call, self._detector.is_writable)
        return None

    def _inspect_write(self, call: PausedSyscall, name: str) -> int | None:
        with contextlib.suppress(*_UNREADABLE):
            for path in self._detector.writes(call, name, SYSCALLS[name]):
                send_message(self._channel, "blocked_write", str(path))
                if self._landlock_version < landlock.COVERS_FIFOS and path.is_fifo():
                    return errno.EACCES
        return None


def is_within(path: Path, folders: list[str] | tuple[str, ...]) -> bool:
    """Return whether the path is one of the folders or lies below one."""
    return any(path.is_relative_to(folder) for folder in folders)


def family_of(address: bytes) -> int:
    return int.from_bytes(address[:2], sys.byteorder)


def socket_path(call: PausedSyscall, address: bytes) -> Path | None:
    """Return the file that a socket address names, if it names one."""
    name = address[2:].partition(b"\0")[0]
    if family_of(address) != socket.AF_UNIX or not name:
        return None
    return call.absolute(os.fsdecode(name))


class AttemptDetector:
    """Decides whether a system call tries to reach beyond the sandbox."""

    def __init__(self, plan: LaunchPlan, resolver: Resolver) -> None:
        self._resolver = resolver
        self._writable = [os.path.realpath(folder) for folder in writable_folders(plan.scratch)]
        self._allowed = set(plan.allow)
        self._subprocesses_connect = plan.subprocesses_connect
        # A client tries each of localhost's addresses until one answers.
        for host, port in plan.allow:
            if host in _LOCALHOST:
                self._allowed.update(Endpoint(alias, port) for alias in _LOCALHOST)

    def is_writable(self, real_path: Path) -> bool:
        return is_within(real_path, self._writable)

    def writes(self, call: PausedSyscall, name: str, syscall: Syscall) -> Iterator[Path]:
        """Yield the files outside the writable folders that the call would have changed."""
        for target in syscall.targets:
            path = call.absolute(call.text(target.path), target.folder)
            if is_within(path, _PER_PROCESS_PATHS) or "__pycache__" in path.parts:
                continue
            if name in _ACTS_ON_LINK_TARGET:
                path = Path(os.path.realpath(path))
            else:
                path = Path(os.path.realpath(path.parent), path.name)
            if self.is_writable(path) or str(path) in DEVICES:
                continue
            when = target.when
            if syscall.open_flags is not None and not call.integer(syscall.open_flags) & os.O_CREAT:
                when = "present"
            if when == "always" or os.path.lexists(path) == (when == "present"):
                yield path

    def connection(self, call: PausedSyscall, name: str) -> str | None:
        """Return the forbidden address that the call tries to reach, or None if it is harmless."""
        address = destination(call, name)
        if path := socket_path(call, address):
            is_writable = self.is_writable(Path(os.path.realpath(path)))
            return None if is_writable or is_within(path, _LOOKUP_SERVICES) else str(path)
        match family_of(address):
            case socket.AF_UNIX:
                abstract = os.fsdecode(address[2:].replace(b"\0", b"@"))
                return None if network.has_abstract_socket(abstract) else abstract
            case socket.AF_INET:
                return self._internet(call, address[4:8], address[2:4], name == "connect")
            case socket.AF_INET6:
                return self._internet(call, address[8:24], address[2:4], name == "connect")
        return None

    def _internet(
        self, call: PausedSyscall, host: bytes, port: bytes, connecting: bool
    ) -> str | None:
        address = network.plain_address(host)
        # The kernel reads 0.0.0.0 as this machine.
        plain = "127.0.0.1" if address.is_unspecified else str(address)
        requested = Endpoint(plain, int.from_bytes(port))
        named = Endpoint(self._resolver.name_of(plain), requested.port)
        if requested == RESOLVER_ADDRESS:
            return None
        if connecting and named in self._allowed:
            return None if self._subprocesses_connect or call.is_by_command() else str(named)
        if connecting and requested.port in _ROUTE_PROBE_PORTS:
            return None
        protocols = ("tcp", "udp") if connecting else ("udp",)
        if named == requested and any(
            network.is_served_inside(requested, protocol) for protocol in protocols
        ):
            return None
        return str(named)


def destination(call: PausedSyscall, name: str) -> bytes:
    """Return the socket address in a call. For a batch of messages, return the first one's."""
    if name == "connect":
        return call.address(call.arguments[1], call.integer(2))
    if name == "sendto":
        return call.address(call.arguments[4], call.integer(5))
    pointer, size = struct.unpack("PI", call.read(call.arguments[1], struct.calcsize("PI")))
    return call.address(pointer, size)


def connect_on_behalf(call: PausedSyscall, is_writable: Callable[[Path], bool]) -> int:
    """Connect the command's socket for it, and return the errno for its call, or 0.

    This is needed where Landlock cannot close Unix sockets. A filter cannot see an address, and an
    address that was checked can change before the kernel reads it. So the command's own `connect`
    never runs, and the watcher connects to the very copy that it checked. The socket stays in the
    sandbox's network namespace.
    """
    try:
        with contextlib.ExitStack() as cleanup:
            address = destination(call, "connect")
            if path := socket_path(call, address):
                file = os.open(path, os.O_PATH)
                cleanup.callback(os.close, file)
                pinned = Path(f"/proc/self/fd/{file}")
                if not is_writable(pinned.readlink()):
                    return errno.EACCES
                address = struct.pack("H", socket.AF_UNIX) + bytes(pinned)
            duplicate = kernel.duplicate_descriptor(call.process(), call.integer(0))
            cleanup.callback(os.close, duplicate)
            _connect(duplicate, address)
    except OSError as error:
        return error.errno or errno.EACCES
    except (OverflowError, IndexError):
        return errno.EFAULT
    return 0


def _connect(descriptor: int, address: bytes) -> None:
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, _CONNECT_TIMEOUT_S)
    try:
        kernel.call("connect", descriptor, address, len(address), purpose="connect")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
