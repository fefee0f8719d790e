"""Post spans to a collector, and count those that it acknowledged.

OpenTelemetry's exporter reports success for a request that was redirected, or of which the
collector rejected a part, and drops the whole of one that is too large.
"""

import contextlib
import gzip
import os
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import requests
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import ReadableSpan
from requests.exceptions import SSLError

from shadowloop.formats.values import retry_after_s
from shadowloop.sdk.errors import warn_once
from shadowloop.sdk.export.backlog import IS_SERVE_UP, Delivery
from shadowloop.sdk.export.destination import Destination
from shadowloop.sdk.export.encoding import encode

_DEFAULT_TIMEOUT_S = 10.0
_IS_TLS_RIGHT = (
    "check that it serves https, and OTEL_EXPORTER_OTLP_CERTIFICATE if its authority is private, "
    "and OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE if it asks for one"
)
_PROTOBUF = "application/x-protobuf"
_RETRIED = frozenset({408, 429, 502, 503, 504})
_UNAUTHORIZED = frozenset({401, 403})
_TOO_LARGE = 413
_SERVE_CHALLENGE = 'Bearer realm="shadowloop"'
_COMPRESSIONS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": lambda body: gzip.compress(body, compresslevel=6),
    "deflate": zlib.compress,
}


class OtlpTransport:
    """OTLP over HTTP. The timeout, compression and authority are from `OTEL_EXPORTER_OTLP_*`."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._timeout_s = _timeout_s()
        self._verify = _setting("CERTIFICATE") or True
        session = self._session = requests.Session()
        # Without an `auth` of its own, a session would send a password from ~/.netrc.
        session.auth = lambda request: request
        session.headers.update(destination.headers)
        session.headers["content-type"] = _PROTOBUF
        compression = _setting("COMPRESSION").lower()
        self._compress = _COMPRESSIONS.get(compression)
        if self._compress:
            session.headers["content-encoding"] = compression
        if certificate := destination.client_certificate:
            key = destination.client_key
            session.cert = (certificate, key) if key else certificate

    def send(self, spans: Sequence[ReadableSpan]) -> Delivery:
        body = encode(spans)
        try:
            response = self._post(self._compress(body) if self._compress else body)
        except OSError as error:
            fault, advice = _explained(error)
            _warn(fault, advice, self._withheld() if isinstance(error, SSLError) else "")
            return Delivery(retry=spans)
        status = response.status_code
        if status == _TOO_LARGE and len(spans) > 1:
            return self._send_halves(spans)
        if status // 100 != 2:
            reason = _parsed(response, Status()).message[:500]
            advice = self._withheld() if status in _UNAUTHORIZED else ""
            _warn(f"the collector answered {status}", reason, advice)
            if status not in _RETRIED:
                return Delivery()
            return Delivery(retry=spans, retry_after_s=retry_after_s(response.headers, time.time()))
        partial = _parsed(response, ExportTraceServiceResponse()).partial_success
        if partial.rejected_spans > 0:
            _warn("the collector rejected some spans", partial.error_message[:500])
            return Delivery(max(len(spans) - partial.rejected_spans, 0))
        return Delivery(len(spans))

    def close(self) -> None:
        self._session.close()

    def _send_halves(self, spans: Sequence[ReadableSpan]) -> Delivery:
        middle = len(spans) // 2
        first = self.send(spans[:middle])
        if first.retry:
            return Delivery(first.delivered, [*first.retry, *spans[middle:]], first.retry_after_s)
        second = self.send(spans[middle:])
        return Delivery(first.delivered + second.delivered, second.retry, second.retry_after_s)

    def _post(self, body: bytes) -> requests.Response:
        destination, session = self._destination, self._session
        response = session.post(
            destination.url,
            body,
            timeout=self._timeout_s,
            verify=self._verify,
            allow_redirects=False,
            # Spans and tokens for this machine must not leave it through HTTP_PROXY.
            proxies={"no_proxy": destination.host} if destination.is_loopback else None,
        )
        is_asked = response.headers.get("www-authenticate") == _SERVE_CHALLENGE
        if is_asked and destination.token_if_asked and "authorization" not in session.headers:
            session.headers["authorization"] = destination.token_if_asked
            return self._post(body)
        return response

    def _withheld(self) -> str:
        """Return the advice for a refusal that a credential which we left out may explain."""
        if not self._destination.withheld or "authorization" in self._session.headers:
            return ""
        return (
            f"shadowloop did not send {' or '.join(self._destination.withheld)}, which may be for "
            'another back end. Pass sl.configure(headers={"Authorization": "Bearer TOKEN"}), or '
            "name this endpoint in OTEL_EXPORTER_OTLP_ENDPOINT"
        )


def _setting(name: str) -> str:
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return (own or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")).strip()


def _timeout_s() -> float:
    """In seconds, as OpenTelemetry's Python exporter reads the same variable."""
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(_setting("TIMEOUT"))) < float("inf"):
            return seconds
    return _DEFAULT_TIMEOUT_S


def _parsed(response: requests.Response, message: Any) -> Any:
    """A gateway in between may answer with a page of its own, which leaves `message` empty."""
    if response.headers.get("content-type", "").startswith(_PROTOBUF):
        with contextlib.suppress(DecodeError):
            return message.FromString(response.content)
    return message


def _explained(error: OSError) -> tuple[str, str]:
    """Return the fault and what to do. A request's error would quote the address and its query."""
    if not isinstance(error, requests.RequestException):  # it names a certificate's file
        return "a file for TLS cannot be read", f"{error}; check OTEL_EXPORTER_OTLP_*"
    if isinstance(error, SSLError):
        return "TLS with the collector failed", _IS_TLS_RIGHT
    return f"the collector did not answer ({type(error).__name__})", IS_SERVE_UP


def _warn(fault: str, *details: str) -> None:
    detail = "; ".join(filter(None, details))
    warn_once(f"shadowloop cannot export: {fault}%s", f": {detail}" if detail else ".")
