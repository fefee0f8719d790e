"""Creating the shadow topic and producing to it. A Kafka failure is a `ConnectionError`."""

import threading
from collections.abc import Sequence
from typing import Self

from kafka.errors import KafkaError

from shadowloop.records.kafka import KafkaSettings
from shadowloop.sdk.export.kafka_clients import Producer, open_producer
from shadowloop.server.kafka.topics import DELIVERY_S, TIMEOUT_MS, ConnectionErrors, ensure_topic

TOPIC_OPTIONS = {
    "num_partitions": 16,  # This is also the most workers that can get work.
    "configs": {"retention.ms": str(24 * 3600 * 1000)},
}


class TaskProducer:
    """A producer for the shadow topic, which any thread may use.

    It connects when it is first used, and again after a failure.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._producer: Producer | None = None
        self._errors = ConnectionErrors(settings, f"cannot use the topic {settings.shadow_topic}")
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        with self._lock:
            self._disconnect()

    def send(self, messages: Sequence[tuple[bytes, bytes]]) -> None:
        """Send pairs of key and value, and return when the broker has them."""
        topic = self._settings.shadow_topic
        with self._lock, self._errors:
            if self._is_closed:
                return
            try:
                producer = self._producer = self._producer or self._connect()
                sent = [producer.send(topic, key=key, value=value) for key, value in messages]
                for future in sent:
                    future.get(timeout=TIMEOUT_MS / 1000)
            except KafkaError:
                self._disconnect()
                raise

    def _connect(self) -> Producer:
        settings, report = self._settings, self._errors.report
        ensure_topic(settings, report, settings.shadow_topic, **TOPIC_OPTIONS)
        return open_producer(settings, report, DELIVERY_S)

    def _disconnect(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            producer.abandon()
