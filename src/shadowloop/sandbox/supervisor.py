"""The process that runs the workers of one `shadow_app`, apart from the service's own process.

`sdk/candidate/service.py` starts it, with the control socket as its standard input.
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from shadowloop.records.errors import InputError, ShadowloopError
from shadowloop.records.tables import explain
from shadowloop.sandbox.entry import EntrySettings
from shadowloop.sandbox.process import why_unavailable
from shadowloop.sandbox.workers import SharedSubprocessRunner, SubprocessRunner, WorkerOptions
from shadowloop.sdk.candidate.outbound import NEW_MODEL_ENDPOINT, endpoint_of
from shadowloop.sdk.candidate.protocol import (
    PROTOCOL,
    SETUP_VARIABLE,
    Handshake,
    ServiceSetup,
    TurnRequest,
    TurnResult,
)
from shadowloop.sdk.candidate.service import SETTINGS_VARIABLE

log = logging.getLogger("shadowloop")

# This is a candidate's default concurrency. Further turns share one more process.
_MAX_DEDICATED_WORKERS = 4
_MAX_MODEL_ENDPOINTS = 16
_RETRY_START_S = 60.0
_BASE_URLS = {
    "OPENAI_BASE_URL": "https://api.openai.com",
    "ANTHROPIC_BASE_URL": "https://api.anthropic.com",
}
_MODEL_VARIABLES = (
    "OPENAI_",
    "ANTHROPIC_",
    "AZURE_OPENAI_",
    "GEMINI_",
    "GOOGLE_GEMINI_",
    "GOOGLE_API_KEY",
    "AWS_BEARER_TOKEN_BEDROCK",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)
# The supervisor uses the proxy on a worker's behalf.
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


class ServiceSettings(ServiceSetup):
    """The arguments of `shadow_app`."""

    allow: tuple[str, ...] | None
    env: tuple[str, ...] | None
    unconfined: bool
    token_variables: tuple[str, ...]
    """The environment variables that hold the service's token."""

    port: int | None = None
    """The port on which the service listens."""


class WorkerPool:
    """The workers that have one allow list."""

    def __init__(self, settings: ServiceSettings, model_endpoints: tuple[str, ...] | None) -> None:
        candidate = EntrySettings(
            entry="service:entry",
            allow=model_endpoints or settings.allow or (),
            env=settings.env or (),
            unconfined=settings.unconfined,
        ).model_copy(update={"entry": settings.source.title})
        setup = settings.model_copy(update={"model_endpoints": model_endpoints})
        variables = {
            **worker_variables(settings, os.environ),
            SETUP_VARIABLE: setup.model_dump_json(),
        }
        self.model_endpoints = model_endpoints
        # Only the worker's own requests can be checked for whether they ask a model.
        options = WorkerOptions(variables, subprocesses_connect=model_endpoints is None)
        self._dedicated, self._shared = (
            SubprocessRunner(candidate, options),
            SharedSubprocessRunner(candidate, options),
        )
        self._turns: Counter[SubprocessRunner | SharedSubprocessRunner] = Counter()

    @property
    def is_idle(self) -> bool:
        return not self._turns.total()

    async def prepare(self) -> None:
        await self._dedicated.prepare()

    async def play(self, request: TurnRequest) -> TurnResult:
        """Run one turn. Turns of a load test have canaries, and share a process as in a server."""
        is_dedicated = (
            not request.canaries and self._turns[self._dedicated] < _MAX_DEDICATED_WORKERS
        )
        workers = self._dedicated if is_dedicated else self._shared
        self._turns[workers] += 1
        try:
            return await workers.play(request)
        finally:
            self._turns[workers] -= 1

    async def close(self) -> None:
        await self._dedicated.close()
        await self._shared.close()


class Supervisor:
    """Answers the service's requests, and starts the workers at the first one."""

    def __init__(self, settings_json: str) -> None:
        self._settings_json = settings_json
        self._pool: WorkerPool | None = None
        self._starting = asyncio.Lock()
        self._refusal, self._retry_at_s = "", float("-inf")

    async def answer(self, method: bytes, body: bytes) -> tuple[int, str]:
        """Return the status and the body of the service's response."""
        try:
            request = TurnRequest.model_validate_json(body) if method == b"POST" else None
        except ValidationError as error:
            return 400, f"this is not a turn: {explain(error)}"
        try:
            await self._start()
            answer = await self._play(request) if request else Handshake(shadowloop=PROTOCOL)
        except ShadowloopError as error:
            refused = TurnResult(result="skipped", reason=str(error))
            answer = refused if request else Handshake(shadowloop=PROTOCOL, error=str(error))
        return 200, answer.model_dump_json()

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()

    async def _start(self) -> None:
        """Start the pool. A failure is cached for a while, since each try imports the service."""
        async with self._starting:
            if self._pool:
                return
            if time.monotonic() < self._retry_at_s:
                raise InputError(self._refusal)
            try:
                self._pool = await self._start_pool()
            except (ShadowloopError, ValidationError) as error:
                cause = explain(error) if isinstance(error, ValidationError) else error
                refusal = f"sl.shadow_app plays no turns: {cause}"
                if refusal != self._refusal:
                    log.error("%s", refusal)
                self._refusal, self._retry_at_s = refusal, time.monotonic() + _RETRY_START_S
                raise InputError(refusal) from None

    async def _start_pool(self) -> WorkerPool:
        settings = self._settings = ServiceSettings.model_validate_json(self._settings_json)
        if not settings.unconfined and (reason := why_unavailable()):
            raise InputError(
                f"the kernel cannot confine its workers: {reason} "
                "To run them with only decorated tools intercepted, pass unconfined=True."
            )
        finds_models = settings.allow is None and not settings.unconfined
        pool = WorkerPool(settings, known_model_endpoints(os.environ) if finds_models else None)
        await pool.prepare()
        return pool

    async def _play(self, request: TurnRequest) -> TurnResult:
        """Run a turn, and run it again if it was kept from a model that may now be allowed."""
        charged_usd = 0.0
        while pool := self._pool:
            result = await pool.play(request)
            charged_usd += result.charged_usd
            reason = result.reason or ""
            should_retry = reason.startswith(NEW_MODEL_ENDPOINT) and self._allow_endpoint(
                reason.removeprefix(NEW_MODEL_ENDPOINT), pool
            )
            if pool is not self._pool and pool.is_idle:
                await pool.close()
            if not should_retry:
                break
        return result.model_copy(update={"charged_usd": charged_usd})

    def _allow_endpoint(self, endpoint: str, refused_by: WorkerPool) -> bool:
        """Add a model's endpoint to the allow list. Return whether a new attempt may reach it."""
        if self._pool is not refused_by:
            return True
        known = refused_by.model_endpoints
        if known is None or endpoint in known or len(known) >= _MAX_MODEL_ENDPOINTS:
            return False
        if _is_served_here(endpoint, self._settings.port):
            return False  # That is the live agent, behind a route like a model's.
        with contextlib.suppress(ValidationError):
            self._pool = WorkerPool(self._settings, (*known, endpoint))
        return self._pool is not refused_by


def _is_served_here(endpoint: str, own_port: int | None) -> bool:
    """Return whether an endpoint is the given port at an address of this machine."""
    host, _, port = endpoint.rpartition(":")
    if port != str(own_port):
        return False
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host.strip("[]"), 0):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    return False


def known_model_endpoints(environment: Mapping[str, str]) -> tuple[str, ...]:
    """Return the addresses that the OpenAI and Anthropic clients use unless they are given one."""
    endpoints = []
    for name, default in _BASE_URLS.items():
        with contextlib.suppress(ValueError):
            if (url := environment.get(name) or default).startswith(("http://", "https://")):
                endpoints.append(endpoint_of(url))
    return tuple(dict.fromkeys(endpoints))


def worker_variables(settings: ServiceSettings, environment: Mapping[str, str]) -> dict[str, str]:
    """Return what a worker gets besides `env`. The entry's module may read the token on import."""

    def is_passed(name: str) -> bool:
        if name in settings.token_variables:
            return True
        if settings.env is not None:
            return False
        if settings.unconfined:
            return name.startswith(_MODEL_VARIABLES) or name.lower() in (
                *_PROXY_VARIABLES,
                "no_proxy",
            )
        return name.lower() not in _PROXY_VARIABLES

    return {name: value for name, value in environment.items() if is_passed(name)}


async def _serve(control: socket.socket, supervisor: Supervisor) -> None:
    """Answer each socket that the service passes over `control`, until that closes or SIGTERM."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    requests: set[asyncio.Task[None]] = set()

    def accept() -> None:
        data, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not data:
            ended.set()
        for descriptor in descriptors:
            requests.add(task := loop.create_task(_answer(descriptor, supervisor)))
            task.add_done_callback(requests.discard)

    loop.add_reader(control, accept)
    loop.add_signal_handler(signal.SIGTERM, ended.set)
    await ended.wait()
    loop.remove_reader(control)
    control.close()
    for request in requests:
        request.cancel()
    await asyncio.gather(*requests, return_exceptions=True)
    await supervisor.close()


async def _answer(descriptor: int, supervisor: Supervisor) -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        method, _, body = (await reader.read()).partition(b"\n")
        status, answer = await supervisor.answer(method, body)
        writer.write(f"{status}\n{answer}".encode())
        await writer.drain()


if __name__ == "__main__":
    # Short of memory, the kernel then ends the workers, which inherit this, before the service.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    asyncio.run(_serve(channel, Supervisor(os.environ.pop(SETTINGS_VARIABLE))))
