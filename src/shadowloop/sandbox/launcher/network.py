"""The sandbox's network: a loopback interface, a listener for each allowed endpoint, and DNS.

No DNS query leaves the sandbox. Every name gets a loopback address of its own, allowed or not. A
connection to a name that is not allowed is then refused like any other, and can be recorded with
both the name and the port.
"""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, ip_address
from pathlib import Path

from .protocol import Endpoint

RESOLVER_ADDRESS = Endpoint("127.0.0.1", 53)

_FAKE_ADDRESSES = IPv4Network("127.213.0.0/16")
_HEADER = struct.Struct("!6H")
_ANSWER_FLAGS = 0x8580
_NO_SUCH_NAME = 3
_ASKS_FOR_IPV4 = b"\0\1\0\1"
_SAME_NAME = b"\xc0\x0c"
_TTL_S = 3600

_SET_INTERFACE_FLAGS = 0x8914
_UP = 0x1
_LOOPBACK_INDEX = 1
_NEW_ADDRESS = 20
_CREATE_OR_REPLACE_AND_CONFIRM = 0x505
_LOCAL_ADDRESS = 2
_USABLE_AT_ONCE = 0x2
_IP_FREEBIND = 15
_UNCONNECTED_STATES = {"tcp": "0A", "udp": "07"}


class Resolver:
    """The DNS server inside the sandbox."""

    def __init__(self) -> None:
        self._addresses = {"localhost": "127.0.0.1"}
        self._names: dict[str, str] = {}
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.bind(RESOLVER_ADDRESS)

    def address_of(self, name: str) -> str:
        """Return the name's address. Raises `IndexError` once the addresses have run out."""
        if name not in self._addresses:
            address = str(_FAKE_ADDRESSES[len(self._addresses)])
            self._addresses[name] = address
            self._names[address] = name
        return self._addresses[name]

    def name_of(self, address: str) -> str:
        """Return the name that was given this address, or else the address itself."""
        return self._names.get(address, address)

    def answer(self) -> None:
        """Answer one waiting query."""
        query, sender = self.socket.recvfrom(4096)
        try:
            self.socket.sendto(self._reply(query), sender)
        except (IndexError, OSError):
            refusal = _HEADER.pack(0, _ANSWER_FLAGS | _NO_SUCH_NAME, 0, 0, 0, 0)
            self.socket.sendto(query[:2] + refusal[2:], sender)

    def _reply(self, query: bytes) -> bytes:
        labels = []
        at = _HEADER.size
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode(errors="replace").lower())
            at += 1 + length
        question = query[_HEADER.size : at + 5]
        records = []
        if question.endswith(_ASKS_FOR_IPV4):
            address = socket.inet_aton(self.address_of(".".join(labels)))
            records = [_SAME_NAME + _ASKS_FOR_IPV4 + struct.pack("!IH4s", _TTL_S, 4, address)]
        header = _HEADER.pack(int.from_bytes(query[:2]), _ANSWER_FLAGS, 1, len(records), 0, 0)
        return b"".join([header, question, *records])


def system_files(allow: Sequence[Endpoint]) -> dict[str, str]:
    """Return the text of the files that send every client's lookups to the resolver."""
    hosts = "127.0.0.1 localhost\n"
    if any(endpoint.host == "::1" for endpoint in allow):
        hosts += "::1 localhost\n"
    own_name = socket.gethostname().lower()
    if all(endpoint.host != own_name for endpoint in allow):
        hosts += f"127.0.0.1 {own_name}\n"

    switch = Path("/etc/nsswitch.conf")
    lines = switch.read_text(errors="replace").splitlines() if switch.exists() else []
    others = [line for line in lines if not line.lstrip().startswith("hosts")]
    return {
        "/etc/hosts": hosts,
        "/etc/resolv.conf": f"nameserver {RESOLVER_ADDRESS.host}\nsearch .\n",
        str(switch): "\n".join([*others, "hosts: files dns\n"]),
    }


def bring_up() -> None:
    """Bring up the loopback interface."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    # Under AI_ADDRCONFIG, glibc looks up no IPv4 address on a machine that has only 127.0.0.1.
    _add_address(IPv4Address("127.0.0.2"))


def listen_for(endpoint: Endpoint, resolver: Resolver) -> list[socket.socket]:
    """Return listeners at the addresses where the command will look for this endpoint."""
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
    """Return whether a socket in the sandbox awaits "tcp" or "udp" traffic to the destination."""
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
    """Return whether a process in the sandbox has bound this abstract Unix socket."""
    rows = Path("/proc/self/net/unix").read_text(errors="replace").splitlines()
    return any(row.endswith(f" {name}") for row in rows)


def plain_address(packed: bytes) -> IPv4Address | IPv6Address:
    """Return an IP address, as IPv4 where a client such as gRPC wrote that in IPv6 form."""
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
