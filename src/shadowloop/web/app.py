"""The pages that `serve` shows, and the JSON API behind them."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from shadowloop.assembly.derived import Derived
from shadowloop.records.errors import ShadowloopError
from shadowloop.store.committer import Committer
from shadowloop.web import (
    agent_routes,
    alert_routes,
    compare_routes,
    drift_routes,
    loop_routes,
    replay_routes,
    report_routes,
    review_routes,
    rollout_routes,
    run_routes,
)
from shadowloop.web.middleware import SecurityHeaders, WithoutBlankParameters
from shadowloop.web.problems import Problem, explain, is_api
from shadowloop.web.recent import RecentPages
from shadowloop.web.verdicts import Verdicts

ROUTERS = [
    loop_routes.router,
    agent_routes.router,
    run_routes.router,
    rollout_routes.router,
    compare_routes.router,
    review_routes.router,
    alert_routes.router,
    drift_routes.router,
    replay_routes.router,
    report_routes.router,
]

# This only describes the token. The collector's guard checks it, for every route.
_BEARER = HTTPBearer(
    scheme_name="readToken",
    description="One of SHADOWLOOP_READ_TOKENS. A server that has none asks for none.",
    auto_error=False,
)

Handler = Callable[[Request, Exception], Awaitable[Response]]


def pages_app(derived: Derived, committer: Committer, misdirected: Handler = explain) -> FastAPI:
    """`misdirected` answers a POST that no page takes, which is likely an exporter's."""
    app = FastAPI(
        title="shadowloop",
        summary="What the pages of `shadowloop serve` show, as JSON.",
        version=version("shadowloop"),
        openapi_url="/api/openapi.json",
        docs_url=None,  # both viewers load their code from a CDN
        redoc_url=None,
        # FastAPI would trace each page, and the exporter may point at this very store.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        dependencies=[Depends(_BEARER)],
        responses={"4XX": {"model": Problem, "description": "What was wrong with the request"}},
    )
    app.state.derived, app.state.committer = derived, committer
    app.state.verdicts = Verdicts(derived)
    app.state.recent = RecentPages(derived)
    for router in ROUTERS:
        app.include_router(router)
    app.mount("/static", StaticFiles(packages=[("shadowloop.web", "static")]))

    async def unrouted(request: Request, error: Exception) -> Response:
        is_export = request.method not in ("GET", "HEAD") and not is_api(request)
        return await (misdirected if is_export else explain)(request, error)

    for status in (404, 405):
        app.add_exception_handler(status, unrouted)
    for kind in (ShadowloopError, OSError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, explain)
    app.add_middleware(WithoutBlankParameters)
    app.add_middleware(SecurityHeaders)
    return app
