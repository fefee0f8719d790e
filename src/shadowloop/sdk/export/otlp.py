"""Sending spans through OpenTelemetry's OTLP exporter, and counting those that were accepted.

The exporter encodes, compresses and reads the standard variables. But it reports success for a
request that was redirected or partly rejected, drops the whole of one that is too large, and sends
the environment's credentials to any endpoint. So it is given a connection of ours, which sets the
credentials and keeps the collector's response. That connection always tells the exporter that all
went well, since retrying is the queue's job.
"""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import requests
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter
from requests.exceptions import SSLError
from requests.structures import CaseInsensitiveDict

from shadowloop.formats.values import retry_after_s
from shadowloop.sdk.errors import warn_once
from shadowloop.sdk.export.backlog import IS_SERVE_UP, Delivery
from shadowloop.sdk.export.destination import Destination

_DEFAULT_TIMEOUT_S = 10.0
_TLS_ADVICE = (
    "check that it serves https, and OTEL_EXPORTER_OTLP_CERTIFICATE if its authority is private, "
    "and OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE if it asks for one"
)
_PROTOBUF = "application/x-protobuf"
_RETRYABLE_STATUSES = frozenset({408, 429, 502, 503, 504})
_UNAUTHORIZED_STATUSES = frozenset({401, 403})
_TOO_LARGE_STATUS = 413
_SERVE_CHALLENGE = 'Bearer realm="shadowloop"'
# The exporter's other headers come from the environment or ~/.netrc, and may be another vendor's.
_EXPORTER_HEADERS = ("content-encoding", "content-length", "user-agent")


@dataclass(frozen=True)
class ExportFailure:
    """A request that the collector did not accept."""

    kind: Literal["temporary", "too_large", "final"]
    cause: str
    details: tuple[str, ...] = ()
    """The collector's own message, and advice."""

    retry_after_s: float = 0.0


class OtlpConnection(Protocol):
    """What an exporter sends through."""

    response: ExportTraceServiceResponse | ExportFailure | None
    """The result of the last request."""


class OtlpTransport:
    """Sends spans through an exporter, and reads each result from the exporter's connection."""

    def __init__(self, exporter: SpanExporter, connection: OtlpConnection) -> None:
        self._exporter = exporter
        self._connection = connection

    def send(self, spans: Sequence[ReadableSpan]) -> Delivery:
        response = self._export(spans)
        if response is None:
            # A span could not be encoded. The queue's smaller batches will single it out.
            return Delivery(retry=spans)
        if isinstance(response, ExportFailure):
            if response.kind == "too_large" and len(spans) > 1:
                return self._send_halves(spans)
            _warn(response.cause, *response.details)
            retry = spans if response.kind == "temporary" else ()
            return Delivery(retry=retry, retry_after_s=response.retry_after_s)
        partial = response.partial_success
        if partial.rejected_spans > 0:
            _warn("the collector rejected some spans", partial.error_message[:500])
            return Delivery(max(len(spans) - partial.rejected_spans, 0))
        return Delivery(len(spans))

    def close(self) -> None:
        self._exporter.shutdown()

    def _export(
        self, spans: Sequence[ReadableSpan]
    ) -> ExportTraceServiceResponse | ExportFailure | None:
        self._connection.response = None
        self._exporter.export(spans)
        return self._connection.response

    def _send_halves(self, spans: Sequence[ReadableSpan]) -> Delivery:
        middle = len(spans) // 2
        first = self.send(spans[:middle])
        if first.retry:
            return Delivery(first.delivered, [*first.retry, *spans[middle:]], first.retry_after_s)
        second = self.send(spans[middle:])
        return Delivery(first.delivered + second.delivered, second.retry, second.retry_after_s)


def http_transport(destination: Destination) -> OtlpTransport:
    """Return a transport for OTLP over HTTP."""
    session = _Session(destination)
    with headers_unlogged():
        exporter = OTLPSpanExporter(destination.url, timeout=timeout_s(), session=session)
    return OtlpTransport(exporter, session)


def otlp_variable(name: str) -> str:
    """Return `OTEL_EXPORTER_OTLP_TRACES_<name>`, or else the variable for all signals, or ""."""
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return (for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")).strip()


def timeout_s() -> float:
    """Return the timeout of a request. With a value such as 0, the exporter could send nothing."""
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(otlp_variable("TIMEOUT"))) < float("inf"):
            return seconds
    return _DEFAULT_TIMEOUT_S


@contextlib.contextmanager
def headers_unlogged() -> Iterator[None]:
    """Keep a new exporter from logging a mistyped header, which may hold a secret."""
    logger = logging.getLogger("opentelemetry.util.re")

    def drop_all(record: logging.LogRecord) -> bool:
        return False

    logger.addFilter(drop_all)
    try:
        yield
    finally:
        logger.removeFilter(drop_all)


class _Session(requests.Session):
    """The `OtlpConnection` for HTTP."""

    def __init__(self, destination: Destination) -> None:
        super().__init__()
        self.response: ExportTraceServiceResponse | ExportFailure | None = None
        self._destination = destination
        self._credentials = dict(destination.headers)
        self._authority = otlp_variable("CERTIFICATE")

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        try:
            self.response = self._read(self._post(request, options))
        except OSError as error:
            self.response = self._failure(error)
        success = requests.Response()
        success.status_code = 200
        return success

    def _post(self, request: requests.PreparedRequest, options: Any) -> requests.Response:
        destination, headers = self._destination, request.headers
        kept = {name: headers[name] for name in _EXPORTER_HEADERS if name in headers}
        request.headers = CaseInsensitiveDict(kept | self._credentials)
        request.headers["content-type"] = _PROTOBUF
        certificate, key = destination.client_certificate, destination.client_key
        options |= {"cert": (certificate, key) if key else certificate, "allow_redirects": False}
        if self._authority:
            options["verify"] = self._authority  # REQUESTS_CA_BUNDLE would take its place.
        if destination.is_loopback:
            options["proxies"] = {}  # Spans and tokens for this machine must not leave it.
        response = super().send(request, **options)
        is_asked = response.headers.get("www-authenticate") == _SERVE_CHALLENGE
        if is_asked and destination.token_if_asked and "authorization" not in self._credentials:
            self._credentials["authorization"] = destination.token_if_asked
            return self._post(request, options)
        return response

    def _read(self, response: requests.Response) -> ExportTraceServiceResponse | ExportFailure:
        status = response.status_code
        if status // 100 == 2:
            accepted: ExportTraceServiceResponse = _parse(response, ExportTraceServiceResponse())
            return accepted
        cause = f"the collector answered {status}"
        advice = self._credentials_advice() if status in _UNAUTHORIZED_STATUSES else ""
        details = _parse(response, Status()).message[:500], advice
        if status in _RETRYABLE_STATUSES:
            pause_s = retry_after_s(response.headers, time.time())
            return ExportFailure("temporary", cause, details, pause_s)
        is_too_large = status == _TOO_LARGE_STATUS
        return ExportFailure("too_large" if is_too_large else "final", cause, details)

    def _failure(self, error: OSError) -> ExportFailure:
        """Describe an error. That of a request is not quoted, since it holds the address."""
        if isinstance(error, SSLError):
            cause, details = "TLS with the collector failed", [_TLS_ADVICE]
            details.append(self._credentials_advice())
        elif isinstance(error, requests.RequestException):
            cause, details = f"the collector did not answer ({type(error).__name__})", [IS_SERVE_UP]
        else:
            cause = "a file for TLS cannot be read"
            details = [f"{error}; check OTEL_EXPORTER_OTLP_*"]
        return ExportFailure("temporary", cause, tuple(details))

    def _credentials_advice(self) -> str:
        return "" if "authorization" in self._credentials else self._destination.withheld_advice


def _parse(response: requests.Response, message: Any) -> Any:
    """Return the body as `message`'s type. A gateway's own page gives the empty `message`."""
    if response.headers.get("content-type", "").startswith(_PROTOBUF):
        with contextlib.suppress(DecodeError):
            return message.FromString(response.content)
    return message


def _warn(cause: str, *details: str) -> None:
    detail = "; ".join(filter(None, details))
    warn_once(f"shadowloop cannot export: {cause}%s", f": {detail}" if detail else ".")
