"""Starts the whole server: the parts of each role, behind one port.

A part is imported only by the roles that run it.
"""

import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial

from filelock import Timeout
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from shadowloop.records.errors import InputError, StoreError
from shadowloop.records.kafka import KafkaSettings
from shadowloop.rules.masking.masker import Masker
from shadowloop.server.access.policy import LOCAL, AccessPolicy
from shadowloop.server.access.tokens import RefusalLog
from shadowloop.server.app.background import (
    CommitSignal,
    assembly_task,
    listen,
    run_compaction,
    serve_http,
)
from shadowloop.server.app.middleware import PROBES, AccessMiddleware
from shadowloop.server.app.reloading import LiveConfig, Restarting
from shadowloop.server.config.roles import ROLES, Role, format_roles
from shadowloop.server.config.watch import ConfigWatch
from shadowloop.server.facts.outcomes import Occasion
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
from shadowloop.server.web.visit import config_notice

log = logging.getLogger(__name__)

_Handler = Callable[[Request, Exception], Awaitable[Response]]


@contextmanager
def run_server(
    warehouse: Warehouse,
    port: int,
    grpc_port: int | None = None,
    access: AccessPolicy = LOCAL,
    *,
    roles: frozenset[Role] | None = None,
    kafka: KafkaSettings | None = None,
    watch: ConfigWatch | None = None,
) -> Iterator[str]:
    """Run the server, and yield its address once every role is ready.

    With no `roles`, it runs all of them. With `watch`, it applies each edit of the configuration.
    On exit, the parts stop in the opposite order.
    """
    is_alone = roles is None and not warehouse.store.backend.is_shared
    roles = roles or ROLES
    if grpc_port is not None and "ingest" not in roles:
        raise InputError("--grpc-port needs the ingest role")
    live, meters, commits = LiveConfig(warehouse), Meters(), CommitSignal()
    meters.config_applied.set_function(lambda: live.problem is None)
    store = warehouse.store
    del warehouse  # Every part must take it from `live`.
    routes: list[Callable[[], Iterable[Route]]] = []
    pages: ASGIApp | None = None

    def newest() -> Warehouse:
        return live.newest

    def readable() -> Warehouse:
        return live.readable

    with ExitStack() as parts:
        if is_alone:
            _lock_out_second_server(parts, store)
        listener = parts.enter_context(listen(port, access.address))
        if writes := roles != {"assemble"}:
            writer = parts.enter_context(FactWriter(store))
            parts.enter_context(run_compaction(newest, writer, commits))
        if "assemble" in roles:
            parts.enter_context(
                Restarting(
                    "assembly",
                    newest,
                    lambda new: assembly_task(new, commits, live.readable.key),
                    lambda new: (new.key, new.config.store.keep),
                )
            )
        if writes:
            committer = parts.enter_context(Committer(writer, commits.notify))
        metrics = parts.enter_context(
            Restarting(
                "metrics", readable, lambda new: Metrics(new, meters, roles, is_alone=is_alone)
            )
        )
        routes.append(lambda: [Route("/metrics", lambda request: metrics.current.scrape(request))])

        if "shadow" in roles:
            from shadowloop.server.shadowing.scheduler import LiveShadows

            shadows = LiveShadows(newest, committer, kafka, is_alone=is_alone)
            live.checks.append(shadows.check)
            # The ingest role already reports the lag of every partition.
            if kafka and "ingest" not in roles:
                meters.registry.register(ShadowLag(kafka, shadows.lag))
        if "ingest" in roles:
            live.checks.append(_masker_of)
            _masker_of(live.newest)
            live.prepare_each(
                lambda new: record_mask_key(store.backend, key_for(new.config.privacy))
            )
        if roles & {"ingest", "shadow"}:
            # Durable before any span is accepted, so that no run ends before the recorded start.
            occasion: Occasion = "alone" if is_alone else "joined"
            live.prepare_each(lambda new: announce(new.config, committer, occasion))
        if "shadow" in roles:
            parts.enter_context(shadows)
            live.preparations.append(shadows.prepare)
        if "ingest" in roles:
            routes.insert(
                0, _start_ingest(parts, live, committer, meters, access, grpc_port, kafka)
            )
        if "web" in roles:
            from shadowloop.server.web.gate_routes import gate_routes

            url = access.url(listener.getsockname()[1])
            pages = _start_web(parts, live, committer, url, _unknown_route(roles))
            routes.append(lambda: gate_routes(live.readable))

        refusals = RefusalLog(meters.count_refusal)

        @lru_cache(maxsize=1)
        def app_for(new: Warehouse, _readable: Warehouse) -> ASGIApp:
            app = _base_app(roles, live, [route for part in routes for route in part()])
            app.router.default = pages or app.router.default
            policy = access.also_at(new.config.alerts.base_url)
            return AccessMiddleware(app, policy, refusals, store.backend)

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            config_notice.set(live.notice)
            await app_for(live.newest, live.readable)(scope, receive, send)

        address = parts.enter_context(serve_http(answer, listener, access))
        if watch:
            parts.enter_context(live.watching(watch))
        yield address


def _masker_of(warehouse: Warehouse) -> Masker:
    return masker_for(warehouse.config.privacy, warehouse.config.attributes)


def _lock_out_second_server(parts: ExitStack, store: Store) -> None:
    try:
        parts.enter_context(store.lock("serve").acquire(timeout=1))
    except Timeout:
        raise StoreError(
            f"another `serve` is using {store.place}; stop it, name another --store, "
            "or give --role to run beside it"
        ) from None


def _start_ingest(
    parts: ExitStack,
    live: LiveConfig,
    committer: Committer,
    meters: Meters,
    access: AccessPolicy,
    grpc_port: int | None,
    kafka: KafkaSettings | None,
) -> Callable[[], list[Route]]:
    """Start the receivers, and return a function that gives the routes for the newest masks."""
    admission, masker_of = Admission(), lru_cache(maxsize=1)(_masker_of)
    live.prepare_each(lambda new: admission.set_limits(new.config.store))

    def masker() -> Masker:
        return masker_of(live.newest)

    def routes() -> list[Route]:
        receiver = Receiver(committer, masker(), meters, admission)
        return [
            Route("/v1/traces", receiver.traces, methods=["POST"]),
            Route("/v1/logs", receiver.logs, methods=["POST"]),
            *entry_routes(committer, masker(), meters),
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
    return routes


def _start_web(
    parts: ExitStack, live: LiveConfig, committer: Committer, url: str, unknown_route: _Handler
) -> ASGIApp:
    """Start the alerts and the candidates' history, and return the pages."""
    from shadowloop.server.alerts.service import AlertService
    from shadowloop.server.gate.rollout.recorder import history_task
    from shadowloop.server.web.app import pages_app, showing

    def alerts(warehouse: Warehouse) -> AlertService:
        return AlertService(warehouse, url)

    pages = pages_app(live.readable, committer, unknown_route)
    live.checks.append(alerts)
    parts.enter_context(Restarting("pages", lambda: live.readable, partial(showing, pages)))
    parts.enter_context(Restarting("alerting", lambda: live.readable, alerts))
    parts.enter_context(history_task(lambda: live.readable))
    return pages


def _base_app(roles: frozenset[Role], live: LiveConfig, routes: list[Route]) -> Starlette:
    """Return an application with these routes, the probes, and an answer for unknown routes.

    The probes never touch the store, since restarting this process would not bring the store back.
    """
    store = live.newest.store

    async def healthy(request: Request) -> Response:
        lines = [*(store.health.messages(store.place) or ["ok"]), live.notice]
        return PlainTextResponse("".join(f"{line}\n" for line in lines if line))

    return Starlette(
        routes=[*routes, *(Route(path, healthy) for path in PROBES)],
        exception_handlers={HTTPException: _unknown_route(roles)},
    )


def _unknown_route(roles: frozenset[Role]) -> _Handler:
    advice = (
        "this collector takes a POST to /v1/traces, /v1/logs, /v1/decisions or /api/v1/feedback"
    )
    if roles != ROLES:
        advice = (
            f"this process ({format_roles(roles)}) has no such route: the ingest role takes a "
            "POST to /v1/traces, /v1/logs, /v1/decisions or /api/v1/feedback, and the web role "
            "shows the pages"
        )

    async def unknown_route(request: Request, error: Exception) -> Response:
        status = error.status_code if isinstance(error, HTTPException) else 500
        return refuse(request, status, advice)

    return unknown_route
