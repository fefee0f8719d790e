"""The tokens that `serve` takes, and why a request is refused."""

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

Purpose = Literal["send", "read", "gate"]

VARIABLES: Mapping[Purpose, str] = {
    "send": "SHADOWLOOP_SEND_TOKENS",
    "read": "SHADOWLOOP_READ_TOKENS",
    "gate": "SHADOWLOOP_GATE_TOKENS",
}
HOW_TO_MAKE_ONE = "`openssl rand -hex 32` makes one"
_SHORTEST = 16
_LARGEST_FILE = 64 * 1024
_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]+")  # what RFC 6750 allows after "Bearer"


@dataclass(frozen=True)
class Tokens:
    """A purpose that has no tokens is open to all."""

    send: Sequence[str] = field(default=(), repr=False)
    read: Sequence[str] = field(default=(), repr=False)
    gate: Sequence[str] = field(default=(), repr=False)

    def of(self, purpose: Purpose) -> Sequence[str]:
        """Whoever may read everything may read the gate."""
        if purpose == "gate":
            return (*self.gate, *self.read)
        return self.send if purpose == "send" else self.read

    def match(self, purpose: Purpose, offered: str) -> str | None:
        """The token that was offered. The time taken says nothing of its content or length."""
        digest = _digest(offered)
        found = [each for each in self.of(purpose) if hmac.compare_digest(_digest(each), digest)]
        return found[0] if found else None


def offered_token(authorization: str) -> str | None:
    """A bearer token, or the password of Basic, which is all that a webhook's URL can carry."""
    scheme, _, value = authorization.strip().partition(" ")
    if scheme.lower() == "bearer":
        return value.strip()
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).decode().partition(":")[2]
        except ValueError:
            return None
    return None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def read_tokens(environment: Mapping[str, str]) -> Tokens:
    """No error repeats a token."""
    found = {purpose: _listed(name, environment) for purpose, name in VARIABLES.items()}
    owners: dict[str, Purpose] = {}
    for purpose, tokens in found.items():
        for token in tokens:
            if (owner := owners.setdefault(token, purpose)) != purpose:
                raise InputError(
                    f"one token is in both {VARIABLES[owner]} and {VARIABLES[purpose]}; "
                    f"give each its own: {HOW_TO_MAKE_ONE}"
                )
    return Tokens(found["send"], found["read"], found["gate"])


def _listed(variable: str, environment: Mapping[str, str]) -> list[str]:
    tokens = []
    if variable in environment:
        tokens += _parse(environment[variable], variable)
    if (path := environment.get(f"{variable}_FILE")) is not None:
        tokens += _parse(_text_of(path, f"{variable}_FILE"), f"{path} ({variable}_FILE)")
    return tokens


def _text_of(path: str, variable: str) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        # The value is left out, since it may be a token that was put in the wrong variable.
        raise InputError(f"cannot read the file that {variable} names: {error.strerror}") from None
    if len(text) > _LARGEST_FILE:
        raise InputError(f"{path} ({variable}) is too large to be a list of tokens")
    return text


def _parse(text: str, place: str) -> list[str]:
    tokens = text.replace(",", " ").split()
    if not tokens:
        # A secret that failed to load must not open the server.
        raise InputError(f"{place} holds no token; give one, or unset the variable")
    for number, token in enumerate(tokens, start=1):
        if len(token) < _SHORTEST or not _TOKEN.fullmatch(token):
            raise InputError(
                f"token {number} of {place} must be at least {_SHORTEST} characters, all of "
                f"A-Z a-z 0-9 . _ ~ + / = -; {HOW_TO_MAKE_ONE}"
            )
    return tokens


log = logging.getLogger(__name__)

Reason = Literal["token", "host", "cross_site"]

_LOG_EVERY_S = 60.0
_ADVICE: dict[Purpose, str] = {
    "send": (
        'pass headers={"Authorization": "Bearer TOKEN"} to sl.configure, or set '
        'OTEL_EXPORTER_OTLP_HEADERS="Authorization=Bearer%20TOKEN" for an exporter'
    ),
    "read": 'send the header "Authorization: Bearer TOKEN"',
    "gate": 'send the header "Authorization: Bearer TOKEN"',
}


class Refusal(NamedTuple):
    status: int
    reason: Reason
    message: str


CROSS_SITE = Refusal(403, "cross_site", "a page of another site may not make this request")


def foreign_host(name: str | None) -> Refusal:
    if name is None:
        return Refusal(400, "host", "the Host header is missing or malformed")
    advice = f"if that is its name, start `serve` with --allow-host {name}"
    return Refusal(400, "host", f'this server does not answer to the Host "{name}"; {advice}')


def token_refusal(tokens: Tokens, purpose: Purpose, offered: str | None) -> Refusal | None:
    """None if the token is good, or none is needed."""
    if not tokens.of(purpose) or (offered and tokens.match(purpose, offered)):
        return None
    variables = VARIABLES[purpose] + (f" or {VARIABLES['read']}" if purpose == "gate" else "")
    needed = f"this needs a token from the server's {variables}"
    if not offered:
        return Refusal(401, "token", f"{needed}: {_ADVICE[purpose]}")
    if any(tokens.match(other, offered) for other in VARIABLES):
        return Refusal(403, "token", f"{needed}, and the one given is for another purpose")
    return Refusal(401, "token", f"{needed}, and the one given is not among them")


class RefusalLog:
    """Exporters do not show an answer's text, so the server says it too, but not at every try."""

    def __init__(self, count: Callable[[Purpose, Reason], None]) -> None:
        self._count = count
        self._said_at: dict[tuple[Purpose, Reason], float] = {}

    def note(self, purpose: Purpose, refusal: Refusal) -> None:
        self._count(purpose, refusal.reason)
        now = time.monotonic()
        if now - self._said_at.get((purpose, refusal.reason), -math.inf) > _LOG_EVERY_S:
            self._said_at[purpose, refusal.reason] = now
            log.warning("refused a request: %s", refusal.message)
