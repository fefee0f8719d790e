"""In a worker, keep with its turn the work that is handed to threads, processes and pools.

A pool goes on to serve other turns, so its threads belong to none, and each piece of work says
whose it is.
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
from shadowloop.sdk.tracing.context import carry_into_thread_pools
from shadowloop.sdk.tracing.interceptor import ToolInvocation, interceptor

Work = Callable[..., Any]

_POOLS = ("concurrent.futures.", "multiprocessing.pool")
_MAPS = ("map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")


class RefusingInterceptor:
    """Where there is no recording to answer from."""

    def tool_called(self, asked: ToolInvocation) -> Any:
        raise RuntimeError(f"{asked.tool} was called in another process than its shadow turn's")

    def model_asked(self, *_: Any, **__: Any) -> None:
        pass

    return_kind = tool_chosen = breaker_tripped = model_answered = model_asked


def follow_offshoots() -> None:
    carry_into_thread_pools()
    _replace(threading.Thread, "start", _start)
    _replace(BaseProcess, "start", _start)
    _replace(ProcessPoolExecutor, "submit", _hand_over)
    _replace(Future, "add_done_callback", _call_back)
    for name in ("apply_async", *_MAPS):
        _replace(Pool, name, _hand_to_pool)


def _replace(kind: type, name: str, instead: Work) -> None:
    plain = getattr(kind, name)

    @functools.wraps(plain)
    def method(*args: Any, **kwargs: Any) -> Any:
        return instead(plain, *args, **kwargs)

    setattr(kind, name, method)


def _start(plain: Work, worker: Any) -> None:
    owner = getattr(getattr(worker, "_target", None) or type(worker), "__module__", None)
    if str(owner).startswith(_POOLS):
        contextvars.Context().run(plain, worker)  # a fork keeps the context of its thread
        return
    if isinstance(worker, BaseProcess):
        vars(worker)["run"] = functools.partial(_elsewhere, type(worker).run, worker)
    elif interceptor.get() is not None:
        worker.run = functools.partial(contextvars.copy_context().run, worker.run)
    plain(worker)


def _hand_over(plain: Work, pool: Any, work: Work, /, *args: Any, **kwargs: Any) -> Any:
    return plain(pool, functools.partial(_elsewhere, work), *args, **kwargs)


def _hand_to_pool(plain: Work, pool: Pool, func: Work, *args: Any, **kwargs: Any) -> Any:
    work = _here(func) if isinstance(pool, ThreadPool) else functools.partial(_elsewhere, func)
    callbacks = {key: _here(each) for key, each in kwargs.items() if "callback" in key and each}
    return plain(pool, work, *args, **{**kwargs, **callbacks})


def _call_back(plain: Work, future: Any, fn: Work) -> None:
    plain(future, _here(fn))


def _here(work: Work) -> Work:
    context = contextvars.copy_context()

    def in_shadow(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(TurnOver):  # which would end the pool's thread
            return context.copy().run(work, *args, **kwargs)

    return in_shadow


def _elsewhere(work: Work, /, *args: Any, **kwargs: Any) -> Any:
    token = interceptor.set(RefusingInterceptor())
    try:
        return work(*args, **kwargs)
    finally:
        interceptor.reset(token)
