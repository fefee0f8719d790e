"""OTLP over gRPC. As over HTTP, a request succeeds only when its facts are on disk."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc

from shadowloop.collector.access.credentials import offered_token
from shadowloop.collector.access.policy import Access, with_port
from shadowloop.collector.access.refusals import RefusalLog, token_refusal
from shadowloop.collector.access.tokens import Tokens
from shadowloop.collector.intake import MAX_REQUEST_BYTES, answer_to, facts_of
from shadowloop.collector.metrics.meters import Meters
from shadowloop.ingest.otlp import SpanBatch, read_protobuf
from shadowloop.ingest.otlp_logs import LogBatch
from shadowloop.records.errors import InputError
from shadowloop.rules.masking import Masker
from shadowloop.store.committer import Committer

_SERVICES = {
    "opentelemetry.proto.collector.trace.v1.TraceService": SpanBatch,
    "opentelemetry.proto.collector.logs.v1.LogsService": LogBatch,
}
_AT_ONCE = 4  # further calls wait, and flow control holds their bodies back
_FINISH_S = 10


@contextmanager
def serving_grpc(
    committer: Committer, masker: Masker, meters: Meters, access: Access, port: int
) -> Iterator[int]:
    """Yields the port, which is a free one for 0."""
    options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES), ("grpc.so_reuseport", 0)]
    handlers = [
        grpc.method_handlers_generic_handler(
            service, {"Export": _export(committer, masker, meters, kind)}
        )
        for service, kind in _SERVICES.items()
    ]
    guard = _Guard(access.tokens, RefusalLog(meters.count_refusal))
    server = grpc.server(ThreadPoolExecutor(_AT_ONCE, "grpc"), handlers, [guard], options)
    try:
        bound = _add_port(server, access, port)
    except RuntimeError:
        raise InputError(
            f"cannot listen for gRPC on port {port}; --grpc-port names another"
        ) from None
    server.start()
    try:
        yield bound
    finally:
        server.stop(_FINISH_S).wait()


def _add_port(server: grpc.Server, access: Access, port: int) -> int:
    address = with_port(access.address, port)
    if access.tls is None:
        return server.add_insecure_port(address)
    pair = access.tls.key.read_bytes(), access.tls.certificate.read_bytes()
    return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))


class _Guard(grpc.ServerInterceptor):
    """No browser can make a gRPC call, so only the token is checked."""

    def __init__(self, tokens: Tokens, refusals: RefusalLog) -> None:
        self._tokens = tokens
        self._refusals = refusals

    def intercept_service(self, continuation: Any, call: grpc.HandlerCallDetails) -> Any:
        authorization = str(dict(call.invocation_metadata).get("authorization", ""))
        refusal = token_refusal(self._tokens, "send", offered_token(authorization))
        if refusal is None:
            return continuation(call)
        self._refusals.note("send", refusal)
        codes = {401: grpc.StatusCode.UNAUTHENTICATED, 403: grpc.StatusCode.PERMISSION_DENIED}
        # As a stream's handler, it is called without waiting for the body.
        return grpc.stream_unary_rpc_method_handler(
            lambda _, context: context.abort(codes[refusal.status], refusal.message)
        )


def _export(committer: Committer, masker: Masker, meters: Meters, kind: type[SpanBatch]) -> Any:
    def export(body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            batch = read_protobuf(body, kind)
            meters.timed(committer.submit(facts_of(batch, body, masker))).result()
        except InputError as error:
            meters.count_request("grpc", kind.kind, 400)
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except OSError as error:
            meters.count_request("grpc", kind.kind, 503)
            context.abort(grpc.StatusCode.UNAVAILABLE, f"the store cannot be written: {error}")
        meters.count_request("grpc", kind.kind, 200)
        meters.count_spans(batch)
        return answer_to(batch).SerializeToString()

    return grpc.unary_unary_rpc_method_handler(export)
