"""Keeps the work that a candidate hands to threads, processes and pools with its turn.

A pool goes on to serve other turns. Its threads therefore belong to no turn, and each piece of work
carries its own context.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.pool import Pool, ThreadPool
from multiprocessing.process import BaseProcess
from typing import Any

from shadowloop.sdk.candidate.tool_replay import TurnOver
from shadowloop.sdk.patching import around, patch
from shadowloop.sdk.tracing.context import propagate_to_thread_pools
from shadowloop.sdk.tracing.interceptor import ToolInvocation, interceptor

Work = Callable[..., Any]

_POOLS = ("concurrent.futures.", "multiprocessing.pool")
_MAPS = ("map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")


class RefusingInterceptor:
    """Refuses every tool call. It is used where there is no recording to answer from."""

    def tool_called(self, invocation: ToolInvocation) -> Any:
        raise RuntimeError(
            f"{invocation.tool} was called in another process than its shadow turn's"
        )

    def model_asked(self, *_: Any, **__: Any) -> None:
        pass

    return_kind = tool_chosen = breaker_tripped = model_answered = model_asked


def propagate_turn_context() -> None:
    """Patch the standard library's threads, processes and pools. Only a worker calls this."""
    propagate_to_thread_pools()
    patch(threading.Thread, "start", around(_start))
    patch(BaseProcess, "start", around(_start))
    patch(ProcessPoolExecutor, "submit", around(_submit_to_process_pool))
    patch(Future, "add_done_callback", around(_add_callback))
    for name in ("apply_async", *_MAPS):
        patch(Pool, name, around(_submit_to_pool))


def _start(original: Work, worker: Any) -> None:
    owner = getattr(getattr(worker, "_target", None) or type(worker), "__module__", None)
    if str(owner).startswith(_POOLS):
        # A pool's worker gets an empty context, since a fork would keep that of its thread.
        contextvars.Context().run(original, worker)
        return
    if isinstance(worker, BaseProcess):
        vars(worker)["run"] = functools.partial(_run_with_tools_refused, type(worker).run, worker)
    elif interceptor.get() is not None:
        worker.run = functools.partial(contextvars.copy_context().run, worker.run)
    original(worker)


def _submit_to_process_pool(
    original: Work, pool: Any, work: Work, /, *args: Any, **kwargs: Any
) -> Any:
    return original(pool, functools.partial(_run_with_tools_refused, work), *args, **kwargs)


def _submit_to_pool(original: Work, pool: Pool, func: Work, *args: Any, **kwargs: Any) -> Any:
    work = (
        _with_turn_context(func)
        if isinstance(pool, ThreadPool)
        else functools.partial(_run_with_tools_refused, func)
    )
    callbacks = {
        key: _with_turn_context(callback)
        for key, callback in kwargs.items()
        if "callback" in key and callback
    }
    return original(pool, work, *args, **{**kwargs, **callbacks})


def _add_callback(original: Work, future: Any, fn: Work) -> None:
    original(future, _with_turn_context(fn))


def _with_turn_context(work: Work) -> Work:
    context = contextvars.copy_context()

    def in_shadow(*args: Any, **kwargs: Any) -> Any:
        # `TurnOver` would end the pool's thread.
        with contextlib.suppress(TurnOver):
            return context.copy().run(work, *args, **kwargs)

    return in_shadow


def _run_with_tools_refused(work: Work, /, *args: Any, **kwargs: Any) -> Any:
    token = interceptor.set(RefusingInterceptor())
    try:
        return work(*args, **kwargs)
    finally:
        interceptor.reset(token)
