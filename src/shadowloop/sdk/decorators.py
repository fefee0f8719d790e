"""The decorators `agent` and `tool`, and `wrap`, which records any function's calls."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple, cast, overload

from shadowloop.sdk.breaker import Breaker, BreakerTripped
from shadowloop.sdk.errors import never_raises, warn_once
from shadowloop.sdk.tool_guards import CallBlocked, ToolBreaker, ToolUnavailable
from shadowloop.sdk.tracing.context import propagate_to_thread_pools
from shadowloop.sdk.tracing.interceptor import (
    Interception,
    ToolInvocation,
    current_interceptor,
    injection,
)
from shadowloop.sdk.tracing.run import (
    AgentDefinition,
    OpenRun,
    current_scope,
    declared_effects,
)
from shadowloop.sdk.tracing.spans import BaseSpan
from shadowloop.sdk.tracing.streams import wrap_stream
from shadowloop.sdk.tracing.tool_call import OpenToolCall, UnrecordedToolCall, claim_request
from shadowloop.sdk.tracing.tools import EFFECTS, NO_STAND_IN, EffectRule, ToolDefinition

F = TypeVar("F", bound=Callable[..., Any])

A = TypeVar("A", bound=BaseSpan)
Ts = TypeVarTuple("Ts")

Begin = Callable[[Sequence[Any], Mapping[str, Any]], BaseSpan | None]
"""Takes a call's arguments, and returns the operation that records it, or None to skip it."""


@overload
def agent(
    function: F,
    /,
    *,
    name: str | None = None,
    version: str | None = None,
    breaker: Breaker | None = None,
) -> F: ...
@overload
def agent(
    *, name: str | None = None, version: str | None = None, breaker: Breaker | None = None
) -> Callable[[F], F]: ...
def agent(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    version: str | None = None,
    breaker: Breaker | None = None,
) -> Any:
    """Decorate the function that holds an agent's loop, so that each call is recorded as a run.

    The function may be sync or async, or a generator. If it returns a stream, the run lasts until
    that stream is finished or closed. Without a `breaker`, it behaves as if undecorated.

    Args:
        name: The agent's name in reports and in the configuration. The default is the function's
            name.
        version: A label for this release of the agent, such as "v2".
        breaker: The limits that stop a runaway run, and what the caller gets in its place.

    Example:
        @sl.agent(name="support", version="v1", breaker=sl.Breaker(max_steps=20))
        def handle(message: str) -> str: ...
    """
    check_breaker(breaker)

    def decorate(function: Callable[..., Any]) -> Any:
        propagate_to_thread_pools()
        version_name = None if version is None else str(version)
        definition = AgentDefinition(name or name_of(function), version_name, breaker)
        return wrap(function, lambda args, kwargs: OpenRun(definition))

    return apply_decorator(decorate, function)


@overload
def tool(
    function: F,
    /,
    *,
    name: str | None = None,
    effect: EffectRule = None,
    breaker: ToolBreaker | None = None,
    stand_in: Any = NO_STAND_IN,
) -> F: ...
@overload
def tool(
    *,
    name: str | None = None,
    effect: EffectRule = None,
    breaker: ToolBreaker | None = None,
    stand_in: Any = NO_STAND_IN,
) -> Callable[[F], F]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    effect: EffectRule = None,
    breaker: ToolBreaker | None = None,
    stand_in: Any = NO_STAND_IN,
) -> Any:
    """Decorate a function that the agent uses as a tool, so that each call is recorded.

    The decorator is also what keeps a run-mode candidate from executing the tool: there, the call
    is answered from the recording of the live run.

    Args:
        name: What the model calls the tool. The default is the function's name.
        effect: "read" if the tool changes nothing, "write" if it does, or "handoff" if it passes
            the conversation on. It may also be a function that takes the tool's arguments and
            returns one of these. A tool with no effect here or in the configuration is a write.
        breaker: Refuses calls for a while when the tool keeps failing. They raise `ToolUnavailable`
            and are not executed.
        stand_in: The stub result that a candidate gets for a write that the live agent did not
            make: a value, or a function of the tool's arguments. Without one, such a write ends the
            candidate's turn.

    Example:
        @sl.tool(effect="read")
        def get_order(order_id: str) -> dict: ...

        @sl.tool(stand_in={"status": "refunded"})
        def refund(order_id: str, amount: float) -> dict: ...
    """
    if breaker is not None and not isinstance(breaker, ToolBreaker):
        raise TypeError(f"a tool's breaker must be a sl.ToolBreaker(), not {breaker!r}")
    check_effect(effect)

    def decorate(function: Callable[..., Any]) -> Any:
        definition = ToolDefinition(function, name or name_of(function), effect, breaker, stand_in)
        if isinstance(effect, str):
            declared_effects[definition.name] = effect

        def begin(args: Sequence[Any], kwargs: Mapping[str, Any]) -> BaseSpan | None:
            scope = current_scope()
            if scope and scope.tool_call and scope.tool_call.adopt(definition):
                return UnrecordedToolCall(scope, definition) if breaker else None
            passed = definition.bind(args, kwargs)
            claimed = claim_request(scope, definition.name, passed) if scope else None
            # Work that outlives its run is the run's only if its model asked for it.
            if scope is None or (scope.run.ended and claimed is None):
                warn_outside_run(definition.name)
                return UnrecordedToolCall(scope, definition) if breaker else None
            return OpenToolCall(scope, definition, passed, claimed)

        def describe_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> ToolInvocation:
            return ToolInvocation(definition.name, definition.bind(args, kwargs), definition)

        return wrap(function, begin, Interception(function, describe_call, tool=definition.name))

    return apply_decorator(decorate, function)


def check_breaker(breaker: object) -> None:
    """Raise `TypeError` unless the value is a `Breaker` or None."""
    if breaker is not None and not isinstance(breaker, Breaker):
        raise TypeError(f"breaker must be a Breaker, as in breaker=sl.Breaker(), not {breaker!r}")


def check_effect(effect: object) -> None:
    """Raise `ValueError` unless the value is an effect, a function or None."""
    if effect is not None and not callable(effect) and effect not in EFFECTS:
        raise ValueError(
            f"effect must be one of {', '.join(EFFECTS)} or a function, not {effect!r}"
        )


def warn_outside_run(what: str) -> None:
    warn_once(
        "%s was called outside any run, so it works but is not recorded. "
        "Put @shadowloop.agent on the function that holds the loop.",
        what,
    )


def wrap(
    function: Callable[..., Any], begin: Begin, interception: Interception | None = None
) -> Any:
    """Return `function` wrapped, so that each call is recorded by the operation that `begin`
    returns.

    The wrapper is async or a generator if `function` is, because frameworks inspect that.

    Args:
        interception: For a tool. In a shadow it takes the whole call, which is then not recorded.
            Under a test's faults it takes only the body, inside the recorded call.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if interception is not None and (shadow := current_interceptor()) is not None:
            return interception(shadow, args, kwargs)
        operation = try_begin(begin, args, kwargs)
        body = function
        if (
            interception is not None
            and (faults := injection.get())
            and faults.covers(interception.tool or "")
        ):
            body = lambda *args, **kwargs: interception(faults, args, kwargs)  # noqa: E731
        if operation is None:
            return body(*args, **kwargs)
        try:
            with operation.active:
                result = body(*args, **kwargs)
        except BaseException as error:
            operation.end(error=error)
            if operation.trip and operation.trip_replaces(error):
                return operation.resolve_trip(operation.trip)
            raise
        operation.on_return(result)
        # The clients' async methods are plain functions that return a coroutine.
        if inspect.iscoroutine(result):
            return _await(_PendingCall(operation, result))
        return _finish(operation, result)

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


def try_begin(begin: Callable[[*Ts], A | None], /, *args: *Ts) -> A | None:
    """Return `begin(*args)`, or None if that fails, so that the call goes on unrecorded.

    Raises:
        BreakerTripped, CallBlocked, ToolUnavailable: The call is refused and must not be made.
    """
    operation = _attempt(begin, args)
    if isinstance(operation, Exception):
        raise operation
    return cast("A | None", operation)


@never_raises
def _attempt(begin: Callable[..., object], args: Sequence[object]) -> object:
    try:
        return begin(*args)
    except (BreakerTripped, CallBlocked, ToolUnavailable) as refusal:
        return refusal


def _first_item(generator: Any) -> Any:
    """Start an async generator without registering it with the event loop.

    Otherwise the loop would close it at shutdown while its wrapper is doing the same.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


@dataclass
class _PendingCall:
    """A coroutine that has not been awaited yet, with the operation that records it.

    A task that is cancelled before it starts runs none of `_await`, so `__del__` cleans up.
    """

    operation: BaseSpan
    coroutine: Coroutine[Any, Any, Any]
    started: bool = False

    def __del__(self) -> None:
        if not self.started:
            self.operation.abandon()
            self.coroutine.close()


async def _await(pending: _PendingCall) -> Any:
    operation, pending.started = pending.operation, True
    try:
        with operation.active:
            result = await pending.coroutine
    except BaseException as error:
        operation.end(error=error)
        if operation.trip and operation.trip_replaces(error):
            return await operation.resolve_trip_async(operation.trip)
        raise
    stream = wrap_stream(result, operation)
    if stream is not None:
        return stream
    operation.end(result)
    return await operation.resolve_trip_async(operation.trip) if operation.trip else result


def _finish(operation: BaseSpan, result: Any) -> Any:
    stream = wrap_stream(result, operation)
    if stream is not None:
        return stream
    operation.end(result)
    return operation.resolve_trip(operation.trip) if operation.trip else result


def apply_decorator(decorate: Callable[[Any], Any], function: object) -> Any:
    """Support both `@tool` and `@tool(...)`, also on static and class methods."""
    if function is None:
        return decorate
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(decorate(function.__func__))
    if not callable(function):
        raise TypeError(f"expected a function; to give a name, write name={function!r}")
    return decorate(function)


def name_of(function: object) -> str:
    # A `functools.partial` has no name, but its function has.
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)
