"""What /metrics says of Kafka."""

import time
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

STORED, DEAD_LETTER = "stored", "dead_letter"
_FRESH_S = 30

Lags = Mapping[tuple[str, str, int], int]  # by group, topic and partition


class KafkaGauges(Collector):
    def __init__(self, registry: CollectorRegistry, topics: Iterable[str]) -> None:
        self._reading: tuple[float, Lags] | None = None
        self.messages = Counter(
            "shadowloop_kafka_messages",
            "Messages whose offsets were committed.",
            ["topic", "result"],
            registry=registry,
        )
        self.resets = Counter(
            "shadowloop_kafka_offset_resets",
            "Times that Kafka no longer had the offset which was to be read next.",
            ["topic"],
            registry=registry,
        )
        for topic in topics:
            self.messages.labels(topic, STORED)
            self.messages.labels(topic, DEAD_LETTER)
            self.resets.labels(topic)
        registry.register(self)

    def show(self, lags: Lags | None) -> None:
        """None where the brokers did not answer: an old lag would pass for a true one."""
        self._reading = None if lags is None else (time.monotonic(), lags)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        reading = self._reading
        lags = reading[1] if reading and time.monotonic() - reading[0] < _FRESH_S else None
        yield GaugeMetricFamily(
            "shadowloop_kafka_up",
            "Whether the brokers answer, and have the topic of spans.",
            value=lags is not None,
        )
        lag = GaugeMetricFamily(
            "shadowloop_kafka_lag",
            "Messages past the group's committed offset.",
            labels=["group", "topic", "partition"],
        )
        for (group, topic, partition), messages in sorted((lags or {}).items()):
            lag.add_metric([group, topic, str(partition)], messages)
        yield lag
