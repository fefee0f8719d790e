"""The transport that sends spans straight to Kafka."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kafka import errors
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan

from shadowloop.records.kafka import KafkaSettings
from shadowloop.sdk.errors import warn_once
from shadowloop.sdk.export.backlog import Delivery
from shadowloop.sdk.export.kafka_clients import TOO_LARGE, open_producer

_FRAMING_BYTES = 200  # This covers the key, and the headers of a record and of its batch.

# The producer itself retries for this long, which outlasts the election of a new leader.
ATTEMPT_S = 60.0
FIND_TOPIC_S = 2.0


class KafkaMessage(NamedTuple):
    """Spans of one trace, encoded as an OTLP request."""

    key: bytes
    """The trace id in hex, as the Collector's exporter writes it."""

    body: bytes
    spans: Sequence[ReadableSpan]

    def halves(self, limit_bytes: int) -> Iterator["KafkaMessage"]:
        middle = len(self.spans) // 2
        yield from _messages(self.key, self.spans[:middle], limit_bytes)
        yield from _messages(self.key, self.spans[middle:], limit_bytes)


class KafkaTransport:
    """Sends spans to a topic, and counts those that the brokers acknowledged."""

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
        pending = deque(map(self._send, pack(spans, limit)))
        delivered = 0
        retry: list[ReadableSpan] = []
        while pending:
            message, future = pending.popleft()
            failure = _failure(future)
            if failure is None:
                delivered += len(message.spans)
            elif not isinstance(failure, TOO_LARGE):
                _warn(f"Kafka did not take its spans ({type(failure).__name__})")
                if not isinstance(failure, errors.BrokerResponseError) or failure.retriable:
                    retry += message.spans
            elif len(message.spans) > 1:  # The topic's limit is lower than the setting.
                pending.extend(map(self._send, message.halves(limit)))
            else:
                warn_once(
                    "shadowloop dropped a span of %d bytes, which is more than Kafka takes; raise "
                    "max.message.bytes of the topic %s.",
                    len(message.body),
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

    def _send(self, message: KafkaMessage) -> tuple[KafkaMessage, Any]:
        try:
            return message, self._producer.send(self._settings.topic, message.body, message.key)
        except errors.KafkaError as error:
            return message, error


def pack(spans: Iterable[ReadableSpan], limit_bytes: int) -> Iterator[KafkaMessage]:
    """Yield the messages for the spans, each within the limit and of one trace.

    A span that is over the limit by itself goes alone, since it may fit once compressed.
    """
    traces = defaultdict(list)
    for span in spans:
        traces[span.context.trace_id].append(span)
    for trace_id, trace_spans in traces.items():
        yield from _messages(b"%032x" % trace_id, trace_spans, limit_bytes)


def _messages(
    key: bytes, spans: Sequence[ReadableSpan], limit_bytes: int
) -> Iterator[KafkaMessage]:
    message = KafkaMessage(key, encode_spans(spans).SerializeToString(), spans)
    if len(spans) > 1 and len(message.body) + _FRAMING_BYTES > limit_bytes:
        yield from message.halves(limit_bytes)
    else:
        yield message


def _failure(future: Any) -> Any:
    """Wait for a send, and return its error or None."""
    if isinstance(future, Exception):
        return future
    try:
        future.get(2 * ATTEMPT_S)  # The producer gives up by itself before that.
    except errors.KafkaError as error:
        return error
    return None


def _warn(fault: str) -> None:
    warn_once(f"shadowloop cannot export: {fault}.")
