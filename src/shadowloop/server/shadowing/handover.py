"""How shadow work passes from one configuration to the next, with no call lost or made twice.

After an edit, the old workers start nothing new and let their calls end. Each new worker waits for
the old one of the same candidate or judge, and then finds in the store what is still pending.
"""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakValueDictionary

from shadowloop.server.pipeline.warehouse import Warehouse

_POLL_S = 0.2


class _Worker(Protocol):
    async def drain(self) -> None: ...


@dataclass
class Generation:
    """The time during which one configuration is in force."""

    warehouse: Warehouse
    locks: WeakValueDictionary[Hashable, asyncio.Lock] = field(repr=False)
    is_replaced: bool = False

    def turn_of(self, *identity: Hashable) -> asyncio.Lock:
        """Return the lock that a candidate's or a judge's worker holds while it lives."""
        return self.locks.setdefault(identity, asyncio.Lock())

    async def hand_over(self, worker: _Worker) -> None:
        """Wait for a cancelled worker's calls, if it was an edit that cancelled it."""
        if self.is_replaced:
            await worker.drain()


async def run_generations(
    newest: Callable[[], Warehouse], run: Callable[[Generation], Coroutine[Any, Any, None]]
) -> None:
    """Call `run` for each configuration, and cancel it when the next comes, until cancelled."""
    locks = WeakValueDictionary[Hashable, asyncio.Lock]()
    tasks: set[asyncio.Task[None]] = set()
    try:
        while True:
            generation = Generation(newest(), locks)
            tasks.add(task := asyncio.create_task(run(generation)))
            task.add_done_callback(tasks.discard)
            while newest() is generation.warehouse:  # noqa: ASYNC110 (another thread sets it)
                await asyncio.sleep(_POLL_S)
            generation.is_replaced = True
            task.cancel()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
