"""Name lookups, which are answered inside the sandbox.

No DNS query leaves the sandbox. Every name gets a loopback address of its own, allowed or not. A
connection to a name that is not allowed is then refused like any other, and can be recorded with
both the name and the port.
"""

import socket
import struct
from collections.abc import Sequence
from ipaddress import IPv4Network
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


class Resolver:
    """The DNS server inside the sandbox."""

    def __init__(self) -> None:
        self._addresses = {"localhost": "127.0.0.1"}
        self._names: dict[str, str] = {}

    def _address_of(self, name: str) -> str:
        """Return the name's address. Raises `IndexError` once the addresses have run out."""
        if name not in self._addresses:
            address = str(_FAKE_ADDRESSES[len(self._addresses)])
            self._addresses[name] = address
            self._names[address] = name
        return self._addresses[name]

    def name_of(self, address: str) -> str:
        """Return the name that was given this address, or else the address itself."""
        return self._names.get(address, address)

    def answer(self, query: bytes) -> bytes:
        """Return the reply to a query."""
        try:
            return self._reply(query)
        except IndexError:
            return query[:2] + _HEADER.pack(0, _ANSWER_FLAGS | _NO_SUCH_NAME, 0, 0, 0, 0)[2:]

    def _reply(self, query: bytes) -> bytes:
        labels = []
        at = _HEADER.size
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode(errors="replace").lower())
            at += 1 + length
        question = query[_HEADER.size : at + 5]
        records = []
        if question.endswith(_ASKS_FOR_IPV4):
            address = socket.inet_aton(self._address_of(".".join(labels)))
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
