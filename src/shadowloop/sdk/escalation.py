"""Call the hook that hands a tripped run to a person: once, and keeping its errors to itself.

asyncio is imported where it is used, since it would add a fifth to the time of `import shadowloop`.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from shadowloop.sdk.boundary import contained
from shadowloop.sdk.breaker import BreakerTripped, Hook

if TYPE_CHECKING:
    import asyncio

_HOOK = "the breaker's hook"
_tasks: set[asyncio.Task[None]] = set()  # an event loop holds its tasks only weakly


class Escalation:
    def __init__(self, hook: Hook, trip: BreakerTripped) -> None:
        self._uncalled = [hook]  # of two threads that pop it, only one can succeed
        self._trip = trip

    def call(self) -> None:
        """For a caller that cannot await: an async hook joins the running loop, or gets its own."""
        import asyncio

        pending = self._start()
        if pending is None:
            return
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            # Not `asyncio.run`, which would unset a loop that this thread is keeping for later.
            with contained(_HOOK), asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                runner.run(_finish(pending))
        else:
            _as_task(loop, pending)

    async def call_async(self) -> None:
        """The hook goes on even if the agent is cancelled while it waits."""
        import asyncio

        pending = self._start()
        if pending is None:
            return
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # under Trio, say
            await _finish(pending)
        else:
            await asyncio.wait([_as_task(loop, pending)])

    def _start(self) -> Awaitable[object] | None:
        try:
            hook = self._uncalled.pop()
        except IndexError:
            return None
        result = None
        with contained(_HOOK):
            result = hook(self._trip.again())
        return result if inspect.isawaitable(result) else None


def _as_task(loop: asyncio.AbstractEventLoop, pending: Awaitable[object]) -> asyncio.Task[None]:
    task = loop.create_task(_finish(pending))
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def _finish(pending: Awaitable[object]) -> None:
    with contained(_HOOK):
        await pending
