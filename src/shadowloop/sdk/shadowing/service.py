"""Play turns inside a web service, beside its live requests."""

import asyncio
import hmac
from concurrent.futures import ThreadPoolExecutor

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from shadowloop.records.validation import explain
from shadowloop.sdk.shadowing.jobs import PROTOCOL, Hello, Job, Played
from shadowloop.sdk.shadowing.libraries import prepare_libraries
from shadowloop.sdk.shadowing.playing import Entry, Playing

MAX_JOB_BYTES = 64 * 2**20
_THREADS = 256  # more than a replay under load sends at once; each starts when it is needed


class ShadowService:
    def __init__(self, entry: Entry, token: str | None) -> None:
        prepare_libraries()
        self._entry = entry
        self._authorization = None if token is None else f"Bearer {token}".encode()
        # Its own threads, so that turns which hang take none from the live requests.
        self._threads = ThreadPoolExecutor(_THREADS, "shadow")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            response = await self._respond(Request(scope, receive))
            await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        given = request.headers.get("authorization", "").encode()
        if self._authorization and not hmac.compare_digest(given, self._authorization):
            return PlainTextResponse("the token is missing or wrong", 401)
        if request.method != "POST":
            return _json(Hello(shadowloop=PROTOCOL))
        if not request.headers.get("content-type", "").startswith("application/json"):
            return PlainTextResponse("Content-Type must be application/json", 415)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_JOB_BYTES:
                return PlainTextResponse(f"the turn is over {MAX_JOB_BYTES // 2**20} MiB", 413)
        try:
            job = Job.model_validate_json(body)
        except ValidationError as error:
            return PlainTextResponse(f"this is not a turn: {explain(error)}", 400)
        return _json(await self._play(job))

    async def _play(self, job: Job) -> Played:
        playing = Playing(job)
        try:
            async with asyncio.timeout(job.timeout_s):
                started = self._threads.submit(playing.start, self._entry)
                if (pending := await asyncio.wrap_future(started)) is not None:
                    await playing.finish(pending)
        except TimeoutError:
            playing.time_out()
        finally:
            playing.stage.end("failed", "the service stopped the turn")
        return playing.played()


def _json(message: Hello | Played) -> Response:
    return Response(message.model_dump_json(), media_type="application/json")
