"""The dead-letter topic, which lists the messages that could not be read, and erasure from it."""

import base64
import json
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition, errors

from shadowloop.records.base import derive_id
from shadowloop.records.kafka import KafkaSettings
from shadowloop.sdk.export.kafka_clients import Producer, Report, connect, open_producer
from shadowloop.server.facts.fact import Fact
from shadowloop.server.facts.outcomes import DEAD_LETTER_REASON, Rejection
from shadowloop.server.receivers.kafka.member import OPTIONS, Message, partition_of
from shadowloop.server.storage.state_files import Erased

# A dead letter says where a message that cannot be read lies, and why it was refused.
#
# It holds nothing of the message, which cannot be masked and says nothing of whom it is about.


DELIVERY_S = 20


class DeadLetter(NamedTuple):
    message: Message
    cause: str

    @property
    def origin(self) -> str:
        return f"{self.message.topic}/{self.message.partition}/{self.message.offset}"

    def as_fact(self) -> Fact:
        """The same however often the message is read, so the report counts it once."""
        request = derive_id(self.origin, self.message.value or b"")
        return Rejection(request=request, reason=DEAD_LETTER_REASON, spans=1).as_fact()


class DeadLetterTopic:
    def __init__(self, settings: KafkaSettings, report: Report) -> None:
        self._settings = settings
        self._report = report
        self._producer: Producer | None = None

    def send(self, letters: Sequence[DeadLetter]) -> None:
        """Returns when the brokers have them all. Raises `KafkaError`."""
        try:
            sendings = [self._send(letter) for letter in letters]
        except (errors.KafkaTimeoutError, errors.UnknownTopicOrPartitionError):
            self._create_topic()
            sendings = [self._send(letter) for letter in letters]
        for sending in sendings:
            sending.get(DELIVERY_S)

    def close(self) -> None:
        if self._producer is not None:
            self._producer.abandon()

    def _send(self, letter: DeadLetter) -> Any:
        settings, message = self._settings, letter.message
        if self._producer is None:
            self._producer = open_producer(settings, self._report, DELIVERY_S)
        self._producer.partitions_for(settings.dead_letter_topic)
        told = {
            "cause": letter.cause,
            "topic": message.topic,
            "partition": message.partition,
            "offset": message.offset,
            "timestamp": message.timestamp,
            "group": settings.group,
            "omitted_bytes": len(message.value or b""),
        }
        headers = [(f"shadowloop.{name}", str(each).encode()) for name, each in told.items()]
        return self._producer.send(settings.dead_letter_topic, b"", letter.origin.encode(), headers)

    def _create_topic(self) -> None:
        """With the brokers' defaults. Where that is not allowed, the next send says so."""
        refusals = (errors.TopicAlreadyExistsError, errors.AuthorizationError)
        admin = connect(KafkaAdminClient, self._settings, self._report)
        with closing(admin), suppress(*refusals):
            admin.create_topics([self._settings.dead_letter_topic])


# Erase from the dead letters of release 0.1.0, each of which holds a copy of its message.
#
# Kafka deletes only from the start of a partition. So the letters up to the last one that must go
# are written again, whole or emptied, and then the old ones are deleted.


_ORIGIN_HEADERS = {
    f"shadowloop.{name}" for name in ("topic", "partition", "offset", "timestamp", "group")
}
# The first bytes of gzip, zlib, zstd, LZ4 and Snappy.
_COMPRESSED = (b"\x1f\x8b", b"x\x01", b"x\x9c", b"x\xda", b"(\xb5/\xfd", b'\x04"M\x18', b"\xff\x06")
_HEX_TRACE_ID = re.compile(rb"\b[0-9a-fA-F]{32}\b")
_BASE64_TRACE_ID = re.compile(rb'"([A-Za-z0-9+/]{22}==)"')
_PROTOBUF_TRACE_ID = re.compile(rb"(?=[\x0a\x4a]\x10(.{16}))", re.DOTALL)  # of a span or a log


def is_about(letter: Message, ids: Collection[str], erased: Erased) -> bool:
    """Return whether the letter holds one of these ids or an erased trace, or may hide one."""
    value = letter.value or b""
    own = {*_ORIGIN_HEADERS, "shadowloop.omitted_bytes"}
    if not value and all(name in own or name == "shadowloop.cause" for name, _ in letter.headers):
        return False
    if value.startswith(_COMPRESSED):
        return True
    content = b"\n".join(
        [value, *(each or b"" for name, each in letter.headers if name not in own)]
    )
    spellings = (spelling for each in ids for spelling in (each, json.dumps(each)[1:-1]))
    if any(spelling.encode(errors="replace") in content for spelling in spellings):
        return True
    traces = {
        *(each.decode().lower() for each in _HEX_TRACE_ID.findall(content)),
        *(base64.b64decode(each).hex() for each in _BASE64_TRACE_ID.findall(content)),
        *(each.hex() for each in _PROTOBUF_TRACE_ID.findall(content)),
    }
    return any(map(erased.covers, traces))


def empty_dead_letters(
    settings: KafkaSettings, goes: Callable[[Message], bool], *, dry_run: bool = False
) -> int:
    """Leave only its origin of each letter that `goes`, and return their number.

    Raises `ConnectionError`. It deletes nothing before all that stays has been written again.
    """
    causes: deque[str] = deque(maxlen=1)
    try:
        return _empty(settings, goes, causes.append, dry_run)
    except errors.AuthorizationError:
        cause = "this user needs Read, Write and Delete on it"
    except errors.KafkaError as error:
        cause = causes.pop() if causes else f"Kafka at {settings.address} says {error!r}"
    raise ConnectionError(f"cannot erase from the topic {settings.dead_letter_topic}: {cause}")


def _empty(
    settings: KafkaSettings, goes: Callable[[Message], bool], report: Report, dry_run: bool
) -> int:
    topic = settings.dead_letter_topic
    with closing(connect(KafkaAdminClient, settings, report)) as admin:
        [described] = admin.describe_topics([topic])
        fault = errors.for_code(described["error_code"])
        if fault is errors.UnknownTopicOrPartitionError:
            return 0
        if fault is not errors.NoError:
            raise fault(topic)
        partitions = [TopicPartition(topic, n) for n in range(len(described["partitions"]))]
        options = {**OPTIONS, "auto_offset_reset": "earliest"}
        with closing(connect(KafkaConsumer, settings, report, **options)) as consumer:
            going, ends = 0, {}
            for letter in filter(goes, _letters(consumer, consumer.end_offsets(partitions))):
                going += 1
                ends[partition_of(letter)] = letter.offset + 1
            if going and not dry_run:
                # This deletes nothing, and fails for a user who may not delete.
                admin.delete_records(dict.fromkeys(ends, 0))
                _write_again(settings, _letters(consumer, ends), goes, report)
                admin.delete_records(ends)
    return going


def _letters(consumer: Any, ends: Mapping[TopicPartition, int]) -> Iterator[Message]:
    for partition, end in ends.items():
        consumer.assign([partition])
        consumer.seek_to_beginning(partition)
        deadline = time.monotonic() + DELIVERY_S
        while (consumer.position(partition, timeout_ms=1000 * DELIVERY_S) or 0) < end:
            if letters := consumer.poll(timeout_ms=200).get(partition):
                yield from (letter for letter in letters if letter.offset < end)
                deadline = time.monotonic() + DELIVERY_S
            if time.monotonic() > deadline:
                raise errors.KafkaTimeoutError(f"partition {partition.partition} cannot be read")


def _write_again(
    settings: KafkaSettings,
    letters: Iterator[Message],
    goes: Callable[[Message], bool],
    report: Report,
) -> None:
    """Each keeps its timestamp, by which the topic's retention goes."""
    producer = open_producer(settings, report, DELIVERY_S)
    try:
        with suppress(errors.KafkaTimeoutError):  # it waits only a second, and `send` asks again
            producer.partitions_for(settings.dead_letter_topic)
        for letter in letters:
            value, headers = letter.value or b"", letter.headers
            if goes(letter):
                value, headers = b"", [each for each in headers if each[0] in _ORIGIN_HEADERS]
                headers.append(("shadowloop.cause", b"erased"))
            place = letter.partition, letter.timestamp
            producer.send(letter.topic, value, letter.key, headers, *place).get(DELIVERY_S)
    finally:
        producer.abandon()
