"""The decorators `agent`, `model` and `tool`, for sync and async functions and generators."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple, cast, overload

from shadowloop.records import attributes
from shadowloop.sdk.breaker import Breaker, BreakerTripped
from shadowloop.sdk.errors import guarded, warn_once
from shadowloop.sdk.tool_guards import CallBlocked, ToolBreaker, ToolUnavailable
from shadowloop.sdk.tracing.context import carry_into_thread_pools
from shadowloop.sdk.tracing.interceptor import (
    Interception,
    ToolInvocation,
    current_interceptor,
    injection,
)
from shadowloop.sdk.tracing.model_call import OpenModelCall
from shadowloop.sdk.tracing.requests import NO_REQUEST, RequestReader
from shadowloop.sdk.tracing.run import (
    AgentDefinition,
    OpenRun,
    current_scope,
    declared_effects,
    open_scope,
)
from shadowloop.sdk.tracing.spans import BaseSpan
from shadowloop.sdk.tracing.streams import follow
from shadowloop.sdk.tracing.tool_call import OpenToolCall, UnrecordedToolCall, claim_request
from shadowloop.sdk.tracing.tools import EFFECTS, NO_STAND_IN, EffectRule, ToolDefinition

A = TypeVar("A", bound=BaseSpan)
Ts = TypeVarTuple("Ts")

Begin = Callable[[Sequence[Any], Mapping[str, Any]], BaseSpan | None]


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

    activity: BaseSpan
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


def _finish(activity: BaseSpan, result: Any) -> Any:
    stream = follow(result, activity)
    if stream is not None:
        return stream
    activity.end(result)
    return activity.answer(activity.trip) if activity.trip else result


F = TypeVar("F", bound=Callable[..., Any])

_CLIENT_LIBRARIES = ("openai", "anthropic")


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
        carry_into_thread_pools()
        version_name = None if version is None else str(version)
        definition = AgentDefinition(name or _name_of(function), version_name, breaker)
        return wrap(function, lambda args, kwargs: OpenRun(definition))

    return _now_or_later(decorate, function)


@overload
def model(
    function: F,
    /,
    *,
    name: str | None = None,
    tools: Sequence[Any] | None = None,
    node: str | None = None,
) -> F: ...
@overload
def model(
    *, name: str | None = None, tools: Sequence[Any] | None = None, node: str | None = None
) -> Callable[[F], F]: ...
def model(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    tools: Sequence[Any] | None = None,
    node: str | None = None,
) -> Any:
    """Wrap a function that calls a model, so that each call is recorded and begins a step.

    The function takes an OpenAI chat, OpenAI Responses or Anthropic request, and returns the
    response, its message or a stream. It may be a client's method or your own function, sync or
    async. Outside a run it works, but is not recorded.

    Args:
        name: The model's name, for a function that has no `model` argument.
        tools: The tool schemas, for a function that has no `tools` argument.
        node: A label for these calls, such as "planner". A candidate's `only_nodes` selects by it.

    Example:
        chat = sl.model(openai.OpenAI().chat.completions.create)
        response = chat(model=MODEL, messages=history, tools=schemas)
    """

    def decorate(function: Callable[..., Any]) -> Any:
        read = guarded(RequestReader.read)
        reader = RequestReader(function, {"model": name, "tools": tools, attributes.NODE: node})
        library = str(getattr(getattr(function, "func", function), "__module__", "")).split(".")[0]
        provider = library if library in _CLIENT_LIBRARIES else None

        def begin(args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpenModelCall | None:
            scope = open_scope()
            if scope is None:
                warn_outside_run(_name_of(function))
                return None
            request = read(reader, args, kwargs, scope.run.memo)
            return OpenModelCall(scope, request or NO_REQUEST, provider)

        return wrap(function, begin)

    return _now_or_later(decorate, function)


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
        definition = ToolDefinition(function, name or _name_of(function), effect, breaker, stand_in)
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

        def ask(args: Sequence[Any], kwargs: Mapping[str, Any]) -> ToolInvocation:
            return ToolInvocation(definition.name, definition.bind(args, kwargs), definition)

        return wrap(function, begin, Interception(function, ask, tool=definition.name))

    return _now_or_later(decorate, function)


def check_breaker(breaker: object) -> None:
    if breaker is not None and not isinstance(breaker, Breaker):
        raise TypeError(f"breaker must be a Breaker, as in breaker=sl.Breaker(), not {breaker!r}")


def check_effect(effect: object) -> None:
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


def _now_or_later(decorate: Callable[[Any], Any], function: object) -> Any:
    if function is None:
        return decorate
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(decorate(function.__func__))
    if not callable(function):
        raise TypeError(f"expected a function; to give a name, write name={function!r}")
    return decorate(function)


def _name_of(function: object) -> str:
    function = getattr(function, "func", function)  # through a functools.partial
    return getattr(function, "__name__", type(function).__name__)
