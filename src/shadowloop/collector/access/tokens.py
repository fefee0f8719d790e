"""The tokens that `serve` takes, read from the environment or from files that it names."""

import base64
import hashlib
import hmac
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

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
