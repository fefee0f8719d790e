"""The child's network: a loopback interface, with a listener for each allowed endpoint."""

import contextlib
import fcntl
import os
import socket
import struct
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from .protocol import Endpoint
from .resolver import Resolver

_SET_INTERFACE_FLAGS = 0x8914
_UP = 0x1
_LOOPBACK_INDEX = 1
_NEW_ADDRESS = 20
_CREATE_OR_REPLACE_AND_CONFIRM = 0x505
_LOCAL_ADDRESS = 2
_USABLE_AT_ONCE = 0x2
_IP_FREEBIND = 15
_UNCONNECTED_STATES = {"tcp": "0A", "udp": "07"}


def bring_up() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    # Under AI_ADDRCONFIG, glibc looks up no IPv4 address on a machine that has only 127.0.0.1.
    _add_address(IPv4Address("127.0.0.2"))


def listen_for(endpoint: Endpoint, resolver: Resolver) -> list[socket.socket]:
    """Listeners at the addresses where the child will look for this endpoint."""
    try:
        address = ip_address(endpoint.host)
    except ValueError:
        address = ip_address(resolver.address_of(endpoint.host))
    if not address.is_loopback:
        _add_address(address)
    listeners = [_listen(address, endpoint.port)]
    if endpoint.host == "localhost":
        # The kernel may have no IPv6.
        with contextlib.suppress(OSError):
            listeners.append(_listen(IPv6Address("::1"), endpoint.port))
    return listeners


def is_served_inside(destination: Endpoint, protocol: str) -> bool:
    """Whether a socket of this namespace awaits "tcp" or "udp" traffic to the destination."""
    address = ip_address(destination.host)
    for table in (Path("/proc/self/net", protocol), Path("/proc/self/net", f"{protocol}6")):
        rows = table.read_text().splitlines()[1:] if table.exists() else []
        for row in rows:
            _, local, _, state, *_ = row.split()
            host, port = local.split(":")
            if state != _UNCONNECTED_STATES[protocol] or int(port, 16) != destination.port:
                continue
            bound = plain_address(struct.pack(f"{len(host) // 8}I", *_words(host)))
            if bound == address or (bound.is_unspecified and address.is_loopback):
                return True
    return False


def has_abstract_socket(name: str) -> bool:
    rows = Path("/proc/self/net/unix").read_text(errors="replace").splitlines()
    return any(row.endswith(f" {name}") for row in rows)


def plain_address(packed: bytes) -> IPv4Address | IPv6Address:
    """Dual-stack clients, such as gRPC, write an IPv4 address as an IPv6 one."""
    address = ip_address(packed)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address


def _words(digits: str) -> list[int]:
    return [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]


def _family(address: IPv4Address | IPv6Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def _listen(address: IPv4Address | IPv6Address, port: int) -> socket.socket:
    listener = socket.socket(_family(address))
    # A new IPv6 address is tentative for a moment.
    listener.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
    listener.bind((str(address), port))
    listener.listen(socket.SOMAXCONN)
    return listener


def _add_address(address: IPv4Address | IPv6Address) -> None:
    prefix = address.max_prefixlen
    body = struct.pack("4BI", _family(address), prefix, _USABLE_AT_ONCE, 0, _LOOPBACK_INDEX)
    body += struct.pack("HH", 4 + len(address.packed), _LOCAL_ADDRESS) + address.packed
    header = struct.pack(
        "IHHII", 16 + len(body), _NEW_ADDRESS, _CREATE_OR_REPLACE_AND_CONFIRM, 1, 0
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as routing:
        routing.send(header + body)
        (result,) = struct.unpack_from("i", routing.recv(4096), len(header))
    if result:
        raise OSError(-result, f"cannot stand in for {address}: {os.strerror(-result)}")
