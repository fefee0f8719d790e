"""`serve`: the receiver, the assembler and the shadow workers, in one process on one folder."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import Timeout
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from shadowloop.alerts.watcher import Alerting
from shadowloop.assembly.derived import Derived
from shadowloop.collector.access.guard import Guard
from shadowloop.collector.access.policy import LOCAL, Access
from shadowloop.collector.access.refusals import RefusalLog
from shadowloop.collector.decision_route import decision_route
from shadowloop.collector.grpc_receiver import serving_grpc
from shadowloop.collector.http_server import listen, serving
from shadowloop.collector.metrics.endpoint import Metrics
from shadowloop.collector.metrics.meters import Meters
from shadowloop.collector.receiver import Receiver, refuse
from shadowloop.collector.upkeep import Upkeep
from shadowloop.ingest.masked_facts import masker_for
from shadowloop.records.errors import StoreError
from shadowloop.shadow.live import LiveShadows
from shadowloop.store.committer import Committer
from shadowloop.store.fact_writer import FactWriter
from shadowloop.web.app import pages_app
from shadowloop.web.gate_routes import gate_routes

log = logging.getLogger(__name__)


@contextmanager
def collector(
    derived: Derived, port: int, grpc_port: int | None = None, access: Access = LOCAL
) -> Iterator[str]:
    """Yields the address once spans are accepted. The parts stop in the opposite order."""
    masker = masker_for(derived.config.privacy)
    meters = Meters()
    access = access.also_at(derived.config.alerts.base_url)
    with ExitStack() as parts:
        try:
            parts.enter_context(derived.store.lock("serve").acquire(timeout=1))
        except Timeout:
            raise StoreError(
                f"another `serve` is using {derived.store.place}; stop it, or name another --store"
            ) from None
        listener = parts.enter_context(listen(port, access.address))
        writer = parts.enter_context(FactWriter(derived.store))
        upkeep = parts.enter_context(Upkeep(derived, writer))
        committer = parts.enter_context(Committer(writer, upkeep.note_commit))
        parts.enter_context(LiveShadows(derived, committer))
        if grpc_port is not None:
            bound = parts.enter_context(serving_grpc(committer, masker, meters, access, grpc_port))
            log.info("Listening for gRPC on port %d", bound)
        receiver = Receiver(committer, masker, meters)
        metrics = parts.enter_context(Metrics(derived, meters, upkeep.lag_s))
        routes = [
            Route("/v1/traces", receiver.traces, methods=["POST"]),
            Route("/v1/logs", receiver.logs, methods=["POST"]),
            decision_route(committer, masker, meters),
            Route("/healthz", _healthy),
            Route("/metrics", metrics.scrape),
            *gate_routes(derived),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _unknown_route})
        app.router.default = pages_app(derived, committer, misdirected=_unknown_route)
        guarded = Guard(app, access, RefusalLog(meters.count_refusal))
        url = parts.enter_context(serving(guarded, listener, access))
        parts.enter_context(Alerting(derived, url))
        yield url


async def _healthy(request: Request) -> Response:
    return PlainTextResponse("ok\n")


async def _unknown_route(request: Request, error: Exception) -> Response:
    status = error.status_code if isinstance(error, HTTPException) else 500
    return refuse(
        request, status, "this collector takes a POST to /v1/traces, /v1/logs or /v1/decisions"
    )
