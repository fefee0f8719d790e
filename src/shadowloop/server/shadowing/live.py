"""The shadow role of `serve`. One process at a time finds the work, and with Kafka all do it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Self

from shadowloop.records.kafka import KafkaSettings
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import (
    DISPATCH_LOCK,
    announce,
    pairings_of,
    served_digests,
)
from shadowloop.server.shadowing.in_flight import in_background
from shadowloop.server.shadowing.queue.dispatcher import Send
from shadowloop.server.shadowing.scheduler import Scheduler, judges_of
from shadowloop.server.shadowing.worker import mirror_for
from shadowloop.server.storage.fact_writer import Committer
from shadowloop.server.storage.tasks import Leadership, LeaderTask, holding

if TYPE_CHECKING:
    from shadowloop.server.shadowing.queue.consumer import TaskPoller


class LiveShadows:
    def __init__(
        self,
        warehouse: Warehouse,
        committer: Committer,
        kafka: KafkaSettings | None,
        *,
        is_alone: bool,
    ) -> None:
        """Raises `InputError` for a candidate or judge that cannot be run as configured."""
        self._warehouse = warehouse
        self._committer = committer
        self._is_alone = is_alone
        self._kafka = kafka
        self._inbox: TaskPoller | None = None
        self._send: Send | None = None
        self._served = ServedModels()
        self._parts = ExitStack()
        config = warehouse.config
        for agent in config.agents:
            for pairing in pairings_of(agent, config, None):
                mirror_for(pairing, config, self._served)
            judges_of(warehouse, committer, agent, self._served)

    def __enter__(self) -> Self:
        warehouse, config = self._warehouse, self._warehouse.config
        if self._kafka and any(pairings_of(agent, config, None) for agent in config.agents):
            self._share(self._kafka)
        if served_digests(warehouse.config):
            take = partial(holding, warehouse.store, DISPATCH_LOCK)
            self._parts.enter_context(LeaderTask(warehouse.store, "shadowing", take, self._follow))
        elif not self._is_alone:
            announce(warehouse.config, self._committer, "took_over")
        return self

    def __exit__(self, *_: object) -> None:
        self._parts.close()

    def lag(self) -> Mapping[int, int]:
        """For each of this worker's partitions of the shadow topic, the messages not committed."""
        return self._inbox.lag if self._inbox else {}

    def _share(self, kafka: KafkaSettings) -> None:
        from shadowloop.server.shadowing.queue import producer
        from shadowloop.server.shadowing.queue.consumer import TaskConsumer, TaskPoller

        self._send = self._parts.enter_context(producer.TaskProducer(kafka)).send
        self._inbox = self._parts.enter_context(TaskPoller(kafka))
        work = TaskConsumer(self._warehouse, self._committer, self._inbox, self._served).run
        self._parts.enter_context(in_background("shadow work", work))

    @contextmanager
    def _follow(self, held: Leadership) -> Iterator[None]:
        if not self._is_alone:
            announce(self._warehouse.config, self._committer, "took_over")
        following = Scheduler(self._warehouse, self._committer, held, self._send, self._served)
        with in_background("shadows", following.run):
            yield
