"""The split chart's four pods as real processes, on real Kafka and S3."""

import base64
import time
import uuid
from contextlib import ExitStack, closing

from google.protobuf.json_format import ParseDict
from kafka import KafkaProducer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import otlp
from tests.support.chart import Rendered
from tests.support.pods import Pod, bearer
from tests.support.processes import eventually

TOKENS = {key: f"the-token-for-{key}-only" for key in ("send", "read", "gate", "metrics")}
METRICS = {
    "ingest": "shadowloop_kafka_lag{",
    "assemble": "shadowloop_assembly_lag_seconds",
    "shadow": "shadowloop_process_cpu_seconds_total",
    "web": "shadowloop_runs_total{",
}


def a_run(number):
    """It ends now, since only what ends after the workers' start is shadowed."""
    trace, now = f"{number:032x}", time.time() - otlp.START_NS / 1e9
    asked = otlp.chat([otlp.text("user", "I am ann@example.com")], otlp.text("assistant", "hello"))
    return otlp.request(
        otlp.span(1, None, now - 2, now, otlp.agent(), trace=trace),
        otlp.span(2, 1, now - 2, now - 1, asked, trace=trace),
    )


def as_protobuf(request):
    for span in request["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        for key in "traceId", "spanId", "parentSpanId":
            span[key] = base64.b64encode(bytes.fromhex(span[key])).decode()
    return ParseDict(request, ExportTraceServiceRequest()).SerializeToString()


def test_runs_from_kafka_and_http_are_stored_shadowed_and_shown(tmp_path, kafka, s3, models):
    # The broker is shared with other tests, so the topics and groups are this one's own.
    topics = ("topic", "logsTopic", "deadLetterTopic", "shadowTopic")
    names = {key: kafka.new_topic(2) for key in topics}
    names |= {key: uuid.uuid4().hex for key in ("group", "shadowGroup")}
    rendered = Rendered("split", values={"kafka": names})
    secrets = {
        "shadowloop-tokens": TOKENS,
        "shadowloop-mask": {"key": "a-long-key-for-the-pseudonyms"},
        "shadowloop-s3": s3.environment,
        "models": {"api-key": "the-models-key"},
        "alertmanager": {"url": "http://127.0.0.1:1"},
    }
    addresses = {
        "s3://shadowloop/production": s3.new_place(),
        "http://s3.storage.svc:8333": s3.url,
        "kafka.kafka.svc:9092": kafka.brokers,
        "http://models.models.svc:8000": models.root,
    }

    with ExitStack() as running:
        pods = {
            name: running.enter_context(Pod(rendered, name, tmp_path, secrets, addresses))
            for name in rendered.pods()
        }
        for pod in pods.values():
            pod.wait_until_ready()

        sent = pods["ingest"].client.post(
            "/v1/traces", json=a_run(1), headers=bearer(TOKENS["send"])
        )
        assert sent.status_code == 200
        with closing(KafkaProducer(bootstrap_servers=kafka.brokers)) as producer:
            producer.send(names["topic"], as_protobuf(a_run(2))).get(timeout=60)

        def compared():
            query = {"agent": "support", "candidate": "local"}
            gate_result = pods["web"].client.get(
                "/gate", params=query, headers=bearer(TOKENS["gate"])
            )
            return gate_result.raise_for_status().json()["conversations"]["compared"]

        eventually(lambda: compared() == 2, pause_s=0.5)
        for name, metric in METRICS.items():
            eventually(lambda name=name, metric=metric: metric in pods[name].scrape(), pause_s=0.5)

    assert {headers["Authorization"] for headers in models.headers} == {"Bearer the-models-key"}
    assert models.requests[0]["messages"][0]["content"].endswith("@masked.invalid")
