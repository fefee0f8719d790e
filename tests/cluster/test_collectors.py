"""The configurations in collectors/, run by the real OpenTelemetry Collector."""

import gzip
import os
import random
import subprocess
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain

import grpc
import pytest
from kafka.partitioner import murmur2
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

from tests.support import otlp
from tests.support.otel_collector import CONFIGURATIONS, OtelCollector, command
from tests.support.processes import Serve, eventually
from tests.support.relay import Relay
from tests.support.services import free_port
from tests.support.workspace import Workspace

TOKEN = "0123456789012345678901234"
COMBINATIONS = [
    ["beside.yaml"],
    ["kafka.yaml"],
    ["kafka.yaml", "kafka-large.yaml", "kafka-tls.yaml", "kafka-sasl.yaml"],
    ["beside.yaml", "kafka.yaml", "kafka-beside.yaml"],
]
DROP_AT_ONCE = [
    f"--set=exporters.otlp_grpc/handover.{setting}"
    for setting in ("retry_on_failure.enabled=false", "wait_for_ready=true")
]


def trace(number):
    return f"{number:032x}"


def run(number, steps=1, prompt_bytes=100):
    """The spans of one run. Its prompts do not compress to less than half."""
    chance = random.Random(number)
    spans = [otlp.span(1, 0, 0, 9, otlp.agent(), trace=trace(number))]
    for step in range(steps):
        prompt = [otlp.text("user", chance.randbytes(prompt_bytes // 2).hex())]
        spans.append(otlp.span(2 + step, 1, 1, 2, otlp.chat(prompt), trace=trace(number)))
    return spans


def event(number):
    record = {
        "traceId": trace(number),
        "spanId": f"{2:016x}",
        "eventName": "gen_ai.choice",
        "body": otlp.any_value({"index": 0, "message": {"content": "Hello."}}),
    }
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]}


def ids(spans):
    return Counter((span["traceId"], span["spanId"]) for span in spans)


def ids_in(requests):
    return Counter(
        (span.trace_id.hex(), span.span_id.hex())
        for request in requests
        for resource in ExportTraceServiceRequest.FromString(request).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    )


def send(collector, spans):
    collector.post("traces", otlp.request(*spans)).raise_for_status()
    return spans


class BackEnd(ThreadingHTTPServer):
    """Stands for the user's present back end: it keeps every request, by its path."""

    def __init__(self):
        self.requests = requests = defaultdict(list)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                requests[self.path].append(gzip.decompress(body))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    @property
    def spans(self):
        return ids_in(list(self.requests["/v1/traces"]))


@pytest.fixture
def back_end():
    with BackEnd() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def received(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("beside"))


@pytest.fixture(scope="module")
def serve(received):
    tokens = {"SHADOWLOOP_SEND_TOKENS": TOKEN, "SHADOWLOOP_READ_TOKENS": TOKEN[::-1]}
    with Serve(received.store.root, env=os.environ | tokens) as server:
        yield server


@pytest.fixture
def relays(serve, back_end):
    port = int(serve.url.rpartition(":")[2])
    with Relay(back_end.server_port) as one, Relay(port) as other:
        yield {"backend": one, "shadowloop": other}


def beside(folder, relays, *flags, token=TOKEN, **more):
    return OtelCollector(
        folder,
        "beside.yaml",
        *flags,
        BACKEND_ENDPOINT=relays["backend"].url,
        SHADOWLOOP_ENDPOINT=relays["shadowloop"].url,
        SHADOWLOOP_SEND_TOKEN=token,
        **more,
    )


def to_kafka(folder, brokers, topic, *names, **more):
    return OtelCollector(
        folder,
        "kafka.yaml",
        *names,
        SHADOWLOOP_KAFKA_BROKERS=brokers,
        SHADOWLOOP_KAFKA_TOPIC=topic,
        **more,
    )


def delivered(collector, exporter, count):
    name = "otelcol_exporter_sent_spans"
    eventually(lambda: collector.metric(name, exporter=exporter) >= count)


def dropped(collector):
    return collector.metric("otelcol_exporter_send_failed_spans", exporter="otlp_grpc/handover")


def handed_over(collector, count):
    name = "otelcol_exporter_sent_spans"
    eventually(
        lambda: collector.metric(name, exporter="otlp_grpc/handover") + dropped(collector) == count
    )


def stored_steps(received, numbers):
    runs = received.dicts("SELECT trace_id, steps FROM runs")
    return sum(run["steps"] for run in runs if int(run["trace_id"], 16) in numbers)


def in_topic(kafka, topic):
    return ids_in(message.value for message in kafka.messages(topic))


def test_every_configuration_is_in_a_combination_that_is_loaded():
    files = {path.name for path in CONFIGURATIONS.glob("*.yaml")}
    assert files == {"builder.yaml"}.union(*COMBINATIONS)


@pytest.mark.parametrize("names", COMBINATIONS, ids="+".join)
def test_the_collector_accepts(names):
    environment = {
        "BACKEND_ENDPOINT": "http://127.0.0.1:1",
        "SHADOWLOOP_KAFKA_BROKERS": "127.0.0.1:1,127.0.0.1:2",
        "SHADOWLOOP_KAFKA_SASL_MECHANISM": "SCRAM-SHA-512",
        "SHADOWLOOP_KAFKA_USERNAME": "agents",
        "SHADOWLOOP_KAFKA_PASSWORD": "0123",
    }
    if "kafka.yaml" not in names:
        environment["SHADOWLOOP_ENDPOINT"] = "http://127.0.0.1:1"
    done = subprocess.run(
        [*command(*names), "validate"], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_both_get_traces_and_logs_and_the_back_end_metrics_too(
    tmp_path, relays, received, back_end
):
    point = {"name": "load", "gauge": {"dataPoints": [{"asInt": "1"}]}}
    metrics = {"resourceMetrics": [{"scopeMetrics": [{"metrics": [point]}]}]}
    with beside(tmp_path, relays) as collector:
        sent = send(collector, run(1, steps=3))
        collector.post("logs", event(1)).raise_for_status()
        collector.post("metrics", metrics).raise_for_status()
        eventually(lambda: collector.metric("otelcol_exporter_sent_log_records") == 3)
        eventually(lambda: collector.metric("otelcol_exporter_sent_metric_points") == 1)
        eventually(lambda: collector.metric("otelcol_exporter_sent_spans") == 12)
        assert "Partial success" not in collector.log
    assert set(back_end.requests) == {"/v1/traces", "/v1/logs", "/v1/metrics"}
    assert back_end.spans == ids(sent)
    assert stored_steps(received, {1}) == 3


def test_spans_sent_with_a_wrong_token_are_counted_as_failed(tmp_path, relays, back_end):
    with beside(tmp_path, relays, token="wrong") as collector:
        sent = send(collector, run(3))
        name = "otelcol_exporter_send_failed_spans"
        eventually(lambda: collector.metric(name, exporter="otlp_http/shadowloop") == 2)
        delivered(collector, "otlp_http/backend", 2)
    assert back_end.spans == ids(sent)


@pytest.mark.parametrize(("end", "first"), [("stop", 100), ("kill", 200)])
def test_all_that_was_acknowledged_outlasts_the_collector(
    tmp_path, relays, received, back_end, end, first
):
    for relay in relays.values():
        relay.cut()
    numbers = range(first, first + 16)
    runs = [run(number, prompt_bytes=100_000) for number in numbers]
    with beside(tmp_path, relays) as collector:
        with ThreadPoolExecutor(len(runs)) as senders:
            sent = list(chain(*senders.map(lambda spans: send(collector, spans), runs)))
        getattr(collector, end)()
        for relay in relays.values():
            relay.restore()
        collector.start()
        delivered(collector, "otlp_http/backend", len(sent))
        eventually(lambda: stored_steps(received, numbers) == len(runs))
    assert back_end.spans == ids(sent)


@pytest.mark.parametrize(("how", "first"), [("cut", 300), ("stall", 400)])
def test_the_back_end_gets_everything_once_while_shadowloop_is_away_and_its_queue_full(
    tmp_path, relays, received, back_end, how, first
):
    getattr(relays["shadowloop"], how)()
    numbers, sent = range(first, first + 4), []
    with beside(tmp_path, relays, *DROP_AT_ONCE, COLLECTOR_QUEUE_BYTES=25_000) as collector:
        for number in numbers:
            sent += send(collector, run(number, prompt_bytes=10_000))
            delivered(collector, "otlp_http/backend", len(sent))
            handed_over(collector, len(sent))
        assert dropped(collector) == 4
        relays["shadowloop"].restore()
        delivered(collector, "otlp_http/shadowloop", 4)  # two runs fit in the queue
    assert back_end.spans == ids(sent)
    assert stored_steps(received, numbers) == 2


def test_a_full_queue_for_the_back_end_refuses_the_sender(tmp_path, relays, received):
    relays["backend"].cut()
    numbers, statuses = range(500, 503), []
    with beside(tmp_path, relays, COLLECTOR_QUEUE_BYTES=25_000) as collector:
        for number in numbers:
            request = otlp.request(*run(number, prompt_bytes=10_000))
            statuses.append(collector.post("traces", request).status_code)
            delivered(collector, "otlp_http/shadowloop", 2 * len(statuses))
    assert statuses == [200, 200, 503]
    assert stored_steps(received, numbers) == 3


def test_a_trace_and_its_logs_go_to_the_partition_of_its_id(tmp_path, kafka):
    topic, logs = kafka.new_topic(4), kafka.new_topic(4)
    runs = [run(number, steps=2) for number in range(1, 21)]
    with to_kafka(tmp_path, kafka.brokers, topic, SHADOWLOOP_KAFKA_LOGS_TOPIC=logs) as collector:
        for place in range(3):  # each run is spread over three batches
            send(collector, [spans[place] for spans in runs])
            delivered(collector, "kafka", 20 * (place + 1))
        collector.post("logs", event(7)).raise_for_status()
        eventually(lambda: collector.metric("otelcol_exporter_sent_log_records") == 1)

    def partition_of(number):
        return (murmur2(trace(number).encode()) & 0x7FFFFFFF) % 4

    messages = kafka.messages(topic)
    placed = Counter(
        (id, message.partition) for message in messages for id, _ in ids_in([message.value])
    )
    assert placed == {(trace(number), partition_of(number)): 3 for number in range(1, 21)}
    [log] = kafka.messages(logs)
    [resource] = ExportLogsServiceRequest.FromString(log.value).resource_logs
    assert resource.scope_logs[0].log_records[0].event_name == "gen_ai.choice"
    assert log.partition == partition_of(7)


def test_a_run_larger_than_a_message_is_split_and_only_a_larger_span_is_lost(tmp_path, kafka):
    topic = kafka.new_topic()
    long, (root, too_large) = run(1, steps=12, prompt_bytes=480_000), run(2, 1, 1_500_000)
    with to_kafka(tmp_path, kafka.brokers, topic) as collector:
        send(collector, [*long[:5], too_large, root, *long[5:]])
        delivered(collector, "kafka", 14)
        assert "single span exceeds the max size limit" in collector.log
    assert in_topic(kafka, topic) == ids([*long, root])


def test_a_span_of_megabytes_arrives_over_grpc_where_the_topic_allows_it(tmp_path, kafka):
    topic = kafka.new_topic(settings={"max.message.bytes": "16777216"})
    request = ExportTraceServiceRequest()
    span = request.resource_spans.add().scope_spans.add().spans.add()
    span.trace_id, span.span_id = b"t" * 16, b"s" * 8
    span.attributes.add(key="image").value.bytes_value = random.Random(0).randbytes(15_900_000)
    with (
        to_kafka(tmp_path, kafka.brokers, topic, "kafka-large.yaml") as collector,
        grpc.insecure_channel(f"127.0.0.1:{collector.ports['GRPC']}") as channel,
    ):
        TraceServiceStub(channel).Export(request)
        delivered(collector, "kafka", 1)
    [message] = kafka.messages(topic)
    assert span.attributes[0].value.bytes_value in message.value


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_what_waits_for_kafka_outlasts_the_collector(tmp_path, kafka, end):
    topic, sent = kafka.new_topic(2), []
    with to_kafka(tmp_path, f"127.0.0.1:{free_port()}", topic) as collector:
        for number in range(1, 11):
            sent += send(collector, run(number, steps=2, prompt_bytes=100_000))
        getattr(collector, end)()
    with to_kafka(tmp_path, kafka.brokers, topic) as collector:
        delivered(collector, "kafka", 30)
    assert in_topic(kafka, topic) == ids(sent)


def test_spans_wait_for_a_topic_that_is_not_there_yet(tmp_path, kafka):
    with to_kafka(tmp_path, kafka.brokers, "made-late") as collector:
        sent = send(collector, run(1))
        eventually(lambda: "UNKNOWN_TOPIC_OR_PARTITION" in collector.log)
        kafka.create_topic("made-late")
        delivered(collector, "kafka", 2)
    assert in_topic(kafka, "made-late") == ids(sent)


def test_a_full_queue_for_kafka_refuses_the_sender(tmp_path):
    nowhere = f"127.0.0.1:{free_port()}"
    with to_kafka(tmp_path, nowhere, "spans", COLLECTOR_QUEUE_BYTES=600_000) as collector:
        requests = [otlp.request(*run(number, 1, 250_000)) for number in (1, 2, 3)]
        assert [collector.post("traces", request).status_code for request in requests] == [
            200,
            200,
            503,
        ]
        assert collector.metric("otelcol_receiver_refused_spans") == 2
        size, capacity = (
            collector.metric(f"otelcol_exporter_queue_{gauge}", data_type="traces")
            for gauge in ("size", "capacity")
        )
        assert 500_000 < size < capacity == 600_000


def test_the_back_end_does_not_notice_that_kafka_is_away(tmp_path, back_end):
    sent = []
    with OtelCollector(
        tmp_path,
        *COMBINATIONS[-1],
        *DROP_AT_ONCE,
        BACKEND_ENDPOINT=back_end.url,
        SHADOWLOOP_KAFKA_BROKERS=f"127.0.0.1:{free_port()}",
        COLLECTOR_QUEUE_BYTES=600_000,
    ) as collector:
        for number in range(1, 5):
            sent += send(collector, run(number, 1, 250_000))
            delivered(collector, "otlp_http/backend", len(sent))
            handed_over(collector, len(sent))
        assert dropped(collector) == 4
    assert back_end.spans == ids(sent)
