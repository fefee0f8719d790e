"""Work in threads of its own, so that receiving, asking and merging never wait for each other."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from shadowloop.store.chores import Chores
from shadowloop.store.fact_writer import FactWriter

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


def compacting(writer: FactWriter) -> Chores:
    """For a command that commits each answer as it comes."""
    return Chores("compaction", lambda: 0.0 if writer.compact() else _COMPACTION_PAUSE_S)
