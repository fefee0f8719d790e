"""Where `serve` listens, with which certificate, and which names and sites it answers."""

import ipaddress
import logging
import re
import socket
import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from shadowloop.records.errors import InputError
from shadowloop.server.access.tokens import HOW_TO_MAKE_ONE, VARIABLES, Purpose, Tokens, read_tokens


@dataclass(frozen=True)
class Tls:
    certificate: Path
    key: Path


def checked_tls(certificate: Path | None, key: Path | None) -> Tls | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise InputError("give both --tls-cert and --tls-key, or neither")
    try:
        # With no password given, OpenSSL would wait for one at the terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(
            f"cannot use --tls-cert {certificate} with --tls-key {key} ({error.strerror}); "
            "they must be a PEM certificate and its key, with no passphrase"
        ) from None
    return Tls(certificate, key)


_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]{1,254}))(?::\d{1,5})?")
_PATTERN = re.compile(r"\*|(\*\.)?[a-z0-9._-]+")
_READING = ("GET", "HEAD")


def host_pattern(given: str) -> str:
    pattern = given.strip().lower().removesuffix(".")
    if not _PATTERN.fullmatch(pattern):
        raise InputError(
            f'--allow-host takes a name with no scheme or port, such as "shadowloop.example.com" '
            f'or "*.svc.cluster.local", not "{given}"'
        )
    return pattern


def host_name(header: str) -> str | None:
    """A Host header less its port, or None if it is malformed."""
    found = _HOST.fullmatch(header.lower())
    return (found[1] or found[2]).removesuffix(".") if found else None


@lru_cache(maxsize=64)
def is_own_name(name: str, patterns: tuple[str, ...]) -> bool:
    """Another site can point its name at this server, but it cannot be served from our address."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or any(fnmatchcase(name, pattern) for pattern in patterns)
    return True


def is_cross_site(method: str, headers: Mapping[str, str], names: Sequence[str]) -> bool:
    """Whether another site's page made a browser send this. It may only link to a page here."""
    if (site := headers.get("sec-fetch-site")) is not None:
        follows_link = method in _READING and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not follows_link
    # Browsers send the header above only to localhost and over HTTPS.
    if (origin := headers.get("origin")) is None:
        return False
    authority = origin.lower().partition("://")[2]
    # A proxy may have put its own Host in. A wildcard is no proof: it covers neighbours too.
    return authority != headers.get("host", "").lower() and authority not in names


log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class AccessPolicy:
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

    def also_at(self, url: str | None) -> "AccessPolicy":
        name = urlsplit(url or "").hostname
        return replace(self, allowed_hosts=(*self.allowed_hosts, name)) if name else self


LOCAL = AccessPolicy()


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def access_for(
    host: str,
    allowed_hosts: Sequence[str],
    tls: Tls | None,
    environment: Mapping[str, str],
    *,
    ingests: bool = True,
) -> AccessPolicy:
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
    return AccessPolicy(str(address), name, tuple(patterns), tokens, tls)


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
