"""Export over OTLP, against real HTTP and gRPC servers."""

import gzip
import queue
import shutil
import ssl
import subprocess
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status as RpcStatus
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from shadowloop.sdk import errors
from shadowloop.sdk.export import backlog, otlp_grpc
from tests.conftest import skip_without
from tests.support.model_server import Raw
from tests.support.processes import eventually
from tests.support.recording import stop_exporting

PROTOBUF = {"content-type": "application/x-protobuf"}
CHALLENGE = {"www-authenticate": 'Bearer realm="shadowloop"'}


def count_spans(request):
    return sum(
        len(scope.spans) for source in request.resource_spans for scope in source.scope_spans
    )


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        unpack = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}
        body = unpack[self.headers["content-encoding"]](body)
        self.spans = count_spans(ExportTraceServiceRequest.FromString(body))
        self.time = time.time()
        self.server.requests.append(self)
        if answer := self.server.answer(self):  # or else the connection is closed on the client
            self.send_response(answer.status)
            for name, value in answer.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    monkeypatch.setattr(backlog, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(backlog, "MAX_PAUSE_S", 0.005)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answer = [], lambda request: Raw(200, b"")
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        yield server
        stop_exporting()
        server.shutdown()


def record(collector, count, **options):
    if isinstance(collector, HTTPServer):
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
    sl.configure(tracer_provider=TracerProvider(shutdown_on_exit=False), **options)
    for _ in range(count):
        sl.agent(lambda: None)()


def send(collector, count, **options):
    """The numbers of spans delivered and dropped."""
    record(collector, count, **options)
    assert sl.flush(60) == (sl.stats().dropped == 0)
    return sl.stats().delivered, sl.stats().dropped


def test_the_worker_waits_on_a_queue_that_gevent_patched_after_configure(recording, monkeypatch):
    waited = threading.Event()

    class Patched(queue.SimpleQueue):
        def get(self, timeout):
            waited.set()
            return super().get(timeout=timeout)

    monkeypatch.setattr(queue, "SimpleQueue", Patched)
    sl.agent(lambda: None)()

    assert waited.wait(10)


def test_spans_that_the_collector_rejects_are_counted_as_dropped(collector, caplog):
    partial = {"rejected_spans": 2, "error_message": "100% too many"}
    body = ExportTraceServiceResponse(partial_success=partial).SerializeToString()
    collector.answer = lambda request: Raw(200, body, PROTOBUF)

    assert send(collector, 5) == (3, 2)
    assert "rejected some spans: 100% too many" in caplog.text


@pytest.mark.parametrize("status", [302, 400, 401, 500])
def test_a_final_refusal_is_not_retried_and_its_reason_is_logged(collector, caplog, status):
    body = RpcStatus(message="no token").SerializeToString()
    collector.answer = lambda request: Raw(status, body, PROTOBUF | {"location": "/sign-in"})

    assert send(collector, 2) == (0, 2)
    assert len(collector.requests) == 1
    assert f"answered {status}: no token" in caplog.text


@pytest.mark.parametrize("first", [None, Raw(429), Raw(502), Raw(503), Raw(504)])
def test_spans_are_kept_through_an_outage(collector, first):
    answers = iter([first] * 30)
    collector.answer = lambda request: next(answers, Raw(200, b"<html>"))

    assert send(collector, 20) == (20, 0)
    assert sum(request.spans for request in collector.requests[30:]) == 20


def test_retry_after_is_waited_for(collector):
    answers = iter([Raw(503, headers={"retry-after-ms": "100"}), Raw(200)])
    collector.answer = lambda request: next(answers)

    assert send(collector, 1) == (1, 0)
    assert collector.requests[1].time - collector.requests[0].time >= 0.1


@pytest.mark.parametrize(("max_spans", "outcome"), [(2, (7, 0)), (0, (0, 7))])
def test_a_request_that_is_too_large_is_sent_in_parts(collector, max_spans, outcome):
    collector.answer = lambda request: Raw(413 if request.spans > max_spans else 200)

    assert send(collector, 7) == outcome


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_the_variables_for_traces_come_before_the_general_ones(collector, monkeypatch, compression):
    for name, value in {
        "TRACES_ENDPOINT": f"{collector.url}/as/given",
        "HEADERS": "general=1",
        "TRACES_HEADERS": "Authorization=Bearer%20token,team=a",
        "COMPRESSION": compression,
        "TIMEOUT": "soon",
    }.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)

    assert send(collector, 1) == (1, 0)
    (request,) = collector.requests
    names = "authorization", "team", "general", "content-encoding"
    assert request.path == "/as/given"
    assert [request.headers[name] for name in names] == ["Bearer token", "a", None, compression]


def make_certificate():
    """Write the files `cert` and `key`, for 127.0.0.1."""
    openssl = shutil.which("openssl") or skip_without("openssl")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([openssl, *request.split()], check=True, capture_output=True)


@pytest.mark.parametrize("missing", [None, "CERTIFICATE", "CLIENT_CERTIFICATE"])
def test_both_sides_show_certificates(collector, monkeypatch, tmp_path, caplog, missing):
    make_certificate()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="cert")
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain("cert", "key")
    collector.socket = tls.wrap_socket(collector.socket, server_side=True)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url.replace("http", "https"))
    files = {"CERTIFICATE": "cert", "CLIENT_CERTIFICATE": "cert", "CLIENT_KEY": "key"}
    for name in files.keys() - {missing}:
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(tmp_path / files[name]))

    if missing:
        record(collector, 1)
        eventually(lambda: not sl.flush(0.01) and "cannot export" in caplog.text)
        assert (sl.stats().queued, collector.requests) == (1, [])
    else:
        assert send(collector, 1) == (1, 0)


@pytest.mark.parametrize(
    ("scheme", "variables", "cause"),
    [
        ("", {}, "the endpoint is no HTTP address"),
        ("https://", {"TIMEOUT": "30"}, "TLS with the collector failed"),
        ("https://", {"CERTIFICATE": "absent.pem"}, "absent.pem"),
        ("https://", {"CLIENT_CERTIFICATE": "absent.pem"}, "absent.pem"),
    ],
)
def test_a_mistake_in_the_settings_is_not_blamed_on_the_collector(
    collector, monkeypatch, caplog, scheme, variables, cause
):
    # Any handshake fails, since it has no certificate.
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    collector.socket = tls.wrap_socket(collector.socket, server_side=True)
    endpoint = f"{scheme}me:hush@127.0.0.1:{collector.server_port}"
    for name, value in {"ENDPOINT": endpoint, **variables}.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)

    record(collector, 1)

    eventually(lambda: not sl.flush(0.01) and cause in caplog.text)
    assert "did not answer" not in caplog.text and "hush" not in caplog.text


def test_another_vendors_headers_stay_behind_and_a_refusal_says_so(collector, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{collector.url}/vendor")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer%20hush,team=hush")
    collector.answer = lambda request: Raw(401, headers=CHALLENGE)

    assert send(collector, 1, endpoint=collector.url) == (0, 1)
    assert (
        "hush" not in "".join(str(request.headers) for request in collector.requests) + caplog.text
    )
    assert "did not send OTEL_EXPORTER_OTLP_HEADERS" in caplog.text


@pytest.mark.parametrize(
    ("challenge", "sent"),
    [(CHALLENGE, [None, "Bearer token"]), ({"www-authenticate": "Bearer"}, [None])],
)
def test_a_token_for_no_named_endpoint_goes_only_to_a_serve_that_asks(
    collector, monkeypatch, challenge, sent
):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer%20token,team=hush")
    collector.answer = lambda request: Raw(401, headers=challenge)

    assert send(collector, 1, endpoint=collector.url) == (0, 1)
    assert [request.headers["authorization"] for request in collector.requests] == sent
    assert not any(request.headers["team"] for request in collector.requests)


@pytest.mark.parametrize("token", [None, "Bearer ours"])
def test_netrc_and_a_proxy_have_no_part_in_a_request_to_this_machine(
    collector, monkeypatch, tmp_path, token
):
    (tmp_path / "netrc").write_text("default login me password hush")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", collector.url)  # which would be sent the whole address
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)

    assert send(collector, 1, headers=token and {"Authorization": token}) == (1, 0)
    (request,) = collector.requests
    assert (request.path, request.headers["authorization"]) == ("/v1/traces", token)


def test_a_finished_run_is_sent_with_no_flush_before_the_usual_delay(collector, monkeypatch):
    monkeypatch.setattr(backlog.QueueLimits, "run_delay_s", 0)
    record(collector, 1)

    eventually(lambda: sl.stats().delivered == 1)


@pytest.mark.parametrize(
    "variable", ["OTEL_SDK_DISABLED=1", "OTEL_TRACES_EXPORTER=off", "SHADOWLOOP_EXPORT=kafak"]
)
def test_a_switch_that_is_misspelt_sends_nothing(collector, monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    record(collector, 1)

    assert (sl.flush(60), collector.requests) == (False, [])


def test_another_vendors_mistyped_header_is_not_logged(collector, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{collector.url}/vendor")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer hush")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")  # It is that vendor's too.

    assert send(collector, 1, endpoint=collector.url) == (1, 0)
    assert "hush" not in caplog.text


def test_an_unsupported_protocol_is_reported_and_protobuf_is_sent(collector, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")

    assert send(collector, 1) == (1, 0)
    assert 'cannot send "http/json"' in caplog.text


@pytest.fixture
def grpc_collector(request, monkeypatch):
    collector = SimpleNamespace(headers=[], answer=lambda spans, call: ExportTraceServiceResponse())

    def export(body, call):
        collector.headers.append(dict(call.invocation_metadata()))
        spans = count_spans(ExportTraceServiceRequest.FromString(body))
        return collector.answer(spans, call).SerializeToString()

    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler(service, methods)])
        collector.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        if getattr(request, "param", None) == "tls":
            make_certificate()
            key, certificate = Path("key").read_bytes(), Path("cert").read_bytes()
            tls = grpc.ssl_server_credentials([(key, certificate)], certificate, True)
            collector.address = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', tls)}"
        server.start()
        monkeypatch.setattr(errors, "_warned", set())
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{collector.address}")
        yield collector
        stop_exporting()
        server.stop(None).wait()


@pytest.mark.parametrize("compression", ["gzip", "none"])
def test_grpc_follows_the_standard_variables(grpc_collector, monkeypatch, compression):
    for name, value in {
        "ENDPOINT": grpc_collector.address,
        "INSECURE": "true",
        "HEADERS": "Authorization=Bearer%20token",
        "COMPRESSION": compression,
    }.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)

    assert send(grpc_collector, 3) == (3, 0)
    assert [headers["authorization"] for headers in grpc_collector.headers] == ["Bearer token"]


def test_the_grpc_exporter_is_given_no_path_to_warn_of(grpc_collector, monkeypatch):
    exporter = Mock(wraps=otlp_grpc.OTLPSpanExporter)
    monkeypatch.setattr(otlp_grpc, "OTLPSpanExporter", exporter)

    assert send(grpc_collector, 1) == (1, 0)
    assert exporter.call_args.args == (f"http://{grpc_collector.address}",)


def test_grpc_splits_a_large_request_and_counts_rejected_spans(grpc_collector):
    def answer(spans, call):
        if spans > 2:
            call.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too large")
        return ExportTraceServiceResponse(partial_success={"rejected_spans": 1})

    grpc_collector.answer = answer

    assert send(grpc_collector, 8) == (4, 4)


@pytest.mark.parametrize("code", [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED])
def test_grpc_waits_for_as_long_as_the_server_asks(grpc_collector, code):
    times = []

    def answer(spans, call):
        times.append(time.monotonic())
        if len(times) == 1:
            status = RpcStatus(code=code.value[0], message="busy")
            status.details.add().Pack(RetryInfo(retry_delay={"nanos": 200_000_000}))
            call.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            call.abort(code, "busy")
        return ExportTraceServiceResponse()

    grpc_collector.answer = answer

    assert send(grpc_collector, 1) == (1, 0)
    assert times[1] - times[0] >= 0.2


def test_grpc_leaves_another_vendors_headers_behind(grpc_collector, monkeypatch, caplog):
    url = f"http://{grpc_collector.address}"
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{url}/vendor")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "team=hush")
    grpc_collector.answer = lambda spans, call: call.abort(grpc.StatusCode.UNAUTHENTICATED, "who?")

    assert send(grpc_collector, 1) == (0, 1)
    assert "hush" not in str(grpc_collector.headers)
    assert (
        "UNAUTHENTICATED: who?; shadowloop did not send OTEL_EXPORTER_OTLP_HEADERS" in caplog.text
    )


@pytest.mark.parametrize("grpc_collector", ["tls"], indirect=True)
def test_grpc_shows_and_checks_certificates(grpc_collector, monkeypatch):
    files = {"CERTIFICATE": "cert", "CLIENT_CERTIFICATE": "cert", "CLIENT_KEY": "key"}
    for name, value in {"ENDPOINT": grpc_collector.address, **files}.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)

    assert send(grpc_collector, 1) == (1, 0)
