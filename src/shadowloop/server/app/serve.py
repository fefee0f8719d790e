"""Starts the whole server: the parts of each role, behind one port.

A part is imported only by the roles that run it.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import Timeout
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from shadowloop.records.errors import InputError, StoreError
from shadowloop.records.kafka import KafkaSettings
from shadowloop.rules.masking.masker import Masker
from shadowloop.server.access.policy import LOCAL, AccessPolicy
from shadowloop.server.access.tokens import RefusalLog
from shadowloop.server.analytics.queries import limit_memory
from shadowloop.server.app.background import (
    CommitSignal,
    assembly_task,
    listen,
    run_compaction,
    serve_http,
)
from shadowloop.server.app.middleware import PROBES, AccessMiddleware
from shadowloop.server.config.roles import ROLES, Role, format_roles
from shadowloop.server.ingest.masking import key_for, masker_for
from shadowloop.server.metrics.endpoint import Metrics
from shadowloop.server.metrics.gauges import ShadowLag
from shadowloop.server.metrics.meters import Meters
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.receivers.http import Receiver, entry_routes, refuse
from shadowloop.server.receivers.intake import Admission
from shadowloop.server.shadowing.experiments import announce
from shadowloop.server.storage.fact_writer import Committer, FactWriter
from shadowloop.server.storage.state_files import record_mask_key
from shadowloop.server.storage.store import Store

log = logging.getLogger(__name__)


@contextmanager
def run_server(
    warehouse: Warehouse,
    port: int,
    grpc_port: int | None = None,
    access: AccessPolicy = LOCAL,
    *,
    roles: frozenset[Role] | None = None,
    kafka: KafkaSettings | None = None,
) -> Iterator[str]:
    """Run the server, and yield its address once every role is ready.

    With no `roles`, it runs all of them. On exit, the parts stop in the opposite order.
    """
    is_alone = roles is None and not warehouse.store.backend.is_shared
    roles = roles or ROLES
    if grpc_port is not None and "ingest" not in roles:
        raise InputError("--grpc-port needs the ingest role")
    access = access.also_at(warehouse.config.alerts.base_url)
    limit_memory(warehouse)
    meters, commits = Meters(), CommitSignal()
    app = _base_app(roles, warehouse.store)
    with ExitStack() as parts:
        if is_alone:
            _lock_out_second_server(parts, warehouse)
        listener = parts.enter_context(listen(port, access.address))
        if writes := roles != {"assemble"}:
            writer = parts.enter_context(FactWriter(warehouse.store))
            parts.enter_context(run_compaction(warehouse, writer, commits))
        if "assemble" in roles:
            parts.enter_context(assembly_task(warehouse, commits))
        if writes:
            committer = parts.enter_context(Committer(writer, commits.notify))
        metrics = parts.enter_context(Metrics(warehouse, meters, roles, is_alone=is_alone))
        app.router.routes.append(Route("/metrics", metrics.scrape))

        if "shadow" in roles:
            from shadowloop.server.shadowing.scheduler import LiveShadows

            shadows = LiveShadows(warehouse, committer, kafka, is_alone=is_alone)
            # The ingest role already reports the lag of every partition.
            if kafka and "ingest" not in roles:
                meters.registry.register(ShadowLag(kafka, shadows.lag))
        if "ingest" in roles:
            masker = masker_for(warehouse.config.privacy, warehouse.config.attributes)
            record_mask_key(warehouse.store.backend, key_for(warehouse.config.privacy))
        if roles & {"ingest", "shadow"}:
            # Durable before any span is accepted, so that no run ends before the recorded start.
            announce(warehouse.config, committer, "alone" if is_alone else "joined")
        if "shadow" in roles:
            parts.enter_context(shadows)
        if "ingest" in roles:
            admission = Admission(warehouse.config.store)
            _start_ingest(
                parts, app, committer, masker, meters, admission, access, grpc_port, kafka
            )
        if "web" in roles:
            _add_web_routes(app, warehouse, committer)

        protected = AccessMiddleware(
            app, access, RefusalLog(meters.count_refusal), warehouse.store.backend
        )
        if "web" in roles:
            from shadowloop.server.alerts.service import AlertService

            parts.enter_context(AlertService(warehouse, access.url(listener.getsockname()[1])))
        yield parts.enter_context(serve_http(protected, listener, access))


def _lock_out_second_server(parts: ExitStack, warehouse: Warehouse) -> None:
    try:
        parts.enter_context(warehouse.store.lock("serve").acquire(timeout=1))
    except Timeout:
        raise StoreError(
            f"another `serve` is using {warehouse.store.place}; stop it, name another --store, "
            "or give --role to run beside it"
        ) from None


def _start_ingest(
    parts: ExitStack,
    app: Starlette,
    committer: Committer,
    masker: Masker,
    meters: Meters,
    admission: Admission,
    access: AccessPolicy,
    grpc_port: int | None,
    kafka: KafkaSettings | None,
) -> None:
    receiver = Receiver(committer, masker, meters, admission)
    app.router.routes[:0] = [
        Route("/v1/traces", receiver.traces, methods=["POST"]),
        Route("/v1/logs", receiver.logs, methods=["POST"]),
        *entry_routes(committer, masker, meters),
    ]
    if grpc_port is not None:
        from shadowloop.server.receivers.grpc import serve_grpc

        bound = parts.enter_context(
            serve_grpc(committer, masker, meters, admission, access, grpc_port)
        )
        log.info("Listening for gRPC on port %d", bound)
    if kafka is not None:
        from shadowloop.server.receivers.kafka.consumer import consuming

        parts.enter_context(consuming(kafka, committer, masker, meters, admission))


def _add_web_routes(app: Starlette, warehouse: Warehouse, committer: Committer) -> None:
    from shadowloop.server.web.app import pages_app
    from shadowloop.server.web.gate_routes import gate_routes

    app.router.routes += gate_routes(warehouse)
    app.router.default = pages_app(warehouse, committer, app.exception_handlers[HTTPException])


def _base_app(roles: frozenset[Role], store: Store) -> Starlette:
    """Return an application with only the health probes and an answer for unknown routes.

    The probes never touch the store, since restarting this process would not bring the store back.
    """
    advice = (
        "this collector takes a POST to /v1/traces, /v1/logs, /v1/decisions or /api/v1/feedback"
    )
    if roles != ROLES:
        advice = (
            f"this process ({format_roles(roles)}) has no such route: the ingest role takes a "
            "POST to /v1/traces, /v1/logs, /v1/decisions or /api/v1/feedback, and the web role "
            "shows the pages"
        )

    async def healthy(request: Request) -> Response:
        return PlainTextResponse("\n".join(store.health.messages(store.place) or ["ok"]) + "\n")

    async def unknown_route(request: Request, error: Exception) -> Response:
        status = error.status_code if isinstance(error, HTTPException) else 500
        return refuse(request, status, advice)

    return Starlette(
        routes=[Route(path, healthy) for path in PROBES],
        exception_handlers={HTTPException: unknown_route},
    )
