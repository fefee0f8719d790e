"""What a request shows to be let in: a token in its header, or a browser's session."""

import base64
import hmac
from collections.abc import Sequence

SESSION_S = 12 * 3600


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


def new_session(token: str, now_s: float) -> str:
    """Signed with the token: it outlasts a restart, and ends when the token is withdrawn."""
    expiry = str(int(now_s) + SESSION_S)
    return f"{expiry}.{_signature(token, expiry)}"


def is_session(cookie: str, tokens: Sequence[str], now_s: float) -> bool:
    expiry, _, signature = cookie.partition(".")
    is_signed = cookie.isascii() and any(
        hmac.compare_digest(_signature(token, expiry), signature) for token in tokens
    )
    return is_signed and now_s < int(expiry)


def _signature(token: str, expiry: str) -> str:
    return hmac.new(token.encode(), f"shadowloop session {expiry}".encode(), "sha256").hexdigest()
