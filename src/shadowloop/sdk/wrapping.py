"""Wrap a function of any kind (sync, async, either generator) so that each call is an activity."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple, cast

from shadowloop.sdk.activity import Activity
from shadowloop.sdk.boundary import guarded
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.guard import CallBlocked
from shadowloop.sdk.interceptor import Interception, current_interceptor, injection
from shadowloop.sdk.streams import follow
from shadowloop.sdk.tool_breaker import ToolUnavailable

A = TypeVar("A", bound=Activity)
Ts = TypeVarTuple("Ts")

Begin = Callable[[Sequence[Any], Mapping[str, Any]], Activity | None]


def wrap(function: Callable[..., Any], begin: Begin, instead: Interception | None = None) -> Any:
    """The wrapper is of the same kind as `function`, because frameworks inspect that.

    In a shadow, each call goes to `instead`. Under a test's faults, its body does.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if instead is not None and (shadow := current_interceptor()) is not None:
            return instead(shadow, args, kwargs)
        activity = begun(begin, args, kwargs)
        body = function
        if (
            instead is not None
            and (faults := injection.get())
            and faults.covers(instead.tool or "")
        ):
            body = lambda *args, **kwargs: instead(faults, args, kwargs)  # noqa: E731
        if activity is None:
            return body(*args, **kwargs)
        try:
            with activity.position:
                result = body(*args, **kwargs)
        except BaseException as error:
            activity.end(error=error)
            if activity.trip and activity.overrides(error):
                return activity.answer(activity.trip)
            raise
        activity.returned(result)
        # The clients' async methods are plain functions that return a coroutine.
        if inspect.iscoroutine(result):
            return _await(_Pending(activity, result))
        return _finish(activity, result)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from call(*args, **kwargs))

    async def generate_async(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        stream = call(*args, **kwargs)
        advance = _first_item(stream)
        while True:
            try:
                item = await advance
            except StopAsyncIteration:
                return
            try:
                advance = stream.asend((yield item))
            except GeneratorExit:
                await stream.aclose()
                raise
            except BaseException as error:  # noqa: BLE001 (passed on, as `yield from` would)
                advance = stream.athrow(error)

    wrapper: Callable[..., Any] = call
    if inspect.isasyncgenfunction(function):
        wrapper = generate_async
    elif inspect.isgeneratorfunction(function):
        wrapper = generate
    elif inspect.iscoroutinefunction(function):
        wrapper = call_async
    return functools.wraps(function)(wrapper)


def begun(begin: Callable[[*Ts], A | None], /, *args: *Ts) -> A | None:
    """What `begin` gives, or None if it fails. Only a refusal of the call is raised."""
    activity = _attempt(begin, args)
    if isinstance(activity, Exception):
        raise activity
    return cast("A | None", activity)


@guarded
def _attempt(begin: Callable[..., object], args: Sequence[object]) -> object:
    try:
        return begin(*args)
    except (BreakerTripped, CallBlocked, ToolUnavailable) as refusal:
        return refusal


def _first_item(generator: Any) -> Any:
    """Keep the event loop from closing the inner generator too, while its wrapper is doing so."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


@dataclass
class _Pending:
    """A task that is cancelled before it starts runs none of `_await`. This cleans up then."""

    activity: Activity
    coroutine: Coroutine[Any, Any, Any]
    started: bool = False

    def __del__(self) -> None:
        if not self.started:
            self.activity.abandon()
            self.coroutine.close()


async def _await(pending: _Pending) -> Any:
    activity, pending.started = pending.activity, True
    try:
        with activity.position:
            result = await pending.coroutine
    except BaseException as error:
        activity.end(error=error)
        if activity.trip and activity.overrides(error):
            return await activity.answer_async(activity.trip)
        raise
    stream = follow(result, activity)
    if stream is not None:
        return stream
    activity.end(result)
    return await activity.answer_async(activity.trip) if activity.trip else result


def _finish(activity: Activity, result: Any) -> Any:
    stream = follow(result, activity)
    if stream is not None:
        return stream
    activity.end(result)
    return activity.answer(activity.trip) if activity.trip else result
