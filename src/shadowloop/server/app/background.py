"""The threads of `serve`: assembling, compacting and the HTTP server."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from shadowloop.records.errors import InputError
from shadowloop.server.access.policy import LOCAL, LOOPBACK, AccessPolicy
from shadowloop.server.pipeline.assembler import Assembler
from shadowloop.server.pipeline.removals import is_posted
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.expiry import retention_task
from shadowloop.server.storage.fact_reader import FactReader, Watermarks
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.tasks import LeaderTask, PeriodicTask, is_held, log_errors

_ASSEMBLY_PAUSE_S = 0.25
"""The pause after each pass, which lets the next segment gather more than one commit."""

_POLL_S = 0.5
"""How often the store is polled for the commits of other processes."""

_TAKE_OVER_S = 2.0
_IDLE_S = 5.0
_GRACE_S = 30.0
_ASSEMBLY_STALL_S = 60.0
_QUIET_S = 15.0
"""The pause between idle passes on S3, where each request costs money."""

# Longer than the Collector (90 s) and load balancers keep a connection, so that they end it.
# With uvicorn's 5 s, an exporter that sends every 5 s writes into one that is being closed.
_KEEP_ALIVE_S = 95


class CommitSignal:
    """Tells the background threads of this process's own commits, so that they need not poll."""

    def __init__(self) -> None:
        self.event = threading.Event()
        self._last_s = time.monotonic()

    def notify(self) -> None:
        self._last_s = time.monotonic()
        self.event.set()

    @property
    def is_idle(self) -> bool:
        return time.monotonic() - self._last_s > _IDLE_S


def assembly_task(warehouse: Warehouse, commits: CommitSignal, spared_key: str) -> LeaderTask[None]:
    """Return the task that keeps the derived tables up to date.

    It holds the assembler's lock for as long as it can, so that other processes only read.
    `spared_key` names tables that are still read, however long they have lain unchanged.
    """
    # After an edit, readers that assemble for themselves would keep taking the lock first.
    is_contested = spared_key != warehouse.key and not warehouse.store.backend.is_shared
    return LeaderTask(
        warehouse.store,
        "assembly",
        lambda: Assembler(warehouse, wait_s=_TAKE_OVER_S if is_contested else 0),
        lambda assembler: _run_assembly(warehouse, assembler, commits, spared_key),
    )


@contextmanager
def _run_assembly(
    warehouse: Warehouse, assembler: Assembler, commits: CommitSignal, spared_key: str
) -> Iterator[None]:
    reader = FactReader(warehouse.store)
    last_goal: Watermarks | None = None
    changed_s, quiet_until_s = time.monotonic(), 0.0

    def assemble_once() -> float:
        nonlocal last_goal, changed_s, quiet_until_s
        if last_goal is None:
            with log_errors("deleting unused tables"):
                assembler.drop_unused_tables(spared_key)
        else:
            commits.event.wait(max(_POLL_S, warehouse.store.poll_s))
        commits.event.clear()
        if (goal := reader.watermarks()) != last_goal:
            last_goal, changed_s = goal, time.monotonic()
        elif time.monotonic() < quiet_until_s and not is_posted(warehouse.store.backend):
            return _ASSEMBLY_PAUSE_S
        quiet_until_s = 0.0  # If this pass fails, it is tried again at once.
        assembler.assemble(goal)
        assembler.tidy(idle=time.monotonic() - changed_s > _IDLE_S, grace_s=_GRACE_S)
        quiet_until_s = _quiet_until_s(warehouse)
        return _ASSEMBLY_PAUSE_S

    with PeriodicTask("assembly", assemble_once) as tasks:
        try:
            with retention_task(warehouse):
                yield
        finally:
            tasks.stopping.set()
            commits.event.set()
    if is_held(assembler):
        with log_errors("assembly"):
            assembler.assemble(reader.watermarks())
            assembler.tidy(idle=True, grace_s=0)


@contextmanager
def run_compaction(
    newest: Callable[[], Warehouse], writer: FactWriter, commits: CommitSignal
) -> Iterator[None]:
    """Merge this writer's fact files in the background.

    Facts that await assembly are quicker to read unmerged, so they are left alone unless assembly
    has stalled.
    """
    assembled, moved_s, quiet_until_s = 0, time.monotonic(), 0.0
    pause_s = 2 * max(_POLL_S, newest().store.poll_s)

    def merge_once() -> float:
        nonlocal assembled, moved_s, quiet_until_s
        if commits.is_idle and time.monotonic() < quiet_until_s:
            return pause_s
        warehouse = newest()
        reached = warehouse.watermarks().get(writer.name, 0)
        if reached != assembled or commits.is_idle:
            assembled, moved_s = reached, time.monotonic()
        is_stalled = time.monotonic() - moved_s > _ASSEMBLY_STALL_S
        is_idle = commits.is_idle
        has_merged = writer.compact(up_to=None if is_stalled else assembled, idle=is_idle)
        quiet_until_s = _quiet_until_s(warehouse) if is_idle and not has_merged else 0.0
        return pause_s

    with PeriodicTask("compaction", merge_once):
        yield
    with log_errors("compaction"):
        writer.tidy()


def _quiet_until_s(warehouse: Warehouse) -> float:
    return time.monotonic() + _QUIET_S if warehouse.store.backend.is_shared else 0.0


def listen(port: int, address: str = LOOPBACK) -> socket.socket:
    """Return a listening socket. Port 0 picks a free one."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    is_dual_stack = address == "::" and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            (address, port), family=family, backlog=1024, dualstack_ipv6=is_dual_stack
        )
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port} of {address}: {os.strerror(error.errno or 0)}; "
            "--port and --host name others"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serve_http(
    app: ASGIApp, listener: socket.socket, access: AccessPolicy = LOCAL
) -> Iterator[str]:
    """Serve `app` on a thread, and yield its address.

    On exit, requests under way get time to finish.
    """
    settings = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=10,
        timeout_keep_alive=_KEEP_ALIVE_S,
        ws="none",
        ssl_certfile=access.tls.certificate if access.tls else None,
        ssl_keyfile=access.tls.key if access.tls else None,
    )
    server = uvicorn.Server(settings)
    url = access.url(listener.getsockname()[1])
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    while thread.is_alive() and not server.started:
        time.sleep(0.01)
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
