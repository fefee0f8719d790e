"""Taking this process's share of the shadow topic, and doing its tasks."""

import asyncio
import itertools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Awaitable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from kafka import ConsumerRebalanceListener, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import (
    CommitFailedError,
    KafkaError,
    RebalanceInProgressError,
    UnknownTopicOrPartitionError,
)
from pydantic import ValidationError

from shadowloop.records.kafka import KafkaSettings
from shadowloop.sdk.export.kafka_clients import check_tls_files, connect
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import Experiment
from shadowloop.server.shadowing.queue.dispatcher import ShadowTask
from shadowloop.server.shadowing.queue.producer import PATIENCE_MS, Causes, ensure_topic, reaching
from shadowloop.server.shadowing.worker import FINISH_S, ShadowWorker
from shadowloop.server.storage.fact_writer import Committer
from shadowloop.server.storage.tasks import AFTER_ERROR_S, PeriodicTask, log_errors


@dataclass(eq=False, slots=True)
class OffsetAck:
    """It is open until its work is durable, or its partition goes to another worker."""

    offset: int
    is_open: bool = True


class OffsetTracker:
    """Any thread may call it, or close a ticket."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._issued: dict[int, list[OffsetAck]] = {}
        self._next: dict[int, int] = {}

    def issue(self, partition: int, offset: int) -> OffsetAck:
        ticket = OffsetAck(offset)
        with self._lock:
            self._issued.setdefault(partition, []).append(ticket)
            self._next[partition] = offset + 1
        return ticket

    def keep_only(self, partitions: Collection[int]) -> None:
        with self._lock:
            for partition in self._issued.keys() - set(partitions):
                del self._next[partition]
                for ticket in self._issued.pop(partition):
                    ticket.is_open = False

    def offsets(self) -> dict[int, int]:
        """For each partition, where another worker would have to begin."""
        with self._lock:
            for tickets in self._issued.values():
                tickets[:] = [ticket for ticket in tickets if ticket.is_open]
            return {
                partition: min((each.offset for each in tickets), default=self._next[partition])
                for partition, tickets in self._issued.items()
            }

    def any_open(self) -> bool:
        with self._lock:
            return any(each.is_open for tickets in self._issued.values() for each in tickets)


log = logging.getLogger(__name__)

_POLL_MS = 250
_COMMIT_S = 1.0
_SESSION_MS = 10_000  # how long a dead worker keeps its partitions


class TaskPoller(ConsumerRebalanceListener):  # type: ignore[misc]
    """`lag` is by partition, for those that are this worker's: the messages past the offset."""

    def __init__(self, settings: KafkaSettings) -> None:
        check_tls_files(settings)
        self._causes: Causes = deque(maxlen=1)
        self.lag: Mapping[int, int] = {}
        self._settings = settings
        self._tickets = OffsetTracker()
        self._orders: queue.SimpleQueue[tuple[ShadowTask, OffsetAck]] = queue.SimpleQueue()
        self._committed: Mapping[int, int] = {}
        self._chores = PeriodicTask("taking shadow work", self._consume)

    def __enter__(self) -> Self:
        self._chores.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._chores.__exit__()

    def take(self) -> list[tuple[ShadowTask, OffsetAck]]:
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
                        self._orders.put(
                            (ShadowTask.model_validate_json(record.value or b""), ticket)
                        )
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


_RUNS_AT_A_TIME = 64

Orders = dict[ShadowTask, list[OffsetAck]]  # an order may have come more than once


class TaskConsumer:
    def __init__(
        self, warehouse: Warehouse, committer: Committer, inbox: TaskPoller, served: ServedModels
    ) -> None:
        self._served = served
        self._warehouse = warehouse
        self._committer = committer
        self._inbox = inbox
        self._queues: dict[tuple[str, str, str], _Queue | None] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        try:
            while True:
                for order, ticket in await asyncio.to_thread(self._inbox.take):
                    if queue := self._queue_for(order):
                        queue.add(order, [ticket])
                    else:
                        ticket.is_open = False  # it stays pending, and so is sent again
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _queue_for(self, order: ShadowTask) -> "_Queue | None":
        key = order.agent, order.candidate, order.definition
        if key not in self._queues:
            self._queues[key] = None
            if pairing := order.pairing(self._warehouse.config):
                with log_errors("shadowing"):
                    self._queues[key] = self._start(pairing)
            else:
                log.warning(
                    "%s to %s is left for a worker that has the dispatcher's configuration",
                    *(order.agent, order.candidate),
                )
        return self._queues[key]

    def _start(self, pairing: Experiment) -> "_Queue":
        queue = _Queue(ShadowWorker(self._warehouse, self._committer, pairing, self._served))
        self._tasks.append(asyncio.create_task(queue.run()))
        return queue


class _Queue:
    def __init__(self, worker: ShadowWorker) -> None:
        self._worker = worker
        self._waiting: Orders = {}
        self._added = asyncio.Event()
        self._closing: set[asyncio.Task[None]] = set()

    def add(self, order: ShadowTask, tickets: Sequence[OffsetAck]) -> None:
        earlier = [each for each in self._waiting.get(order, ()) if each.is_open]
        self._waiting[order] = [*earlier, *tickets]
        self._added.set()

    async def run(self) -> None:
        try:
            while True:
                await self._added.wait()
                first = list(itertools.islice(self._waiting, _RUNS_AT_A_TIME))
                some = {order: self._waiting.pop(order) for order in first}
                if not self._waiting:
                    self._added.clear()
                with log_errors("shadowing"):
                    await self._start(some)
                    continue
                for order, tickets in some.items():
                    self.add(order, tickets)
                await asyncio.sleep(AFTER_ERROR_S)
        finally:
            await self._worker.finish(FINISH_S)
            await asyncio.gather(*self._closing, return_exceptions=True)

    async def _start(self, orders: Orders) -> None:
        tickets = {order.run_id: each for order, each in orders.items()}

        def is_ours(run_id: str) -> bool:
            return any(ticket.is_open for ticket in tickets[run_id])

        runs = [order.model_dump() for order in orders if is_ours(order.run_id)]
        if not runs:
            return
        await self._worker.catch_up()  # with what other workers did of these runs
        calls = await self._worker.start(runs, is_ours)
        for run_id, of_run in tickets.items():
            task = asyncio.create_task(_close(of_run, calls.get(run_id, ())))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)


async def _close(tickets: Sequence[OffsetAck], calls: Sequence[Awaitable[None]]) -> None:
    """A call that is abandoned is cancelled, which leaves the tickets open."""
    with log_errors("shadowing"):
        await asyncio.gather(*calls)
    for ticket in tickets:
        ticket.is_open = False
