from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kafka import TopicPartition, errors

from shadowloop.server.kafka.consumer import GroupConsumer, OffsetTracker

FIRST, SECOND = TopicPartition("work", 0), TopicPartition("work", 1)


@pytest.fixture
def client(monkeypatch):
    """A client that has offset 5 of the first partition and offset 7 of the second."""
    client = Mock(paused=set)
    client.poll.return_value = {
        FIRST: [SimpleNamespace(offset=5)],
        SECOND: [SimpleNamespace(offset=7)],
    }
    monkeypatch.setattr("shadowloop.server.kafka.consumer.connect", lambda *_, **__: client)
    return client


def commits(client):
    return [
        {partition: each.offset for partition, each in call.args[0].items()}
        for call in client.commit.call_args_list
    ]


@given(st.permutations(range(8)))
def test_an_offset_passes_only_what_is_finished(order):
    tracker = OffsetTracker()
    issued = [tracker.issue(offset) for offset in range(8)]
    for done, offset in enumerate(order, start=1):
        issued[offset].close()
        assert tracker.advance() == min(order[done:], default=8)


def test_the_work_of_a_partition_that_moved_is_dropped_and_not_committed(client):
    consumer = GroupConsumer(None, "group", print)
    (_, moved), (_, kept) = consumer.poll()
    consumer.on_partitions_assigned({SECOND})
    consumer.commit()
    assert (moved.is_open, kept.is_open, commits(client)) == (False, True, [{SECOND: 7}])


def test_a_member_that_is_cut_off_gives_up_its_open_work(client):
    consumer = GroupConsumer(None, "group", print)
    acks = [ack for _, ack in consumer.poll()]
    client.commit.side_effect = errors.KafkaConnectionError
    with pytest.raises(errors.KafkaError):
        consumer.commit()
    consumer.close()
    assert not any(ack.is_open for ack in acks)


def test_finished_work_is_committed_and_counted_once_after_an_outage(client):
    counted = []
    consumer = GroupConsumer(None, "group", print, lambda *count: counted.append(count))
    for _, ack in consumer.poll():
        ack.close("stored")
    client.commit.side_effect = [errors.KafkaConnectionError, None]
    for _ in range(3):
        consumer.commit()
    assert commits(client) == [{FIRST: 6, SECOND: 8}] * 2
    assert counted == [("work", "stored", 1)] * 2
