"""Post spans to a collector, and count those that it acknowledged.

OpenTelemetry's exporter reports success for a request that was redirected, or of which the
collector rejected a part, and drops the whole of one that is too large.
"""

import contextlib
import gzip
import os
import random
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import requests
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.util.re import parse_env_headers
from requests.exceptions import InvalidSchema, InvalidURL, MissingSchema, SSLError

from shadowloop.records.formats.retry_after import retry_after_s
from shadowloop.sdk.boundary import warn_once
from shadowloop.sdk.export import IS_SERVE_UP, CountingExporter
from shadowloop.sdk.otlp.encoding import encode

_DEFAULT_TIMEOUT_S = 10.0
_FIRST_PAUSE_S = 0.1
_IS_TLS_RIGHT = (
    "check that it serves https, and OTEL_EXPORTER_OTLP_CERTIFICATE if its authority is private, "
    "and OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE if it asks for one"
)
_PATH = "/v1/traces"
_PROTOBUF = "application/x-protobuf"
_RETRIED = frozenset({429, 502, 503, 504})
_TOO_LARGE = 413
_COMPRESSIONS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": lambda body: gzip.compress(body, compresslevel=6),
    "deflate": zlib.compress,
}


class OtlpExporter(CountingExporter):
    """All but `endpoint` is from the `OTEL_EXPORTER_OTLP_*` variables."""

    def __init__(self, endpoint: str | None) -> None:
        self._url = _url(endpoint)
        self._timeout_s = _timeout_s()
        self._verify = _setting("CERTIFICATE") or True
        session = self._session = requests.Session()
        session.headers.update(parse_env_headers(_setting("HEADERS"), liberal=True))
        session.headers["content-type"] = _PROTOBUF
        compression = _setting("COMPRESSION").lower()
        self._compress = _COMPRESSIONS.get(compression)
        if self._compress:
            session.headers["content-encoding"] = compression
        if certificate := _setting("CLIENT_CERTIFICATE"):
            key = _setting("CLIENT_KEY")
            session.cert = (certificate, key) if key else certificate

    def deliver(self, spans: Sequence[ReadableSpan]) -> int:
        body = encode(spans)
        try:
            response = self._post(self._compress(body) if self._compress else body)
        except OSError as error:
            _warn(*_explained(error))
            return 0
        if response.status_code == _TOO_LARGE and len(spans) > 1:
            middle = len(spans) // 2
            return self.deliver(spans[:middle]) + self.deliver(spans[middle:])
        if response.status_code // 100 != 2:
            status = _parsed(response, Status())
            _warn(f"the collector answered {response.status_code}", status.message)
            return 0
        partial = _parsed(response, ExportTraceServiceResponse()).partial_success
        if partial.rejected_spans > 0:
            _warn("the collector rejected some spans", partial.error_message)
            return max(len(spans) - partial.rejected_spans, 0)
        return len(spans)

    def close(self) -> None:
        self._session.close()

    def _post(self, body: bytes) -> requests.Response:
        """Try again until the timeout, where OTLP allows that. The last try's outcome counts."""
        left_s, pause_s = self._timeout_s, _FIRST_PAUSE_S
        deadline = time.monotonic() + left_s
        while True:
            wait_s = pause_s * random.uniform(0.8, 1.2)
            try:
                response = self._session.post(
                    self._url, body, timeout=left_s, verify=self._verify, allow_redirects=False
                )
            except requests.ConnectionError:
                if time.monotonic() + wait_s >= deadline:
                    raise
            else:
                wait_s = max(wait_s, retry_after_s(response.headers, time.time()))
                if response.status_code not in _RETRIED or time.monotonic() + wait_s >= deadline:
                    return response
            left_s, pause_s = max(deadline - time.monotonic() - wait_s, _FIRST_PAUSE_S), 2 * pause_s
            time.sleep(wait_s)


def _setting(name: str) -> str:
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return (own or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")).strip()


def _url(endpoint: str | None) -> str:
    if endpoint is not None:
        return endpoint.rstrip("/").removesuffix(_PATH) + _PATH
    whole = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "").strip()
    return whole or (_setting("ENDPOINT") or "http://localhost:4318").rstrip("/") + _PATH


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
    """The fault and what to do. A request's error would quote the address, and so a password."""
    if not isinstance(error, requests.RequestException):  # it names a certificate's file
        return "a file for TLS cannot be read", f"{error}; check OTEL_EXPORTER_OTLP_*"
    if isinstance(error, (InvalidSchema, InvalidURL, MissingSchema)):
        return "the endpoint is no HTTP address", "write it as http://host:4318"
    if isinstance(error, SSLError):
        return "TLS with the collector failed", _IS_TLS_RIGHT
    return f"the collector did not answer ({type(error).__name__})", IS_SERVE_UP


def _warn(fault: str, detail: str = "") -> None:
    warn_once(f"shadowloop cannot export: {fault}%s", f": {detail[:500]}" if detail else ".")
