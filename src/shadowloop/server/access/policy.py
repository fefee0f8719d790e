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
from shadowloop.server.access.tokens import (
    TOKEN_ADVICE,
    TOKEN_VARIABLES,
    Purpose,
    Tokens,
    read_tokens,
)

log = logging.getLogger(__name__)

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]{1,254}))(?::\d{1,5})?")
_PATTERN = re.compile(r"\*|(\*\.)?[a-z0-9._-]+")
_READ_METHODS = ("GET", "HEAD")

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Tls:
    """The PEM files with which the server speaks TLS."""

    certificate: Path
    key: Path


@dataclass(frozen=True)
class AccessPolicy:
    """Where the server listens, and whom it answers."""

    address: str = LOOPBACK
    """The IP address to bind."""

    name: str = LOOPBACK
    """The host name that links use."""

    allowed_hosts: tuple[str, ...] = ()
    """Patterns for the server's other names, such as a proxy's."""

    tokens: Tokens = field(default_factory=Tokens)
    tls: Tls | None = None

    def url(self, port: int) -> str:
        return f"{'https' if self.tls else 'http'}://{with_port(self.name, port)}"

    def also_at(self, url: str | None) -> "AccessPolicy":
        """Return this policy with the host of `url` allowed too."""
        name = urlsplit(url or "").hostname
        return replace(self, allowed_hosts=(*self.allowed_hosts, name)) if name else self


LOCAL = AccessPolicy()


def access_for(
    host: str,
    allowed_hosts: Sequence[str],
    tls: Tls | None,
    environment: Mapping[str, str],
    *,
    ingests: bool = True,
) -> AccessPolicy:
    """Return the policy for the options of `serve` and the tokens in its environment.

    Raises `InputError` for an address that other machines can reach, unless there are tokens.
    """
    tokens = read_tokens(environment)
    host = host.strip("[]").lower()
    address = _resolve(host)
    patterns = [host_pattern(name) for names in allowed_hosts for name in names.split(",") if name]
    needed: Sequence[Purpose] = ("send", "read") if ingests else ("read",)
    missing = " and ".join(TOKEN_VARIABLES[purpose] for purpose in needed if not tokens.of(purpose))
    if missing and not address.is_loopback:
        what = "separate tokens for sending and" if ingests else "a token"
        raise InputError(
            f"other machines can reach --host {host}, so it needs {what} for reading. Set "
            f"{missing}, or name a file in the same with _FILE at the end; {TOKEN_ADVICE}."
        )
    if missing and patterns:
        log.warning("whoever can reach %s needs no token; set %s", patterns[0], missing)
    if not (address.is_loopback or tls):
        log.warning("tokens travel in the clear: give --tls-cert and --tls-key, or use a TLS proxy")
    name = socket.gethostname().lower() if address.is_unspecified else host
    return AccessPolicy(str(address), name, tuple(patterns), tokens, tls)


def checked_tls(certificate: Path | None, key: Path | None) -> Tls | None:
    """Return the TLS files, or None if neither is given.

    Raises `InputError` if they cannot be used.
    """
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


def host_pattern(value: str) -> str:
    """Return a value of `--allow-host` in its normal form.

    Raises `InputError` if it is not a name.
    """
    pattern = value.strip().lower().removesuffix(".")
    if not _PATTERN.fullmatch(pattern):
        raise InputError(
            f'--allow-host takes a name with no scheme or port, such as "shadowloop.example.com" '
            f'or "*.svc.cluster.local", not "{value}"'
        )
    return pattern


def host_name(header: str) -> str | None:
    """Return a Host header without its port, or None if it is malformed."""
    found = _HOST.fullmatch(header.lower())
    return (found[1] or found[2]).removesuffix(".") if found else None


@lru_cache(maxsize=64)
def is_own_name(name: str, patterns: tuple[str, ...]) -> bool:
    """Return whether a request may call this server by `name`.

    This prevents DNS rebinding. Another site can point its own name at this server, but its pages
    cannot come from our IP address, so every IP address is allowed.
    """
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or any(fnmatchcase(name, pattern) for pattern in patterns)
    return True


def is_cross_site(method: str, headers: Mapping[str, str], names: Sequence[str]) -> bool:
    """Return whether another site's page made a browser send this request.

    Following a link is allowed.
    """
    if (site := headers.get("sec-fetch-site")) is not None:
        follows_link = method in _READ_METHODS and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not follows_link
    # Browsers send the header above only to localhost and over HTTPS.
    if (origin := headers.get("origin")) is None:
        return False
    authority = origin.lower().partition("://")[2]
    # A proxy may have put its own Host in. A wildcard is no proof: it covers neighbours too.
    return authority != headers.get("host", "").lower() and authority not in names


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Return the address of `host`.

    It is resolved once, so that the address that was checked is the one that is bound.
    """
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(
            f'--host "{host}" is neither an IP address nor a name that has one'
        ) from None
    addresses = [ipaddress.ip_address(info[4][0]) for info in found]
    return min(addresses, key=lambda address: address.version)
