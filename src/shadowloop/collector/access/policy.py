"""Where `serve` listens and whom it lets in, checked before anything is opened."""

import ipaddress
import logging
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from shadowloop.collector.access.sites import host_pattern
from shadowloop.collector.access.tls import Tls
from shadowloop.collector.access.tokens import (
    HOW_TO_MAKE_ONE,
    VARIABLES,
    Purpose,
    Tokens,
    read_tokens,
)
from shadowloop.records.errors import InputError

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Access:
    """`address` is the IP address to bind, and `name` is what links call the server.

    `allowed_hosts` are its other names, such as a proxy's.
    """

    address: str = LOOPBACK
    name: str = LOOPBACK
    allowed_hosts: tuple[str, ...] = ()
    tokens: Tokens = field(default_factory=Tokens)
    tls: Tls | None = None

    def url(self, port: int) -> str:
        return f"{'https' if self.tls else 'http'}://{with_port(self.name, port)}"

    def also_at(self, url: str | None) -> "Access":
        name = urlsplit(url or "").hostname
        return replace(self, allowed_hosts=(*self.allowed_hosts, name)) if name else self


LOCAL = Access()


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def access_for(
    host: str,
    allowed_hosts: Sequence[str],
    tls: Tls | None,
    environment: Mapping[str, str],
    *,
    ingests: bool = True,
) -> Access:
    """Raises `InputError` for an address that others can reach, unless there are tokens."""
    tokens = read_tokens(environment)
    host = host.strip("[]").lower()
    address = _resolve(host)
    patterns = [host_pattern(name) for each in allowed_hosts for name in each.split(",") if name]
    needed: Sequence[Purpose] = ("send", "read") if ingests else ("read",)
    missing = " and ".join(VARIABLES[each] for each in needed if not tokens.of(each))
    if missing and not address.is_loopback:
        what = "separate tokens for sending and" if ingests else "a token"
        raise InputError(
            f"other machines can reach --host {host}, so it needs {what} for reading. Set "
            f"{missing}, or name a file in the same with _FILE at the end; {HOW_TO_MAKE_ONE}."
        )
    if missing and patterns:
        log.warning("whoever can reach %s needs no token; set %s", patterns[0], missing)
    if not (address.is_loopback or tls):
        log.warning("tokens travel in the clear: give --tls-cert and --tls-key, or use a TLS proxy")
    name = socket.gethostname().lower() if address.is_unspecified else host
    return Access(str(address), name, tuple(patterns), tokens, tls)


def _resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Once, so that the address that was judged is the one that is bound."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(
            f'--host "{host}" is neither an IP address nor a name that has one'
        ) from None
    addresses = [ipaddress.ip_address(each[4][0]) for each in found]
    return min(addresses, key=lambda address: address.version)
