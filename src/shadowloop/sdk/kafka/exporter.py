"""Spans straight to Kafka. Only the export thread ever waits for a broker."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from kafka import errors
from opentelemetry.sdk.trace import ReadableSpan

from shadowloop.records.kafka_settings import KafkaSettings
from shadowloop.sdk.boundary import warn_once
from shadowloop.sdk.delivery import Delivery
from shadowloop.sdk.kafka.clients import TOO_LARGE, open_producer
from shadowloop.sdk.kafka.packing import Parcel, pack

ATTEMPT_S = 60.0  # the producer itself tries again for this long, which outlasts a new election
FIND_TOPIC_S = 2.0


class KafkaTransport:
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        # Its thread starts now, since some Pythons start none once the process is exiting.
        self._producer = open_producer(settings, _warn, ATTEMPT_S)

    def send(self, spans: Sequence[ReadableSpan]) -> Delivery:
        limit, topic = self._settings.max_message_bytes, self._settings.topic
        try:
            self._find_topic()
        except errors.AuthorizationError:
            _warn(f"Kafka does not let this user write to the topic {topic}")
            return Delivery()
        except errors.KafkaError:
            _warn(f"the topic {topic} is not found at {self._settings.address} so far")
            return Delivery(retry=spans)
        sendings = deque(map(self._send, pack(spans, limit)))
        delivered = 0
        retry: list[ReadableSpan] = []
        while sendings:
            parcel, sending = sendings.popleft()
            failure = _failure(sending)
            if failure is None:
                delivered += len(parcel.spans)
            elif not isinstance(failure, TOO_LARGE):
                _warn(f"Kafka did not take its spans ({type(failure).__name__})")
                if not isinstance(failure, errors.BrokerResponseError) or failure.retriable:
                    retry += parcel.spans
            elif len(parcel.spans) > 1:  # the topic's limit is lower than we were told
                sendings.extend(map(self._send, parcel.halves(limit)))
            else:
                warn_once(
                    "shadowloop dropped a span of %d bytes, which is more than Kafka takes; raise "
                    "max.message.bytes of the topic %s.",
                    len(parcel.body),
                    topic,
                )
        return Delivery(delivered, retry)

    def close(self) -> None:
        self._producer.abandon()

    def _find_topic(self) -> None:
        """Wait briefly for the topic's partitions. Raises `KafkaError` if they stay unknown."""
        deadline_s = time.monotonic() + FIND_TOPIC_S
        while True:
            try:
                self._producer.partitions_for(self._settings.topic)
                return
            except errors.KafkaError as error:
                if isinstance(error, errors.AuthorizationError) or time.monotonic() >= deadline_s:
                    raise
                time.sleep(0.05)

    def _send(self, parcel: Parcel) -> tuple[Parcel, Any]:
        try:
            return parcel, self._producer.send(self._settings.topic, parcel.body, parcel.key)
        except errors.KafkaError as error:
            return parcel, error


def _failure(sending: Any) -> Any:
    if isinstance(sending, Exception):
        return sending
    try:
        sending.get(2 * ATTEMPT_S)  # the producer gives up by itself before that
    except errors.KafkaError as error:
        return error
    return None


def _warn(fault: str) -> None:
    warn_once(f"shadowloop cannot export: {fault}.")
