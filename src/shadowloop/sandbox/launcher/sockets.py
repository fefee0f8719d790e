"""The command's sockets, and the addresses that they really have.

The watcher makes each socket and keeps a copy, with which it binds and connects for the command.
Whatever address the command asks for, an internet socket gets a free port on a loopback address
that was drawn for this sandbox. A server there ignores packets from outside the sandbox.
"""

import contextlib
import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator
from ipaddress import IPv6Address, ip_address

from . import kernel, seccomp
from .processes import Processes
from .protocol import Endpoint
from .syscalls import PausedSyscall

INTERNET = (socket.AF_INET, socket.AF_INET6)

_KIND = 0xF
_PROTOCOLS = {socket.SOCK_STREAM: socket.IPPROTO_TCP, socket.SOCK_DGRAM: socket.IPPROTO_UDP}
_SO_ATTACH_FILTER = 26
_IP_MINTTL, _IP_BIND_ADDRESS_NO_PORT = 21, 24
# Only the sandbox sends packets with this time to live, by which a TCP listener knows them.
_INSIDE_TTL = 255
_SOURCE_ADDRESS_AT = 0xFFF00000 + 12
_SOCKETS_PER_SWEEP = 128


def family_of(address: bytes) -> int:
    return int.from_bytes(address[:2], sys.byteorder)


def decode_address(address: bytes) -> Endpoint:
    """Return an internet address, as IPv4 where a client such as gRPC wrote that in IPv6 form."""
    host = ip_address(address[4:8] if family_of(address) == socket.AF_INET else address[8:24])
    if isinstance(host, IPv6Address) and host.ipv4_mapped:
        host = host.ipv4_mapped
    return Endpoint(str(host), int.from_bytes(address[2:4]))


def encode_address(family: int, endpoint: Endpoint) -> bytes:
    """Return an internet address as a socket of this family takes it."""
    head = struct.pack("H", family) + endpoint.port.to_bytes(2)
    if family == socket.AF_INET:
        return head + socket.inet_aton(endpoint.host) + bytes(8)
    host = endpoint.host if ":" in endpoint.host else f"::ffff:{endpoint.host}"
    return head + bytes(4) + socket.inet_pton(socket.AF_INET6, host) + bytes(4)


class Socket:
    """One socket of the command's."""

    def __init__(self, copy: socket.socket) -> None:
        self.family, self.kind = copy.family, copy.type
        self.inode = os.fstat(copy.fileno()).st_ino
        # While there is a copy, the command's `close` has no effect. A connection's is let go.
        self.copy: socket.socket | None = copy
        self.last_seen_at = ""
        self.real_port = 0
        # These are the addresses that the command gave, and is told when it asks.
        self.name = b""
        self.peer = b""
        self.is_server = False
        self.asks_resolver = False

    def held(self) -> socket.socket:
        """Return the watcher's copy. Raises `OSError` if the socket is past needing one."""
        if self.copy is None:
            raise kernel.refusal(errno.EISCONN)
        return self.copy

    def check_ttl(self, is_checked: bool) -> None:
        """Make a TCP listener ignore packets from outside, or stop doing so."""
        if self.copy is not None:
            self.copy.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, _INSIDE_TTL * is_checked)

    def release(self) -> None:
        if self.copy is not None:
            self.copy.close()
        self.copy = None


class Sockets:
    """All the sockets that the command has made."""

    def __init__(self, processes: Processes) -> None:
        # The second byte keeps clear of the usual loopback addresses, and of the resolver's.
        drawn = os.urandom(3)
        self.host = f"127.{64 + drawn[0] % 128}.{drawn[1]}.{1 + drawn[2] % 254}"
        self._processes = processes
        self._by_inode: dict[int, Socket] = {}
        self._sweep_at = _SOCKETS_PER_SWEEP
        is_from_inside = seccomp.when(
            seccomp.EQUALS,
            int(ip_address(self.host)),
            seccomp.instruction(seccomp.RETURN, 0xFFFFFFFF),
        )
        self._filter = seccomp.pack(
            seccomp.instruction(seccomp.LOAD, _SOURCE_ADDRESS_AT)
            + is_from_inside
            + seccomp.instruction(seccomp.RETURN, 0)
        )

    def __iter__(self) -> Iterator[Socket]:
        return iter(list(self._by_inode.values()))

    def create(self, call: PausedSyscall) -> None:
        """Answer a call to make a socket."""
        family, flags, protocol = map(call.integer, range(3))
        if family in INTERNET:
            usual = _PROTOCOLS.get(socket.SocketKind(flags & _KIND))
            if usual is None or protocol not in (0, usual):
                raise kernel.refusal(errno.EPROTONOSUPPORT)
        elif family != socket.AF_UNIX and (family, protocol) != (socket.AF_NETLINK, 0):
            raise kernel.refusal(errno.EACCES)
        if len(self._by_inode) >= self._sweep_at:
            self._sweep()
        made = Socket(socket.socket(family, flags, protocol))
        self._by_inode[made.inode] = made
        if family in INTERNET:
            self._isolate(made.held())
        call.succeed(call.add_descriptor(made.held().fileno(), flags))

    def find(self, call: PausedSyscall) -> Socket | None:
        """Return the socket in a call, or None for one that was accepted or made in a pair."""
        link = f"/proc/{call.thread}/fd/{call.integer(0)}"
        try:
            target = os.readlink(link)
        except FileNotFoundError:
            raise kernel.refusal(errno.EBADF) from None
        if found := self._by_inode.get(_inode_in(target)):
            found.last_seen_at = link
        return found

    def is_open(self, known: Socket) -> bool:
        """Return whether any process in the sandbox still has this socket."""
        with contextlib.suppress(OSError):
            if _inode_in(os.readlink(known.last_seen_at)) == known.inode:
                return True
        if known.inode in self._by_inode:
            self._sweep()
        return known.inode in self._by_inode

    def give_port(self, unbound: Socket) -> None:
        """Bind an internet socket to its real address, unless it has one."""
        if unbound.real_port:
            return
        copy, host = unbound.held(), self.host
        if unbound.family == socket.AF_INET6:
            copy.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            host = f"::ffff:{host}"
        copy.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 0)
        copy.bind((host, 0))
        unbound.real_port = copy.getsockname()[1]

    def serve(self, kind: socket.SocketKind) -> socket.socket:
        """Return a socket of the watcher's own, at the sandbox's address."""
        own = socket.socket(socket.AF_INET, kind | socket.SOCK_NONBLOCK)
        self._isolate(own)
        own.bind((self.host, 0))
        return own

    def _isolate(self, new: socket.socket) -> None:
        # Without a capability this cannot be undone, so no packet leaves the machine.
        new.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        if new.type == socket.SOCK_DGRAM:
            new.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, self._filter.raw[:16])
        else:
            new.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, _INSIDE_TTL)

    def _sweep(self) -> None:
        """Forget the sockets that the command has closed."""
        still_open = set(map(_inode_in, self._processes.open_files()))
        for inode in self._by_inode.keys() - still_open:
            self._by_inode.pop(inode).release()
        self._sweep_at = len(self._by_inode) + _SOCKETS_PER_SWEEP


def _inode_in(link_target: str) -> int:
    return int(link_target[8:-1]) if link_target.startswith("socket:[") else 0
