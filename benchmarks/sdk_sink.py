"""An OTLP receiver on loopback, which keeps what it is sent until it is asked."""

import gzip
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span


class Sink(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies: list[tuple[bytes, bool]] = []

    def take(self) -> list[Span]:
        """The spans since the last call. They are decoded here, while no SDK is being timed."""
        bodies, self.bodies = self.bodies, []
        requests = [
            ExportTraceServiceRequest.FromString(gzip.decompress(body) if zipped else body)
            for body, zipped in bodies
        ]
        resources = (resource for request in requests for resource in request.resource_spans)
        return [
            span for resource in resources for scope in resource.scope_spans for span in scope.spans
        ]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Sink

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.bodies.append((body, self.headers["content-encoding"] == "gzip"))
        self.send_response(200)
        self.send_header("content-type", "application/x-protobuf")
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def listening() -> Iterator[Sink]:
    with Sink() as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        try:
            yield sink
        finally:
            sink.shutdown()
