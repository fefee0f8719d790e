"""Asks the brokers which topics there are and how far behind each group is.

It has a client and a thread of its own, so the lag stays true while a consumer is stuck.
"""

import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple

from kafka import KafkaAdminClient, OffsetSpec, TopicPartition, errors

from shadowloop.collector.kafka.gauges import KafkaGauges, Lags
from shadowloop.collector.kafka.trouble import Trouble
from shadowloop.records.kafka_settings import KafkaSettings, variable
from shadowloop.sdk.kafka.clients import connect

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


class Survey:
    """`topics` holds those to consume that exist and may be read, as last seen."""

    def __init__(
        self,
        settings: KafkaSettings,
        gauges: KafkaGauges,
        connections: Trouble,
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
