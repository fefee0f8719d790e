import gzip
import json
import os
import zlib

import httpx
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service

from shadowloop.records.errors import StoreError
from shadowloop.server.app.serve import run_server
from shadowloop.server.receivers import intake
from tests.support import otlp

PROTOBUF, JSON = "application/x-protobuf", "application/json"
GOOD = otlp.span(1, 0, 0, 1, otlp.agent())


def encode(content_type, *span_ids):
    if content_type == JSON:
        return json.dumps(
            otlp.request(*(GOOD | {"spanId": span_id.hex()} for span_id in span_ids))
        ).encode()
    request = service.ExportTraceServiceRequest()
    spans = request.resource_spans.add().scope_spans.add().spans
    for span_id in span_ids:
        span = spans.add(trace_id=b"t" * 16, span_id=span_id, name="invoke_agent support")
        span.attributes.add(key="gen_ai.operation.name").value.string_value = "invoke_agent"
    return request.SerializeToString()


def message_of(response):
    if response.headers["content-type"] == PROTOBUF:
        return Status.FromString(response.content).message
    return response.json()["message"]


@pytest.fixture
def client(workspace):
    with (
        run_server(workspace.warehouse, 0) as url,
        httpx.Client(base_url=url, timeout=60) as client,
    ):
        yield client


def post(client, body, content_type=JSON, encoding="identity"):
    return client.post(
        "/v1/traces",
        content=body,
        headers={"content-type": content_type, "content-encoding": encoding},
    )


@pytest.mark.parametrize("content_type", [PROTOBUF, JSON])
def test_each_encoding_is_answered_in_kind_and_is_then_queryable(workspace, client, content_type):
    for number, (encoding, pack) in enumerate(
        {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}.items(), 1
    ):
        response = post(
            client, pack(encode(content_type, bytes([number]) * 8)), content_type, encoding
        )

        assert (response.status_code, response.headers["content-type"]) == (200, content_type)
        assert response.content == (b"" if content_type == PROTOBUF else b"{}")
        assert workspace.rows("SELECT agent FROM runs") == [("support",)] * number
    assert post(client, b"", content_type).status_code == 200


def test_bad_spans_are_a_partial_success_and_counted_once(workspace, client):
    body = encode(PROTOBUF, b"12345678", b"short", bytes(8))
    answers = [
        service.ExportTraceServiceResponse.FromString(post(client, body, PROTOBUF).content)
        for _ in range(2)
    ]

    assert [answer.partial_success.rejected_spans for answer in answers] == [2, 2]
    assert post(client, encode(JSON, b"x")).json()["partialSuccess"]["rejectedSpans"] == "1"
    report = workspace.report()
    assert report["agents"][0]["runs"] == 1
    assert report["notes"] == ["3 spans left out: the span id must be 8 bytes, not all zero"]


def test_text_cut_inside_a_surrogate_pair_does_not_cost_the_batch(workspace, client):
    span = otlp.span(1, 0, 0, 1, otlp.tool("t", result="\U0001f600 \\ud83d cut \ud83d"))

    assert (
        post(client, json.dumps(otlp.request(span)), "application/json; charset=utf-8").status_code
        == 200
    )
    assert workspace.value("SELECT result FROM tool_calls") == "\U0001f600 \\ud83d cut \ufffd"


def test_a_refusal_is_a_status_that_names_the_cause(client):
    too_big = bytes(64 * 2**20 + 1)
    refusals = [
        (post(client, b"\xff\xff", PROTOBUF), 400, "not an OTLP export request"),
        (post(client, b"{"), 400, "not valid JSON"),
        (post(client, b'{"resourceSpans": 1}'), 400, "must be a list"),
        (post(client, gzip.compress(b"{}")[:-4], JSON, "gzip"), 400, "not valid gzip"),
        (post(client, b"{}", "text/plain"), 415, "Content-Type must be"),
        (post(client, b"{}", JSON, "br"), 415, "Content-Encoding must be"),
        (post(client, gzip.compress(too_big, 1), PROTOBUF, "gzip"), 413, "over 64 MiB"),
        (post(client, too_big, PROTOBUF), 413, "over 64 MiB"),
        (client.post("/v1/metrics"), 404, "/v1/traces"),
    ]

    for response, status, cause in refusals:
        assert response.status_code == status
        assert cause in message_of(response)
    assert client.get("/healthz").status_code == 200


def test_overload_and_a_full_disk_ask_for_a_retry_that_then_works(workspace, client, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    body = encode(JSON, b"12345678")
    assert workspace.rows("FROM runs") == []
    for target, name, value, cause in [
        (intake, "MAX_BYTES_IN_FLIGHT", 10, "busy"),
        (os, "fsync", full, "No space left"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            response = post(client, body)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert cause in message_of(response)

    assert workspace.rows("FROM runs") == []
    assert post(client, body).status_code == 200
    assert workspace.value("SELECT count(*) FROM runs") == 1


def test_the_page_is_served_to_this_machines_names_only(client):
    assert "No runs yet" in client.get("/").text
    assert client.get("/", params={"since": "soon"}).status_code == 400
    assert client.get("/", headers={"host": "rebound.example"}).status_code == 400


def test_a_second_server_on_one_store_is_refused(workspace, client):
    with pytest.raises(StoreError, match="another `serve`"), run_server(workspace.warehouse, 0):
        pass
