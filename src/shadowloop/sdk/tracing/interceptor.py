"""Lets a shadow or a test take over tool calls, and tells a shadow about model calls.

`Interceptor` is the interface that a shadow implements, and `Injection` the one for a test's
faults. `Interception` wraps one tool function, and passes its calls to whichever is active.
"""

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
from shadowloop.sdk.tracing.snapshots import (
    ASYNC_STREAM,
    COROUTINE,
    STREAM,
    VALUE,
    declared_return_kind,
)
from shadowloop.sdk.tracing.tools import ToolDefinition

Args = Sequence[Any]
Kwargs = Mapping[str, Any]


@dataclass(frozen=True)
class ToolInvocation:
    """A tool call that is about to be made. The fields after `definition` are for frameworks'
    tools.
    """

    tool: str
    passed: Mapping[str, Any]
    """The arguments by name, as the function would get them."""
    definition: ToolDefinition | None = None
    function: Callable[..., Any] | None = None
    """The tool's body, whose annotations help to deserialise a recorded result."""
    takes_text: bool = False
    """Whether the result goes straight to a model, so that recorded text can be used as it is."""
    changes_state: bool = False
    """Whether the tool changes the agent's state, in a way that no recording holds."""
    is_transfer: bool = False
    """Whether it is the framework's own handoff between its agents, which must really run."""
    rejection: Exception | None = None
    """The error with which the framework would refuse the arguments."""


@dataclass(frozen=True)
class ToolOutcome:
    """What an intercepted call returns or raises."""

    value: Any = None
    error: Exception | None = None
    text: str = ""
    """The value or the error, as it is recorded."""
    delay_s: float = 0.0
    """How long to wait before delivering it. An async tool waits without blocking."""


OnResult = Callable[[object, BaseException | None], ToolOutcome | None]
"""Receives the result and the error of a tool that ran. An outcome that it returns replaces them.
"""


class ToolResponder(Protocol):
    """Decides what happens to a tool call."""

    def tool_called(self, invocation: ToolInvocation) -> ToolOutcome | OnResult:
        """Return the call's outcome, or a callback to let the tool run and receive its result."""

    def return_kind(self, tool: str) -> str | None:
        """Return how the live tool gave its result, for a function that does not declare it."""


class Injection(ToolResponder, Protocol):
    """A test's faults. Unlike a shadow's outcomes, they are delivered inside the recorded call."""

    def covers(self, tool: str) -> bool:
        """Return whether any fault applies to the tool."""

    def run_ended(self, span: SpanContext, result: object) -> None:
        """Receive the result of a run, which its span does not hold."""


class Interceptor(ToolResponder, Protocol):
    """A shadow's view of one turn. `candidate.tool_replay.ToolReplayer` implements it.

    `tool_called` and `model_asked` may raise a `BaseException` to end the turn.
    """

    def model_asked(self, request: ModelRequest, replaces: ModelRequest | None = None) -> None:
        """Observe a model request. `replaces` is an earlier description of the same call."""

    def tool_chosen(self, request: ToolRequest, *, while_streaming: bool) -> None:
        """Observe a tool call that the model asks for."""

    def breaker_tripped(self, finding: Finding) -> None:
        """Observe a trip of the candidate's own breaker."""

    def model_answered(
        self, request: ModelRequest, reply: Reply, provider: str | None, started_ns: int
    ) -> None:
        """Observe a model's reply."""


@dataclass
class ProcessInterception:
    """Holds a worker's fallback interceptor, for threads that have lost their context."""

    interceptor: Interceptor | None = None


process = ProcessInterception()
interceptor: ContextVar[Interceptor | None] = ContextVar("shadowloop_interceptor", default=None)
# Only `shadowloop.testing` sets this.
injection: ContextVar[Injection | None] = ContextVar("shadowloop_injection", default=None)
_running_tool: ContextVar[str | None] = ContextVar("shadowloop_running_tool", default=None)


def current_interceptor() -> Interceptor | None:
    """Return the interceptor of the caller's turn or process, or None in live work."""
    return interceptor.get() or process.interceptor


def in_running_tool() -> bool:
    """Return whether the caller is inside a tool that an interceptor allowed to run."""
    return _running_tool.get() is not None


def return_or_raise(outcome: ToolOutcome, args: Args, kwargs: Kwargs) -> Any:
    """Deliver an outcome as a plain function would."""
    if outcome.error is not None:
        raise outcome.error
    return outcome.value


@dataclass(frozen=True)
class Interception:
    """Passes the calls of one tool function to a `ToolResponder`.

    Errors are not suppressed here, because an error must stop the call and not let the tool run.
    """

    function: Callable[..., Any]
    describe: Callable[[Args, Kwargs], ToolInvocation | None]
    """Turns a call's arguments into an invocation, or into None if the call should simply run."""
    deliver: Callable[[ToolOutcome, Args, Kwargs], Any] = return_or_raise
    """Turns an outcome into the kind of result that `function` returns."""
    read: Callable[[Any], object] = lambda result: result
    """Takes the value to record from a result of `function`."""
    tool: str | None = None
    """The tool's name, if `function` is decorated with `sl.tool`."""

    def __call__(self, responder: ToolResponder, args: Args, kwargs: Kwargs) -> Any:
        function = self.function
        return_kind = declared_return_kind(function)
        if (
            self.tool
            and return_kind in (VALUE, COROUTINE)
            and not inspect.iscoroutinefunction(function)
        ):
            return_kind = responder.return_kind(self.tool) or return_kind
        if return_kind == ASYNC_STREAM:
            return self._stream_async(responder, args, kwargs)
        if return_kind == STREAM:
            return self._stream(responder, args, kwargs)
        if return_kind == COROUTINE:
            return self._call_async(responder, args, kwargs, function)
        return self._call(responder, args, kwargs, function)

    def _decide(
        self, responder: ToolResponder, args: Args, kwargs: Kwargs
    ) -> ToolOutcome | _Execution:
        invocation = self.describe(args, kwargs)
        # A framework's tool that is to run may have a decorated function for its body.
        if invocation is None or invocation.tool == _running_tool.get():
            return _Execution("" if self.tool else _running_tool.get(), None)
        decision = responder.tool_called(invocation)
        # A call of that name from within the decorated function is a new one, and may write.
        body = "" if self.tool else invocation.tool
        return decision if isinstance(decision, ToolOutcome) else _Execution(body, decision)

    def _call(self, responder: ToolResponder, args: Args, kwargs: Kwargs, run: Any) -> Any:
        decision = self._decide(responder, args, kwargs)
        if isinstance(decision, _Execution):
            with decision:
                result = run(*args, **kwargs)
                decision.result = self.read(result) if decision.on_result else None
        outcome = decision.replacement if isinstance(decision, _Execution) else decision
        if outcome and outcome.delay_s:
            time.sleep(outcome.delay_s)
        if outcome is None or _is_own_result(decision, outcome):
            return result
        return self.deliver(outcome, args, kwargs)

    async def _call_async(
        self, responder: ToolResponder, args: Args, kwargs: Kwargs, run: Any
    ) -> Any:
        decision = self._decide(responder, args, kwargs)
        if isinstance(decision, _Execution):
            with decision:
                result = await run(*args, **kwargs)
                decision.result = self.read(result) if decision.on_result else None
        outcome = decision.replacement if isinstance(decision, _Execution) else decision
        if outcome and outcome.delay_s:
            import asyncio  # A live agent that is not async need not load it.

            await asyncio.sleep(outcome.delay_s)
        if outcome is None or _is_own_result(decision, outcome):
            return result
        delivered = self.deliver(outcome, args, kwargs)
        return await delivered if inspect.iscoroutine(delivered) else delivered

    def _stream(self, responder: ToolResponder, args: Args, kwargs: Kwargs) -> Iterator[Any]:
        def collect(*args: Any, **kwargs: Any) -> list[Any]:
            return list(self.function(*args, **kwargs))

        yield from _as_items(self._call(responder, args, kwargs, collect))

    async def _stream_async(
        self, responder: ToolResponder, args: Args, kwargs: Kwargs
    ) -> AsyncIterator[Any]:
        async def collect(*args: Any, **kwargs: Any) -> list[Any]:
            return [item async for item in self.function(*args, **kwargs)]

        for item in _as_items(await self._call_async(responder, args, kwargs, collect)):
            yield item


@dataclass
class _Execution:
    """A context manager around a tool that really runs. It reports the result to `on_result`."""

    tool: str | None
    on_result: OnResult | None
    result: object = None
    replacement: ToolOutcome | None = None

    def __enter__(self) -> None:
        self._token = _running_tool.set(self.tool)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _running_tool.reset(self._token)
        if self.on_result:
            self.replacement = self.on_result(self.result, error)


def _is_own_result(decision: ToolOutcome | _Execution, outcome: ToolOutcome) -> bool:
    return (
        isinstance(decision, _Execution) and not outcome.error and outcome.value is decision.result
    )


def _as_items(recorded: object) -> list[Any]:
    """Return the items to stream. A streaming tool is recorded as the list of its items."""
    return recorded if isinstance(recorded, list) else [] if recorded is None else [recorded]
