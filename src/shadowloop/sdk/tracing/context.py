"""Where the calling code stands: in which run and step, and under which span."""

from __future__ import annotations

import functools
import gc
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any

from opentelemetry import context as otel

from shadowloop.sdk.breaker import Unwind
from shadowloop.sdk.tracing.interceptor import injection, interceptor

scope_variable: ContextVar[Any] = ContextVar("shadowloop_scope", default=None)
"""The caller's `run.Scope`, or None outside a run. Read it with `run.current_scope()`.

This module only saves and restores the value, so it need not import the classes inside it.
"""


class SpanScope:
    """A context manager that stands at a scope and span, and that resumes where it last left.

    A generator enters it for each item, so its position never leaks to the consumer, who may be
    in another task or thread each time.
    """

    def __init__(self, scope: object, context: otel.Context) -> None:
        self._scope = scope
        self._context = context
        self._tokens: list[tuple[Any, Any]] = []

    def __enter__(self) -> None:
        self._tokens.append((scope_variable.set(self._scope), otel.attach(self._context)))

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is GeneratorExit:
            spare_context()
        self._scope, self._context = scope_variable.get(), otel.get_current()
        scope_token, context_token = self._tokens.pop()
        try:
            scope_variable.reset(scope_token)
        except ValueError:
            return  # a coroutine collected in another context, where there is nothing to undo
        otel.detach(context_token)


def spare_context() -> None:
    """Call this first in whatever the garbage collector may run.

    Python 3.11 collects in the middle of `ContextVar.set`. A finalizer that sets a variable frees
    the table that is being copied, and the interrupted code loses variables or gets stale ones.
    A cycle that holds the table keeps it until the next collection.
    """
    if sys.version_info < (3, 12) and gc.isenabled():
        cycle: list[object] = [copy_context()]
        cycle.append(cycle)


def _leave_run() -> None:
    """A pool forks its workers inside whichever run first uses it, and they outlive that run."""
    if scope_variable.get() is not None:
        scope_variable.set(None)
        otel.attach(otel.Context())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_run)


@functools.cache
def carry_into_thread_pools() -> None:
    """Keep work that a run hands to a `ThreadPoolExecutor` in that run.

    Executors, and so `loop.run_in_executor`, do not copy context variables. Work submitted
    outside a run is passed on untouched.
    """
    plain_submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(plain_submit)
    def submit(pool: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        scope, shadow, faults = scope_variable.get(), interceptor.get(), injection.get()
        is_plain = scope is None and shadow is None and faults is None
        # An interpreter pool pickles its work, which a closure would not survive.
        if is_plain or type(pool).__name__ == "InterpreterPoolExecutor":
            return plain_submit(pool, work, *args, **kwargs)
        position = SpanScope(scope, otel.get_current())

        def work_in_run() -> Any:
            token, faults_token = interceptor.set(shadow), injection.set(faults)
            try:
                with position:
                    return work(*args, **kwargs)
            except Unwind as unwind:
                raise unwind.trip.again() from None
            finally:
                interceptor.reset(token)
                injection.reset(faults_token)

        return plain_submit(pool, work_in_run)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]
