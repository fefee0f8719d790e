"""The page that `serve` shows."""

from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from shadowloop.analytics.report import build_report
from shadowloop.analytics.since import parse_since
from shadowloop.assembly.derived import Derived
from shadowloop.records.errors import InputError, ShadowloopError
from shadowloop.web.page import render_report


def report_route(derived: Derived) -> Route:
    def report(request: Request) -> Response:
        agent, since = request.query_params.get("agent"), request.query_params.get("since")
        try:
            built = build_report(derived, agent, parse_since(since) if since else None)
        except ShadowloopError as error:
            return PlainTextResponse(str(error), 400 if isinstance(error, InputError) else 500)
        return HTMLResponse(render_report(built))

    # The report holds customers' data, so a site whose name points here may not read it.
    local_only = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return Route("/", report, middleware=[local_only])
