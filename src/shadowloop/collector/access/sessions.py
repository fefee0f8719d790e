"""Browsers' sessions: signed cookies, and the store's list of those that were signed out."""

import hmac
import secrets
import time
from collections.abc import Callable, Sequence

from shadowloop.store.shelf import Shelf

SESSION_S = 12 * 3600

_SIGNED_OUT = "signed-out"


class Sessions:
    """Starts, checks and ends the sessions of every server that shares a store and its tokens.

    A cookie is signed with a read token, so it outlasts a restart and ends when that token is
    withdrawn. Only signing out writes to the store, so people can sign in while its disk is full.
    """

    def __init__(
        self, shelf: Shelf, tokens: Sequence[str], clock: Callable[[], float] = time.time
    ) -> None:
        self._shelf = shelf
        self._tokens = tokens
        self._clock = clock

    def start(self, token: str) -> str:
        """Return the cookie of a new session."""
        session = f"{int(self._clock()) + SESSION_S}-{secrets.token_hex(16)}"
        return f"{session}.{_signature(token, session)}"

    def is_open(self, cookie: str) -> bool:
        """Return whether a cookie lets its holder in. Raises `OSError` if the store cannot say."""
        if (session := self._session_of(cookie)) is None:
            return False
        try:
            self._shelf.read(f"{_SIGNED_OUT}/{session}.txt")
        except FileNotFoundError:
            return True
        return False

    def end(self, cookie: str) -> None:
        """Make every copy of a cookie useless. Raises `OSError` if that cannot be stored."""
        if (session := self._session_of(cookie)) is None:
            return
        self._shelf.write(f"{_SIGNED_OUT}/{session}.txt", b"")
        # A record is kept for a while after its session ends, for servers whose clocks are behind.
        long_ago_s = self._clock() - 2 * SESSION_S
        listed = self._shelf.listing(_SIGNED_OUT)
        self._shelf.delete(each for each in listed if _expiry_s(each.last_part) < long_ago_s)

    def _session_of(self, cookie: str) -> str | None:
        """Return the session's name, if a token signed it and its time has not passed."""
        session, _, signature = cookie.partition(".")
        is_signed = cookie.isascii() and any(
            hmac.compare_digest(_signature(token, session), signature) for token in self._tokens
        )
        return session if is_signed and self._clock() < _expiry_s(session) else None


def _expiry_s(session: str) -> int:
    return int(session.partition("-")[0])


def _signature(token: str, session: str) -> str:
    return hmac.new(token.encode(), f"shadowloop session {session}".encode(), "sha256").hexdigest()
