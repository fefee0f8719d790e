import json
import logging
import os
import threading

import pytest
from kafka import OffsetAndMetadata, TopicPartition
from kafka.admin import ConfigResource

from shadowloop.server.config.store import StoreSettings
from shadowloop.server.kafka.consumer import OPTIONS
from shadowloop.server.receivers.intake import Admission
from shadowloop.server.receivers.kafka import consumer, monitoring
from tests.support import otlp, wire
from tests.support.commands import output_of
from tests.support.kafka_ingest import (
    as_json,
    as_protobuf,
    committed,
    ingesting,
    own_names,
    own_settings,
    produce,
    produce_runs,
    run_span,
    stored_runs,
)
from tests.support.processes import eventually
from tests.support.removal import trace_of, turn_spans
from tests.support.workspace import Workspace

CARD = "4111 1111 1111 1111"


@pytest.fixture(autouse=True)
def quick(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "shadowloop")
    caplog.set_level(logging.CRITICAL, "kafka")
    caplog.handler.setLevel(logging.INFO)
    monkeypatch.setattr(monitoring, "INTERVAL_S", 0.2)
    monkeypatch.setattr(consumer, "_RETRY_S", 0.1)
    monkeypatch.setitem(OPTIONS, "heartbeat_interval_ms", 200)


@pytest.fixture
def settings(kafka):
    return own_settings(kafka.brokers)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def test_every_encoding_and_compression_is_stored_masked_in_one_commit(kafka, settings, workspace):
    kafka.create_topic(settings.topic)
    padding = {"note": f"card {CARD} " * 50}  # or the producer would not bother to compress
    for number, codec in enumerate([None, "gzip", "snappy", "lz4", "zstd"]):
        bodies = [
            as_protobuf(run_span(number, **padding)),
            as_json(run_span(5 + number, **padding)),
        ]
        produce(kafka, settings.topic, bodies, compression_type=codec)
    commits = []

    with ingesting(workspace, settings, commits.append) as ingest:
        eventually(lambda: ingest.settled() == 10)

    assert stored_runs(workspace) == list(range(10))
    assert [len(facts) for facts in commits] == [10]
    assert not any(CARD.encode() in fact.body for fact in ingest.facts)
    assert ingest.metric("spans_total", result="accepted") == committed(kafka, settings.group) == 10


def test_messages_wait_for_the_rate_and_a_full_trace_is_refused(kafka, settings, workspace):
    now, looks = [0.0], []
    admission = Admission(StoreSettings(max_spans_per_second=1), lambda: looks.append(1) or now[0])
    parts = [(1, range(1, 25_001)), (1, range(25_001, 50_001)), (1, [50_001]), (2, [1])]
    bodies = [wire.request(b"".join(wire.span(trace, n) for n in part)) for trace, part in parts]
    kafka.create_topic(settings.topic)
    produce(kafka, settings.topic, bodies)

    with ingesting(workspace, settings, admission=admission) as ingest:
        eventually(lambda: ingest.facts)
        looks.clear()
        eventually(lambda: len(looks) > 3)
        assert len(ingest.facts) <= 50_000
        now[0] = 25_000
        eventually(lambda: len(ingest.facts) >= 50_000)
        now[0] = 100_000
        eventually(lambda: ingest.settled() == 4)

    assert ingest.metric("spans_total", result="accepted") == 50_001
    assert ingest.metric("spans_total", result="refused") == 1


def test_a_backlog_is_stored_in_batches_of_a_bounded_size(kafka, settings, workspace, monkeypatch):
    monkeypatch.setattr(consumer, "BATCH_BYTES", 1)
    kafka.create_topic(settings.topic)
    produce_runs(kafka, settings.topic, range(100))
    commits = []

    with ingesting(workspace, settings, commits.append) as ingest:
        eventually(lambda: ingest.settled() == 100)

    assert max(map(len, commits)) <= OPTIONS["max_poll_records"] < 100
    assert len(ingest.facts) == 100


def test_topics_are_waited_for_and_logs_give_spans_their_content(
    kafka, settings, workspace, caplog
):
    event = {"eventName": "gen_ai.client.inference.operation.details", "traceId": otlp.TRACE}
    event["spanId"] = f"{2:016x}"
    reply = otlp.chat(reply=otlp.asks("refund", {"order": 7}))
    event["attributes"] = otlp.key_values(reply)
    ordinary = {"body": {"stringValue": "started"}}
    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": [event, ordinary]}]}]}
    spans = as_protobuf(otlp.span(1, 0, 0, 3, otlp.agent()), otlp.span(2, 1, 1, 2, otlp.chat()))

    with ingesting(workspace, settings) as ingest:
        eventually(lambda: f"has no topic {settings.topic}" in caplog.text)
        assert (ingest.metric("kafka_up"), ingest.metric("kafka_lag")) == (0, None)
        produce(kafka, kafka.create_topic(settings.topic), [spans])
        eventually(lambda: ingest.settled() == 1)
        produce(kafka, kafka.create_topic(settings.logs_topic), [json.dumps(logs).encode()])
        eventually(lambda: ingest.settled() == 2)
        with kafka.admin() as admin:
            admin.create_partitions({settings.topic: 2})
        eventually(lambda: ingest.metric("kafka_lag", topic=settings.topic, partition="1") == 0)
        produce(kafka, settings.topic, [spans, spans], partitions=2)
        eventually(lambda: ingest.settled() == 4)

    assert workspace.rows("SELECT tool, arguments FROM tool_calls") == [("refund", '{"order":7}')]
    assert caplog.text.count("has no topic") == 1


def test_poison_is_set_aside_and_counted_once(kafka, settings, workspace):
    kafka.create_topic(settings.topic)
    half_good = as_protobuf(run_span(1), {**run_span(2), "spanId": ""})
    bodies = [as_protobuf(run_span(0)), b"\xff not OTLP", half_good, b'{"resourceSpans": [']
    produce(kafka, settings.topic, bodies, headers=[("sender", b"shop")])

    with ingesting(workspace, settings) as ingest:
        eventually(lambda: (ingest.settled(), ingest.settled("dead_letter")) == (2, 2))
    first, second = kafka.messages(settings.dead_letter_topic)
    headers = dict(first.headers)
    assert (first.value, second.value) == (b"", b"")
    assert first.key == f"{settings.topic}/0/1".encode()
    assert int(headers.pop("shadowloop.timestamp")) == kafka.messages(settings.topic)[1].timestamp
    assert headers == {
        "shadowloop.omitted_bytes": b"10",
        "shadowloop.cause": b"the body is not an OTLP export request in protobuf",
        "shadowloop.topic": settings.topic.encode(),
        "shadowloop.partition": b"0",
        "shadowloop.offset": b"1",
        "shadowloop.group": settings.group.encode(),
    }

    # As after a crash between the store's commit and Kafka's.
    with kafka.admin() as admin:
        start = {TopicPartition(settings.topic, 0): OffsetAndMetadata(0, "", -1)}
        admin.alter_group_offsets(settings.group, start)
    with ingesting(workspace, settings) as ingest:
        eventually(lambda: ingest.settled("dead_letter") == 2)
    assert stored_runs(workspace) == [0, 1]
    assert [note for note in workspace.report()["notes"] if "left out" in note] == [
        "2 Kafka messages left out: see the dead-letter topic",
        "1 span left out: the span id must be 8 bytes, not all zero",
    ]


def test_no_offset_passes_poison_that_the_dead_letter_topic_lacks(
    kafka, settings, workspace, caplog
):
    kafka.create_topic(settings.topic)
    kafka.create_topic(settings.dead_letter_topic, settings={"max.message.bytes": "10"})
    produce(kafka, settings.topic, [b"\xff", as_protobuf(run_span(0))])

    with ingesting(workspace, settings) as ingest:
        eventually(lambda: "cannot write to the dead-letter topic" in caplog.text)
        assert committed(kafka, settings.group) == 0
        with kafka.admin() as admin:
            roomy = {"max.message.bytes": "100000"}
            admin.alter_configs([ConfigResource("TOPIC", settings.dead_letter_topic, roomy)])
        eventually(lambda: ingest.settled("dead_letter") == 1)

    assert committed(kafka, settings.group) == 2
    assert len(kafka.messages(settings.dead_letter_topic)) == 1


def test_erase_empties_the_first_releases_dead_letters_about_a_user_and_keeps_the_rest(
    kafka, workspace, monkeypatch
):
    for name, value in own_names(kafka.brokers).items():
        monkeypatch.setenv(name, value)
    topic = kafka.create_topic(os.environ["SHADOWLOOP_KAFKA_DEAD_LETTER_TOPIC"], 2)
    workspace.add_spans(*turn_spans("alice", **{"user.id": "u-17"}), *turn_spans("bob"))
    of_her_trace = as_protobuf(otlp.span(9, 1, 0, 1, {"said": "hers"}, trace=trace_of("alice")))
    bodies = [b"bob first", b"{ u-17 wrote", of_her_trace, b"bob last", b"of alice", b"carol"]
    produce(kafka, topic, bodies, partitions=2, headers=[("shadowloop.offset", b"7")])
    times = sorted(message.timestamp for message in kafka.messages(topic))

    said = output_of("erase", "--user", "u-17", "--json", *workspace.options)

    left = kafka.messages(topic)
    assert json.loads(said)["dead_letters"] == 3
    assert sorted(message.value for message in left) == [b""] * 3 + [
        b"bob first",
        b"bob last",
        b"carol",
    ]
    assert {dict(message.headers)["shadowloop.offset"] for message in left} == {b"7"}
    assert sorted(message.timestamp for message in left) == times


@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_store_that_is_away_through_a_rebalance_loses_nothing(
    kafka, settings, workspace, caplog, monkeypatch, fault
):
    monkeypatch.setitem(OPTIONS, "max_poll_interval_ms", 3000)
    kafka.create_topic(settings.topic, 4)
    produce_runs(kafka, settings.topic, range(20), partitions=4)
    tried, back = threading.Event(), threading.Event()

    def away(facts):
        tried.set()
        if not back.wait(120 if fault == "hangs" else 0):
            raise OSError("the bucket is away")

    def assignments():
        return [
            message.count("/") for message in caplog.messages if message.startswith("Reading from")
        ]

    with ingesting(workspace, settings, away) as first:
        try:
            assert tried.wait(60)
            produce_runs(kafka, settings.topic, range(20, 40), partitions=4)
            eventually(lambda: first.metric("kafka_lag") == 40)
            with ingesting(workspace, settings, lambda _: 1 / 0):
                eventually(lambda: assignments()[-2:] == [2, 2])
            eventually(lambda: assignments()[-1] == 4)
            assert committed(kafka, settings.group) == first.settled() == 0
        finally:
            back.set()
        eventually(lambda: first.metric("kafka_lag") == 0)

    assert stored_runs(workspace) == list(range(40))
    assert first.settled() == 40


def test_two_consumers_share_the_partitions_and_store_each_message_once(
    kafka, settings, workspace, caplog
):
    kafka.create_topic(settings.topic, 2)
    with ingesting(workspace, settings) as first:
        with ingesting(workspace, settings) as second:
            eventually(lambda: f"Reading from Kafka: {settings.topic}/1" in caplog.messages)
            produce_runs(kafka, settings.topic, range(20), partitions=2)
            eventually(lambda: first.settled() == second.settled() == 10)
        produce_runs(kafka, settings.topic, range(20, 30), partitions=2)
        eventually(lambda: first.settled() == 20)

    assert len(first.facts + second.facts) == 30
    assert stored_runs(workspace) == list(range(30))


@pytest.mark.parametrize(
    ("offset", "said"), [(2, "Kafka deleted 3 messages"), (99, "no longer reaches offset 99")]
)
def test_an_offset_that_kafka_lacks_is_said_loudly(
    kafka, settings, workspace, caplog, offset, said
):
    partition = TopicPartition(kafka.create_topic(settings.topic), 0)
    produce_runs(kafka, settings.topic, range(8))
    with kafka.admin() as admin:
        admin.alter_group_offsets(settings.group, {partition: OffsetAndMetadata(offset, "", -1)})
        admin.delete_records({partition: 5})

    with ingesting(workspace, settings) as ingest:
        eventually(lambda: ingest.settled() == 3)

    assert stored_runs(workspace) == [5, 6, 7]
    assert [record.levelname for record in caplog.records if said in record.message] == ["ERROR"]
    assert ingest.metric("kafka_offset_resets_total") == 1
