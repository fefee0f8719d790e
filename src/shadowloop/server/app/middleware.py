"""The one check that every HTTP request passes: its Host, the site that made it, and its token."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from shadowloop.server.access.policy import AccessPolicy, host_name, is_cross_site, is_own_name
from shadowloop.server.access.tokens import (
    CROSS_SITE,
    Purpose,
    Refusal,
    RefusalLog,
    foreign_host,
    offered_token,
    token_refusal,
)
from shadowloop.server.app.sessions import (
    SESSION_PATHS,
    Sessions,
    handle_session_request,
    is_signed_in,
    sign_in_form,
)
from shadowloop.server.receivers.http import FEEDBACK_PATH, refuse
from shadowloop.server.storage.backend import StorageBackend
from shadowloop.server.web.visit import GATE_PATHS, signed_in, token_name

PROBES = ("/healthz", "/livez")


class AccessMiddleware:
    """Refuses the requests that the policy does not allow, and serves the sign-in pages.

    Any other request and its response pass through untouched.
    """

    def __init__(
        self, app: ASGIApp, access: AccessPolicy, refusals: RefusalLog, backend: StorageBackend
    ) -> None:
        self._app = app
        self._access = access
        self._names = (access.name, *access.allowed_hosts)
        self._refusals = refusals
        self._sessions = Sessions(backend, access.tokens.read)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = None
        signed_in.set(False)  # A request can inherit the context of the one before it.
        token_name.set(None)
        if scope["type"] != "lifespan" and scope["path"] not in PROBES:
            try:
                response = await self._intercept(Request(scope, receive))
            except OSError as error:
                message = f"the store cannot say whether this session has ended: {error.strerror}"
                response = JSONResponse({"error": message}, 503)
        await (response or self._app)(scope, receive, send)

    async def _intercept(self, request: Request) -> Response | None:
        """Return a response to send at once, or None to let the request through."""
        tokens, path = self._access.tokens, request.scope["path"]
        purpose = _purpose_of(path)
        if refusal := self._site_refusal(request):
            return self._refuse(request, purpose, refusal)
        if path in SESSION_PATHS and tokens.read:
            return await handle_session_request(request, tokens, self._sessions, self._refusals)
        offered = offered_token(request.headers.get("authorization", ""))
        refusal = token_refusal(tokens, purpose, offered)
        if refusal is None:
            token_name.set(tokens.names.get(offered or ""))
            return None
        if purpose != "send" and tokens.read:
            if await is_signed_in(request, self._sessions):
                signed_in.set(True)
                token_name.set(tokens.names.get(self._sessions.token_of(request) or ""))
                return None
            if "text/html" in request.headers.get("accept", ""):
                return sign_in_form(request)
        return self._refuse(request, purpose, refusal)

    def _site_refusal(self, request: Request) -> Refusal | None:
        name = host_name(request.headers.get("host", ""))
        if name is None or not is_own_name(name, self._names):
            return foreign_host(name)
        if is_cross_site(request.method, request.headers, self._access.allowed_hosts):
            return CROSS_SITE
        return None

    def _refuse(self, request: Request, purpose: Purpose, refusal: Refusal) -> Response:
        self._refusals.record(purpose, refusal)
        if purpose == "send":
            response = refuse(request, refusal.status, refusal.message)
        else:
            response = JSONResponse({"error": refusal.message}, refusal.status)
        if refusal.status == 401:
            response.headers["WWW-Authenticate"] = 'Bearer realm="shadowloop"'
        return response


def _purpose_of(path: str) -> Purpose:
    """Return which token a path needs. The default is reading, so that a new route is protected."""
    if path.startswith("/v1/") or path == FEEDBACK_PATH:
        return "send"
    return "gate" if path in GATE_PATHS else "read"
