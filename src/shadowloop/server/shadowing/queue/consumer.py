"""Reading this process's share of the shadow topic, and doing its tasks.

`TaskPoller` talks to Kafka on a thread of its own, and `TaskConsumer` does the work on an event
loop.
"""

import asyncio
import itertools
import logging
import queue
import time
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Self

from kafka.errors import KafkaError
from pydantic import ValidationError

from shadowloop.records.kafka import KafkaSettings
from shadowloop.sdk.export.kafka_clients import check_tls_files
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.kafka.consumer import GroupConsumer, OffsetAck
from shadowloop.server.kafka.topics import TIMEOUT_MS, ConnectionErrors, ensure_topic
from shadowloop.server.shadowing.experiments import Experiment
from shadowloop.server.shadowing.handover import Generation
from shadowloop.server.shadowing.queue.dispatcher import ShadowTask
from shadowloop.server.shadowing.queue.producer import TOPIC_OPTIONS
from shadowloop.server.shadowing.worker import FINISH_S, ShadowWorker
from shadowloop.server.storage.fact_writer import Committer
from shadowloop.server.storage.tasks import AFTER_ERROR_S, PeriodicTask, log_errors

log = logging.getLogger(__name__)

_TAKE_S = 0.25
_COMMIT_S = 1.0
_RUNS_PER_BATCH = 64


class TaskPoller:
    """Reads the shadow topic on a thread, and commits the offsets of finished tasks.

    `lag` holds the number of messages past the committed offset, for each assigned partition.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        check_tls_files(settings)
        self._errors = ConnectionErrors(settings, f"cannot use the topic {settings.shadow_topic}")
        self.lag: Mapping[int, int] = {}
        self._settings = settings
        self._received: queue.SimpleQueue[tuple[ShadowTask, OffsetAck]] = queue.SimpleQueue()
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
            taken.append(self._received.get(timeout=_TAKE_S))
            while True:
                taken.append(self._received.get_nowait())
        return taken

    def _consume(self) -> float:
        settings, report = self._settings, self._errors.report
        with self._errors:
            ensure_topic(settings, report, settings.shadow_topic, **TOPIC_OPTIONS)
            consumer = GroupConsumer(
                settings,
                settings.shadow_group,
                report,
                auto_offset_reset="earliest",  # A task that Kafka has lost is sent again.
                max_poll_records=500,
                bootstrap_timeout_ms=TIMEOUT_MS,
            )
            try:
                consumer.join([settings.shadow_topic])
                while not self._thread.stopping.is_set():
                    self._receive(consumer)
                    consumer.commit()
                    self.lag = {key.partition: tasks for key, tasks in consumer.lag().items()}
            finally:
                self.lag = {}
                with suppress(KafkaError):
                    consumer.close()
        return 0

    def _receive(self, consumer: GroupConsumer) -> None:
        until_s = time.monotonic() + _COMMIT_S
        while time.monotonic() < until_s and not self._thread.stopping.is_set():
            for message, ack in consumer.poll():
                try:
                    self._received.put((ShadowTask.model_validate_json(message.value or b""), ack))
                except ValidationError:
                    ack.close()
                    log.warning(
                        "passed over a message that is no shadow work: %s, partition %d, offset %d",
                        *(message.topic, message.partition, message.offset),
                    )


_AcksByTask = dict[ShadowTask, list[OffsetAck]]  # A task may have come more than once.


class TaskConsumer:
    """Passes each task from the topic to the worker of its experiment."""

    def __init__(
        self, generation: Generation, committer: Committer, poller: TaskPoller, served: ServedModels
    ) -> None:
        self._served = served
        self._generation = generation
        self._warehouse = generation.warehouse
        self._committer = committer
        self._poller = poller
        self._queues: dict[tuple[str, str, str], _ExperimentQueue | None] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        """Do tasks until cancelled."""
        try:
            while True:
                taking = asyncio.ensure_future(asyncio.to_thread(self._poller.take))
                try:
                    taken = await asyncio.shield(taking)
                except asyncio.CancelledError:
                    if self._generation.is_replaced:
                        taking.add_done_callback(
                            lambda done: _give_back(ack for _, ack in done.result())
                        )
                    raise
                for shadow_task, ack in taken:
                    if queue := self._queue_for(shadow_task):
                        queue.add(shadow_task, [ack])
                    else:
                        ack.close()  # The run stays pending, and so is sent again.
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
            ShadowWorker(self._warehouse, self._committer, experiment, self._served),
            self._generation,
        )
        self._tasks.append(asyncio.create_task(queue.run()))
        return queue


class _ExperimentQueue:
    """The tasks that wait for one experiment's worker, which takes them in batches."""

    def __init__(self, worker: ShadowWorker, generation: Generation) -> None:
        self._generation = generation
        self._worker = worker
        self._waiting: _AcksByTask = {}
        self._batch: _AcksByTask = {}
        self._added = asyncio.Event()
        self._acknowledging: set[asyncio.Task[None]] = set()

    def add(self, shadow_task: ShadowTask, acks: Sequence[OffsetAck]) -> None:
        earlier = [ack for ack in self._waiting.get(shadow_task, ()) if ack.is_open]
        self._waiting[shadow_task] = [*earlier, *acks]
        self._added.set()

    async def run(self) -> None:
        try:
            async with self._generation.turn_of(*self._worker.experiment.identity):
                await self._work()
        finally:
            if self._generation.is_replaced:
                _give_back(itertools.chain(*self._waiting.values(), *self._batch.values()))

    async def _work(self) -> None:
        try:
            while True:
                await self._added.wait()
                first = list(itertools.islice(self._waiting, _RUNS_PER_BATCH))
                batch = {shadow_task: self._waiting.pop(shadow_task) for shadow_task in first}
                self._batch = batch
                if not self._waiting:
                    self._added.clear()
                with log_errors("shadowing"):
                    await self._start(batch)
                    continue
                for shadow_task, acks in batch.items():
                    self.add(shadow_task, acks)
                await asyncio.sleep(AFTER_ERROR_S)
        finally:
            try:
                await self._generation.hand_over(self._worker)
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


def _give_back(acks: Iterable[OffsetAck]) -> None:
    """Close tasks that an edit left undone, or their offsets would never be committed.

    Their runs stay pending, and so are sent again.
    """
    for ack in acks:
        ack.close()


async def _acknowledge(acks: Sequence[OffsetAck], calls: Sequence[Awaitable[None]]) -> None:
    """Close the acknowledgements when the calls end. A cancelled call leaves them open."""
    with log_errors("shadowing"):
        await asyncio.gather(*calls)
    for ack in acks:
        ack.close()
