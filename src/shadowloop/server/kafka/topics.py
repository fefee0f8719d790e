"""Creating a topic, and saying why one cannot be used."""

from collections import deque
from contextlib import closing, suppress
from typing import Any

from kafka import KafkaAdminClient
from kafka.errors import KafkaError, TopicAlreadyExistsError

from shadowloop.records.kafka import KafkaSettings
from shadowloop.sdk.export.kafka_clients import Report, connect

TIMEOUT_MS = 5_000
DELIVERY_S = 20


class ConnectionErrors:
    """A reusable block that raises a `KafkaError` as a `ConnectionError` with its cause.

    The clients raise a timeout for a wrong password, so a cause given to `report` is preferred.
    """

    def __init__(self, settings: KafkaSettings, prefix: str) -> None:
        self._address = settings.address
        self._prefix = prefix
        self._causes: deque[str] = deque(maxlen=1)
        self.report: Report = self._causes.append

    def __enter__(self) -> None:
        self._causes.clear()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, KafkaError):
            causes = self._causes
            cause = causes.pop() if causes else f"Kafka at {self._address} says {error!r}"
            raise ConnectionError(f"{self._prefix}: {cause}") from None


def ensure_topic(settings: KafkaSettings, report: Report, topic: str, **options: Any) -> None:
    """Create the topic if it is missing. Where it exists, no right to create topics is needed."""
    admin = connect(KafkaAdminClient, settings, report, bootstrap_timeout_ms=TIMEOUT_MS)
    with closing(admin), suppress(TopicAlreadyExistsError):
        if topic not in admin.list_topics():
            admin.create_topics({topic: options}, wait_for_metadata=True)
