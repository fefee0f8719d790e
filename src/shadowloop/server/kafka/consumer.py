"""The Kafka consumer, which commits an offset only when every message before it is finished.

Each message comes with an `OffsetAck`, which its reader closes once the work is durable. Spans
finish in order and shadow tasks in any order. An unfinished message is read again after a crash.
"""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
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
from shadowloop.server.kafka.topics import TIMEOUT_MS

log = logging.getLogger(__name__)

Message = Any  # This is kafka-python's ConsumerRecord, which has no types.

_POLL_MS = 200
_MAX_REBALANCE_S = 90
OPTIONS = {
    "enable_auto_commit": False,
    "auto_offset_reset": "none",  # Any other choice skips lost messages silently.
    "allow_auto_create_topics": False,
    "max_poll_records": 32,
    "fetch_max_bytes": 8 * 2**20,
    "max_partition_fetch_bytes": 2 * 2**20,
    "receive_message_max_bytes": 2 * MAX_REQUEST_BYTES,
    "session_timeout_ms": 10_000,  # A dead member keeps its partitions for so long.
    "heartbeat_interval_ms": 1_000,
    "max_poll_interval_ms": 60_000,
    "metadata_max_age_ms": 10_000,
    "metrics_enabled": False,
}


@dataclass(eq=False, slots=True)
class OffsetAck:
    """The acknowledgement that one message is waiting for. Any thread may close it.

    It is open until its work is durable, or its partition goes to another member.
    """

    offset: int
    is_open: bool = True
    result: str = ""

    def close(self, result: str = "") -> None:
        """Allow the offset to be committed. The consumer counts the messages of each `result`."""
        self.result = result
        self.is_open = False


class OffsetTracker:
    """Tracks the unfinished messages of one partition."""

    def __init__(self) -> None:
        self.acks: list[OffsetAck] = []
        self.position = 0
        """The offset that is read next."""
        self.committed: int | None = None
        self.results: Counter[str] = Counter()
        """The messages that have finished since the last commit, by their result."""

    def issue(self, offset: int) -> OffsetAck:
        """Return an open acknowledgement for a message that was just read."""
        self.acks.append(ack := OffsetAck(offset))
        self.position = offset + 1
        return ack

    def advance(self) -> int:
        """Forget the finished messages, and return where another member would have to begin."""
        acks, self.acks = self.acks, []
        for ack in acks:
            if ack.is_open:
                self.acks.append(ack)
            else:
                self.results[ack.result] += 1
        return min([self.position, *(ack.offset for ack in self.acks)])


class GroupConsumer(ConsumerRebalanceListener):  # type: ignore[misc]
    """One membership of a consumer group.

    It is for one thread. The listener's methods run on the client's thread, but only during a poll.

    Args:
        on_commit: Is given a topic, a result, and how many such messages a commit covered.
        on_reset: Is given a topic that no longer has the offset which was to be read next.
        options: The client's options, where they differ from `OPTIONS`.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        group: str,
        report: Report,
        on_commit: Callable[[str, str, int], None] = lambda topic, result, messages: None,
        on_reset: Callable[[str], None] = lambda topic: None,
        **options: Any,
    ) -> None:
        self._on_commit = on_commit
        self._on_reset = on_reset
        self._trackers: dict[TopicPartition, OffsetTracker] = defaultdict(OffsetTracker)
        self._rebalancing_since: float | None = None
        self._consumer = connect(
            KafkaConsumer, settings, report, group_id=group, **(OPTIONS | options)
        )

    def join(self, topics: Collection[str]) -> None:
        """Subscribe to the topics. Raises `KafkaError` if one has no partitions."""
        self._consumer.subscribe(list(topics), listener=self)
        # Without this, it may lead the group before it knows the partitions, and assign none.
        for topic in topics:
            if not any(self._consumer.partitions_for_topic(topic) for _ in range(3)):
                raise errors.UnknownTopicOrPartitionError(topic)

    @property
    def is_rebalancing(self) -> bool:
        return self._rebalancing_since is not None

    def poll(self, timeout_ms: float = _POLL_MS) -> list[tuple[Message, OffsetAck]]:
        """Return the next messages, each with its open acknowledgement."""
        self._consumer.resume(*self._consumer.paused())
        return [
            (message, self._trackers[partition].issue(message.offset))
            for partition, messages in self._poll(timeout_ms).items()
            for message in messages
        ]

    def idle(self) -> None:
        """Stay in the group for a moment, and take nothing."""
        self._consumer.pause(*self._consumer.assignment())
        for partition, messages in self._poll(_POLL_MS).items():  # New partitions are not paused.
            self._consumer.seek(partition, messages[0].offset)

    def commit(self) -> None:
        """Commit the safe offsets. What cannot be committed now waits for the next call.

        While work is open, it commits even unchanged offsets, and raises `KafkaError` if the
        brokers do not answer. Other members may have been given that work by then.
        """
        trackers = dict(self._trackers)
        offsets = {
            partition: OffsetAndMetadata(offset, "", -1)
            for partition, tracker in trackers.items()
            if (offset := tracker.advance()) != tracker.committed or tracker.acks
        }
        has_open_work = any(tracker.acks for tracker in trackers.values())
        if not offsets or (self.is_rebalancing and not has_open_work):
            return
        try:
            self._consumer.commit(offsets, timeout_ms=TIMEOUT_MS)
        except (errors.CommitFailedError, errors.RebalanceInProgressError):
            return
        except errors.RetriableError:
            if has_open_work:
                raise
            return
        for partition, tracker in trackers.items():
            if partition in offsets:
                tracker.committed = offsets[partition].offset
            for result, messages in tracker.results.items():
                self._on_commit(partition.topic, result, messages)
            tracker.results.clear()

    def lag(self) -> dict[TopicPartition, int]:
        """Return the number of messages from the first unfinished one on, for each partition."""
        lag = dict.fromkeys(self._consumer.assignment(), 0)
        for partition in lag:
            if tracker := self._trackers.get(partition):
                end = self._consumer.highwater(partition) or 0
                lag[partition] = max(end - tracker.advance(), 0)
        return lag

    def close(self) -> None:
        """Leave the group, and give up the unfinished messages."""
        self._keep_only(set())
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
        """Forget all other partitions, and close their acknowledgements without a commit."""
        for partition in self._trackers.keys() - partitions:
            for ack in self._trackers.pop(partition).acks:
                ack.close()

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
                offset = self._consumer.position(partition, timeout_ms=TIMEOUT_MS)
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
        self._on_reset(partition.topic)
        self._consumer.seek(partition, start)
        self._trackers[partition].position = start
