"""The parts that every integration uses to record a framework's runs and calls."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import wraps
from typing import Any, Self, TypeVar

from opentelemetry import context as otel

from shadowloop.formats.chat import read_only_hint
from shadowloop.integrations.attach import AttachOptions
from shadowloop.records import attributes
from shadowloop.records.messages import Reply
from shadowloop.records.runs import Effect
from shadowloop.sdk.annotations import annotate
from shadowloop.sdk.breaker import BreakerTripped, Unwind
from shadowloop.sdk.decorators import Begin, wrap
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.patching import Decorator
from shadowloop.sdk.tool_guards import CallBlocked
from shadowloop.sdk.tracing.context import SpanScope
from shadowloop.sdk.tracing.model_call import OpenModelCall
from shadowloop.sdk.tracing.requests import NO_REQUEST, ModelRequest
from shadowloop.sdk.tracing.run import (
    AgentDefinition,
    OpenRun,
    current_scope,
    declared_effects,
    open_scope,
)
from shadowloop.sdk.tracing.spans import BaseSpan
from shadowloop.sdk.tracing.tool_call import OpenToolCall, claim_request
from shadowloop.sdk.tracing.tools import ToolDefinition

T = TypeVar("T")

CallOutcome = tuple[object, BaseException | None]
"""A call's result and its error."""

REFUSALS = (BreakerTripped, CallBlocked, Unwind)
"""The exceptions with which a `begin_` method refuses a call."""


class Attachment:
    """The options and tool definitions of one attached agent. It begins the agent's operations.

    Each `begin_` method returns None if there is nothing to record, and raises one of `REFUSALS` if
    the call must not be made.
    """

    def __init__(self, options: AttachOptions, default_name: str) -> None:
        """`default_name` is the framework's name for the agent."""
        self._options = options
        self._agent = AgentDefinition(
            options.name or default_name, options.version, options.breaker
        )
        self._tools: dict[str, ToolDefinition] = {}
        self._has_default_effect: set[str] = set()

    def __deepcopy__(self, memo: object) -> Self:
        """Return itself: copies of an agent share its breaker, whose hook may hold a lock."""
        return self

    def begin_run(self) -> OpenRun | None:
        """Begin a run, or return None if the agent has no options and joins the caller's run."""
        options, scope = self._options, open_scope()
        has_no_options = (
            options.name is None and options.version is None and options.breaker is None
        )
        if has_no_options and scope is not None and not scope.in_tool:
            scope.run.span.set_attribute(attributes.ATTACHED, True)
            return None
        run = OpenRun(self._agent)
        run.span.set_attribute(attributes.ATTACHED, True)
        return run

    def begin_model_call(
        self, request: ModelRequest, provider: str | None, read_reply: Callable[[Any], Reply]
    ) -> OpenModelCall | None:
        scope = open_scope()
        if scope is None:
            return None
        self.declare_tools(request.tools)
        return OpenModelCall(scope, request, provider, read_reply)

    def begin_tool_call(self, name: str, arguments: Mapping[str, Any]) -> OpenToolCall | None:
        scope = open_scope()
        if scope is None:
            return None
        claimed = claim_request(scope, name, arguments)
        return OpenToolCall(scope, self._tool(name), arguments, claimed)

    def declare_tools(self, tools: Iterable[Mapping[str, Any]]) -> None:
        """Declare the effects of the tools in a request, which a candidate may choose too."""
        for offered in tools:
            self._tool(offered["name"])

    def set_default_effect(self, name: str, effect: Effect) -> None:
        """Set the effect of a framework's own tool. Only an exact name in `effects` beats it."""
        if name not in self._has_default_effect:
            self._has_default_effect.add(name)
            # A request may have offered the tool before it was recognised.
            self._tools.pop(name, None)
            self._tool(name, effect)

    def _tool(self, name: str, assumed: Effect | None = None) -> ToolDefinition:
        if name not in self._tools:
            effects = self._options.effects
            matching = (rule for pattern, rule in effects.items() if fnmatchcase(name, pattern))
            effect = effects.get(name) or assumed or next(matching, None)
            if isinstance(effect, str):
                declared_effects[name] = effect
            self._tools[name] = ToolDefinition(None, name, effect, None)
        return self._tools[name]


@never_raises
def record_annotations(tool: str, annotations: object) -> None:
    """Record a tool's MCP annotations in the current run. Frameworks leave them out of requests."""
    if (hint := read_only_hint(annotations)) is not None and (scope := open_scope()):
        scope.run.read_only_hints[tool] = hint


class FrameworkCall(BaseSpan):
    """Adapts one call of a framework's function to the operation that records it, `inner`.

    A subclass overrides `outcome` to convert the framework's result. Code inside the call finds it
    with `current`. It is kept in the OpenTelemetry context, and so follows the scope into a resumed
    generator, a task or a thread pool.
    """

    pending_error: BaseException | None = None
    """An error that ended the call, although the framework did not raise it."""

    def __init__(self, inner: BaseSpan | None) -> None:
        self.inner = inner
        self.ended = False
        with inner.active if inner else SpanScope(current_scope(), otel.get_current()):
            self.active = SpanScope(current_scope(), otel.set_value(self._key(), self))

    @classmethod
    def _key(cls) -> str:
        """Return the context key. Each class has its own, so frameworks do not see each other."""
        return f"{cls.__module__}.{cls.__name__}"

    @classmethod
    def current(cls) -> Self | None:
        """Return the innermost call of this class that is in progress, if any."""
        call = otel.get_value(cls._key())
        return call if isinstance(call, cls) and not call.ended else None

    @property
    def trip(self) -> BreakerTripped | None:
        return self.inner.trip if self.inner else None

    def trip_replaces(self, error: BaseException) -> bool:
        return self.inner is not None and self.inner.trip_replaces(error)

    def outcome(self, result: Any, error: BaseException | None) -> CallOutcome:
        """Return the result and the error to record, given the framework's."""
        return result, error

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        was_open, self.ended = not self.ended, True
        if was_open and self.inner:
            error = error or self.pending_error
            self.inner.end(*(never_raises(self.outcome)(result, error) or (None, error)))


class AttachedRun(FrameworkCall):
    """One call of an attached agent: a run of its own, or a part of the run around it."""

    def __init__(self, attachment: Attachment, conversation: object) -> None:
        super().__init__(attachment.begin_run())
        self.attachment = attachment
        with self.active:
            suggest_conversation(conversation)

    def as_result(self, fallback: Any, trip: BreakerTripped) -> Any:
        """Return the breaker's fallback in the form that the agent's caller expects."""
        return fallback

    def resolve_trip(self, trip: BreakerTripped) -> Any:
        if self.inner is None:
            raise trip.copy()
        return self.as_result(self.inner.resolve_trip(trip), trip)

    async def resolve_trip_async(self, trip: BreakerTripped) -> Any:
        if self.inner is None:
            raise trip.copy()
        return self.as_result(await self.inner.resolve_trip_async(trip), trip)

    def begin_model_call(
        self, request: ModelRequest | None, provider: str | None, read_reply: Any, node: object
    ) -> OpenModelCall | None:
        """Begin a model call. An unreadable request still opens a step for the breaker."""
        call = self.attachment.begin_model_call(request or NO_REQUEST, provider, read_reply)
        if call and isinstance(node, str):
            call.span.set_attribute(attributes.NODE, node)
        return call


@contextmanager
def activate(operation: BaseSpan) -> Iterator[None]:
    """Make an operation current in a `with` block.

    An exception ends the operation. Otherwise the caller must end it.
    """
    try:
        with operation.active:
            yield
    except BaseException as error:
        operation.end(error=error)
        raise


def refusal_message(refusal: BaseException) -> str:
    """Return the tool result for a refused call.

    Every call needs one, because providers reject a history in which a call has no result.
    """
    if isinstance(refusal, CallBlocked):
        return str(refusal)
    return f"Not run: a breaker stopped the agent ({refusal})."


def suggest_conversation(conversation: object) -> None:
    """Use the framework's conversation id, unless the application has given the run its own."""
    scope = current_scope()
    if scope is not None and attributes.CONVERSATION not in scope.run.shared:
        annotate(conversation=conversation)


def copy_with(original: object, overrides: type[T], **class_attributes: object) -> T:
    """Return a shallow copy whose class is a new subclass, with the methods of `overrides` first.

    The subclass has the name of the original's class, since frameworks save and trace by it.
    `class_attributes` stay out of the instance's state, and class methods can read them.
    """
    base = type(original)
    bases = (base,) if issubclass(base, overrides) else (overrides, base)
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    metaclass: Any = type(base)
    subclass = metaclass(base.__name__, bases, names)
    for name, value in class_attributes.items():
        setattr(subclass, name, value)
    copied: Any = copy.copy(original)
    object.__setattr__(copied, "__class__", subclass)
    attached: T = copied
    return attached


def recorded_by(begin: Begin) -> Decorator:
    """Return a decorator that records each call with the operation that `begin` returns."""
    return lambda original: wrap(original, begin)


def tool_recorded_by(
    begin: Begin, as_result: Callable[[CallBlocked, Sequence[Any], Mapping[str, Any]], Any]
) -> Decorator:
    """Return a decorator like `recorded_by`, for a function that runs a tool.

    `as_result` turns a blocked call into a result for the model, since an exception would end the
    run.
    """

    def decorate(original: Any) -> Any:
        recorded = wrap(original, begin)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return recorded(*args, **kwargs)
            except CallBlocked as blocked:
                return as_result(blocked, args, kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            try:
                return await recorded(*args, **kwargs)
            except CallBlocked as blocked:
                return as_result(blocked, args, kwargs)

        return wraps(original)(call_async if inspect.iscoroutinefunction(original) else call)

    return decorate
