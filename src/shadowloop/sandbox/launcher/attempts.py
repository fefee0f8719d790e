"""Telling an attempt at a side effect from a program's ordinary business."""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from . import network
from .calls import PausedSyscall
from .mounts import DEVICES, writable_folders
from .protocol import Endpoint, Plan
from .resolver import ADDRESS, Resolver
from .syscalls import Syscall

# Names for the caller itself, which would mean the watcher if they were resolved here.
_OWN = ("/proc/self", "/proc/thread-self", "/dev/fd", "/dev/stdout", "/dev/stderr", "/dev/tty")
# The C library tries these whenever it looks up a user or a host.
_LOOKUP_SERVICES = ("/run/nscd", "/var/run/nscd", "/run/systemd/userdb", "/var/lib/sss/pipes")
# Resolvers connect a UDP socket to such a port, and send nothing, to rank addresses.
_ROUTE_PROBE_PORTS = (0, 65535)
_LOCALHOST = ("localhost", "127.0.0.1", "::1")
_ACTS_ON_LINK_TARGET = ("open", "openat", "creat", "truncate", "chmod", "fchmodat", "chown")


def is_within(path: Path, folders: list[str] | tuple[str, ...]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def family_of(address: bytes) -> int:
    return int.from_bytes(address[:2], sys.byteorder)


def socket_path(call: PausedSyscall, address: bytes) -> Path | None:
    """The file that a socket address names, if it names one."""
    name = address[2:].partition(b"\0")[0]
    if family_of(address) != socket.AF_UNIX or not name:
        return None
    return call.absolute(os.fsdecode(name))


class Attempts:
    def __init__(self, plan: Plan, resolver: Resolver) -> None:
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
        for target in syscall.targets:
            path = call.absolute(call.text(target.path), target.folder)
            if is_within(path, _OWN) or "__pycache__" in path.parts:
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
        address = destination(call, name)
        if path := socket_path(call, address):
            is_own = self.is_writable(Path(os.path.realpath(path)))
            return None if is_own or is_within(path, _LOOKUP_SERVICES) else str(path)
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
        dialled = Endpoint(plain, int.from_bytes(port))
        meant = Endpoint(self._resolver.name_of(plain), dialled.port)
        if dialled == ADDRESS:
            return None
        if connecting and meant in self._allowed:
            return None if self._subprocesses_connect or call.is_by_command() else str(meant)
        if connecting and dialled.port in _ROUTE_PROBE_PORTS:
            return None
        protocols = ("tcp", "udp") if connecting else ("udp",)
        if meant == dialled and any(network.is_served_inside(dialled, each) for each in protocols):
            return None
        return str(meant)


def destination(call: PausedSyscall, name: str) -> bytes:
    """The socket address in a call. Of a batch of messages, the first one's."""
    if name == "connect":
        return call.address(call.arguments[1], call.integer(2))
    if name == "sendto":
        return call.address(call.arguments[4], call.integer(5))
    pointer, size = struct.unpack("PI", call.read(call.arguments[1], struct.calcsize("PI")))
    return call.address(pointer, size)
