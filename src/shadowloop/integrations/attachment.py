"""What every integration uses to record a framework's runs, model calls and tool calls."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, Self, TypeVar

from opentelemetry import context as otel

from shadowloop.integrations.attach import AttachOptions
from shadowloop.records import attributes
from shadowloop.records.messages import Reply
from shadowloop.records.runs import Effect
from shadowloop.sdk.annotations import annotate
from shadowloop.sdk.breaker import BreakerTripped, Unwind
from shadowloop.sdk.errors import guarded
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


class Attachment:
    """Each `begin_` method raises `BreakerTripped` to refuse, and gives None to record nothing."""

    def __init__(self, options: AttachOptions, own_name: str) -> None:
        """`own_name` is what the framework calls the agent."""
        self._options = options
        self._agent = AgentDefinition(options.name or own_name, options.version, options.breaker)
        self._tools: dict[str, ToolDefinition] = {}
        self._assumed: set[str] = set()

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of an agent share its breaker, whose hook may hold a client or a lock."""
        return self

    def begin_run(self) -> OpenRun | None:
        """An agent attached with nothing to say of its runs is part of the run that calls it."""
        options, scope = self._options, open_scope()
        is_plain = options.name is None and options.version is None and options.breaker is None
        if is_plain and scope is not None and not scope.in_tool:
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
        self.offer(request.tools)
        return OpenModelCall(scope, request, provider, read_reply)

    def begin_tool_call(self, name: str, arguments: Mapping[str, Any]) -> OpenToolCall | None:
        scope = open_scope()
        if scope is None:
            return None
        claimed = claim_request(scope, name, arguments)
        return OpenToolCall(scope, self._tool(name), arguments, claimed)

    def offer(self, tools: Iterable[Mapping[str, Any]]) -> None:
        """Declare the effects of the tools in a request, which a candidate may choose too."""
        for offered in tools:
            self._tool(offered["name"])

    def assume(self, name: str, effect: Effect) -> None:
        """Class one of the framework's own tools. Only its exact name in `effects` overrules it."""
        if name not in self._assumed:
            self._assumed.add(name)
            self._tools.pop(name, None)  # a request may have offered it before it was recognised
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


REFUSALS = (BreakerTripped, CallBlocked, Unwind)


@contextmanager
def inside(activity: BaseSpan) -> Iterator[None]:
    """Stand in the activity. An exception ends it; otherwise that is left to the caller."""
    try:
        with activity.position:
            yield
    except BaseException as error:
        activity.end(error=error)
        raise


def not_run(refusal: BaseException) -> str:
    """The result of a refused call. A history in which a call has none cannot be sent again."""
    if isinstance(refusal, CallBlocked):
        return str(refusal)
    return f"Not run: a breaker stopped the agent ({refusal})."


def suggest_conversation(conversation: object) -> None:
    """Use the framework's id, unless the application has given the run one of its own."""
    scope = current_scope()
    if scope is not None and attributes.CONVERSATION not in scope.run.shared:
        annotate(conversation=conversation)


Outcome = tuple[object, BaseException | None]


class Relay(BaseSpan):
    """Code that runs inside one finds it with `current`.

    It is kept in the OpenTelemetry context, so it goes wherever a position does: into a resumed
    generator, a task or a thread pool.
    """

    noted: BaseException | None = None  # what ended the call, though the framework did not raise it

    def __init__(self, inner: BaseSpan | None) -> None:
        self.inner = inner
        self.ended = False
        with inner.position if inner else SpanScope(current_scope(), otel.get_current()):
            self.position = SpanScope(current_scope(), otel.set_value(self._key(), self))

    @classmethod
    def _key(cls) -> str:
        """A key a class, so that each framework sees only its own."""
        return f"{cls.__module__}.{cls.__name__}"

    @classmethod
    def current(cls) -> Self | None:
        relay = otel.get_value(cls._key())
        return relay if isinstance(relay, cls) and not relay.ended else None

    @property
    def trip(self) -> BreakerTripped | None:
        return self.inner.trip if self.inner else None

    def overrides(self, error: BaseException) -> bool:
        return self.inner is not None and self.inner.overrides(error)

    def outcome(self, result: Any, error: BaseException | None) -> Outcome:
        """The result and error to record, given the framework's."""
        return result, error

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        was_open, self.ended = not self.ended, True
        if was_open and self.inner:
            error = error or self.noted
            self.inner.end(*(guarded(self.outcome)(result, error) or (None, error)))


class AttachedRun(Relay):
    """One call of an attached agent: a run of its own, or a part of the run around it."""

    def __init__(self, attachment: Attachment, conversation: object) -> None:
        super().__init__(attachment.begin_run())
        self.attachment = attachment
        with self.position:
            suggest_conversation(conversation)

    def as_result(self, fallback: Any, trip: BreakerTripped) -> Any:
        """The breaker's fallback, in the shape that the agent's caller expects."""
        return fallback

    def answer(self, trip: BreakerTripped) -> Any:
        if self.inner is None:
            raise trip.again()
        return self.as_result(self.inner.answer(trip), trip)

    async def answer_async(self, trip: BreakerTripped) -> Any:
        if self.inner is None:
            raise trip.again()
        return self.as_result(await self.inner.answer_async(trip), trip)

    def begin_model_call(
        self, request: ModelRequest | None, provider: str | None, read_reply: Any, node: object
    ) -> OpenModelCall | None:
        """A request that could not be read still opens a step, so that the breaker counts it."""
        call = self.attachment.begin_model_call(request or NO_REQUEST, provider, read_reply)
        if call and isinstance(node, str):
            call.span.set_attribute(attributes.NODE, node)
        return call


T = TypeVar("T")


def copy_with(original: object, overrides: type[T], **class_attributes: object) -> T:
    """A shallow copy, of a new subclass in which the methods of `overrides` come first.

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
