"""Spans straight to Kafka. Only the export thread ever waits for a broker."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from kafka import errors
from opentelemetry.sdk.trace import ReadableSpan

from shadowloop.records.kafka_settings import KafkaSettings
from shadowloop.sdk.boundary import warn_once
from shadowloop.sdk.export import CountingExporter
from shadowloop.sdk.kafka.clients import TOO_LARGE, open_producer
from shadowloop.sdk.kafka.packing import Parcel, pack

PATIENCE_S = 60.0  # outlasts a broker's restart; the queue holds what comes meanwhile


class KafkaExporter(CountingExporter):
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        # Its thread starts now, since some Pythons start none once the process is exiting.
        self._producer = open_producer(settings, _warn, PATIENCE_S)

    def deliver(self, spans: Sequence[ReadableSpan]) -> int:
        limit = self._settings.max_message_bytes
        deadline = time.monotonic() + PATIENCE_S
        if not self._find_topic(deadline):
            return 0
        sendings = deque(map(self._send, pack(spans, limit)))
        delivered = 0
        while sendings:
            parcel, sending = sendings.popleft()
            failure = _failure(sending)
            if failure is None:
                delivered += len(parcel.spans)
            elif not isinstance(failure, TOO_LARGE):
                _warn(f"Kafka did not take its spans ({type(failure).__name__})")
            elif len(parcel.spans) > 1:  # the topic's limit is lower than we were told
                sendings.extend(map(self._send, parcel.halves(limit)))
            else:
                warn_once(
                    "shadowloop dropped a span of %d bytes, which is more than Kafka takes; raise "
                    "max.message.bytes of the topic %s.",
                    len(parcel.body),
                    self._settings.topic,
                )
        return delivered

    def close(self) -> None:
        self._producer.abandon()

    def _find_topic(self, deadline: float) -> bool:
        topic = self._settings.topic
        began = time.monotonic()
        while time.monotonic() < deadline:
            try:
                self._producer.partitions_for(topic)
            except errors.AuthorizationError:
                _warn(f"Kafka does not let this user write to the topic {topic}")
                return False
            except errors.KafkaError:
                if time.monotonic() - began > 1.5:
                    _warn(f"the topic {topic} is not found at {self._settings.address} so far")
                time.sleep(0.05)
            else:
                return True
        return False

    def _send(self, parcel: Parcel) -> tuple[Parcel, Any]:
        try:
            return parcel, self._producer.send(self._settings.topic, parcel.body, parcel.key)
        except errors.KafkaError as error:
            return parcel, error


def _failure(sending: Any) -> Exception | None:
    if isinstance(sending, Exception):
        return sending
    try:
        sending.get(2 * PATIENCE_S)  # the producer gives up by itself before that
    except errors.KafkaError as error:
        return error  # type: ignore[no-any-return]
    return None


def _warn(fault: str) -> None:
    warn_once(f"shadowloop cannot export: {fault}.")
