"""The dead-letter topic, which lists the messages that could not be read, and erasure from it."""

import base64
import json
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition, errors

from shadowloop.records.base import derive_id
from shadowloop.records.kafka import KafkaSettings
from shadowloop.sdk.export.kafka_clients import Producer, Report, connect, open_producer
from shadowloop.server.facts.fact import Fact
from shadowloop.server.facts.outcomes import DEAD_LETTER_REASON, Rejection
from shadowloop.server.kafka.consumer import OPTIONS, Message
from shadowloop.server.kafka.topics import DELIVERY_S, ConnectionErrors, ensure_topic
from shadowloop.server.storage.state_files import Erased

_ORIGIN_HEADERS = {
    f"shadowloop.{name}" for name in ("topic", "partition", "offset", "timestamp", "group")
}
# The first bytes of gzip, zlib, zstd, LZ4 and Snappy.
_COMPRESSED = (b"\x1f\x8b", b"x\x01", b"x\x9c", b"x\xda", b"(\xb5/\xfd", b'\x04"M\x18', b"\xff\x06")
_HEX_TRACE_ID = re.compile(rb"\b[0-9a-fA-F]{32}\b")
_BASE64_TRACE_ID = re.compile(rb'"([A-Za-z0-9+/]{22}==)"')
# This is the trace id field of a span or of a log record.
_PROTOBUF_TRACE_ID = re.compile(rb"(?=[\x0a\x4a]\x10(.{16}))", re.DOTALL)


class DeadLetter(NamedTuple):
    """A record of where an unreadable message lies, and why it was refused.

    It holds nothing of the message, which cannot be masked and does not say whom it is about.
    """

    message: Message
    cause: str

    @property
    def origin(self) -> str:
        return f"{self.message.topic}/{self.message.partition}/{self.message.offset}"

    def as_fact(self) -> Fact:
        """Return a rejection that is the same each time the message is read, so it counts once."""
        request = derive_id(self.origin, self.message.value or b"")
        return Rejection(request=request, reason=DEAD_LETTER_REASON, spans=1).as_fact()


class DeadLetterTopic:
    """A producer for the dead-letter topic, which it creates if that is missing."""

    def __init__(self, settings: KafkaSettings, report: Report) -> None:
        self._settings = settings
        self._report = report
        self._producer: Producer | None = None

    def send(self, letters: Sequence[DeadLetter]) -> None:
        """Send the letters, and return when the brokers have them all. Raises `KafkaError`."""
        try:
            futures = [self._send(letter) for letter in letters]
        except (errors.KafkaTimeoutError, errors.UnknownTopicOrPartitionError):
            with suppress(errors.AuthorizationError):  # If that is refused, the next send fails.
                ensure_topic(self._settings, self._report, self._settings.dead_letter_topic)
            futures = [self._send(letter) for letter in letters]
        for future in futures:
            future.get(DELIVERY_S)

    def close(self) -> None:
        if self._producer is not None:
            self._producer.abandon()

    def _send(self, letter: DeadLetter) -> Any:
        settings, message = self._settings, letter.message
        if self._producer is None:
            self._producer = open_producer(settings, self._report, DELIVERY_S)
        self._producer.partitions_for(settings.dead_letter_topic)
        details = {
            "cause": letter.cause,
            "topic": message.topic,
            "partition": message.partition,
            "offset": message.offset,
            "timestamp": message.timestamp,
            "group": settings.group,
            "omitted_bytes": len(message.value or b""),
        }
        headers = [(f"shadowloop.{name}", str(value).encode()) for name, value in details.items()]
        return self._producer.send(settings.dead_letter_topic, b"", letter.origin.encode(), headers)


def is_about(letter: Message, ids: Collection[str], erased: Erased) -> bool:
    """Return whether the letter holds one of these ids or an erased trace, or may hide one."""
    value = letter.value or b""
    own_headers = {*_ORIGIN_HEADERS, "shadowloop.omitted_bytes"}
    if not value and all(
        name in own_headers or name == "shadowloop.cause" for name, _ in letter.headers
    ):
        return False
    if value.startswith(_COMPRESSED):
        return True
    content = b"\n".join(
        [
            value,
            *(
                header_value or b""
                for name, header_value in letter.headers
                if name not in own_headers
            ),
        ]
    )
    spellings = (spelling for id_ in ids for spelling in (id_, json.dumps(id_)[1:-1]))
    if any(spelling.encode(errors="replace") in content for spelling in spellings):
        return True
    traces = {
        *(match.decode().lower() for match in _HEX_TRACE_ID.findall(content)),
        *(base64.b64decode(match).hex() for match in _BASE64_TRACE_ID.findall(content)),
        *(match.hex() for match in _PROTOBUF_TRACE_ID.findall(content)),
    }
    return any(map(erased.covers, traces))


def empty_dead_letters(
    settings: KafkaSettings, should_erase: Callable[[Message], bool], *, dry_run: bool = False
) -> int:
    """Reduce each letter that `should_erase` selects to its origin, and return their number.

    The dead letters of release 0.1.0 each hold a copy of their message. Kafka deletes only from the
    start of a partition, so the letters up to the last selected one are written again, whole or
    emptied. Only then are the old ones deleted.

    Raises `ConnectionError`.
    """
    prefix = f"cannot erase from the topic {settings.dead_letter_topic}"
    failures = ConnectionErrors(settings, prefix)
    with failures:
        try:
            return _erase(settings, should_erase, failures.report, dry_run)
        except errors.AuthorizationError:
            failures.report("this user needs Read, Write and Delete on it")
            raise


def _erase(
    settings: KafkaSettings, should_erase: Callable[[Message], bool], report: Report, dry_run: bool
) -> int:
    topic = settings.dead_letter_topic
    with closing(connect(KafkaAdminClient, settings, report)) as admin:
        [described] = admin.describe_topics([topic])
        fault = errors.for_code(described["error_code"])
        if fault is errors.UnknownTopicOrPartitionError:
            return 0
        if fault is not errors.NoError:
            raise fault(topic)
        partitions = [
            TopicPartition(topic, number) for number in range(len(described["partitions"]))
        ]
        options = {**OPTIONS, "auto_offset_reset": "earliest"}
        with closing(connect(KafkaConsumer, settings, report, **options)) as consumer:
            erased_count, ends = 0, {}
            for letter in filter(
                should_erase, _read_letters(consumer, consumer.end_offsets(partitions))
            ):
                erased_count += 1
                ends[TopicPartition(topic, letter.partition)] = letter.offset + 1
            if erased_count and not dry_run:
                # This deletes nothing, and fails for a user who may not delete.
                admin.delete_records(dict.fromkeys(ends, 0))
                _rewrite(settings, _read_letters(consumer, ends), should_erase, report)
                admin.delete_records(ends)
    return erased_count


def _read_letters(consumer: Any, ends: Mapping[TopicPartition, int]) -> Iterator[Message]:
    """Yield the letters of each partition, from its start up to the given offset."""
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


def _rewrite(
    settings: KafkaSettings,
    letters: Iterator[Message],
    should_erase: Callable[[Message], bool],
    report: Report,
) -> None:
    """Produce the letters again. Each keeps its timestamp, on which retention depends."""
    producer = open_producer(settings, report, DELIVERY_S)
    try:
        with suppress(errors.KafkaTimeoutError):  # It waits only a second, and `send` asks again.
            producer.partitions_for(settings.dead_letter_topic)
        for letter in letters:
            value, headers = letter.value or b"", letter.headers
            if should_erase(letter):
                value, headers = b"", [header for header in headers if header[0] in _ORIGIN_HEADERS]
                headers.append(("shadowloop.cause", b"erased"))
            position = letter.partition, letter.timestamp
            producer.send(letter.topic, value, letter.key, headers, *position).get(DELIVERY_S)
    finally:
        producer.abandon()
