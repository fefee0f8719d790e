"""Refuses the calls of a tripped run, in a way that also ends a loop which retries them.

A refusal is normally a `BreakerTripped`. Code that catches every `Exception` and tries again would
wait out its whole back-off, or never end. Such code gets an exception that it does not catch, which
the agent's wrapper turns back into the trip.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from shadowloop.sdk.breaker import BreakerTripped, Unwind
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.tracing.spans import BaseSpan

MODEL = ""
"""Stands for any model, where a tool's name is expected."""
MAX_REFUSALS = 100
"""A thread or task that is refused more often than this is in an endless loop."""
BACK_OFF_S = 0.5
"""A call that comes again this long after it was refused is being retried."""

_WRAPPER_MODULES = ("shadowloop.sdk.decorators", "shadowloop.sdk.tracing.streams")


class RefusalPolicy:
    """Chooses the exception for each refused call of one tripped run and its sub-agents."""

    def __init__(self, run: BaseSpan, trip: BreakerTripped) -> None:
        self._run = run
        self._trip = trip
        self._counts: Counter[object] = Counter()
        self._first_refused_s: dict[tuple[object, str | None], float] = {}
        self._has_cancelled = False

    def next_error(self, callee: str | None) -> BaseException:
        """Return what the call of `callee` is to raise."""
        task, now_s = _current_task(), time.monotonic()
        worker = task or threading.current_thread()
        self._counts[worker] += 1
        is_endless = self._counts[worker] > MAX_REFUSALS
        waited_s = now_s - self._first_refused_s.setdefault((worker, callee), now_s)
        is_retry = callee is not None and waited_s >= BACK_OFF_S and not self._run.ended
        if not is_endless and not is_retry:
            return self._trip.copy()
        if self._is_under_wrapper():
            return Unwind(self._trip)
        if task is not None:
            # Task groups, `gather` and servers all expect that a task may be cancelled.
            self._has_cancelled = True
            cancelled: BaseException = sys.modules["asyncio"].CancelledError(str(self._trip))
            return cancelled
        # No wrapper on this thread would catch an `Unwind`, so only an endless loop gets one.
        return Unwind(self._trip) if is_endless else self._trip.copy()

    def ends_run(self, error: BaseException) -> bool:
        """Return whether the trip takes the place of an exception that leaves the agent."""
        if isinstance(error, (Exception, Unwind)):
            return True
        if isinstance(error, BaseExceptionGroup):
            return all(map(self.ends_run, error.exceptions))
        if not self._has_cancelled or not isinstance(error, sys.modules["asyncio"].CancelledError):
            return False
        task = _current_task()
        # A cancellation that the caller asked for must still propagate.
        return task is None or not task.cancelling()

    def _is_under_wrapper(self) -> bool:
        """Return whether an `Unwind` would reach one of our wrappers within this thread or task."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
            if module == "asyncio.events":
                return False
            if (module, name) == ("shadowloop.sdk.tracing.context", "work_in_run"):
                return True
            if module in _WRAPPER_MODULES:
                operation = frame.f_locals.get("operation")
                if self._run in (operation, getattr(operation, "inner", None)):
                    return True
            frame = frame.f_back
        return False


def _current_task() -> Any:
    """Return the running asyncio task, if any, without importing asyncio."""
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio.current_task() if asyncio else None
    except RuntimeError:
        return None


@never_raises
def stop_tenacity_at_trips(in_stopped_run: Callable[[], bool]) -> None:
    """Make tenacity give up on a tripped run's refusal, since it catches `BaseException` too."""
    tenacity = sys.modules.get("tenacity")
    if tenacity is not None:
        _patch_retrying(tenacity.BaseRetrying, in_stopped_run)
        _patch_retrying(tenacity.AsyncRetrying, in_stopped_run)


@functools.cache
def _patch_retrying(retrying: Any, in_stopped_run: Callable[[], bool]) -> None:
    original_iter = retrying.iter

    @functools.wraps(original_iter)
    def iter_unless_tripped(self: object, retry_state: Any) -> Any:
        outcome = retry_state.outcome
        if outcome is not None and outcome.failed and in_stopped_run():
            error = outcome.exception()
            if isinstance(error, (BreakerTripped, Unwind)) or isinstance(
                error.__cause__, BreakerTripped
            ):
                raise error
        return original_iter(self, retry_state)

    retrying.iter = iter_unless_tripped
