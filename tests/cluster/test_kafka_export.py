import os
import subprocess
import sys
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from shadowloop.records.kafka import KafkaSettings
from shadowloop.sdk import errors
from shadowloop.sdk.export import kafka as exporter
from tests.support.kafka_ingest import ingesting, own_names
from tests.support.processes import eventually
from tests.support.relay import Relay
from tests.support.workspace import Workspace

FORKING_AGENT = """
import multiprocessing, os, sys
import shadowloop as sl

sl.configure()

@sl.agent(name="support")
def handle(case):
    sl.annotate(case=case)

handle("before")
assert sl.flush(60)
handle("queued at the fork")
if (child := os.fork()) == 0:
    handle("child")
    sys.exit(0 if sl.flush(60) else 1)
assert os.waitpid(child, 0)[1] == 0
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(handle, ["pool"])
sl.decision(agent="support", case="operator", tool="refund")
handle("at exit")
"""


@pytest.fixture
def export(kafka, monkeypatch):
    """Points the SDK at a new topic. Gives the topic, and a tracer of other people's spans."""
    provider = TracerProvider(shutdown_on_exit=False)

    def configure(topic_settings=None, brokers=kafka.brokers, **variables):
        topic = kafka.new_topic(3, topic_settings)
        for name, value in own_names("unused:1", topic=topic, **variables).items():
            monkeypatch.setenv(name, value)
        sl.configure(kafka=brokers, tracer_provider=provider)
        return topic, provider.get_tracer("test")

    yield configure
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    sl.configure(tracer_provider=provider)
    eventually(lambda: not [t for t in threading.enumerate() if "shadowloop-network" in t.name])


def spans_of(message):
    request = ExportTraceServiceRequest.FromString(message.value)
    return [
        s
        for resource in request.resource_spans
        for scope in resource.scope_spans
        for s in scope.spans
    ]


def trace(tracer, *sizes):
    """A root, and a child of each size whose text does not compress to less than half."""
    with tracer.start_as_current_span("root"):
        for size in sizes:
            tracer.start_span("child", attributes={"text": os.urandom(size // 2).hex()}).end()


def test_messages_hold_one_trace_each_and_keep_under_the_limit(kafka, export):
    topic, tracer = export(max_message_bytes=20_000)
    for _ in range(3):
        trace(tracer, *[6000] * 10)

    assert sl.flush(60)
    messages = kafka.messages(topic)
    assert sum(len(spans_of(message)) for message in messages) == sl.stats().delivered == 33
    assert max(len(message.value) for message in messages) < 20_000
    assert all(
        message.key == s.trace_id.hex().encode() for message in messages for s in spans_of(message)
    )
    assert len({(message.key, message.partition) for message in messages}) == 3


def test_a_span_that_the_broker_refuses_is_counted_and_costs_no_other(kafka, export, caplog):
    topic, tracer = export({"max.message.bytes": "30000"})
    trace(tracer, 20_000, 200_000, 20_000, 20_000, 20_000)

    assert not sl.flush(60)
    assert (sl.stats().delivered, sl.stats().dropped, sl.stats().queued) == (5, 1, 0)
    assert sum(len(spans_of(message)) for message in kafka.messages(topic)) == 5
    assert "raise max.message.bytes" in caplog.text


def test_a_span_over_the_limit_goes_if_it_compresses(kafka, export):
    topic, tracer = export()
    tracer.start_span("long", attributes={"text": "a long context " * 100_000}).end()

    assert sl.flush(60)
    assert [len(message.value) > 1_500_000 for message in kafka.messages(topic)] == [True]


def test_the_agent_goes_on_while_the_broker_hangs_and_flush_says_so(kafka, export):
    with Relay(int(kafka.brokers.rpartition(":")[2])) as relay:
        relay.stall()
        topic, tracer = export(brokers=[relay.address])
        trace(tracer, 10)
        assert not sl.flush(0.3)
        assert (sl.stats().delivered, sl.stats().queued) == (0, 2)
        relay.restore()
        assert sl.flush(60)
    assert sum(len(spans_of(message)) for message in kafka.messages(topic)) == 2


def test_spans_are_kept_until_a_broker_comes(kafka, export, monkeypatch, caplog):
    monkeypatch.setattr(exporter, "FIND_TOPIC_S", 0)
    monkeypatch.setattr(errors, "_warned", set())
    with Relay(int(kafka.brokers.rpartition(":")[2])) as relay:
        relay.cut()
        topic, tracer = export(brokers=relay.address)
        trace(tracer, 10)
        eventually(lambda: f"the topic {topic} is not found" in caplog.text)
        assert not sl.flush(0)
        assert (sl.stats().dropped, sl.stats().queued) == (0, 2)
        relay.restore()
        assert sl.flush(60)
    assert sum(len(spans_of(message)) for message in kafka.messages(topic)) == 2
    assert f"cannot connect to Kafka at {relay.address}" in caplog.text


def test_forks_decisions_and_the_last_spans_reach_the_store(kafka, tmp_path):
    variables = own_names(kafka.brokers)
    settings, workspace = KafkaSettings.from_environment(variables), Workspace(tmp_path)
    kafka.create_topic(settings.topic, 2)

    agent = subprocess.run(
        [sys.executable, "-c", FORKING_AGENT],
        env={**os.environ, **variables, "SHADOWLOOP_EXPORT": "kafka"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (agent.returncode, agent.stderr) == (0, "")
    with ingesting(workspace, settings) as ingest:
        eventually(lambda: ingest.settled() == 6)

    assert len(kafka.messages(settings.topic)) == 6
    assert dict(workspace.rows("SELECT case_id, source FROM runs")) == {
        **dict.fromkeys(["before", "queued at the fork", "child", "pool", "at exit"], "live"),
        "operator": "human",
    }
