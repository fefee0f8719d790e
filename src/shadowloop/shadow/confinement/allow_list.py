"""Reading the `allow` list."""

import re
from collections.abc import Sequence
from ipaddress import IPv6Address, ip_address

from shadowloop.records.errors import InputError
from shadowloop.shadow.confinement.launcher.protocol import Endpoint

_ENTRY = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")


def parse_allow_list(entries: Sequence[str]) -> list[Endpoint]:
    """Endpoints in one spelling, no two of which need the same listener."""
    endpoints = dict.fromkeys(_parse(entry) for entry in entries)
    return [
        Endpoint(host, port)
        for host, port in endpoints
        if not (host in ("127.0.0.1", "::1") and ("localhost", port) in endpoints)
    ]


def _parse(entry: str) -> Endpoint:
    found = _ENTRY.fullmatch(entry.lower())
    try:
        if found and 0 < int(found["port"]) < 65536:
            return Endpoint(_host(found["ipv6"] or found["host"]), int(found["port"]))
    except ValueError:
        pass
    raise InputError(
        f'allow: "{entry}" is not a host and a port. '
        'Write it like "api.openai.com:443", "127.0.0.1:8000" or "[::1]:8000".'
    )


def _host(text: str) -> str:
    if ":" not in text and text.strip("0123456789."):
        return text.removesuffix(".").encode("idna").decode()
    address = ip_address(text)
    if address.is_unspecified:
        return "localhost"
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return str(address.ipv4_mapped)
    return str(address)
