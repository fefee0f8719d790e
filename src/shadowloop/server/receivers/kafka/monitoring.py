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

_REPEAT_S = 60

STORED, DEAD_LETTER = "stored", "dead_letter"
_MAX_LAG_AGE_S = 30

Lags = Mapping[tuple[str, str, int], int]  # The key is the group, topic and partition.

INTERVAL_S = 3.0
# What a broker says for a moment after it starts, or a topic or group is made.
_STARTUP_ERRORS = (
    errors.InvalidMetadataError,
    errors.CoordinatorLoadInProgressError,
    errors.CoordinatorNotAvailableError,
    errors.NotCoordinatorError,
)


class FaultLog:
    """Logs each lasting fault at most once a minute. Any thread may use it."""

    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def report(self, fault: str) -> None:
        now = time.monotonic()
        with self._lock:
            self._logged_at = {
                logged: logged_at
                for logged, logged_at in self._logged_at.items()
                if now - logged_at < _REPEAT_S
            }
            if fault not in self._logged_at:
                self._logged_at[fault] = now
                log.error("%s", fault)

    def resolve(self, message: str) -> None:
        """Log that the faults are over, if there were any."""
        with self._lock:
            if self._logged_at:
                self._logged_at = {}
                log.info("%s", message)


class KafkaGauges(Collector):
    """The Prometheus metrics of the Kafka receiver."""

    def __init__(self, registry: CollectorRegistry, topics: Iterable[str]) -> None:
        self._reading: tuple[float, Lags] | None = None
        self._messages = Counter(
            "shadowloop_kafka_messages",
            "Messages whose offsets were committed.",
            ["topic", "result"],
            registry=registry,
        )
        self._resets = Counter(
            "shadowloop_kafka_offset_resets",
            "Times that Kafka no longer had the offset which was to be read next.",
            ["topic"],
            registry=registry,
        )
        for topic in topics:
            self._messages.labels(topic, STORED)
            self._messages.labels(topic, DEAD_LETTER)
            self._resets.labels(topic)
        registry.register(self)

    def count_messages(self, topic: str, result: str, messages: int) -> None:
        self._messages.labels(topic, result).inc(messages)

    def count_reset(self, topic: str) -> None:
        self._resets.labels(topic).inc()

    def set_lags(self, lags: Lags | None) -> None:
        """Publish the lags. Give None if the brokers did not answer, so that no old lag shows."""
        self._reading = None if lags is None else (time.monotonic(), lags)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        reading = self._reading
        lags = reading[1] if reading and time.monotonic() - reading[0] < _MAX_LAG_AGE_S else None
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


class Topic(NamedTuple):
    """A topic as the brokers describe it. One that is created again has a new `identity`."""

    identity: str
    partitions: int


def lag(first: int, committed: int | None, end: int) -> int:
    """Return the messages left to read. An offset that Kafka does not have counts as the first."""
    return end - (committed if committed is not None and first <= committed <= end else first)


class BrokerMonitor:
    """Asks the brokers which topics exist, and how far behind each group is.

    It has its own client and thread, so the lag stays true while a consumer is stuck. `topics`
    holds those of the topics to consume that existed and could be read at the last check.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        gauges: KafkaGauges,
        connection_faults: FaultLog,
        stop: threading.Event,
    ) -> None:
        self._settings = settings
        self._gauges = gauges
        self._faults = connection_faults
        self._stop = stop
        self.topics: Mapping[str, Topic] = {}

    def run(self) -> None:
        settings, failures = self._settings, 0
        while not self._stop.is_set():
            try:
                with closing(connect(KafkaAdminClient, settings, self._faults.report)) as admin:
                    while not self._stop.is_set():
                        self._check(admin)
                        failures = 0
                        self._stop.wait(INTERVAL_S)
            except Exception as error:  # noqa: BLE001 (whatever it was, a new client tries again)
                self._gauges.set_lags(None)
                failures += 1
                if failures > 2 or not isinstance(error, _STARTUP_ERRORS):
                    self._faults.report(self._fault_message(error))
                self._stop.wait(INTERVAL_S)

    def _check(self, admin: Any) -> None:
        settings = self._settings
        consumed = (settings.topic, settings.logs_topic)
        described = admin.describe_topics([*consumed, settings.shadow_topic])
        faults = {topic["name"]: errors.for_code(topic["error_code"]) for topic in described}
        found = {
            topic["name"]: Topic(str(topic.get("topic_id")), len(topic["partitions"]))
            for topic in described
            if topic["partitions"]
        }
        self.topics = {name: found[name] for name in consumed if name in found}
        if settings.topic not in found:
            self._gauges.set_lags(None)
            self._faults.report(self._missing_topic_message(faults[settings.topic]))
            return
        lags = dict(_lags(admin, settings.group, self.topics))
        if shadow_work := found.get(settings.shadow_topic):
            with suppress(errors.AuthorizationError):  # Ingest needs no right to that group.
                lags |= _lags(admin, settings.shadow_group, {settings.shadow_topic: shadow_work})
        self._gauges.set_lags(lags)
        self._faults.resolve(f"Kafka at {settings.address} answers")

    def _missing_topic_message(self, fault: type[Exception]) -> str:
        topic, kafka = self._settings.topic, f"Kafka at {self._settings.address}"
        if issubclass(fault, errors.AuthorizationError):
            return f"{kafka} does not let this user read the topic {topic}; its ACLs must allow it"
        return (
            f"{kafka} has no topic {topic}; waiting for it to be created, unless "
            f"{variable('topic')} should name another"
        )

    def _fault_message(self, error: Exception) -> str:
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
        (group, partition.topic, partition.partition): lag(
            firsts[partition].offset,
            committed[partition].offset if partition in committed else None,
            ends[partition].offset,
        )
        for partition in partitions
    }
