"""Paid calls that are under way: a bounded number, each ending in a durable fact."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from shadowloop.records.facts import Fact
from shadowloop.store.committer import Committer

log = logging.getLogger(__name__)

_COMMIT_RETRY_S = 5.0


class InFlight:
    """A call keeps its slot until its fact is durable, so a full disk stops the spending."""

    def __init__(self, committer: Committer, concurrency: int) -> None:
        self._committer = committer
        self._slots = asyncio.Semaphore(concurrency)
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(
        self, work: Callable[..., Coroutine[Any, Any, None]], *arguments: Any
    ) -> asyncio.Task[None]:
        """Returns when there was a slot for it."""
        await self._slots.acquire()
        task = asyncio.create_task(work(*arguments))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._slots.release())
        return task

    async def store(self, fact: Fact) -> None:
        while True:
            try:
                return await asyncio.wrap_future(self._committer.submit([fact]))
            except OSError as error:
                log.error("cannot store what a model answered, and will try again: %s", error)
                await asyncio.sleep(_COMMIT_RETRY_S)

    async def finish(self, wait_s: float | None = None) -> None:
        """What is still in flight after `wait_s` is abandoned, and stays pending."""
        if self._tasks:
            _, unfinished = await asyncio.wait(self._tasks, timeout=wait_s)
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)
