"""A run in progress: its span, its steps, the calls that its model asked for, and its breaker."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import orjson
from opentelemetry import trace

from shadowloop.records import attributes
from shadowloop.records.limits import LIMIT_NAMES
from shadowloop.records.messages import PromptView, ToolRequest
from shadowloop.records.runs import Effect, Finding, Status
from shadowloop.rules.breakers.call_loops import LoopCall
from shadowloop.rules.breakers.monitor import BreakerMonitor
from shadowloop.sdk.breaker import Breaker, BreakerTripped, ConversationCache, Escalation
from shadowloop.sdk.errors import guarded, log
from shadowloop.sdk.settings import settings
from shadowloop.sdk.tool_guards import PreconditionGuard
from shadowloop.sdk.tracing.context import scope_variable
from shadowloop.sdk.tracing.interceptor import current_interceptor, in_running_tool, injection
from shadowloop.sdk.tracing.refusals import MODEL, Refusals, stop_tenacity_at_trips
from shadowloop.sdk.tracing.requests import ModelRequest, RequestMemo
from shadowloop.sdk.tracing.snapshots import Snapshot
from shadowloop.sdk.tracing.spans import BaseSpan
from shadowloop.sdk.tracing.streams import is_reply_stream
from shadowloop.sdk.tracing.tools import ToolDefinition

T = TypeVar("T")

MAX_OPEN_REQUESTS = 256

# Lets a step that chose a tool be judged by that tool's effect even where it never ran.
declared_effects: dict[str, Effect] = {}


@dataclass(frozen=True)
class AgentDefinition:
    name: str
    version: str | None
    breaker: Breaker | None
    conversations: ConversationCache = field(default_factory=ConversationCache)


class OpenStep:
    """A step's span ends with its last call, so that waiting for the user is not counted."""

    def __init__(self, number: int, shared: Mapping[str, Any], by_hand: bool) -> None:
        self.number = number
        self.by_hand = by_hand
        self.attributes = {**shared, attributes.STEP: number}
        self.span = settings.tracer.start_span("shadowloop.step", attributes=self.attributes)
        self.last_active_ns = time.time_ns()

    def close(self) -> None:
        self.span.end(self.last_active_ns)


class OpenRequest(NamedTuple):
    """A tool call that the model asked for and that has not been made yet."""

    step: OpenStep
    request: ToolRequest
    watched: LoopCall | None = None
    """The breaker's record of the call, which is to be given its result."""


class EnclosingToolCall(Protocol):
    """What code inside a tool's body can use of that call. `OpenToolCall` implements it."""

    span: trace.Span

    def adopt(self, decorated: ToolDefinition) -> bool: ...


class EnclosingModelCall(Protocol):
    """What code inside a model function can use of that call. `OpenModelCall` implements it."""

    ended: bool

    @property
    def records_client_request(self) -> bool: ...

    def delegate(self) -> ModelRequest: ...


class Scope(NamedTuple):
    """The run, the step and the call that the current code is inside."""

    run: "OpenRun"
    step: OpenStep | None = None
    """Set inside `with sl.step():`, a tool call and a model call."""
    tool_call: EnclosingToolCall | None = None
    model_call: EnclosingModelCall | None = None

    @property
    def in_tool(self) -> bool:
        return self.tool_call is not None


def current_scope() -> Scope | None:
    """Return the caller's scope, or None outside any run. The run may have ended."""
    scope: Scope | None = scope_variable.get()
    return scope


def open_scope() -> Scope | None:
    """Return the caller's scope, or None outside any run and in work that outlived its run."""
    scope: Scope | None = scope_variable.get()
    return None if scope is None or scope.run.ended else scope


class OpenRun(BaseSpan):
    def __init__(self, agent: AgentDefinition) -> None:
        self._agent = agent
        # A shadow pages nobody, and leaves nothing in the memory of live conversations.
        self._is_shadow = current_interceptor() is not None
        self._conversations = ConversationCache() if self._is_shadow else agent.conversations
        self._injection = injection.get()
        outer = open_scope()
        self._parent = outer.run if outer else None
        self._called_by_tool = in_running_tool()

        self.shared: dict[str, Any] = {attributes.AGENT_NAME: agent.name}
        if agent.version is not None:
            self.shared[attributes.AGENT_VERSION] = agent.version
        span = settings.tracer.start_span(
            f"invoke_agent {agent.name}",
            attributes={attributes.OPERATION: "invoke_agent", **self.shared},
        )
        super().__init__(span, Scope(self))
        # Children name their run, so that it appears under its final id before its span arrives.
        self.shared[attributes.RUN_SPAN] = f"{span.get_span_context().span_id:016x}"

        self.lock = threading.RLock()
        self.step: OpenStep | None = None
        self.open_requests: deque[OpenRequest] = deque(maxlen=MAX_OPEN_REQUESTS)
        self.unfinished_replies: set[Callable[[], None]] = set()
        self.memo = RequestMemo()
        self.tools: list[dict[str, Any]] = []
        self._offered_tools: set[str] = set()
        self._step_count = 0
        self._labels: dict[str, str] = {}
        self._started = time.monotonic()
        self._watch = BreakerMonitor(agent.breaker) if agent.breaker else None
        required = agent.breaker.require if agent.breaker else ()
        self._guard = PreconditionGuard(required) if required else None
        self._refusals: Refusals | None = None
        self._trip: BreakerTripped | None = None
        self._warnings: dict[str, Finding] = {}
        self._escalation: Escalation | None = None

    def annotate(self, facts: Mapping[str, Any], labels: Mapping[str, str]) -> None:
        self.describe(facts)
        if attributes.CONVERSATION in facts:
            self.shared[attributes.CONVERSATION] = conversation = facts[attributes.CONVERSATION]
            self.guard(lambda own: own.resume(self._conversations.checks(conversation, own.checks)))
        self._labels.update(labels)

    def offer_tools(self, tools: list[dict[str, Any]]) -> None:
        if tools is not self.tools:
            self.tools = tools
            self._offered_tools.update(tool["name"] for tool in tools)

    def open_step(self, *, by_hand: bool = False) -> OpenStep:
        """Begin the next step, unless a breaker forbids it."""
        with self.lock:
            number = self._step_count + 1
            self.apply(lambda watch: watch.on_step_start(number, self.elapsed_s))
            self.refuse_if_tripped(MODEL)
            self._close_step()
            self._step_count = number
            self.step = OpenStep(number, self.shared, by_hand)
            return self.step

    def prompted(self, shown: PromptView) -> None:
        """Tell the breaker of a prompt, and of the conversation that the run may have named."""
        if self._watch:
            with self.lock:
                memory = self._conversations.recall(self.shared.get(attributes.CONVERSATION))
                self._watch.resume(memory, reads_history=True)
                self._watch.on_prompt(shown)

    def expect(
        self,
        step: OpenStep,
        requests: Sequence[ToolRequest],
        shown: PromptView,
        *,
        in_tool: bool,
        continues: bool,
    ) -> None:
        """Judge a decision as soon as it is known, so that none of a runaway step's tools run."""
        with self.lock:
            if self._watch is None:
                self.open_requests.extend([OpenRequest(step, request) for request in requests])
                return
            calls = [LoopCall(request.name, request.arguments, request.id) for request in requests]
            self.open_requests.extend(
                OpenRequest(step, *pair) for pair in zip(requests, calls, strict=True)
            )
            self.apply(
                lambda watch: watch.on_tool_requests(
                    step.number, calls, shown, in_tool=in_tool, continues=continues
                )
            )

    def announce_streamed_requests(self) -> None:
        """A tool is starting although a model's stream may not have been read to its end."""
        for announce in list(self.unfinished_replies):
            announce()

    def apply(self, rule: Callable[[BreakerMonitor], list[Finding]]) -> None:
        """Run one breaker rule. The first trip sticks, since a framework may swallow it."""
        if self._watch is None or self.breaker is None:
            return
        with self.lock:
            for finding in rule(self._watch):
                action = self.breaker.action(finding.rule, only_warns=finding.only_warns)
                if action == "warn":
                    self._warn(finding)
                elif self._trip is None:
                    self._trip = BreakerTripped(finding.rule, finding.detail, finding.step)
                    self._refusals = Refusals(self, self._trip)
                    stop_tenacity_at_trips(_in_stopped_run)
                    if (shadow := current_interceptor()) and not self._called_by_tool:
                        shadow.breaker_tripped(finding)
                    if callable(action) and not self._is_shadow:
                        self._escalation = Escalation(action, self._trip)

    @property
    def is_guarded(self) -> bool:
        return self._guard is not None

    @guarded
    def guard(self, use: Callable[[PreconditionGuard], T]) -> T | None:
        """Tell or ask the guard, if there is one. Should it fail, the call is let through."""
        if self._guard is None:
            return None
        with self.lock:
            return use(self._guard)

    def _warn(self, finding: Finding) -> None:
        earlier = self._warnings.get(finding.rule)
        if earlier is None or (earlier.only_warns and not finding.only_warns):
            self._warnings[finding.rule] = finding
            where = f" at step {finding.step}" if finding.step else ""
            log.warning("%s%s: %s: %s", self._agent.name, where, finding.rule, finding.detail)

    @property
    def breaker(self) -> Breaker | None:
        return self._agent.breaker

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    @property
    def trip(self) -> BreakerTripped | None:
        return self._trip

    @property
    def stopped_by(self) -> BreakerTripped | None:
        """This run's trip, or that of a run which it is part of."""
        return self._trip or (self._parent.stopped_by if self._parent else None)

    def refuse_if_tripped(self, callee: str | None = None) -> None:
        """Raise if this run, or one that it is part of, has tripped.

        `callee` is `MODEL` or a tool's name, by which a retry is told from another call.
        """
        if self._refusals:
            raise self._refusals.next(callee)
        if self._parent:
            self._parent.refuse_if_tripped(callee)

    def answer(self, trip: BreakerTripped) -> Any:
        if self._escalation:
            self._escalation.call()
        return (self.breaker or Breaker()).answer(trip)

    async def answer_async(self, trip: BreakerTripped) -> Any:
        if self._escalation:
            await self._escalation.call_async()
        return await super().answer_async(trip)

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        was_open = not self.ended
        super().end(result, error)
        # A run that is cancelled or abandoned is asked for no answer, but still needs its person.
        if was_open and self._escalation and error is not None and not self.overrides(error):
            self._escalation.call()

    def overrides(self, error: BaseException) -> bool:
        return self._refusals is not None and self._refusals.ends_run(error)

    def is_stream(self, result: object) -> bool:
        return super().is_stream(result) or is_reply_stream(result)

    def status_after(self, error: BaseException | None) -> Status:
        return "tripped" if self._trip else super().status_after(error)

    def record(self, result: object, status: Status) -> None:
        if self._injection:
            self._injection.run_ended(self.span.get_span_context(), result)
        with self.lock:
            self._close_step()
            conversation = self.shared.get(attributes.CONVERSATION)
            if conversation and self._watch and self._step_count:
                self._conversations.remember(conversation, self._watch.state)

        described: dict[str, Any] = {attributes.STEP_COUNT: self._step_count}
        effects = {
            tool: declared_effects[tool] for tool in self._offered_tools & declared_effects.keys()
        }
        for name, value in (
            (attributes.LABELS, self._labels),
            (attributes.DECLARED_EFFECTS, effects),
        ):
            if value:
                described[name] = orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()
        if breaker := self._agent.breaker:
            limits = {name: getattr(breaker, name) for name in LIMIT_NAMES}
            described[attributes.LIMITS] = orjson.dumps(limits, default=dict).decode()
        if trip := self._trip:
            described[attributes.TRIP] = Snapshot().json(Finding(trip.step, trip.rule, trip.detail))
        if self._warnings:
            described[attributes.WARNINGS] = Snapshot().json(list(self._warnings.values()))
        if self._guard and self._guard.blocked:
            # Evidence is cut short, which could hide a secret from masking. The spans hold it.
            blocked = [replace(each, evidence=None) for each in self._guard.blocked]
            described[attributes.BLOCKED] = Snapshot().json(blocked)
        self.describe(described)

    def _close_step(self) -> None:
        if self.step is not None and not self.step.by_hand:
            self.step.close()
        self.step = None


def child_span(
    name: str,
    kind: trace.SpanKind,
    scope: Scope,
    step: OpenStep | None,
    described: Mapping[str, Any],
) -> trace.Span:
    """Start a model or tool call's span: under its step, unless the caller is already inside it."""
    outside_step = step is not None and scope.step is not step
    parent = trace.set_span_in_context(step.span) if step and outside_step else None
    shared = step.attributes if step else scope.run.shared
    return settings.tracer.start_span(name, parent, kind, {**shared, **described})


def _in_stopped_run() -> bool:
    scope = current_scope()
    return scope is not None and scope.run.stopped_by is not None
