"""Creating the shadow topic and producing to it. A Kafka failure is a `ConnectionError`."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Self

from kafka import KafkaAdminClient
from kafka.errors import KafkaError, TopicAlreadyExistsError

from shadowloop.records.kafka import KafkaSettings
from shadowloop.sdk.export.kafka_clients import Producer, Report, connect, open_producer

TIMEOUT_MS = 5_000
FailureCauses = deque[str]
"""The reasons why connections failed, as the clients report them."""

_DELIVERY_S = 20
_PARTITIONS = 16  # This is also the most workers that can get work.
_RETENTION_MS = 24 * 3600 * 1000


@contextmanager
def connection_errors(settings: KafkaSettings, causes: FailureCauses) -> Iterator[None]:
    """Raise a `KafkaError` as a `ConnectionError` that gives its cause.

    The clients report a wrong password as a timeout, so a connection's own cause is preferred.
    """
    causes.clear()
    try:
        yield
    except KafkaError as error:
        cause = causes.pop() if causes else f"Kafka at {settings.address} says {error!r}"
        raise ConnectionError(f"cannot use the topic {settings.shadow_topic}: {cause}") from None


def ensure_topic(settings: KafkaSettings, report: Report) -> None:
    """Create the topic if it is missing. Where it exists, no right to create topics is needed."""
    topic = {"num_partitions": _PARTITIONS, "configs": {"retention.ms": str(_RETENTION_MS)}}
    admin = connect(KafkaAdminClient, settings, report, bootstrap_timeout_ms=TIMEOUT_MS)
    with closing(admin), suppress(TopicAlreadyExistsError):
        if settings.shadow_topic not in admin.list_topics():
            admin.create_topics({settings.shadow_topic: topic}, wait_for_metadata=True)


class TaskProducer:
    """A producer for the shadow topic, which any thread may use.

    It connects when it is first used, and again after a failure.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._producer: Producer | None = None
        self._causes: FailureCauses = deque(maxlen=1)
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
        with self._lock, connection_errors(self._settings, self._causes):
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
        ensure_topic(self._settings, self._causes.append)
        return open_producer(self._settings, self._causes.append, _DELIVERY_S)

    def _disconnect(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            producer.abandon()
