"""The routes for OTLP, decisions and feedback. They answer 200 only once the facts are on disk."""

import asyncio
import gzip
import io
import logging
import zlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import orjson
from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc import code_pb2, status_pb2
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from shadowloop.records.errors import InputError, TooLarge
from shadowloop.rules.masking.masker import Masker
from shadowloop.server.config.store import MAX_REQUEST_BYTES
from shadowloop.server.facts.decisions import OperatorDecision
from shadowloop.server.facts.fact import Fact, Kind
from shadowloop.server.facts.feedback import Feedback
from shadowloop.server.ingest import decisions, feedback
from shadowloop.server.ingest.limits import load_json
from shadowloop.server.ingest.masking import mask_facts
from shadowloop.server.ingest.otlp import LogBatch, SpanBatch, read_protobuf
from shadowloop.server.ingest.otlp_json import read_json_request
from shadowloop.server.metrics.meters import Meters
from shadowloop.server.receivers.intake import (
    Admission,
    AdmittedRequest,
    RetryLater,
    export_response,
    facts_of,
)
from shadowloop.server.receivers.request_body import media_type, read_body
from shadowloop.server.storage.fact_writer import Committer

log = logging.getLogger(__name__)

PROTOBUF, JSON = "application/x-protobuf", "application/json"

_RPC_CODES = {
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    404: code_pb2.UNIMPLEMENTED,
    405: code_pb2.UNIMPLEMENTED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    429: code_pb2.UNAVAILABLE,
    503: code_pb2.UNAVAILABLE,
}

FEEDBACK_PATH = "/api/v1/feedback"

MAX_BODY_BYTES = 2**20
"""The size limit of a request that sends decisions or feedback."""


class Receiver:
    """The OTLP/HTTP endpoints for traces and logs."""

    def __init__(
        self, committer: Committer, masker: Masker, meters: Meters, admission: Admission
    ) -> None:
        self._meters = meters
        self._masker = masker
        self._committer = committer
        self._admission = admission

    async def traces(self, request: Request) -> Response:
        return await self._receive(request, SpanBatch)

    async def logs(self, request: Request) -> Response:
        return await self._receive(request, LogBatch)

    async def _receive(self, request: Request, kind: type[SpanBatch]) -> Response:
        response = await self._handle(request, kind)
        self._meters.count_request("http", kind.kind, response.status_code)
        return response

    async def _handle(self, request: Request, kind: type[SpanBatch]) -> Response:
        try:
            content_type = media_type(request)
            if content_type not in (PROTOBUF, JSON):
                raise HTTPException(415, f"Content-Type must be {PROTOBUF} or {JSON}")
            encoding = request.headers.get("content-encoding", "").strip().lower()
            self._admission.check_rate()
            with self._admission.share() as share:
                body = await read_body(request, share.grow_to)
                parsing = self._admission.parser.submit(
                    self._parse, body, encoding, content_type, kind, share
                )
                del body
                facts, batch = await asyncio.wrap_future(parsing)
                await self._store(facts)
        except InputError as error:
            return refuse(request, 413 if isinstance(error, TooLarge) else 400, str(error))
        except RetryLater as retry:
            return refuse(request, retry.status, str(retry), retry.wait_s)
        except HTTPException as refusal:
            return refuse(request, refusal.status_code, refusal.detail)
        self._admission.count_stored(batch)
        self._meters.count_spans(batch)
        return _respond(request, 200, export_response(batch))

    def _parse(
        self,
        body: bytes,
        encoding: str,
        content_type: str,
        kind: type[SpanBatch],
        share: AdmittedRequest,
    ) -> tuple[list[Fact], SpanBatch]:
        body = _decompress(body, encoding)
        share.grow_to(len(body))
        try:
            if content_type == PROTOBUF:
                batch = read_protobuf(body, kind)
            else:
                batch = read_json_request(load_json(body or b"{}"), kind)
        except orjson.JSONDecodeError as error:
            raise InputError(f"the body is not valid JSON: {error}") from None
        self._admission.trim(batch)
        share.add_parsed(batch)
        return facts_of(batch, body, self._masker), batch

    async def _store(self, facts: list[Fact]) -> None:
        try:
            await asyncio.wrap_future(self._meters.timed(self._committer.submit(facts)))
        except OSError as error:
            log.error("cannot write to the store: %s", error)
            raise HTTPException(
                503, f"the store cannot be written: {error.strerror or error}"
            ) from None


def refuse(request: Request, status: int, message: str, wait_s: int = 1) -> Response:
    """Return an OTLP error response, in the encoding of the request."""
    code = _RPC_CODES.get(status, code_pb2.INVALID_ARGUMENT)
    response = _respond(request, status, status_pb2.Status(code=code, message=message))
    if status in (429, 503):
        response.headers["Retry-After"] = str(wait_s)
    return response


def entry_routes(committer: Committer, masker: Masker, meters: Meters) -> list[Route]:
    """Return the routes that store the decisions of human operators, and feedback."""
    store = partial(_entry_endpoint, committer, masker, meters)
    decide = store(
        "decision",
        decisions.read_request,
        lambda facts: {"cases": len({fact.trace_id for fact in facts})},
    )
    give_feedback = store("feedback", feedback.read_request, lambda facts: {"accepted": len(facts)})
    return [
        Route("/v1/decisions", decide, methods=["POST"]),
        Route(FEEDBACK_PATH, give_feedback, methods=["POST"]),
    ]


def _entry_endpoint(
    committer: Committer,
    masker: Masker,
    meters: Meters,
    kind: Kind,
    read: Callable[[bytes], Sequence[OperatorDecision | Feedback]],
    receipt: Callable[[list[Fact]], dict[str, int]],
) -> Callable[[Request], Awaitable[Response]]:
    def parse(body: bytes) -> list[Fact]:
        return mask_facts([entry.as_fact() for entry in read(body)], masker)

    async def receive(request: Request) -> Response:
        response = await handle(request)
        meters.count_request("http", kind, response.status_code)
        return response

    async def handle(request: Request) -> Response:
        try:
            facts = await asyncio.to_thread(parse, await _json_body(request))
            await asyncio.wrap_future(meters.timed(committer.submit(facts)))
        except HTTPException as refusal:
            return _refuse_entries(refusal.status_code, refusal.detail)
        except InputError as error:
            return _refuse_entries(413 if isinstance(error, TooLarge) else 400, str(error))
        except OSError as error:
            log.error("cannot write to the store: %s", error)
            return _refuse_entries(503, f"the store cannot be written: {error.strerror or error}")
        return JSONResponse(receipt(facts))

    return receive


async def _json_body(request: Request) -> bytes:
    # A page on another site can make a browser post a form or plain text here, but not JSON.
    if media_type(request) != "application/json":
        raise HTTPException(415, "Content-Type must be application/json")
    return await read_body(request, _check_entries_size)


def _check_entries_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        limit = MAX_BODY_BYTES // 2**20
        raise HTTPException(413, f"the request is over {limit} MiB; send fewer at a time")


def _refuse_entries(status: int, message: str) -> Response:
    headers = {"Retry-After": "1"} if status == 503 else None
    # Clients of /v1 read "message", and those of /api read "error".
    return JSONResponse({"message": message, "error": message}, status, headers)


def _respond(request: Request, status: int, message: Message) -> Response:
    if media_type(request) == PROTOBUF:
        return Response(message.SerializeToString(), status, media_type=PROTOBUF)
    return Response(json_format.MessageToJson(message, indent=None), status, media_type=JSON)


def _decompress(body: bytes, encoding: str) -> bytes:
    """Return the decompressed body.

    It stops one byte past the limit, however much more there is.
    """
    try:
        if encoding == "gzip":
            return gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_REQUEST_BYTES + 1)
        if encoding == "deflate":
            inflater = zlib.decompressobj()
            plain = inflater.decompress(body, MAX_REQUEST_BYTES + 1)
            if not inflater.eof and len(plain) <= MAX_REQUEST_BYTES:
                raise EOFError("it ends early")
            return plain
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"the body is not valid {encoding}: {error}") from None
    if encoding not in ("", "identity"):
        raise HTTPException(415, "Content-Encoding must be gzip or deflate, or absent")
    return body
