"""Tell this server's own names and pages from other sites'."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from shadowloop.records.errors import InputError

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
