"""Signing in and out: the form, the signed cookie, and the list of ended sessions."""

import hmac
import re
import secrets
import time
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from urllib.parse import parse_qsl

import jinja2
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from shadowloop.server.access.tokens import Refusal, RefusalLog, Tokens
from shadowloop.server.receivers.request_body import read_body, size_limit
from shadowloop.server.storage.backend import StorageBackend

SESSION_S = 12 * 3600

_SIGNED_OUT = "signed-out"

SESSION_PATHS = _SIGN_IN, _SIGN_OUT = "/sign-in", "/sign-out"

_MAX_FORM_BYTES = 64 * 1024
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")
"""A path on this server.

A browser would take one that starts with two slashes, or a slash and a backslash, to another site.
"""

_WRONG_TOKEN = Refusal(401, "token", "That is not one of this server's tokens for reading.")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
}


class Sessions:
    """Starts, checks and ends the sessions of every server that shares a store and its tokens.

    A cookie is signed with a read token, so it outlasts a restart and ends when that token is
    withdrawn. Only signing out writes to the store, so people can sign in while its disk is full.
    """

    def __init__(
        self, backend: StorageBackend, tokens: Sequence[str], clock: Callable[[], float] = time.time
    ) -> None:
        self._backend = backend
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
            self._backend.read(f"{_SIGNED_OUT}/{session}.txt")
        except FileNotFoundError:
            return True
        return False

    def end(self, cookie: str) -> None:
        """Make every copy of a cookie useless. Raises `OSError` if that cannot be stored."""
        if (session := self._session_of(cookie)) is None:
            return
        self._backend.write(f"{_SIGNED_OUT}/{session}.txt", b"")
        # A record is kept for a while after its session ends, for servers whose clocks are behind.
        long_ago_s = self._clock() - 2 * SESSION_S
        entries = self._backend.listing(_SIGNED_OUT)
        self._backend.delete(entry for entry in entries if _expiry_s(entry.last_part) < long_ago_s)

    def _session_of(self, cookie: str) -> str | None:
        """Return the session's name, if a token signed it and its time has not passed."""
        session = cookie.partition(".")[0]
        return session if self._signer(cookie) and self._clock() < _expiry_s(session) else None

    def token_of(self, request: Request) -> str | None:
        """Return the token with which a request's session was started."""
        return self._signer(_cookie(request))

    def _signer(self, cookie: str) -> str | None:
        session, _, signature = cookie.partition(".")
        for token in self._tokens if cookie.isascii() else ():
            if hmac.compare_digest(_signature(token, session), signature):
                return token
        return None


async def is_signed_in(request: Request, sessions: Sessions) -> bool:
    """Return whether the request carries the cookie of an open session."""
    return await run_in_threadpool(sessions.is_open, _cookie(request))


def sign_in_form(request: Request) -> Response:
    """Return the sign-in form in place of the requested page.

    Signing in then leads to that page.
    """
    path, query = request.scope["raw_path"], request.scope["query_string"]
    wanted = (path + b"?" + query if query else path).decode("latin-1")
    return _page(401, wanted if request.method == "GET" else "/")


async def handle_session_request(
    request: Request, tokens: Tokens, sessions: Sessions, refusals: RefusalLog
) -> Response:
    """Answer a request for /sign-in or /sign-out."""
    if request.method != "POST":
        return _page(200, "/", signed_in=await is_signed_in(request, sessions))
    if request.scope["path"] == _SIGN_OUT:
        try:
            await run_in_threadpool(sessions.end, _cookie(request))
        except OSError as error:
            problem = f"Signing out failed, since the store cannot be written: {error.strerror}."
            return _page(503, "/", problem=problem, signed_in=True)
        response = RedirectResponse(_SIGN_IN, 303)
        response.delete_cookie(_cookie_name(request))
        return response
    try:
        body = await read_body(request, size_limit(_MAX_FORM_BYTES))
    except HTTPException as error:
        return _page(error.status_code, "/", problem=error.detail)
    form = dict(parse_qsl(body.decode("latin-1")))
    wanted = form["next"] if _LOCAL_PATH.fullmatch(form.get("next", "")) else "/"
    token = tokens.match("read", form.get("token", "").strip())
    if token is None:
        refusals.record("read", _WRONG_TOKEN)
        return _page(_WRONG_TOKEN.status, wanted, problem=_WRONG_TOKEN.message)
    response = RedirectResponse(wanted, 303)
    if await is_signed_in(request, sessions):
        return response  # A second session would leave the first open after signing out.
    response.set_cookie(
        _cookie_name(request),
        sessions.start(token),
        max_age=SESSION_S,
        httponly=True,
        samesite="lax",  # A link in an alert comes from another site.
        # Behind a proxy, only the Origin shows that the browser speaks HTTPS.
        secure=request.headers.get("origin", request.scope["scheme"]).startswith("https"),
    )
    return response


def _cookie(request: Request) -> str:
    return request.cookies.get(_cookie_name(request), "")


def _cookie_name(request: Request) -> str:
    """Return a name with the port in it, since a browser shares cookies among a host's ports."""
    return f"shadowloop_session_{request.scope['server'][1]}"


def _page(status: int, wanted: str, *, problem: str = "", signed_in: bool = False) -> Response:
    page = _template().render(wanted=wanted, problem=problem, signed_in=signed_in)
    challenge = {"WWW-Authenticate": 'Bearer realm="shadowloop"'} if status == 401 else {}
    return HTMLResponse(page, status, {**_HEADERS, **challenge})


@cache
def _template() -> jinja2.Template:
    source = (files("shadowloop.server.app") / "sign_in.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True).from_string(source)


def _expiry_s(session: str) -> int:
    return int(session.partition("-")[0])


def _signature(token: str, session: str) -> str:
    return hmac.new(token.encode(), f"shadowloop session {session}".encode(), "sha256").hexdigest()
