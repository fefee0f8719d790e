"""The job runner of shadows, judges and replay, and the places where it runs.

A job makes paid calls and stores their results. Each call reserves its own money from a `Budget`.
Jobs run either under `in_background`, in `serve`, or under `exclusive_committer`, in a command.
"""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from filelock import Timeout

from shadowloop.records.errors import StoreError
from shadowloop.server.candidates.budget import Budget
from shadowloop.server.facts.fact import Fact
from shadowloop.server.storage.fact_writer import Committer, FactWriter
from shadowloop.server.storage.store import Store
from shadowloop.server.storage.tasks import PeriodicTask

log = logging.getLogger(__name__)

_COMPACTION_PAUSE_S = 2.0

Job = Callable[[], Coroutine[Any, Any, None]]

_COMMIT_RETRY_S = 5.0


class JobRunner:
    """Runs jobs, with at most `concurrency` of them in flight.

    A job keeps its slot until its results are durable, so a full disk stops the spending.

        runner = JobRunner(committer, concurrency=4, budgets=[budget])
        for step in pending:
            await runner.start(partial(ask_and_store, step))
        await runner.finish()

    Args:
        budgets: The budgets that the jobs spend from. `finish` releases what they did not spend.
    """

    def __init__(
        self, committer: Committer, concurrency: int, budgets: Collection[Budget] = ()
    ) -> None:
        self._committer = committer
        self._budgets = budgets
        self._slots = asyncio.Semaphore(concurrency)
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, job: Job, group: asyncio.TaskGroup | None = None) -> asyncio.Task[None]:
        """Wait for a free slot, start the job, and return its task."""
        await self._slots.acquire()
        task = group.create_task(job()) if group else asyncio.create_task(job())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if group is None:
            task.add_done_callback(_log_failure)
        task.add_done_callback(lambda _: self._slots.release())
        return task

    async def run_all(self, jobs: Iterable[Job]) -> None:
        """Run the jobs to their end. The first error cancels the rest, and is raised."""
        async with fail_fast() as group:
            for job in jobs:
                await self.start(job, group)

    async def store(self, fact: Fact) -> None:
        """Make a fact durable, trying again for as long as the store fails."""
        while True:
            try:
                return await asyncio.wrap_future(self._committer.submit([fact]))
            except OSError as error:
                log.error("cannot store what a model answered, and will try again: %s", error)
                await asyncio.sleep(_COMMIT_RETRY_S)

    async def finish(self, wait_s: float | None = None) -> None:
        """Wait for the jobs in flight, and release the unspent budget. More may start afterwards.

        A job that is still in flight after `wait_s` is cancelled, and its work stays pending.
        """
        if self._tasks:
            _, unfinished = await asyncio.wait(self._tasks, timeout=wait_s)
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)
        for budget in self._budgets:
            await budget.release()


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("a result could not be stored, and its work is still to do", exc_info=error)


@contextmanager
def in_background(name: str, work: Job) -> Iterator[None]:
    """Run `work` on a thread and event loop of its own.

    Leaving the block cancels the work, and waits for it to end.
    """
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


@contextmanager
def exclusive_committer(store: Store, lock_name: str, busy_message: str) -> Iterator[Committer]:
    """Yield the committer for a command that must not run twice at once.

    Each answer is committed as it comes, so the small files are compacted meanwhile. Raises
    `StoreError` with `busy_message` if another process holds the lock.
    """
    try:
        with store.lock(lock_name).acquire(blocking=False), FactWriter(store) as writer:

            def compact() -> float:
                return 0.0 if writer.compact() else _COMPACTION_PAUSE_S

            with Committer(writer) as committer, PeriodicTask("compaction", compact):
                yield committer
            writer.tidy()
    except Timeout:
        raise StoreError(busy_message) from None


@asynccontextmanager
async def fail_fast() -> AsyncIterator[asyncio.TaskGroup]:
    """Yield a task group whose first error cancels the other tasks, and is raised unwrapped."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failed:
        raise failed.exceptions[0] from None
