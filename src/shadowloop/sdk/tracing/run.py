"""A run in progress: its span, its steps, its breaker and the scope of the code inside it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import orjson
from opentelemetry import trace

from shadowloop.records import attributes
from shadowloop.records.base import derive_id
from shadowloop.records.limits import LIMIT_NAMES
from shadowloop.records.messages import PromptView, ToolRequest
from shadowloop.records.runs import Effect, Finding, Status
from shadowloop.rules.breakers.call_loops import LoopCall
from shadowloop.rules.breakers.monitor import BreakerMonitor
from shadowloop.sdk.breaker import Breaker, BreakerTripped, ConversationCache, TripHookCall
from shadowloop.sdk.errors import log, never_raises
from shadowloop.sdk.settings import settings
from shadowloop.sdk.tool_guards import PreconditionGuard
from shadowloop.sdk.tracing.context import scope_variable
from shadowloop.sdk.tracing.interceptor import current_interceptor, in_running_tool, injection
from shadowloop.sdk.tracing.refusals import MODEL, RefusalPolicy, stop_tenacity_at_trips
from shadowloop.sdk.tracing.requests import ModelRequest, RequestMemo
from shadowloop.sdk.tracing.snapshots import Snapshot
from shadowloop.sdk.tracing.spans import BaseSpan
from shadowloop.sdk.tracing.streams import is_reply_stream
from shadowloop.sdk.tracing.tools import ToolDefinition

T = TypeVar("T")

MAX_OPEN_REQUESTS = 256

declared_effects: dict[str, Effect] = {}
"""The effect of each tool by name, so that a chosen tool can be classified even if it never ran."""

run_id_lists: ContextVar[tuple[list[str], ...]] = ContextVar("shadowloop_run_ids", default=())
"""The list of each `collect_run_ids` block that the caller is in."""


@dataclass(frozen=True)
class AgentDefinition:
    """What all the runs of one decorated or attached agent share."""

    name: str
    version: str | None
    breaker: Breaker | None
    conversations: ConversationCache = field(default_factory=ConversationCache)


class OpenStep:
    """A step in progress. Its span ends with its last call, so waiting for the user is not counted.

    `is_manual` is true for a step that `with sl.step():` opened, and will close.
    """

    def __init__(self, number: int, shared: Mapping[str, Any], is_manual: bool) -> None:
        self.number = number
        self.is_manual = is_manual
        self.chose_tools = False
        self.attributes = {**shared, attributes.STEP: number}
        self.span = settings.tracer.start_span("shadowloop.step", attributes=self.attributes)
        self.last_active_ns = time.time_ns()

    def close(self) -> None:
        self.span.end(self.last_active_ns)


class OpenRequest(NamedTuple):
    """A tool call that the model asked for and that has not been made yet."""

    step: OpenStep
    request: ToolRequest
    loop_call: LoopCall | None = None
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
    """A run in progress: one call of an agent.

    Attributes:
        shared: The span attributes that are copied to all the spans of the run.
        open_requests: The tool calls that the model asked for and that have not been made.
        unfinished_replies: For each reply that is still streaming, a function that adds its
            complete tool requests to `open_requests`.
        tools: The tool definitions in the latest request that had any.
        read_only_hints: Whether each of a framework's tools only reads, by its MCP annotations.
    """

    def __init__(self, agent: AgentDefinition) -> None:
        self._agent = agent
        # A shadow calls no `on_trip` hook, and must not change the state of live conversations.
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

        if (lists := run_id_lists.get()) and self._parent is None and (run_id := self.run_id):
            for run_ids in lists:
                run_ids.append(run_id)

        self.lock = threading.RLock()
        self.step: OpenStep | None = None
        self.open_requests: deque[OpenRequest] = deque(maxlen=MAX_OPEN_REQUESTS)
        self.unfinished_replies: set[Callable[[], None]] = set()
        self.memo = RequestMemo()
        self.tools: list[dict[str, Any]] = []
        self.read_only_hints: dict[str, bool] = {}
        self._offered_tools: set[str] = set()
        self._step_count = 0
        self._labels: dict[str, str] = {}
        self._started = time.monotonic()
        self._monitor = BreakerMonitor(agent.breaker) if agent.breaker else None
        required = agent.breaker.require if agent.breaker else ()
        self._guard = PreconditionGuard(required) if required else None
        self._refusals: RefusalPolicy | None = None
        self._trip: BreakerTripped | None = None
        self._warnings: dict[str, Finding] = {}
        self._hook_call: TripHookCall | None = None

    @property
    def run_id(self) -> str | None:
        """The id that assembly will give the run, or None if tracing is not set up."""
        context = self.span.get_span_context()
        if not context.is_valid:
            return None
        return derive_id(f"{context.trace_id:032x}", f"{context.span_id:016x}")

    def of_agent(self, name: str) -> "OpenRun | None":
        """Return this run or the nearest one around it that is the named agent's."""
        if self._agent.name == name:
            return self
        return self._parent.of_agent(name) if self._parent else None

    def annotate(self, values: Mapping[str, Any], labels: Mapping[str, str]) -> None:
        """Set the span attributes and the labels that were given to `sl.annotate`."""
        self.set_content_attributes(values)
        if attributes.CONVERSATION in values:
            self.shared[attributes.CONVERSATION] = conversation = values[attributes.CONVERSATION]
            self.with_guard(
                lambda guard: guard.resume(
                    self._conversations.assertions(conversation, guard.assertions)
                )
            )
        self._labels.update(labels)

    def offer_tools(self, tools: list[dict[str, Any]]) -> None:
        """Remember the tool definitions of a model request."""
        if tools is not self.tools:
            self.tools = tools
            self._offered_tools.update(tool["name"] for tool in tools)

    def open_step(self, *, is_manual: bool = False) -> OpenStep:
        """Begin the next step, or raise if a breaker forbids it."""
        with self.lock:
            number = self._step_count + 1
            self.check_breaker(lambda monitor: monitor.on_step_start(number, self.elapsed_s))
            self.raise_if_tripped(MODEL)
            self._close_step()
            self._step_count = number
            self.step = OpenStep(number, self.shared, is_manual)
            return self.step

    def on_prompt(self, prompt: PromptView) -> None:
        """Give the breaker a prompt, with the saved state of the run's conversation."""
        if self._monitor:
            with self.lock:
                state = self._conversations.get_state(self.shared.get(attributes.CONVERSATION))
                self._monitor.resume(state, reads_history=True)
                self._monitor.on_prompt(prompt)

    def on_tool_requests(
        self,
        step: OpenStep,
        requests: Sequence[ToolRequest],
        prompt: PromptView,
        *,
        in_tool: bool,
        continues: bool,
    ) -> None:
        """Queue the tool calls that a model asked for, and check them against the breaker.

        They are checked as soon as they are known, so that none of a runaway step's tools run.
        """
        with self.lock:
            step.chose_tools = True
            if self._monitor is None:
                self.open_requests.extend([OpenRequest(step, request) for request in requests])
                return
            calls = [LoopCall(request.name, request.arguments, request.id) for request in requests]
            self.open_requests.extend(
                OpenRequest(step, *pair) for pair in zip(requests, calls, strict=True)
            )
            self.check_breaker(
                lambda monitor: monitor.on_tool_requests(
                    step.number, calls, prompt, in_tool=in_tool, continues=continues
                )
            )

    def announce_streamed_requests(self) -> None:
        """Queue the complete tool requests of replies that are still streaming.

        A tool may start before its model's stream has been read to the end.
        """
        for announce in list(self.unfinished_replies):
            announce()

    def check_breaker(self, rule: Callable[[BreakerMonitor], list[Finding]]) -> None:
        """Run one check of the breaker, and warn or trip on its findings.

        The first trip is permanent, because a framework may swallow the exception.
        """
        if self._monitor is None or self.breaker is None:
            return
        with self.lock:
            for finding in rule(self._monitor):
                action = self.breaker.action(finding.rule, only_warns=finding.only_warns)
                if action == "warn":
                    self._warn(finding)
                elif self._trip is None:
                    self._trip = BreakerTripped(finding.rule, finding.detail, finding.step)
                    self._refusals = RefusalPolicy(self, self._trip)
                    stop_tenacity_at_trips(_in_stopped_run)
                    if (shadow := current_interceptor()) and not self._called_by_tool:
                        shadow.breaker_tripped(finding)
                    if callable(action) and not self._is_shadow:
                        self._hook_call = TripHookCall(action, self._trip)

    @property
    def is_guarded(self) -> bool:
        return self._guard is not None

    @never_raises
    def with_guard(self, action: Callable[[PreconditionGuard], T]) -> T | None:
        """Return `action(guard)`, or None if the run has no `require` rules.

        It also returns None if `action` fails, which lets the tool call through.
        """
        if self._guard is None:
            return None
        with self.lock:
            return action(self._guard)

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

    def raise_if_tripped(self, callee: str | None = None) -> None:
        """Raise if this run, or one that it is part of, has tripped.

        `callee` is `MODEL` or a tool's name, by which a retry is told from another call.
        """
        if self._refusals:
            raise self._refusals.next_error(callee)
        if self._parent:
            self._parent.raise_if_tripped(callee)

    def resolve_trip(self, trip: BreakerTripped) -> Any:
        if self._hook_call:
            self._hook_call.call()
        return (self.breaker or Breaker()).resolve_trip(trip)

    async def resolve_trip_async(self, trip: BreakerTripped) -> Any:
        if self._hook_call:
            await self._hook_call.call_async()
        return await super().resolve_trip_async(trip)

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        was_open = not self.ended
        super().end(result, error)
        # `resolve_trip` is not called for a cancelled or abandoned run, but its hook must be.
        if was_open and self._hook_call and error is not None and not self.trip_replaces(error):
            self._hook_call.call()

    def trip_replaces(self, error: BaseException) -> bool:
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
            if conversation and self._monitor and self._step_count:
                self._conversations.set_state(conversation, self._monitor.state)

        span_attributes: dict[str, Any] = {attributes.STEP_COUNT: self._step_count}
        effects = {
            tool: declared_effects[tool] for tool in self._offered_tools & declared_effects.keys()
        }
        for name, value in (
            (attributes.LABELS, self._labels),
            (attributes.DECLARED_EFFECTS, effects),
            (attributes.READ_ONLY_HINTS, self.read_only_hints),
        ):
            if value:
                span_attributes[name] = orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()
        if breaker := self._agent.breaker:
            limits = {name: getattr(breaker, name) for name in LIMIT_NAMES}
            span_attributes[attributes.LIMITS] = orjson.dumps(limits, default=dict).decode()
        if trip := self._trip:
            span_attributes[attributes.TRIP] = Snapshot().json(
                Finding(trip.step, trip.rule, trip.detail)
            )
        if self._warnings:
            span_attributes[attributes.WARNINGS] = Snapshot().json(list(self._warnings.values()))
        if self._guard and self._guard.blocked:
            # Evidence is cut short, which could hide a secret from masking. The spans hold it.
            blocked = [replace(finding, evidence=None) for finding in self._guard.blocked]
            span_attributes[attributes.BLOCKED] = Snapshot().json(blocked)
        self.set_content_attributes(span_attributes)

    def _close_step(self) -> None:
        if self.step is not None and not self.step.is_manual:
            self.step.close()
        self.step = None


def child_span(
    name: str,
    kind: trace.SpanKind,
    scope: Scope,
    step: OpenStep | None,
    span_attributes: Mapping[str, Any],
) -> trace.Span:
    """Start a model or tool call's span, under its step unless the caller is inside that."""
    outside_step = step is not None and scope.step is not step
    parent = trace.set_span_in_context(step.span) if step and outside_step else None
    shared = step.attributes if step else scope.run.shared
    return settings.tracer.start_span(name, parent, kind, {**shared, **span_attributes})


def _in_stopped_run() -> bool:
    scope = current_scope()
    return scope is not None and scope.run.stopped_by is not None
