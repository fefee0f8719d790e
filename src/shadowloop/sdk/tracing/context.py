"""Carries the current scope and span into generators, tasks and thread pools."""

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
    """A context manager that makes a scope and a span current, and resumes where it last left off.

    A stream enters it once for each item. The scope therefore never leaks to the consumer, which
    may be in another task or thread each time.
    """

    def __init__(self, scope: object, context: otel.Context) -> None:
        self._scope = scope
        self._context = context
        self._tokens: list[tuple[Any, Any]] = []

    def __enter__(self) -> None:
        self._tokens.append((scope_variable.set(self._scope), otel.attach(self._context)))

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is GeneratorExit:
            protect_context_from_gc()
        self._scope, self._context = scope_variable.get(), otel.get_current()
        scope_token, context_token = self._tokens.pop()
        try:
            scope_variable.reset(scope_token)
        except ValueError:
            # The coroutine was collected in another context, where there is nothing to undo.
            return
        otel.detach(context_token)


def protect_context_from_gc() -> None:
    """Work around a bug in Python 3.11. Call it first in code that the garbage collector may run.

    That version can collect in the middle of `ContextVar.set`. A finalizer that sets a variable
    then frees the table that is being copied, and the interrupted code loses variables or gets
    stale ones. A reference cycle that holds the table keeps it alive until the next collection.
    """
    if sys.version_info < (3, 12) and gc.isenabled():
        cycle: list[object] = [copy_context()]
        cycle.append(cycle)


def _leave_run() -> None:
    """Clear the scope in a forked child.

    A pool forks its workers inside whichever run first uses it, and they outlive that run.
    """
    if scope_variable.get() is not None:
        scope_variable.set(None)
        otel.attach(otel.Context())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_run)


@functools.cache
def propagate_to_thread_pools() -> None:
    """Keep work that a run hands to a `ThreadPoolExecutor` in that run.

    Executors, and so `loop.run_in_executor`, do not copy context variables. Work submitted
    outside a run is passed on untouched.
    """
    original_submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(original_submit)
    def submit(pool: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        scope, shadow, faults = scope_variable.get(), interceptor.get(), injection.get()
        is_outside_run = scope is None and shadow is None and faults is None
        # An interpreter pool pickles its work, which a closure would not survive.
        if is_outside_run or type(pool).__name__ == "InterpreterPoolExecutor":
            return original_submit(pool, work, *args, **kwargs)
        active = SpanScope(scope, otel.get_current())

        def work_in_run() -> Any:
            token, faults_token = interceptor.set(shadow), injection.set(faults)
            try:
                with active:
                    return work(*args, **kwargs)
            except Unwind as unwind:
                raise unwind.trip.copy() from None
            finally:
                interceptor.reset(token)
                injection.reset(faults_token)

        return original_submit(pool, work_in_run)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]
