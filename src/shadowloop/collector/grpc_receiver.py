"""OTLP over gRPC. As over HTTP, a request succeeds only when its facts are on disk."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc

from shadowloop.collector.http_server import HOST
from shadowloop.collector.intake import MAX_REQUEST_BYTES, answer_to, facts_of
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
def serving_grpc(committer: Committer, masker: Masker, port: int) -> Iterator[int]:
    """Yields the port, which is a free one for 0."""
    options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES), ("grpc.so_reuseport", 0)]
    handlers = [
        grpc.method_handlers_generic_handler(service, {"Export": _export(committer, masker, kind)})
        for service, kind in _SERVICES.items()
    ]
    server = grpc.server(ThreadPoolExecutor(_AT_ONCE, "grpc"), handlers, options=options)
    try:
        bound = server.add_insecure_port(f"{HOST}:{port}")
    except RuntimeError:
        raise InputError(
            f"cannot listen for gRPC on port {port}; --grpc-port names another"
        ) from None
    server.start()
    try:
        yield bound
    finally:
        server.stop(_FINISH_S).wait()


def _export(committer: Committer, masker: Masker, kind: type[SpanBatch]) -> Any:
    def export(body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            batch = read_protobuf(body, kind)
            committer.submit(facts_of(batch, body, masker)).result()
        except InputError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except OSError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, f"the store cannot be written: {error}")
        return answer_to(batch).SerializeToString()

    return grpc.unary_unary_rpc_method_handler(export)
