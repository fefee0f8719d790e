"""The application that serves the pages and their JSON API, with its middleware."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shadowloop.records.errors import ShadowloopError
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.fact_writer import Committer
from shadowloop.server.web import (
    agent_routes,
    alert_routes,
    feedback_routes,
    replay_routes,
    report_routes,
    review_routes,
    rollout_routes,
)
from shadowloop.server.web.dependencies import Problem, error_response, is_api
from shadowloop.server.web.rollout_routes import VerdictCache

# A style attribute sizes a bar. It can load nothing, since images come only from here.
_POLICY = (
    "default-src 'none'; style-src 'self'; style-src-attr 'unsafe-inline'; img-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # with no-referrer, a form's Origin would be "null"
    "Cache-Control": "no-store",
}

ROUTERS = [
    report_routes.loop_router,
    agent_routes.agent_router,
    agent_routes.run_router,
    rollout_routes.router,
    review_routes.router,
    alert_routes.router,
    report_routes.drift_router,
    replay_routes.router,
    report_routes.report_router,
    feedback_routes.router,
]

# This only describes the token. `AccessMiddleware` checks it for every route.
_BEARER = HTTPBearer(
    scheme_name="readToken",
    description="One of SHADOWLOOP_READ_TOKENS. A server that has none asks for none.",
    auto_error=False,
)

Handler = Callable[[Request, Exception], Awaitable[Response]]


def pages_app(
    warehouse: Warehouse, committer: Committer, on_misdirected_export: Handler = error_response
) -> FastAPI:
    """Return the application that serves the pages and the API.

    `on_misdirected_export` answers a POST that no page takes, which probably comes from an
    exporter.
    """
    app = FastAPI(
        title="shadowloop",
        summary="What the pages of `shadowloop serve` show, as JSON.",
        version=version("shadowloop"),
        openapi_url="/api/openapi.json",
        docs_url=None,  # Both viewers would load their code from a CDN.
        redoc_url=None,
        # FastAPI would trace each page, and the exporter may point at this very store.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        dependencies=[Depends(_BEARER)],
        responses={"4XX": {"model": Problem, "description": "What was wrong with the request"}},
    )
    app.state.warehouse, app.state.committer = warehouse, committer
    app.state.verdicts = VerdictCache(warehouse)
    for router in ROUTERS:
        app.include_router(router)
    app.openapi = partial(_describe, app.openapi)  # type: ignore[method-assign]
    app.mount("/static", StaticFiles(packages=[("shadowloop.server.web", "static")]))

    async def unrouted(request: Request, error: Exception) -> Response:
        is_export = request.method not in ("GET", "HEAD") and not is_api(request)
        return await (on_misdirected_export if is_export else error_response)(request, error)

    for status in (404, 405):
        app.add_exception_handler(status, unrouted)
    for kind in (ShadowloopError, OSError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, error_response)
    app.add_middleware(DropBlankParameters)
    app.add_middleware(SecurityHeaders)
    return app


def _describe(generate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the OpenAPI description, in which feedback needs a token for sending."""
    described = generate()
    described["components"]["securitySchemes"] |= feedback_routes.SEND_SCHEME
    described["paths"]["/api/v1/feedback"]["post"]["security"] = [{"sendToken": []}]
    return described


@contextmanager
def showing(app: FastAPI, warehouse: Warehouse) -> Iterator[None]:
    """Make the pages show this warehouse from now on. Leaving the block ends its thread."""
    verdicts = VerdictCache(warehouse)
    app.state.warehouse, app.state.verdicts = warehouse, verdicts
    try:
        yield
    finally:
        verdicts.close()


class SecurityHeaders:
    """Adds the security headers to every response, unless its route has set them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await self._app(scope, receive, send_with_headers)


class DropBlankParameters:
    """Removes empty query parameters, which a form sends for the fields that were not filled in."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if query := scope.get("query_string"):
            given = (pair for pair in query.split(b"&") if pair.partition(b"=")[2])
            scope = {**scope, "query_string": b"&".join(given)}
        await self._app(scope, receive, send)
