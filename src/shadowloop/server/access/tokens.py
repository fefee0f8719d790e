"""The tokens that `serve` accepts, and the reasons for which a request is refused."""

import base64
import hashlib
import hmac
import logging
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from shadowloop.records.errors import InputError

log = logging.getLogger(__name__)

Purpose = Literal["send", "read", "gate"]

TOKEN_VARIABLES: Mapping[Purpose, str] = {
    "send": "SHADOWLOOP_SEND_TOKENS",
    "read": "SHADOWLOOP_READ_TOKENS",
    "gate": "SHADOWLOOP_GATE_TOKENS",
}
TOKEN_ADVICE = "`openssl rand -hex 32` makes one"
_MIN_TOKEN_LENGTH = 16
_MAX_FILE_BYTES = 64 * 1024
_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]+")  # what RFC 6750 allows after "Bearer"
_NAME = re.compile(r"[\w.@+'-]{1,64}")

RefusalReason = Literal["token", "host", "cross_site"]

_LOG_EVERY_S = 60.0
_ADVICE: dict[Purpose, str] = {
    "send": (
        'pass headers={"Authorization": "Bearer TOKEN"} to sl.configure, or set '
        'OTEL_EXPORTER_OTLP_HEADERS="Authorization=Bearer%20TOKEN" for an exporter'
    ),
    "read": 'send the header "Authorization: Bearer TOKEN"',
    "gate": 'send the header "Authorization: Bearer TOKEN"',
}


@dataclass(frozen=True)
class Tokens:
    """The accepted tokens, by purpose. A purpose that has no tokens is open to all."""

    send: Sequence[str] = field(default=(), repr=False)
    read: Sequence[str] = field(default=(), repr=False)
    gate: Sequence[str] = field(default=(), repr=False)
    names: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The name of each token that was given as `name:token`."""

    def of(self, purpose: Purpose) -> Sequence[str]:
        """Return the tokens accepted for a purpose.

        A token for reading also opens the gate's routes.
        """
        if purpose == "gate":
            return (*self.gate, *self.read)
        return self.send if purpose == "send" else self.read

    def match(self, purpose: Purpose, offered: str) -> str | None:
        """Return the accepted token that equals `offered`, or None.

        The time taken reveals nothing about a token's content or length.
        """
        digest = _digest(offered)
        found = [token for token in self.of(purpose) if hmac.compare_digest(_digest(token), digest)]
        return found[0] if found else None


def offered_token(authorization: str) -> str | None:
    """Return the token in an Authorization header, or None.

    The password of Basic authentication counts too, since that is all that a webhook's URL can
    carry.
    """
    scheme, _, value = authorization.strip().partition(" ")
    if scheme.lower() == "bearer":
        return value.strip()
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).decode().partition(":")[2]
        except ValueError:
            return None
    return None


def read_tokens(environment: Mapping[str, str]) -> Tokens:
    """Return the tokens in the environment, and in the files that it names.

    No error quotes a token.
    """
    found = {purpose: _tokens_in(name, environment) for purpose, name in TOKEN_VARIABLES.items()}
    owners: dict[str, Purpose] = {}
    for purpose, tokens in found.items():
        for token in tokens:
            if (owner := owners.setdefault(token, purpose)) != purpose:
                raise InputError(
                    f"one token is in both {TOKEN_VARIABLES[owner]} and "
                    f"{TOKEN_VARIABLES[purpose]}; give each its own: {TOKEN_ADVICE}"
                )
    names = {token: name for tokens in found.values() for token, name in tokens.items() if name}
    return Tokens(list(found["send"]), list(found["read"]), list(found["gate"]), names)


class Refusal(NamedTuple):
    """Why a request is refused: an HTTP status, a label for metrics, and a message."""

    status: int
    reason: RefusalReason
    message: str


CROSS_SITE = Refusal(403, "cross_site", "a page of another site may not make this request")


def foreign_host(name: str | None) -> Refusal:
    """Return the refusal of a request whose Host header is not one of this server's names."""
    if name is None:
        return Refusal(400, "host", "the Host header is missing or malformed")
    advice = f"if that is its name, start `serve` with --allow-host {name}"
    return Refusal(400, "host", f'this server does not answer to the Host "{name}"; {advice}')


def token_refusal(tokens: Tokens, purpose: Purpose, offered: str | None) -> Refusal | None:
    """Return why a token is refused, or None if it is good or none is needed."""
    if not tokens.of(purpose) or (offered and tokens.match(purpose, offered)):
        return None
    variables = TOKEN_VARIABLES[purpose] + (
        f" or {TOKEN_VARIABLES['read']}" if purpose == "gate" else ""
    )
    needed = f"this needs a token from the server's {variables}"
    if not offered:
        return Refusal(401, "token", f"{needed}: {_ADVICE[purpose]}")
    if any(tokens.match(other, offered) for other in TOKEN_VARIABLES):
        return Refusal(403, "token", f"{needed}, and the one given is for another purpose")
    return Refusal(401, "token", f"{needed}, and the one given is not among them")


class RefusalLog:
    """Counts refusals, and logs each kind at most once a minute.

    Exporters do not show the text of a response, so the server's log must say it too.
    """

    def __init__(self, count: Callable[[Purpose, RefusalReason], None]) -> None:
        self._count = count
        self._logged_at: dict[tuple[Purpose, RefusalReason], float] = {}

    def record(self, purpose: Purpose, refusal: Refusal) -> None:
        self._count(purpose, refusal.reason)
        now = time.monotonic()
        if now - self._logged_at.get((purpose, refusal.reason), -math.inf) > _LOG_EVERY_S:
            self._logged_at[purpose, refusal.reason] = now
            log.warning("refused a request: %s", refusal.message)


def _tokens_in(variable: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Return each token with its name, which may be empty."""
    tokens: list[tuple[str, str]] = []
    if variable in environment:
        tokens += _parse(environment[variable], variable)
    if (path := environment.get(f"{variable}_FILE")) is not None:
        tokens += _parse(_read_token_file(path, f"{variable}_FILE"), f"{path} ({variable}_FILE)")
    names: dict[str, str] = {}
    for token, name in tokens:
        if names.setdefault(token, name) != name:
            raise InputError(f"one token of {variable} has two names; give each person their own")
    return names


def _read_token_file(path: str, variable: str) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        # The value is left out, since it may be a token that was put in the wrong variable.
        raise InputError(f"cannot read the file that {variable} names: {error.strerror}") from None
    if len(text) > _MAX_FILE_BYTES:
        raise InputError(f"{path} ({variable}) is too large to be a list of tokens")
    return text


def _parse(text: str, place: str) -> list[tuple[str, str]]:
    tokens = [entry.rpartition(":") for entry in text.replace(",", " ").split()]
    if not tokens:
        # A secret that failed to load must not open the server.
        raise InputError(f"{place} holds no token; give one, or unset the variable")
    for number, (name, colon, token) in enumerate(tokens, start=1):
        if colon and not _NAME.fullmatch(name):
            raise InputError(
                f"the name of token {number} of {place} must be 1 to 64 letters, digits or "
                ". _ @ + ' -, as in ana:TOKEN"
            )
        if len(token) < _MIN_TOKEN_LENGTH or not _TOKEN.fullmatch(token):
            raise InputError(
                f"token {number} of {place} must be at least {_MIN_TOKEN_LENGTH} characters, all "
                f"of A-Z a-z 0-9 . _ ~ + / = -; {TOKEN_ADVICE}"
            )
    return [(token, name) for name, _, token in tokens]


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
