"""A dead letter says where a message that cannot be read lies, and why it was refused.

It holds nothing of the message, which cannot be masked and says nothing of whom it is about.
"""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from kafka import KafkaAdminClient, errors

from shadowloop.collector.kafka.member import Message
from shadowloop.records.facts import Fact
from shadowloop.records.ids import derive_id
from shadowloop.records.kafka_settings import KafkaSettings
from shadowloop.records.outcomes import DEAD_LETTER_REASON, Rejection
from shadowloop.sdk.kafka.clients import Producer, Report, connect, open_producer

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
