"""Work in background threads, and a bounded number of paid calls that are under way."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from shadowloop.server.facts.fact import Fact
from shadowloop.server.storage.fact_writer import Committer, FactWriter
from shadowloop.server.storage.tasks import PeriodicTask

_COMPACTION_PAUSE_S = 2.0


@contextmanager
def in_background(name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> Iterator[None]:
    """On an event loop of its own. Leaving the block cancels the work, and waits for it to end."""
    stopping: Future[None] = Future()

    async def run() -> None:
        task = asyncio.create_task(work())
        await asyncio.wrap_future(stopping)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    thread = threading.Thread(target=lambda: asyncio.run(run()), name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set_result(None)
        thread.join()


def compacting(writer: FactWriter) -> PeriodicTask:
    """For a command that commits each answer as it comes."""
    return PeriodicTask("compaction", lambda: 0.0 if writer.compact() else _COMPACTION_PAUSE_S)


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
