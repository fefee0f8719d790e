"""The commands `serve`, `demo` and `assemble`."""

import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

from shadowloop.server.cli.options import (
    DEFAULT_STORE,
    ClusterOption,
    ConfigOption,
    HtmlOption,
    PortOption,
    StoreOption,
    open_warehouse,
)

log = logging.getLogger("shadowloop")

_USAGE_HINT = "open it in a browser, and send spans to /v1/traces"


def demo(
    serve: Annotated[
        bool, typer.Option("--serve", help="Keep the server and its pages up afterwards.")
    ] = False,
    port: PortOption = 4318,
    html: HtmlOption = None,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Show the whole loop on a built-in agent, offline, with scripted models."""
    from shadowloop.server.cli.demo_summary import DemoPrinter
    from shadowloop.server.demo.play import play_demo
    from shadowloop.server.web.pages import render_report

    opened = open_warehouse(store, config, create=True).store
    with play_demo(opened, port if serve else 0, is_watched=serve) as (report, url):
        if html:
            html.write_text(render_report(report), encoding="utf-8")
        DemoPrinter().print_summary(report, store, url if serve else None)
        sys.stdout.flush()
        if serve:
            _wait_for_signal(url)


def serve(
    role: Annotated[
        list[str] | None,
        typer.Option(
            "--role",
            metavar="ROLE",
            envvar="SHADOWLOOP_ROLES",
            help="Run only this role: ingest, assemble, shadow or web. Repeat it for several.  "
            "[default: all]",
        ),
    ] = None,
    kafka: Annotated[
        str | None,
        typer.Option(
            metavar="BROKERS",
            envvar="SHADOWLOOP_KAFKA_BROKERS",
            help="Also take spans from these Kafka brokers (host:port,...), and share shadow work "
            "through them.",
        ),
    ] = None,
    cluster: ClusterOption = None,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="Listen on this address. Any but loopback needs SHADOWLOOP_SEND_TOKENS and "
            "SHADOWLOOP_READ_TOKENS.",
        ),
    ] = "127.0.0.1",
    port: PortOption = 4318,
    grpc_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Also take OTLP over gRPC on this port, usually 4317."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            envvar="SHADOWLOOP_ALLOW_HOSTS",
            help="Accept requests for this host name, such as a proxy's. Repeat it for several.",
        ),
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve over TLS, with this PEM chain.")
    ] = None,
    tls_key: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Read the certificate's private key from here."),
    ] = None,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Receive OTLP, mirror runs to the candidates, raise alerts, and show the pages."""
    from shadowloop.records.kafka import KafkaSettings
    from shadowloop.server.access.policy import access_for, checked_tls
    from shadowloop.server.app.serve import run_server
    from shadowloop.server.config.roles import ROLES, format_roles, parse_roles
    from shadowloop.server.config.watch import ConfigWatch
    from shadowloop.server.pipeline.assembler import check_cluster

    roles = parse_roles(role or ())
    brokers = KafkaSettings.from_environment(os.environ, kafka)
    tls = checked_tls(tls_cert, tls_key)
    ingests = "ingest" in (roles or ROLES)
    access = access_for(host, allow_host or (), tls, os.environ, ingests=ingests)
    watch = ConfigWatch(config)
    warehouse = open_warehouse(store, config, create=True, cluster=cluster)
    if "assemble" in (roles or ROLES):
        check_cluster(warehouse)
    with run_server(
        warehouse, port, grpc_port, access, roles=roles, kafka=brokers, watch=watch
    ) as url:
        log.info("The store is %s, and %s", store, watch.description)
        hint = f"the roles here are {format_roles(roles)}" if roles else _USAGE_HINT
        _wait_for_signal(url, hint)


def assemble(
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Drop the derived tables, and make them again.")
    ] = False,
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", help="Go on without the fact files that are missing.")
    ] = False,
    cluster: ClusterOption = None,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Bring the derived tables up to the stored facts, then exit."""
    from shadowloop.server.pipeline import assembler

    warehouse = open_warehouse(store, config, cluster=cluster)
    assembler.check_cluster(warehouse)
    if accept_loss:
        for gap in assembler.accept_missing_facts(warehouse):
            log.info("Going on without commits %s.", gap)
    if rebuild:
        log.info("Rebuilt the tables from %s facts.", f"{assembler.rebuild(warehouse):,}")
    else:
        assembler.catch_up(warehouse)
        log.info("The tables are up to date.")


def _wait_for_signal(url: str, hint: str = _USAGE_HINT) -> None:
    """Block until Ctrl-C or SIGTERM.

    A second signal then stops the process at once, which is also safe.
    """
    stop = threading.Event()
    stopping_signals = (signal.SIGINT, signal.SIGTERM)
    for number in stopping_signals:
        signal.signal(number, lambda *_: stop.set())
    log.info("Listening on %s: %s", url, hint)
    while not stop.wait(0.2):
        pass  # Windows runs a signal's handler only between waits.
    for number in stopping_signals:
        signal.signal(number, signal.SIG_DFL)
