"""OTLP over HTTP. A request is answered with 200 only when its spans are on disk."""

import asyncio
import gzip
import io
import logging
import zlib
from concurrent.futures import ThreadPoolExecutor

import orjson
from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc import code_pb2, status_pb2
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from shadowloop.collector.intake import MAX_REQUEST_BYTES, answer_to, facts_of
from shadowloop.ingest.json_bytes import load_json
from shadowloop.ingest.otlp import SpanBatch, read_protobuf
from shadowloop.ingest.otlp_json import read_json
from shadowloop.ingest.otlp_logs import LogBatch
from shadowloop.records.errors import InputError
from shadowloop.records.facts import Fact
from shadowloop.rules.masking import Masker
from shadowloop.store.committer import Committer

log = logging.getLogger(__name__)

PROTOBUF, JSON = "application/x-protobuf", "application/json"
MAX_BYTES_IN_FLIGHT = 128 * 2**20
_BODY_TIMEOUT_S = 60.0

_RPC_CODES = {
    404: code_pb2.UNIMPLEMENTED,
    405: code_pb2.UNIMPLEMENTED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    503: code_pb2.UNAVAILABLE,
}


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Share:
    """One request's part of the bytes that the receiver holds."""

    def __init__(self, held: dict["_Share", int]) -> None:
        self._held = held

    def grow_to(self, size: int) -> None:
        if size > MAX_REQUEST_BYTES:
            limit = MAX_REQUEST_BYTES // 2**20
            raise _Refusal(
                413, f"the request is over {limit} MiB, decompressed; send smaller batches"
            )
        self._held[self] = size
        if sum(self._held.copy().values()) > MAX_BYTES_IN_FLIGHT:
            self.release()
            raise _Refusal(503, "the collector is busy")

    def release(self) -> None:
        self._held.pop(self, None)


class Receiver:
    def __init__(self, committer: Committer, masker: Masker) -> None:
        self._masker = masker
        self._committer = committer
        self._held: dict[_Share, int] = {}
        # Parsing holds the interpreter, so more threads would only use more memory.
        self._parser = ThreadPoolExecutor(1, thread_name_prefix="parser")

    async def traces(self, request: Request) -> Response:
        return await self._receive(request, SpanBatch)

    async def logs(self, request: Request) -> Response:
        return await self._receive(request, LogBatch)

    async def _receive(self, request: Request, kind: type[SpanBatch]) -> Response:
        share = _Share(self._held)
        try:
            content_type = _content_type(request)
            if content_type not in (PROTOBUF, JSON):
                raise _Refusal(415, f"Content-Type must be {PROTOBUF} or {JSON}")
            body = await _read_body(request, share)
            encoding = request.headers.get("content-encoding", "").strip().lower()
            parsing = self._parser.submit(
                _parse, body, encoding, content_type, kind, share, self._masker
            )
            facts, answer = await asyncio.wrap_future(parsing)
            await self._store(facts)
        except InputError as error:
            return refuse(request, 400, str(error))
        except _Refusal as refusal:
            return refuse(request, refusal.status, str(refusal))
        finally:
            share.release()
        return _respond(request, 200, answer)

    async def _store(self, facts: list[Fact]) -> None:
        try:
            await asyncio.wrap_future(self._committer.submit(facts))
        except OSError as error:
            log.error("cannot write to the store: %s", error)
            raise _Refusal(503, f"the store cannot be written: {error.strerror or error}") from None


def refuse(request: Request, status: int, message: str) -> Response:
    code = _RPC_CODES.get(status, code_pb2.INVALID_ARGUMENT)
    response = _respond(request, status, status_pb2.Status(code=code, message=message))
    if status == 503:
        response.headers["Retry-After"] = "1"
    return response


def _respond(request: Request, status: int, message: Message) -> Response:
    if _content_type(request) == PROTOBUF:
        return Response(message.SerializeToString(), status, media_type=PROTOBUF)
    return Response(json_format.MessageToJson(message, indent=None), status, media_type=JSON)


def _content_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def _read_body(request: Request, share: _Share) -> bytes:
    chunks, size = [], 0
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for chunk in request.stream():
                size += len(chunk)
                share.grow_to(size)
                chunks.append(chunk)
    except (ClientDisconnect, TimeoutError):
        raise _Refusal(503, "the body did not arrive whole") from None
    return b"".join(chunks)


def _parse(
    body: bytes,
    encoding: str,
    content_type: str,
    kind: type[SpanBatch],
    share: _Share,
    masker: Masker,
) -> tuple[list[Fact], Message]:
    body = _decompress(body, encoding)
    share.grow_to(len(body))
    try:
        if content_type == PROTOBUF:
            batch = read_protobuf(body, kind)
        else:
            batch = read_json(load_json(body or b"{}"), kind=kind)
    except orjson.JSONDecodeError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    return facts_of(batch, body, masker), answer_to(batch)


def _decompress(body: bytes, encoding: str) -> bytes:
    """Stops one byte past the limit, however much more the body would unpack to."""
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
        raise _Refusal(415, "Content-Encoding must be gzip or deflate, or absent")
    return body
