"""A person trades a read token for a session cookie, in a form that keeps it out of any URL."""

import re
from functools import cache
from importlib.resources import files
from urllib.parse import parse_qsl

import jinja2
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from shadowloop.collector.access.refusals import Refusal, RefusalLog
from shadowloop.collector.access.sessions import SESSION_S, Sessions
from shadowloop.collector.access.tokens import Tokens
from shadowloop.web.request_body import at_most, read_body

PATHS = _SIGN_IN, _SIGN_OUT = "/sign-in", "/sign-out"

_LARGEST_FORM = 64 * 1024
_OWN_PAGE = re.compile(r"/(?![/\\])[!-~]*")  # a browser takes //name and /\name to another site
_WRONG = Refusal(401, "token", "That is not one of this server's tokens for reading.")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
}


async def is_signed_in(request: Request, sessions: Sessions) -> bool:
    return await run_in_threadpool(sessions.is_open, _cookie(request))


def ask(request: Request) -> Response:
    """The form, in place of the page that was asked for, to which it then leads."""
    path, query = request.scope["raw_path"], request.scope["query_string"]
    wanted = (path + b"?" + query if query else path).decode("latin-1")
    return _page(401, wanted if request.method == "GET" else "/")


async def answer(
    request: Request, tokens: Tokens, sessions: Sessions, refusals: RefusalLog
) -> Response:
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
        body = await read_body(request, at_most(_LARGEST_FORM))
    except HTTPException as error:
        return _page(error.status_code, "/", problem=error.detail)
    form = dict(parse_qsl(body.decode("latin-1")))
    wanted = form["next"] if _OWN_PAGE.fullmatch(form.get("next", "")) else "/"
    token = tokens.match("read", form.get("token", "").strip())
    if token is None:
        refusals.note("read", _WRONG)
        return _page(_WRONG.status, wanted, problem=_WRONG.message)
    response = RedirectResponse(wanted, 303)
    if await is_signed_in(request, sessions):
        return response  # A second session would leave the first open after signing out.
    response.set_cookie(
        _cookie_name(request),
        sessions.start(token),
        max_age=SESSION_S,
        httponly=True,
        samesite="lax",  # a link in an alert comes from another site
        # Behind a proxy, only the Origin shows that the browser speaks HTTPS.
        secure=request.headers.get("origin", request.scope["scheme"]).startswith("https"),
    )
    return response


def _cookie(request: Request) -> str:
    return request.cookies.get(_cookie_name(request), "")


def _cookie_name(request: Request) -> str:
    """A browser shares cookies among the ports of one host, where several servers may be."""
    return f"shadowloop_session_{request.scope['server'][1]}"


def _page(status: int, wanted: str, *, problem: str = "", signed_in: bool = False) -> Response:
    page = _template().render(wanted=wanted, problem=problem, signed_in=signed_in)
    challenge = {"WWW-Authenticate": 'Bearer realm="shadowloop"'} if status == 401 else {}
    return HTMLResponse(page, status, {**_HEADERS, **challenge})


@cache
def _template() -> jinja2.Template:
    source = (files("shadowloop.collector.access") / "sign_in.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True).from_string(source)
