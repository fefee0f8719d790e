"""Reading this process's share of the shadow topic, and doing its tasks.

`TaskPoller` talks to Kafka on a thread of its own, and `TaskConsumer` does the work on an event
loop. Tasks end in any order, so `OffsetTracker` works out which offset is safe to commit.
"""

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
from shadowloop.server.shadowing.queue.producer import (
    TIMEOUT_MS,
    FailureCauses,
    connection_errors,
    ensure_topic,
)
from shadowloop.server.shadowing.worker import FINISH_S, ShadowWorker
from shadowloop.server.storage.fact_writer import Committer
from shadowloop.server.storage.tasks import AFTER_ERROR_S, PeriodicTask, log_errors

log = logging.getLogger(__name__)


_POLL_MS = 250
_COMMIT_S = 1.0
_SESSION_MS = 10_000  # A dead worker keeps its partitions for so long.

_RUNS_PER_BATCH = 64


@dataclass(eq=False, slots=True)
class OffsetAck:
    """The acknowledgement that one message is waiting for.

    It is open until its work is durable, or its partition goes to another worker.
    """

    offset: int
    is_open: bool = True


class OffsetTracker:
    """Tracks which messages are unfinished. Any thread may call it, or close an `OffsetAck`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._issued: dict[int, list[OffsetAck]] = {}
        self._next: dict[int, int] = {}

    def issue(self, partition: int, offset: int) -> OffsetAck:
        """Return an open acknowledgement for a message that was just read."""
        ack = OffsetAck(offset)
        with self._lock:
            self._issued.setdefault(partition, []).append(ack)
            self._next[partition] = offset + 1
        return ack

    def keep_only(self, partitions: Collection[int]) -> None:
        """Forget all other partitions, and close their acknowledgements."""
        with self._lock:
            for partition in self._issued.keys() - set(partitions):
                del self._next[partition]
                for ack in self._issued.pop(partition):
                    ack.is_open = False

    def offsets(self) -> dict[int, int]:
        """Return for each partition the offset at which another worker would have to begin."""
        with self._lock:
            for acks in self._issued.values():
                acks[:] = [ack for ack in acks if ack.is_open]
            return {
                partition: min((ack.offset for ack in acks), default=self._next[partition])
                for partition, acks in self._issued.items()
            }

    def any_open(self) -> bool:
        with self._lock:
            return any(ack.is_open for acks in self._issued.values() for ack in acks)


class TaskPoller(ConsumerRebalanceListener):  # type: ignore[misc]
    """Reads the shadow topic on a thread, and commits the offsets of finished tasks.

    `lag` holds the number of messages past the committed offset, for each assigned partition.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        check_tls_files(settings)
        self._causes: FailureCauses = deque(maxlen=1)
        self.lag: Mapping[int, int] = {}
        self._settings = settings
        self._offsets = OffsetTracker()
        self._received: queue.SimpleQueue[tuple[ShadowTask, OffsetAck]] = queue.SimpleQueue()
        self._committed: Mapping[int, int] = {}
        self._thread = PeriodicTask("taking shadow work", self._consume)

    def __enter__(self) -> Self:
        self._thread.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.__exit__()

    def take(self) -> list[tuple[ShadowTask, OffsetAck]]:
        """Return the tasks that have arrived, after waiting a moment for the first."""
        taken = []
        with suppress(queue.Empty):
            taken.append(self._received.get(timeout=_POLL_MS / 1000))
            while True:
                taken.append(self._received.get_nowait())
        return taken

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        """Do nothing until the new assignment is known, since most partitions come back."""

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._offsets.keep_only({partition.partition for partition in assigned})
        log.info("shadow work: %d of the topic's partitions are this worker's", len(assigned))

    def on_partitions_lost(self, lost: Collection[TopicPartition]) -> None:
        self._offsets.keep_only(())

    def _consume(self) -> float:
        with connection_errors(self._settings, self._causes):
            ensure_topic(self._settings, self._causes.append)
            consumer = self._connect()
            try:
                self._join(consumer)
                while not self._thread.stopping.is_set():
                    self._receive(consumer)
                    self._commit(consumer)
            finally:
                # Without a connection, it must assume that others have been given its partitions.
                self._offsets.keep_only(())
                self.lag, self._committed = {}, {}
                with suppress(KafkaError):
                    consumer.close(autocommit=False, timeout_ms=TIMEOUT_MS)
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
            bootstrap_timeout_ms=TIMEOUT_MS,
        )

    def _join(self, consumer: KafkaConsumer) -> None:
        """Subscribe and load the partitions. A group leader that knew none would assign none."""
        topic = self._settings.shadow_topic
        consumer.subscribe([topic], listener=self)
        if not any(consumer.partitions_for_topic(topic) for _ in range(3)):
            raise UnknownTopicOrPartitionError(topic)

    def _receive(self, consumer: KafkaConsumer) -> None:
        until_s = time.monotonic() + _COMMIT_S
        while time.monotonic() < until_s and not self._thread.stopping.is_set():
            for partition, records in consumer.poll(timeout_ms=_POLL_MS).items():
                for record in records:
                    ack = self._offsets.issue(partition.partition, record.offset)
                    try:
                        self._received.put(
                            (ShadowTask.model_validate_json(record.value or b""), ack)
                        )
                    except ValidationError:
                        ack.is_open = False
                        log.warning(
                            "passed over a message that is no shadow work: %s, partition %d, "
                            "offset %d",
                            *(record.topic, record.partition, record.offset),
                        )

    def _commit(self, consumer: KafkaConsumer) -> None:
        """Commit the safe offsets, and update `lag`.

        While there is open work it commits even unchanged offsets, which shows whether it is still
        in the group.
        """
        topic, offsets = self._settings.shadow_topic, self._offsets.offsets()
        if offsets and (offsets != self._committed or self._offsets.any_open()):
            with suppress(CommitFailedError, RebalanceInProgressError):
                consumer.commit(
                    {
                        TopicPartition(topic, partition): OffsetAndMetadata(offset, "", -1)
                        for partition, offset in offsets.items()
                    },
                    timeout_ms=TIMEOUT_MS,
                )
                self._committed = offsets
        lag = {}
        for partition in consumer.assignment():
            end = consumer.highwater(partition) or 0
            lag[partition.partition] = max(end - offsets.get(partition.partition, end), 0)
        self.lag = lag


_AcksByTask = dict[ShadowTask, list[OffsetAck]]  # A task may have come more than once.


class TaskConsumer:
    """Passes each task from the topic to the worker of its experiment."""

    def __init__(
        self, warehouse: Warehouse, committer: Committer, poller: TaskPoller, served: ServedModels
    ) -> None:
        self._served = served
        self._warehouse = warehouse
        self._committer = committer
        self._poller = poller
        self._queues: dict[tuple[str, str, str], _ExperimentQueue | None] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        """Do tasks until cancelled."""
        try:
            while True:
                for shadow_task, ack in await asyncio.to_thread(self._poller.take):
                    if queue := self._queue_for(shadow_task):
                        queue.add(shadow_task, [ack])
                    else:
                        ack.is_open = False  # The run stays pending, and so is sent again.
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _queue_for(self, shadow_task: ShadowTask) -> "_ExperimentQueue | None":
        """Return the queue of the task's experiment, or None if this process cannot run it."""
        key = shadow_task.agent, shadow_task.candidate, shadow_task.definition
        if key not in self._queues:
            self._queues[key] = None
            if experiment := shadow_task.experiment(self._warehouse.config):
                with log_errors("shadowing"):
                    self._queues[key] = self._start(experiment)
            else:
                log.warning(
                    "%s to %s is left for a worker that has the dispatcher's configuration",
                    *(shadow_task.agent, shadow_task.candidate),
                )
        return self._queues[key]

    def _start(self, experiment: Experiment) -> "_ExperimentQueue":
        queue = _ExperimentQueue(
            ShadowWorker(self._warehouse, self._committer, experiment, self._served)
        )
        self._tasks.append(asyncio.create_task(queue.run()))
        return queue


class _ExperimentQueue:
    """The tasks that wait for one experiment's worker, which takes them in batches."""

    def __init__(self, worker: ShadowWorker) -> None:
        self._worker = worker
        self._waiting: _AcksByTask = {}
        self._added = asyncio.Event()
        self._acknowledging: set[asyncio.Task[None]] = set()

    def add(self, shadow_task: ShadowTask, acks: Sequence[OffsetAck]) -> None:
        earlier = [ack for ack in self._waiting.get(shadow_task, ()) if ack.is_open]
        self._waiting[shadow_task] = [*earlier, *acks]
        self._added.set()

    async def run(self) -> None:
        try:
            while True:
                await self._added.wait()
                first = list(itertools.islice(self._waiting, _RUNS_PER_BATCH))
                batch = {shadow_task: self._waiting.pop(shadow_task) for shadow_task in first}
                if not self._waiting:
                    self._added.clear()
                with log_errors("shadowing"):
                    await self._start(batch)
                    continue
                for shadow_task, acks in batch.items():
                    self.add(shadow_task, acks)
                await asyncio.sleep(AFTER_ERROR_S)
        finally:
            await self._worker.finish(FINISH_S)
            await asyncio.gather(*self._acknowledging, return_exceptions=True)

    async def _start(self, shadow_tasks: _AcksByTask) -> None:
        acks = {shadow_task.run_id: run_acks for shadow_task, run_acks in shadow_tasks.items()}

        def is_assigned(run_id: str) -> bool:
            return any(ack.is_open for ack in acks[run_id])

        runs = [
            shadow_task.model_dump()
            for shadow_task in shadow_tasks
            if is_assigned(shadow_task.run_id)
        ]
        if not runs:
            return
        await self._worker.refresh()  # Other workers may have done some of these runs.
        calls = await self._worker.start(runs, is_assigned)
        for run_id, run_acks in acks.items():
            task = asyncio.create_task(_acknowledge(run_acks, calls.get(run_id, ())))
            self._acknowledging.add(task)
            task.add_done_callback(self._acknowledging.discard)


async def _acknowledge(acks: Sequence[OffsetAck], calls: Sequence[Awaitable[None]]) -> None:
    """Close the acknowledgements when the calls end. A cancelled call leaves them open."""
    with log_errors("shadowing"):
        await asyncio.gather(*calls)
    for ack in acks:
        ack.is_open = False
