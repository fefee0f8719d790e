"""OTLP over gRPC, through OpenTelemetry's exporter. `otlp.py` explains the arrangement."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from shadowloop.records.errors import InputError
from shadowloop.sdk.export.destination import Destination
from shadowloop.sdk.export.otlp import (
    ExportFailure,
    OtlpTransport,
    headers_unlogged,
    otlp_variable,
    timeout_s,
)

_RETRYABLE_CODES = frozenset(
    {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}
)
_UNAUTHORIZED_CODES = frozenset({"UNAUTHENTICATED", "PERMISSION_DENIED"})
_UNAVAILABLE_ADVICE = "check that it listens for gRPC there, as `shadowloop serve --grpc-port` does"
# By default, gRPC waits up to two minutes before it connects again after an outage.
_MAX_RECONNECT_PAUSE_MS = 2_000


def grpc_transport(destination: Destination, tls: grpc.ChannelCredentials | None) -> OtlpTransport:
    """Return a transport for OTLP over gRPC. `tls` comes from `tls_credentials`."""
    options: Any = (("grpc.max_reconnect_backoff_ms", _MAX_RECONNECT_PAUSE_MS),)
    if destination.is_loopback:
        # Spans and tokens for this machine must not leave it.
        options += (("grpc.enable_http_proxy", 0),)
    is_gzip = otlp_variable("COMPRESSION").lower() == "gzip"
    with headers_unlogged():
        exporter: Any = OTLPSpanExporter(
            # gRPC has no paths, and the exporter warns of one.
            urlsplit(destination.url)._replace(path="").geturl(),
            insecure=tls is None,
            credentials=tls,
            timeout=timeout_s(),
            # The exporter raises on any other value, even on the standard "none".
            compression=grpc.Compression.Gzip if is_gzip else grpc.Compression.NoCompression,
            channel_options=options,
        )
    # The exporter has no public way to see a response.
    stub = exporter._client = _Stub(exporter._client, destination)
    return OtlpTransport(exporter, stub)


def tls_credentials(destination: Destination) -> grpc.ChannelCredentials | None:
    """Return the channel's certificates, or None without TLS. Raises `InputError`."""
    if not destination.url.startswith("https:"):
        return None
    files = otlp_variable("CERTIFICATE"), destination.client_key, destination.client_certificate
    try:
        authority, key, certificate = (Path(file).read_bytes() if file else None for file in files)
    except OSError as error:
        raise InputError(
            f"a file for TLS cannot be read: {error}; check OTEL_EXPORTER_OTLP_*"
        ) from None
    # One file may hold both the certificate and its key.
    return grpc.ssl_channel_credentials(authority, key or certificate, certificate)


class _Stub:
    """The `OtlpConnection` for gRPC."""

    def __init__(self, stub: Any, destination: Destination) -> None:
        self.response: ExportTraceServiceResponse | ExportFailure | None = None
        self._stub = stub
        self._destination = destination

    def Export(self, request: object, metadata: object, timeout: float) -> None:
        """Make the call with the destination's headers. `metadata` may be another vendor's."""
        headers = tuple(self._destination.headers.items())
        try:
            self.response = self._stub.Export(request, metadata=headers, timeout=timeout)
        except grpc.RpcError as error:
            self.response = self._failure(error)

    def _failure(self, error: grpc.RpcError) -> ExportFailure:
        code, pause_s = error.code().name, _retry_after_s(error)
        cause, message = f"the gRPC call ended with {code}", (error.details() or "")[:500]
        # In OTLP, this code is temporary only if the server says when to come back.
        if code == "RESOURCE_EXHAUSTED" and pause_s is None:
            return ExportFailure("too_large", cause, (message,))
        if code in _RETRYABLE_CODES or code == "RESOURCE_EXHAUSTED":
            advice = _UNAVAILABLE_ADVICE if code == "UNAVAILABLE" and pause_s is None else ""
            return ExportFailure("temporary", cause, (message, advice), pause_s or 0.0)
        lacks_token = (
            code in _UNAUTHORIZED_CODES and "authorization" not in self._destination.headers
        )
        advice = self._destination.withheld_advice if lacks_token else ""
        return ExportFailure("final", cause, (message, advice))


def _retry_after_s(error: grpc.RpcError) -> float | None:
    """Return the pause that the server asked for in the details of its status, if it did."""
    trailers: Any = error.trailing_metadata() or ()
    retry = RetryInfo()
    for detail in Status.FromString(dict(trailers).get("grpc-status-details-bin", b"")).details:
        if detail.Unpack(retry):
            return float(retry.retry_delay.seconds + retry.retry_delay.nanos / 1e9)
    return None
