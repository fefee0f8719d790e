"""The one place where a shadow takes over: it answers tool calls, and is told of model calls."""

from __future__ import annotations

import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from opentelemetry.trace import SpanContext

from shadowloop.records.messages import Reply, ToolRequest
from shadowloop.records.runs import Finding
from shadowloop.sdk.tracing.requests import ModelRequest
from shadowloop.sdk.tracing.snapshots import ASYNC_STREAM, COROUTINE, STREAM, VALUE, apparent_manner
from shadowloop.sdk.tracing.tools import ToolDefinition

Args = Sequence[Any]
Kwargs = Mapping[str, Any]


@dataclass(frozen=True)
class ToolInvocation:
    """A tool call about to be made. The fields after `definition` are for a framework's tool."""

    tool: str
    passed: Mapping[str, Any]
    definition: ToolDefinition | None = None
    function: Callable[..., Any] | None = None  # the tool's body, for its types
    takes_text: bool = False  # the result goes straight to a model, so text needs no reviving
    changes_state: bool = False  # of the agent, in a way that no recording holds
    is_transfer: bool = False  # the framework's own handoff between its agents, which is to run
    rejection: Exception | None = None  # why the framework would refuse the arguments


@dataclass(frozen=True)
class ToolOutcome:
    """What the call returns, or else raises. `text` is either of them as it was recorded.

    Whoever delivers it waits `delay_s` first, in the manner of the tool.
    """

    value: Any = None
    error: Exception | None = None
    text: str = ""
    delay_s: float = 0.0


# An answer that it gives takes the place of the tool's own result.
OnResult = Callable[[object, BaseException | None], ToolOutcome | None]


class ToolResponder(Protocol):
    def tool_called(self, asked: ToolInvocation) -> ToolOutcome | OnResult:
        """A function means that the tool is to run, and takes its result and its error."""

    def return_kind(self, tool: str) -> str | None:
        """How the live tool gave its results, where its function does not show that."""


class Injection(ToolResponder, Protocol):
    """A test's faults. Unlike a shadow's answers, they are given within the recorded call."""

    def covers(self, tool: str) -> bool: ...

    def run_ended(self, span: SpanContext, result: object) -> None: ...


class Interceptor(ToolResponder, Protocol):
    """`tool_called` and `model_asked` may raise a `BaseException` to end the turn."""

    def model_asked(self, request: ModelRequest, replaces: ModelRequest | None = None) -> None:
        """`replaces` is an earlier description of the same call."""

    def tool_chosen(self, request: ToolRequest, *, while_streaming: bool) -> None: ...

    def breaker_tripped(self, finding: Finding) -> None: ...

    def model_answered(
        self, request: ModelRequest, reply: Reply, provider: str | None, started_ns: int
    ) -> None: ...


@dataclass
class ProcessInterception:
    """In a shadow worker, `interceptor` also covers threads that have lost their context."""

    interceptor: Interceptor | None = None


process = ProcessInterception()
interceptor: ContextVar[Interceptor | None] = ContextVar("shadowloop_interceptor", default=None)
# Only `shadowloop.testing` sets this.
injection: ContextVar[Injection | None] = ContextVar("shadowloop_injection", default=None)
_running: ContextVar[str | None] = ContextVar("shadowloop_running_tool", default=None)


def current_interceptor() -> Interceptor | None:
    return interceptor.get() or process.interceptor


def in_running_tool() -> bool:
    return _running.get() is not None


def as_function_would(answer: ToolOutcome, args: Args, kwargs: Kwargs) -> Any:
    if answer.error is not None:
        raise answer.error
    return answer.value


@dataclass(frozen=True)
class Interception:
    """Stands between a function and its callers for as long as there is an interceptor.

    `ask` describes a call, or gives None for one that is no tool's and simply runs. `deliver` turns
    an answer into the function's own kind of result, and `read` does the opposite. Nothing here
    is guarded: an error must stop the call, not let the tool run. `tool` names a decorated one.
    """

    function: Callable[..., Any]
    ask: Callable[[Args, Kwargs], ToolInvocation | None]
    deliver: Callable[[ToolOutcome, Args, Kwargs], Any] = as_function_would
    read: Callable[[Any], object] = lambda result: result
    tool: str | None = None

    def __call__(self, shadow: ToolResponder, args: Args, kwargs: Kwargs) -> Any:
        function = self.function
        return_kind = apparent_manner(function)
        if (
            self.tool
            and return_kind in (VALUE, COROUTINE)
            and not inspect.iscoroutinefunction(function)
        ):
            return_kind = shadow.return_kind(self.tool) or return_kind
        if return_kind == ASYNC_STREAM:
            return self._stream_async(shadow, args, kwargs)
        if return_kind == STREAM:
            return self._stream(shadow, args, kwargs)
        if return_kind == COROUTINE:
            return self._call_async(shadow, args, kwargs, function)
        return self._call(shadow, args, kwargs, function)

    def _decide(self, shadow: ToolResponder, args: Args, kwargs: Kwargs) -> ToolOutcome | _Running:
        asked = self.ask(args, kwargs)
        # A framework's tool that is to run may have a decorated function for its body.
        if asked is None or asked.tool == _running.get():
            return _Running("" if self.tool else _running.get(), None)
        decided = shadow.tool_called(asked)
        # A call of that name from within the decorated function is a new one, and may write.
        body = "" if self.tool else asked.tool
        return decided if isinstance(decided, ToolOutcome) else _Running(body, decided)

    def _call(self, shadow: ToolResponder, args: Args, kwargs: Kwargs, run: Any) -> Any:
        decided = self._decide(shadow, args, kwargs)
        if isinstance(decided, _Running):
            with decided:
                result = run(*args, **kwargs)
                decided.result = self.read(result) if decided.settle else None
        answer = decided.instead if isinstance(decided, _Running) else decided
        if answer and answer.delay_s:
            time.sleep(answer.delay_s)
        if answer is None or _is_own_result(decided, answer):
            return result
        return self.deliver(answer, args, kwargs)

    async def _call_async(self, shadow: ToolResponder, args: Args, kwargs: Kwargs, run: Any) -> Any:
        decided = self._decide(shadow, args, kwargs)
        if isinstance(decided, _Running):
            with decided:
                result = await run(*args, **kwargs)
                decided.result = self.read(result) if decided.settle else None
        answer = decided.instead if isinstance(decided, _Running) else decided
        if answer and answer.delay_s:
            import asyncio  # which a live agent that is not async need not load

            await asyncio.sleep(answer.delay_s)
        if answer is None or _is_own_result(decided, answer):
            return result
        delivered = self.deliver(answer, args, kwargs)
        return await delivered if inspect.iscoroutine(delivered) else delivered

    def _stream(self, shadow: ToolResponder, args: Args, kwargs: Kwargs) -> Iterator[Any]:
        def whole(*args: Any, **kwargs: Any) -> list[Any]:
            return list(self.function(*args, **kwargs))

        yield from _as_items(self._call(shadow, args, kwargs, whole))

    async def _stream_async(
        self, shadow: ToolResponder, args: Args, kwargs: Kwargs
    ) -> AsyncIterator[Any]:
        async def whole(*args: Any, **kwargs: Any) -> list[Any]:
            return [item async for item in self.function(*args, **kwargs)]

        for item in _as_items(await self._call_async(shadow, args, kwargs, whole)):
            yield item


@dataclass
class _Running:
    tool: str | None
    settle: OnResult | None
    result: object = None
    instead: ToolOutcome | None = None

    def __enter__(self) -> None:
        self._token = _running.set(self.tool)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _running.reset(self._token)
        if self.settle:
            self.instead = self.settle(self.result, error)


def _is_own_result(decided: ToolOutcome | _Running, answer: ToolOutcome) -> bool:
    return isinstance(decided, _Running) and not answer.error and answer.value is decided.result


def _as_items(recorded: object) -> list[Any]:
    """A streaming tool's record is the list of its items."""
    return recorded if isinstance(recorded, list) else [] if recorded is None else [recorded]
