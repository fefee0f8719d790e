"""Do the orders that this process is given. Each candidate has a queue, and waits for no other."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Sequence

from shadowloop.assembly.derived import Derived
from shadowloop.shadow.pairings import Pairing
from shadowloop.shadow.reference_models import ServedModels
from shadowloop.shadow.sharing.inbox import Inbox
from shadowloop.shadow.sharing.orders import Order
from shadowloop.shadow.sharing.tickets import Ticket
from shadowloop.shadow.worker import FINISH_S, Worker
from shadowloop.store.chores import AFTER_ERROR_S, surviving
from shadowloop.store.committer import Committer

log = logging.getLogger(__name__)

_RUNS_AT_A_TIME = 64

Orders = dict[Order, list[Ticket]]  # an order may have come more than once


class Crew:
    def __init__(
        self, derived: Derived, committer: Committer, inbox: Inbox, served: ServedModels
    ) -> None:
        self._served = served
        self._derived = derived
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

    def _queue_for(self, order: Order) -> "_Queue | None":
        key = order.agent, order.candidate, order.definition
        if key not in self._queues:
            self._queues[key] = None
            if pairing := order.pairing(self._derived.config):
                with surviving("shadowing"):
                    self._queues[key] = self._start(pairing)
            else:
                log.warning(
                    "%s to %s is left for a worker that has the dispatcher's configuration",
                    *(order.agent, order.candidate),
                )
        return self._queues[key]

    def _start(self, pairing: Pairing) -> "_Queue":
        queue = _Queue(Worker(self._derived, self._committer, pairing, self._served))
        self._tasks.append(asyncio.create_task(queue.run()))
        return queue


class _Queue:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._waiting: Orders = {}
        self._added = asyncio.Event()
        self._closing: set[asyncio.Task[None]] = set()

    def add(self, order: Order, tickets: Sequence[Ticket]) -> None:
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
                with surviving("shadowing"):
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


async def _close(tickets: Sequence[Ticket], calls: Sequence[Awaitable[None]]) -> None:
    """A call that is abandoned is cancelled, which leaves the tickets open."""
    with surviving("shadowing"):
        await asyncio.gather(*calls)
    for ticket in tickets:
        ticket.is_open = False
