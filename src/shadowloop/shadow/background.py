"""An event loop in a thread of its own, so that a slow candidate never holds up the receiver."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def in_background(name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> Iterator[None]:
    """Leaving the block cancels the work, and waits for it to end."""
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
