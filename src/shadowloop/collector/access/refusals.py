"""Why a request is turned away, in words that say what to set."""

import logging
import math
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from shadowloop.collector.access.tokens import VARIABLES, Purpose, Tokens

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
