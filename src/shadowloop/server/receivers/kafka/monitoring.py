"""Which topics exist, how far behind each group is, and the logging of lasting faults."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple

from kafka import KafkaAdminClient, OffsetSpec, TopicPartition, errors
from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from shadowloop.records.kafka import KafkaSettings, variable
from shadowloop.sdk.export.kafka_clients import connect

log = logging.getLogger(__name__)

_AGAIN_S = 60


class FaultLog:
    def __init__(self) -> None:
        self._said: dict[str, float] = {}
        self._lock = threading.Lock()

    def note(self, fault: str) -> None:
        now = time.monotonic()
        with self._lock:
            self._said = {each: at for each, at in self._said.items() if now - at < _AGAIN_S}
            if fault not in self._said:
                self._said[fault] = now
                log.error("%s", fault)

    def over(self, news: str) -> None:
        with self._lock:
            if self._said:
                self._said = {}
                log.info("%s", news)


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


# Asks the brokers which topics there are and how far behind each group is.
#
# It has a client and a thread of its own, so the lag stays true while a consumer is stuck.


INTERVAL_S = 3.0
# What a broker says for a moment after it starts, or a topic or group is made.
_SETTLING = (
    errors.InvalidMetadataError,
    errors.CoordinatorLoadInProgressError,
    errors.CoordinatorNotAvailableError,
    errors.NotCoordinatorError,
)


class Topic(NamedTuple):
    """One that was deleted and made again has another `identity`."""

    identity: str
    partitions: int


def lag(first: int, committed: int | None, end: int) -> int:
    """An offset that Kafka does not have is read on from the first that it has."""
    return end - (committed if committed is not None and first <= committed <= end else first)


class BrokerMonitor:
    """`topics` holds those to consume that exist and may be read, as last seen."""

    def __init__(
        self,
        settings: KafkaSettings,
        gauges: KafkaGauges,
        connections: FaultLog,
        stop: threading.Event,
    ) -> None:
        self._settings = settings
        self._gauges = gauges
        self._trouble = connections
        self._stop = stop
        self.topics: Mapping[str, Topic] = {}

    def run(self) -> None:
        settings, failures = self._settings, 0
        while not self._stop.is_set():
            try:
                with closing(connect(KafkaAdminClient, settings, self._trouble.note)) as admin:
                    while not self._stop.is_set():
                        self._look(admin)
                        failures = 0
                        self._stop.wait(INTERVAL_S)
            except Exception as error:  # noqa: BLE001 (whatever it was, a new client tries again)
                self._gauges.show(None)
                failures += 1
                if failures > 2 or not isinstance(error, _SETTLING):
                    self._trouble.note(self._fault(error))
                self._stop.wait(INTERVAL_S)

    def _look(self, admin: Any) -> None:
        settings = self._settings
        consumed = (settings.topic, settings.logs_topic)
        described = admin.describe_topics([*consumed, settings.shadow_topic])
        faults = {each["name"]: errors.for_code(each["error_code"]) for each in described}
        found = {
            each["name"]: Topic(str(each.get("topic_id")), len(each["partitions"]))
            for each in described
            if each["partitions"]
        }
        self.topics = {name: found[name] for name in consumed if name in found}
        if settings.topic not in found:
            self._gauges.show(None)
            self._trouble.note(self._missing(faults[settings.topic]))
            return
        lags = dict(_lags(admin, settings.group, self.topics))
        if shadow_work := found.get(settings.shadow_topic):
            with suppress(errors.AuthorizationError):  # ingest needs no right to that group
                lags |= _lags(admin, settings.shadow_group, {settings.shadow_topic: shadow_work})
        self._gauges.show(lags)
        self._trouble.over(f"Kafka at {settings.address} answers")

    def _missing(self, fault: type[Exception]) -> str:
        topic, kafka = self._settings.topic, f"Kafka at {self._settings.address}"
        if issubclass(fault, errors.AuthorizationError):
            return f"{kafka} does not let this user read the topic {topic}; its ACLs must allow it"
        return (
            f"{kafka} has no topic {topic}; waiting for it to be created, unless "
            f"{variable('topic')} should name another"
        )

    def _fault(self, error: Exception) -> str:
        settings = self._settings
        if isinstance(error, errors.GroupAuthorizationFailedError):
            return f"Kafka does not let this user into the group {settings.group}; see its ACLs"
        if not isinstance(error, errors.KafkaTimeoutError):
            return f"Kafka at {settings.address} cannot be asked ({type(error).__name__})"
        return (
            f"Kafka at {settings.address} does not answer; trying again. "
            f"If it is up, check {variable('security')}, which is {settings.security}"
        )


def _lags(admin: Any, group: str, topics: Mapping[str, Topic]) -> Lags:
    partitions = [
        TopicPartition(name, number)
        for name, topic in topics.items()
        for number in range(topic.partitions)
    ]
    # Offsets only grow, so in this order none is read that lies beyond the end.
    committed = admin.list_group_offsets({group: partitions})[group]
    firsts = admin.list_partition_offsets(dict.fromkeys(partitions, OffsetSpec.EARLIEST))
    ends = admin.list_partition_offsets(dict.fromkeys(partitions, OffsetSpec.LATEST))
    return {
        (group, each.topic, each.partition): lag(
            firsts[each].offset,
            committed[each].offset if each in committed else None,
            ends[each].offset,
        )
        for each in partitions
    }
