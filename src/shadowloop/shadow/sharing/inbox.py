"""This process's share of the shadow topic. Its thread only polls, whatever the candidates do."""

import logging
import queue
import time
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Self

from kafka import ConsumerRebalanceListener, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import (
    CommitFailedError,
    KafkaError,
    RebalanceInProgressError,
    UnknownTopicOrPartitionError,
)
from pydantic import ValidationError

from shadowloop.records.kafka_settings import KafkaSettings
from shadowloop.sdk.kafka.clients import check_tls_files, connect
from shadowloop.shadow.sharing.orders import Order
from shadowloop.shadow.sharing.tickets import Ticket, Tickets
from shadowloop.shadow.sharing.topic import PATIENCE_MS, Causes, ensure_topic, reaching
from shadowloop.store.chores import Chores

log = logging.getLogger(__name__)

_POLL_MS = 250
_COMMIT_S = 1.0
_SESSION_MS = 10_000  # how long a dead worker keeps its partitions


class Inbox(ConsumerRebalanceListener):  # type: ignore[misc]
    """`lag` is by partition, for those that are this worker's: the messages past the offset."""

    def __init__(self, settings: KafkaSettings) -> None:
        check_tls_files(settings)
        self._causes: Causes = deque(maxlen=1)
        self.lag: Mapping[int, int] = {}
        self._settings = settings
        self._tickets = Tickets()
        self._orders: queue.SimpleQueue[tuple[Order, Ticket]] = queue.SimpleQueue()
        self._committed: Mapping[int, int] = {}
        self._chores = Chores("taking shadow work", self._consume)

    def __enter__(self) -> Self:
        self._chores.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._chores.__exit__()

    def take(self) -> list[tuple[Order, Ticket]]:
        """What has come. It waits a moment for the first."""
        taken = []
        with suppress(queue.Empty):
            taken.append(self._orders.get(timeout=_POLL_MS / 1000))
            while True:
                taken.append(self._orders.get_nowait())
        return taken

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        """Work goes on until the new shares are known, since most of them stay."""

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._tickets.keep_only({each.partition for each in assigned})
        log.info("shadow work: %d of the topic's partitions are this worker's", len(assigned))

    def on_partitions_lost(self, lost: Collection[TopicPartition]) -> None:
        self._tickets.keep_only(())

    def _consume(self) -> float:
        with reaching(self._settings, self._causes):
            ensure_topic(self._settings, self._causes.append)
            consumer = self._connect()
            try:
                self._join(consumer)
                while not self._chores.stopping.is_set():
                    self._receive(consumer)
                    self._commit(consumer)
            finally:
                # Out of touch, it must take it that others have been given its work.
                self._tickets.keep_only(())
                self.lag, self._committed = {}, {}
                with suppress(KafkaError):
                    consumer.close(autocommit=False, timeout_ms=PATIENCE_MS)
        return 0

    def _connect(self) -> KafkaConsumer:
        return connect(
            KafkaConsumer,
            self._settings,
            self._causes.append,
            group_id=self._settings.shadow_group,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            allow_auto_create_topics=False,
            session_timeout_ms=_SESSION_MS,
            heartbeat_interval_ms=_SESSION_MS // 10,
            metadata_max_age_ms=_SESSION_MS,
            metrics_enabled=False,
            bootstrap_timeout_ms=PATIENCE_MS,
        )

    def _join(self, consumer: KafkaConsumer) -> None:
        """One that led the group before it knew the partitions would hand out none."""
        topic = self._settings.shadow_topic
        consumer.subscribe([topic], listener=self)
        if not any(consumer.partitions_for_topic(topic) for _ in range(3)):
            raise UnknownTopicOrPartitionError(topic)

    def _receive(self, consumer: KafkaConsumer) -> None:
        until_s = time.monotonic() + _COMMIT_S
        while time.monotonic() < until_s and not self._chores.stopping.is_set():
            for partition, records in consumer.poll(timeout_ms=_POLL_MS).items():
                for record in records:
                    ticket = self._tickets.issue(partition.partition, record.offset)
                    try:
                        self._orders.put((Order.model_validate_json(record.value or b""), ticket))
                    except ValidationError:
                        ticket.is_open = False
                        log.warning(
                            "passed over a message that is no shadow work: %s, partition %d, "
                            "offset %d",
                            *(record.topic, record.partition, record.offset),
                        )

    def _commit(self, consumer: KafkaConsumer) -> None:
        """While there is work, also where nothing has changed: that shows the group to be there."""
        topic, offsets = self._settings.shadow_topic, self._tickets.offsets()
        if offsets and (offsets != self._committed or self._tickets.any_open()):
            with suppress(CommitFailedError, RebalanceInProgressError):
                consumer.commit(
                    {
                        TopicPartition(topic, partition): OffsetAndMetadata(offset, "", -1)
                        for partition, offset in offsets.items()
                    },
                    timeout_ms=PATIENCE_MS,
                )
                self._committed = offsets
        lag = {}
        for each in consumer.assignment():
            end = consumer.highwater(each) or 0
            lag[each.partition] = max(end - offsets.get(each.partition, end), 0)
        self.lag = lag
