"""The OTLP/gRPC receiver. As over HTTP, a request succeeds only once its facts are on disk."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import code_pb2, error_details_pb2, status_pb2

from shadowloop.records.errors import InputError, TooLarge
from shadowloop.rules.masking.masker import Masker
from shadowloop.server.access.policy import AccessPolicy, with_port
from shadowloop.server.access.tokens import RefusalLog, Tokens, offered_token, token_refusal
from shadowloop.server.config.store import MAX_REQUEST_BYTES
from shadowloop.server.facts.fact import Fact
from shadowloop.server.ingest.otlp import LogBatch, SpanBatch, read_protobuf
from shadowloop.server.metrics.meters import Meters
from shadowloop.server.receivers.intake import (
    Admission,
    AdmittedRequest,
    RetryLater,
    export_response,
    facts_of,
)
from shadowloop.server.storage.fact_writer import Committer

_SERVICES = {
    "opentelemetry.proto.collector.trace.v1.TraceService": SpanBatch,
    "opentelemetry.proto.collector.logs.v1.LogsService": LogBatch,
}
_MAX_CONCURRENT_CALLS = 4
"""Further calls wait, and flow control holds their bodies back."""

_FINISH_S = 10


@contextmanager
def serve_grpc(
    committer: Committer,
    masker: Callable[[], Masker],
    meters: Meters,
    admission: Admission,
    access: AccessPolicy,
    port: int,
) -> Iterator[int]:
    """Serve OTLP over gRPC, and yield the port. Port 0 picks a free one."""
    options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES), ("grpc.so_reuseport", 0)]
    handlers = [
        grpc.method_handlers_generic_handler(
            service, {"Export": _export_handler(committer, masker, meters, admission, kind)}
        )
        for service, kind in _SERVICES.items()
    ]
    interceptor = _TokenInterceptor(access.tokens, RefusalLog(meters.count_refusal))
    server = grpc.server(
        ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "grpc"), handlers, [interceptor], options
    )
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


def _add_port(server: grpc.Server, access: AccessPolicy, port: int) -> int:
    address = with_port(access.address, port)
    if access.tls is None:
        return server.add_insecure_port(address)
    pair = access.tls.key.read_bytes(), access.tls.certificate.read_bytes()
    return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))


class _TokenInterceptor(grpc.ServerInterceptor):
    """Checks the token of each call.

    No browser can make a gRPC call, so the site is not checked.
    """

    def __init__(self, tokens: Tokens, refusals: RefusalLog) -> None:
        self._tokens = tokens
        self._refusals = refusals

    def intercept_service(self, continuation: Any, call: grpc.HandlerCallDetails) -> Any:
        authorization = str(dict(call.invocation_metadata).get("authorization", ""))
        refusal = token_refusal(self._tokens, "send", offered_token(authorization))
        if refusal is None:
            return continuation(call)
        self._refusals.record("send", refusal)
        codes = {401: grpc.StatusCode.UNAUTHENTICATED, 403: grpc.StatusCode.PERMISSION_DENIED}
        # As a stream's handler, it is called without waiting for the body.
        return grpc.stream_unary_rpc_method_handler(
            lambda _, context: context.abort(codes[refusal.status], refusal.message)
        )


def _export_handler(
    committer: Committer,
    masker: Callable[[], Masker],
    meters: Meters,
    admission: Admission,
    kind: type[SpanBatch],
) -> Any:
    def parse(body: bytes, share: AdmittedRequest) -> tuple[list[Fact], SpanBatch]:
        batch = read_protobuf(body, kind)
        admission.trim(batch)
        share.add_parsed(batch)
        return facts_of(batch, body, masker()), batch

    def export(body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            admission.check_rate()
            with admission.share() as share:
                share.grow_to(len(body))
                facts, batch = admission.parser.submit(parse, body, share).result()
                meters.timed(committer.submit(facts)).result()
        except TooLarge as error:
            meters.count_request("grpc", kind.kind, 413)
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except InputError as error:
            meters.count_request("grpc", kind.kind, 400)
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except RetryLater as refusal:
            meters.count_request("grpc", kind.kind, refusal.status)
            context.set_trailing_metadata(_retry_info(refusal))
            context.abort(grpc.StatusCode.UNAVAILABLE, str(refusal))
        except OSError as error:
            meters.count_request("grpc", kind.kind, 503)
            context.abort(grpc.StatusCode.UNAVAILABLE, f"the store cannot be written: {error}")
        admission.count_stored(batch)
        meters.count_request("grpc", kind.kind, 200)
        meters.count_spans(batch)
        return export_response(batch).SerializeToString()

    return grpc.unary_unary_rpc_method_handler(export)


def _retry_info(refusal: RetryLater) -> tuple[tuple[str, bytes], ...]:
    """Return the metadata that tells a client when to retry.

    OTLP puts it in the status's details, while Python's exporter looks under a key of its own.
    """
    retry = error_details_pb2.RetryInfo(retry_delay={"seconds": refusal.wait_s})
    status = status_pb2.Status(code=code_pb2.UNAVAILABLE, message=str(refusal))
    status.details.add().Pack(retry)
    return (
        ("grpc-status-details-bin", status.SerializeToString()),
        ("google.rpc.retryinfo-bin", retry.SerializeToString()),
    )
