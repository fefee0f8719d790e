"""Each documented limit that a sender can meet, in processes with capped memory and time."""

import gzip
import json
import re
import resource
import subprocess
from pathlib import Path

import grpc
import httpx
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from shadowloop.records.errors import InputError
from shadowloop.records.privacy import Privacy
from shadowloop.rules.masking.masker import Masker
from shadowloop.server.config.store import MAX_OF_A_TRACE, StoreSettings
from shadowloop.server.ingest import limits
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.ingest.otlp import LogBatch, read_protobuf
from shadowloop.server.ingest.otlp_json import read_json
from shadowloop.server.receivers.intake import Admission, RetryLater, facts_of
from shadowloop.server.storage.fact_writer import FactWriter
from tests.support import otlp, wire
from tests.support.processes import COMMAND, Serve, sql

MIB = 2**20
EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
RUN = wire.field(9, wire.attribute("gen_ai.operation.name", b"invoke_agent"))


def cap(pid=0):
    """Address space that threads only reserve counts too, so the peak is checked apart."""
    resource.prlimit(pid, resource.RLIMIT_DATA, (4096 * MIB,) * 2)
    resource.prlimit(pid, resource.RLIMIT_CPU, (120, 120))


class Capped(Serve):
    def __init__(self, store, *options):
        super().__init__(store, "--grpc-port", 0, *options)
        cap(self.process.pid)

    @property
    def peak_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) // 1024

    def post(self, body, path="/v1/traces"):
        kind = "json" if body.startswith((b"{", b"[")) else "x-protobuf"
        headers = {"content-type": f"application/{kind}"}
        if path == "/v1/traces":
            body, headers["content-encoding"] = gzip.compress(body, 1), "gzip"
        return httpx.post(self.url + path, content=body, headers=headers, timeout=120)

    def call(self, body):
        address = "127.0.0.1:" + re.search(r"gRPC on port (\d+)", self.log)[1]
        with grpc.insecure_channel(address) as channel:
            return ExportTraceServiceResponse.FromString(channel.unary_unary(EXPORT)(body))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Capped(tmp_path_factory.mktemp("limits") / "store", "--role", "ingest") as server:
        yield server
        assert server.peak_mib < 700  # parsed whole, most of these requests take over 1,000


def spans(trace, numbers):
    return b"".join(wire.span(trace, number) for number in numbers)


def nested(depth):
    value = b""
    for _ in range(depth):
        value = wire.field(5, wire.field(1, value))
    return wire.field(9, wire.field(1, b"deep") + wire.field(2, value))


def with_value(size):
    return wire.attribute("note", b"x" * size)


TOO_LARGE = {
    "over 50,000 spans": lambda: wire.request(b"\x12\x00" * 30 * MIB),
    "over 50,000 spans or logs": lambda: b"\x0a\x00" * 30 * MIB,
    "over 256 KiB": lambda: wire.request(spans(1, [1]), wire.field(1, with_value(MIB))),
    "once for each scope": lambda: wire.field(
        1, wire.field(1, wire.field(1, with_value(200_000))) + b"\x12\x00" * 100_000
    ),
}


@pytest.mark.parametrize("limit", TOO_LARGE)
def test_a_request_that_is_too_large_is_refused_for_good_on_both_ports(server, limit):
    body = TOO_LARGE[limit]()
    response = server.post(body)
    assert response.status_code == 413
    assert limit in Status.FromString(response.content).message
    with pytest.raises(grpc.RpcError, match=limit) as refusal:
        server.call(body)
    assert refusal.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED


def test_json_is_measured_before_it_is_parsed(server):
    large_resource = otlp.request({}, service="x" * MIB)
    decisions = [{"agent": "a", "case": "c", "tool": "x" * 10_000, "times": 100}] * 20
    for response, status, limit in [
        (server.post(b"[" + b"{}," * 20 * MIB + b"{}]"), 413, "over 2,000,000 values"),
        (server.post(json.dumps(otlp.request(*[{}] * 50_001)).encode()), 413, "over 50,000 spans"),
        (server.post(json.dumps(large_resource).encode()), 413, "over 256 KiB"),
        (server.post(b"[" * MIB), 400, "depth limit"),
        (server.post(json.dumps(decisions).encode(), "/v1/decisions"), 413, "over 16 MiB"),
    ]:
        assert response.status_code == status
        assert limit in response.json()["message"]
    assert server.post(json.dumps({"text": '\\",[{' * MIB}).encode()).status_code == 200


@pytest.mark.parametrize(
    ("limit", "content"),
    [
        ("over 32 MiB", lambda: wire.field(9, with_value(32 * MIB))),
        ("over 1,000,000 fields", lambda: b"\x4a\x00" * 15 * MIB),
        ("over 1,000,000 fields", lambda: wire.field(11, b"\x1a\x00" * 15 * MIB)),
        ("over 100 levels deep", lambda: nested(50)),
    ],
)
def test_a_span_that_is_too_large_costs_no_other(server, limit, content):
    good = wire.span(2, 1, nested(48) + wire.field(9, with_value(3 * MIB)))
    answer = server.call(wire.request(wire.span(2, 2, content()) + good)).partial_success
    assert answer.rejected_spans == 1
    assert limit in answer.error_message


def test_a_full_trace_is_refused_on_any_port_and_others_are_not(server):
    assert server.post(wire.request(spans(3, range(1, 50_001)))).content == b""
    answer = server.call(wire.request(spans(3, [50_001, 50_002]) + spans(4, [1]))).partial_success
    assert answer.rejected_spans == 2
    assert "limit of 50,000 spans" in answer.error_message


def test_past_the_rate_a_sender_is_told_to_wait_and_nothing_acknowledged_is_lost(workspace):
    workspace.configure("[store]\nmax_spans_per_second = 1")
    with Capped(workspace.store.root, "--config", workspace.config_file) as server:
        burst = wire.request(spans(1, range(2, 1_000)) + wire.span(1, 1, RUN))
        assert server.post(burst).status_code == 200
        response = server.post(wire.request(wire.span(2, 1, RUN)))
        with pytest.raises(grpc.RpcError, match="limit of 1 a second") as refusal:
            server.call(wire.request(wire.span(3, 1, RUN)))

    assert response.status_code == 429
    assert 1 < int(response.headers["retry-after"]) <= 989
    assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE
    status = Status.FromString(dict(refusal.value.trailing_metadata())["grpc-status-details-bin"])
    assert 1 < RetryInfo.FromString(status.details[0].value).retry_delay.seconds <= 989
    assert sql(workspace.store.root, "SELECT count(*) AS runs FROM runs") == [{"runs": 1}]


def test_the_rate_allows_ten_seconds_worth_at_once_and_counts_only_what_was_stored():
    now = [0.0]
    admission = Admission(StoreSettings(max_spans_per_second=10), lambda: now[0])
    batch = read_protobuf(wire.request(spans(1, range(1, 51))))
    for _ in range(2_000):  # as when the disk is full
        admission.trim(batch)
    for _ in range(3):
        admission.check_rate()
        admission.count_stored(batch)
    with pytest.raises(RetryLater) as later:
        admission.check_rate()
    assert (later.value.wait_s, batch.accepted) == (5, 50)
    now[0] = 5
    admission.check_rate()


def test_a_log_past_a_limit_is_counted_or_refused_and_an_ordinary_one_is_no_fault(
    workspace, monkeypatch
):
    def logs(*records):
        return {"resourceLogs": [{"scopeLogs": [{"logRecords": list(records)}]}]}

    monkeypatch.setattr(limits, "MAX_SPAN_BYTES", 2 * MIB)
    monkeypatch.setitem(MAX_OF_A_TRACE, "log", 1)
    ordinary = {"traceId": "ab" * 16, "spanId": "cd" * 8}
    event = {**ordinary, "eventName": "gen_ai.choice"}
    large = {**event, "body": {"stringValue": "x" * 3 * MIB}}
    garbled = {**ordinary, "timeUnixNano": "the application's own words"}
    batch = read_json(logs(ordinary, event, event, large, garbled), kind=LogBatch)
    Admission().trim(batch)
    with FactWriter(workspace.store) as writer:
        writer.commit(facts_of(batch, b"request", Masker(Privacy())))

    assert workspace.report()["notes"] == [
        "2 logs left out: the trace has reached the limit of 1 logs",
        "1 log left out: the log is malformed",
        "1 log left out: the log is too large: it is over 2 MiB",
    ]
    file = workspace.folder / "logs.json"
    file.write_text(json.dumps(logs(ordinary, event)))
    import_files(workspace.store, [file])
    file.write_text(json.dumps(logs(ordinary, large)))
    with pytest.raises(InputError, match=r"logs\.json.*the log is too large"):
        import_files(workspace.store, [file])


def test_import_names_the_file_and_the_limit(workspace):
    scattered = (otlp.request(*[{"traceId": "ab" * 16, "spanId": "cd" * 8}] * 25_001),) * 2
    member = gzip.compress(b"x" * 16 * MIB, 1)
    files = {
        "has over 50,000 spans": gzip.compress("\n".join(map(json.dumps, scattered)).encode()),
        "is over 256 MiB": member * 1_000,
        "over 20,000,000 values": gzip.compress(b"[" + b"{}," * 20 * MIB + b"{}]", 1),
        "at most 50000 items": gzip.compress(
            json.dumps({"messages": [{"role": "user"}] * 50_001}).encode()
        ),
    }
    for limit, content in files.items():
        (workspace.folder / "large.jsonl.gz").write_bytes(content)
        command = [*COMMAND, "import", "large.jsonl.gz", *workspace.options]
        done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)
        assert done.returncode == 2, done.stderr
        assert re.search(f"large.jsonl.gz.*{limit}", done.stderr)
