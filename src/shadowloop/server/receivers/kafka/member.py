"""One membership of the consumer group: the messages it was given, and what may be committed."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from kafka import (
    ConsumerRebalanceListener,
    KafkaConsumer,
    OffsetAndMetadata,
    TopicPartition,
    errors,
)

from shadowloop.records.kafka import KafkaSettings
from shadowloop.sdk.export.kafka_clients import Report, connect
from shadowloop.server.config.store import MAX_REQUEST_BYTES
from shadowloop.server.receivers.kafka.monitoring import KafkaGauges

log = logging.getLogger(__name__)

Message = Any  # This is kafka-python's ConsumerRecord, which has no types.

BATCH_BYTES = 16 * 2**20
_MESSAGE_OVERHEAD_BYTES = 1_000
_LINGER_S = 0.25
_POLL_MS = 200
_COMMIT_MS = 5_000
_MAX_REBALANCE_S = 90
OPTIONS = {
    "enable_auto_commit": False,
    "auto_offset_reset": "none",  # Any other choice skips lost messages silently.
    "allow_auto_create_topics": False,
    "max_poll_records": 32,
    "fetch_max_bytes": 8 * 2**20,
    "max_partition_fetch_bytes": 2 * 2**20,
    "receive_message_max_bytes": 2 * MAX_REQUEST_BYTES,
    "session_timeout_ms": 10_000,
    "heartbeat_interval_ms": 1_000,
    "max_poll_interval_ms": 60_000,
    "metadata_max_age_ms": 15_000,
    "metrics_enabled": False,
}


class GroupMember(ConsumerRebalanceListener):  # type: ignore[misc]
    """A consumer that reads batches, and commits only the messages that were acknowledged.

    It is for one thread. The listener's methods run on the client's thread, but only during a poll.
    """

    def __init__(self, settings: KafkaSettings, gauges: KafkaGauges, report: Report) -> None:
        self._gauges = gauges
        # The partitions that are in the batch, and have been assigned here ever since.
        self._batch_partitions: set[TopicPartition] = set()
        self._offsets: dict[TopicPartition, int] = {}  # These are safe to commit.
        self._results: dict[TopicPartition, Counter[str]] = defaultdict(Counter)
        self._rebalancing_since: float | None = None
        self._consumer = connect(
            KafkaConsumer, settings, report, group_id=settings.group, **OPTIONS
        )

    def join(self, topics: Collection[str]) -> None:
        """Subscribe to the topics. Raises `LookupError` if one has no partitions."""
        self._consumer.subscribe(list(topics), listener=self)
        # Without this, it may lead the group before it knows the partitions, and assign none.
        for topic in topics:
            if not any(self._consumer.partitions_for_topic(topic) for _ in range(3)):
                raise LookupError(f"the brokers name no partition of {topic}")

    @property
    def is_rebalancing(self) -> bool:
        return self._rebalancing_since is not None

    def take(self) -> list[Message]:
        """Return the next batch, which may be empty. The one before must have been acknowledged."""
        self._batch_partitions.clear()
        self._consumer.resume(*self._consumer.paused())
        batch: list[Message] = []
        size, deadline = 0, time.monotonic() + _LINGER_S
        while size < BATCH_BYTES and (left_s := deadline - time.monotonic()) > 0:
            for partition, messages in self._poll(left_s * 1000).items():
                self._batch_partitions.add(partition)
                batch += messages
                size += sum(
                    _MESSAGE_OVERHEAD_BYTES + len(message.value or b"") for message in messages
                )
        return batch

    def idle(self) -> None:
        """Stay in the group for a moment, and take nothing."""
        self._consumer.pause(*self._consumer.assignment())
        for partition, messages in self._poll(_POLL_MS).items():  # New partitions are not paused.
            self._consumer.seek(partition, messages[0].offset)

    def owns(self, message: Message) -> bool:
        """Return whether the message's partition has stayed here since it was read."""
        return partition_of(message) in self._batch_partitions

    def acknowledge(self, message: Message, result: str) -> None:
        """Allow the message's offset to be committed. Call this in the order of the batch."""
        if self.owns(message):
            self._offsets[partition_of(message)] = message.offset + 1
            self._results[partition_of(message)][result] += 1

    def commit(self) -> None:
        """Commit the acknowledged offsets.

        What cannot be committed now waits for the next call, unless its partition moves.
        """
        if not self._offsets or self.is_rebalancing:
            return
        offsets = {
            partition: OffsetAndMetadata(offset, "", -1)
            for partition, offset in self._offsets.items()
        }
        try:
            self._consumer.commit(offsets, timeout_ms=_COMMIT_MS)
        except (errors.CommitFailedError, errors.RebalanceInProgressError, errors.RetriableError):
            return
        for partition, results in self._results.items():
            for result, messages in results.items():
                self._gauges.messages.labels(partition.topic, result).inc(messages)
        self._offsets.clear()
        self._results.clear()

    def close(self) -> None:
        self._consumer.close(autocommit=False, timeout_ms=2_000)

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        """Those that come straight back keep their position, so nothing is forgotten yet."""
        self._rebalancing_since = time.monotonic()

    def on_partitions_lost(self, lost: Iterable[TopicPartition]) -> None:
        self._rebalancing_since = time.monotonic()
        self._keep_only(set())

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self._rebalancing_since = None
        self._keep_only(set(assigned))
        names = ", ".join(f"{topic}/{number}" for topic, number in sorted(assigned))
        log.info("Reading from Kafka: %s", names or "nothing, as others have every partition")

    def _keep_only(self, partitions: set[TopicPartition]) -> None:
        self._batch_partitions &= partitions
        for partition in self._offsets.keys() - partitions:
            del self._offsets[partition]
            self._results.pop(partition, None)

    def _poll(self, timeout_ms: float) -> Mapping[TopicPartition, list[Message]]:
        since = self._rebalancing_since
        if since is not None and time.monotonic() - since > _MAX_REBALANCE_S:
            raise TimeoutError("the group's rebalance does not end")
        try:
            return dict(self._consumer.poll(timeout_ms=timeout_ms))
        except errors.NoOffsetForPartitionError as error:
            self._consumer.seek_to_beginning(*error.args[0])
        except errors.OffsetOutOfRangeError as error:
            for partition, offset in error.args[0].items():
                self._reset(partition, offset, None)
        except errors.LogTruncationError as error:
            for partition, divergent in error.divergent_offsets.items():
                offset = self._consumer.position(partition, timeout_ms=_COMMIT_MS)
                self._reset(partition, offset, divergent and divergent.offset)
        return {}

    def _reset(self, partition: TopicPartition, wanted: int, divergent: int | None) -> None:
        """Move to the nearest offset that Kafka still has, and log what may be lost."""
        first = self._consumer.beginning_offsets([partition])[partition]
        start = max(first, divergent or 0)
        name = f"{partition.topic}/{partition.partition}"
        if wanted < first:
            log.error(
                "Kafka deleted %d messages of %s (offsets %d to %d) before they were stored, and "
                "they are lost. Keep the topic's messages for longer, or add consumers.",
                *(first - wanted, name, wanted, first - 1),
            )
        else:
            log.error(
                "Kafka's log of %s no longer reaches offset %d, so the brokers may have lost "
                "messages. Reading it again from offset %d.",
                *(name, wanted, start),
            )
        self._gauges.resets.labels(partition.topic).inc()
        self._consumer.seek(partition, start)
        if partition not in self._batch_partitions:  # Otherwise the batch must be stored first.
            self._offsets[partition] = start


def partition_of(message: Message) -> TopicPartition:
    return TopicPartition(message.topic, message.partition)
