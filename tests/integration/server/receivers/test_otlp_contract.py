"""What the OTLP specification asks of a server, beyond storing spans."""

import gzip
import http.client
import re
import time
from contextlib import closing

import grpc
import httpx
import pytest
from google.rpc.status_pb2 import Status

from tests.support.processes import Serve

PROTOBUF, JSON = "application/x-protobuf", "application/json"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Serve(tmp_path_factory.mktemp("otlp") / "store", "--grpc-port", 0) as server:
        yield server


@pytest.mark.parametrize("signal", ["traces", "logs"])
@pytest.mark.parametrize(
    ("content_type", "encoding", "body", "answer"),
    [
        (PROTOBUF, "identity", b"", b""),
        (PROTOBUF, "gzip", gzip.compress(b"", mtime=0), b""),
        (JSON, "identity", b"{}", b"{}"),
        (f"{JSON}; charset=utf-8", "identity", b'{"aFieldOfNextYear": 1}', b"{}"),
    ],
    ids=range(4),
)
def test_an_empty_request_is_a_full_success(server, signal, content_type, encoding, body, answer):
    headers = {"content-type": content_type, "content-encoding": encoding}

    reply = httpx.post(f"{server.url}/v1/{signal}", content=body, headers=headers, timeout=60)

    assert (reply.status_code, reply.content) == (200, answer)
    assert reply.headers["content-type"] == content_type.partition(";")[0]


@pytest.mark.parametrize(
    ("method", "path", "status"), [("POST", "/v1/metrics", 404), ("PUT", "/v1/traces", 405)]
)
def test_what_is_not_served_is_refused_for_good_with_a_status(server, method, path, status):
    reply = httpx.request(method, server.url + path, headers={"content-type": PROTOBUF}, timeout=60)

    assert (reply.status_code, reply.headers["content-type"]) == (status, PROTOBUF)
    assert Status.FromString(reply.content).message


def test_over_grpc_an_empty_request_succeeds_and_metrics_are_refused_for_good(server):
    address = "127.0.0.1:" + re.search(r"gRPC on port (\d+)", server.log)[1]
    with grpc.insecure_channel(address) as channel:

        def export(service):
            return channel.unary_unary(f"/opentelemetry.proto.collector.{service}/Export")(b"")

        assert export("trace.v1.TraceService") == export("logs.v1.LogsService") == b""
        with pytest.raises(grpc.RpcError) as refusal:
            export("metrics.v1.MetricsService")
    assert refusal.value.code() is grpc.StatusCode.UNIMPLEMENTED


def test_a_connection_outlasts_the_5_s_between_an_exporter_s_batches(server):
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        for pause_s in (0, 5.5):
            time.sleep(pause_s)
            connection.request("POST", "/v1/traces", b"{}", {"content-type": JSON})
            assert connection.getresponse().read() == b"{}"
