"""The interceptor for one turn. It records every tool call, and lets no write or handoff run."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, NoReturn

from shadowloop.formats.values import valid_text
from shadowloop.records.errors import InputError
from shadowloop.records.faults import HARMLESS
from shadowloop.records.messages import Reply, ToolRequest, ToolResult
from shadowloop.records.runs import (
    AS_SHOWN,
    RAISED,
    TEXT,
    Effect,
    Finding,
    Origin,
    ToolCall,
    TurnCall,
    TurnTrace,
)
from shadowloop.rules.comparison.arguments import matches
from shadowloop.rules.faults import WriteIdentity, find_crosstalk, identity_of
from shadowloop.sdk.candidate.faults import FaultInjector, InjectedFault
from shadowloop.sdk.candidate.meter import TurnMeter
from shadowloop.sdk.candidate.protocol import RecordedCall, TurnRequest, TurnResult
from shadowloop.sdk.candidate.recording import (
    DeserializationError,
    RecordedCalls,
    deserialize_error,
    deserialize_result,
)
from shadowloop.sdk.tool_guards import CallBlocked, PreconditionGuard
from shadowloop.sdk.tracing.interceptor import (
    OnResult,
    ToolInvocation,
    ToolOutcome,
    in_running_tool,
    process,
)
from shadowloop.sdk.tracing.requests import ModelRequest, RequestMemo, read_body
from shadowloop.sdk.tracing.run import current_scope
from shadowloop.sdk.tracing.snapshots import Snapshot, is_data
from shadowloop.sdk.tracing.tools import (
    NO_STAND_IN,
    ToolDefinition,
    argument_matches,
    infer_arguments,
    is_credential,
    known_tools,
    parse_arguments,
)

_NOT_FOUND, _DONE = "Error: nothing was found", "ok"
_MAX_CALLS_PER_STEP = 20
"""The average number of tool calls allowed for each step. It ends a loop that calls no model."""

TurnStatus = Literal["answered", "failed", "skipped", "over_budget"]


class TurnOver(BaseException):
    """Unwinds the candidate's code when its turn has ended.

    It is not an `Exception`, so that it also ends a loop which retries on those.
    """


class _PendingRequest(NamedTuple):
    """A tool call that the model asked for and that has not been made yet."""

    step: int
    request: ToolRequest
    origin: Origin
    """It is "tool" if the request came from an agent that is itself a running tool."""


class ToolReplayer:
    """Answers one turn's tool calls from the reference's recording, and applies the turn's limits.

    A read gets its recorded result. If there is none, it runs only if `live_reads` names it. A
    write never runs: it gets its recorded result or its `stand_in`, or else it ends the turn.

    Attributes:
        over: Set when the turn has ended.
        on_over: Called when the turn ends.
        on_part: Called with each step and each write as it happens, in case the process dies.
    """

    def __init__(self, turn_request: TurnRequest) -> None:
        self.turn_request = turn_request
        self.reply_ids: set[str | None] = set()
        """The ids of the replies that the candidate itself got in this turn."""
        self.over = threading.Event()
        self.on_over: Callable[[], object] = lambda: None
        self.on_part: Callable[[TurnResult], object] = lambda part: None
        self._started_ns = self._ended_ns = time.monotonic_ns()
        self._has_own_write = False
        self._calls_given_to_guard = 0
        self._lock = threading.RLock()
        self._recording = RecordedCalls(turn_request)
        self._injector = FaultInjector(
            turn_request.faults, turn_request.seed, self._recording.agent
        )
        self._lost_writes: dict[WriteIdentity, tuple[TurnCall, ToolOutcome]] = {}
        self._meter = TurnMeter(turn_request)
        self._calls: list[TurnCall] = []
        self._pending_requests: list[_PendingRequest] = []
        self._findings: list[Finding] = []
        self._offered: list[dict[str, Any]] = []
        self._status: tuple[TurnStatus, str | None] = ("answered", None)

    def end(self, result: TurnStatus, reason: str | None, finding: Finding | None = None) -> None:
        """End the turn. Only the first call counts, since the candidate may go on regardless."""
        with self._lock:
            if self.over.is_set():
                return
            if result == "skipped" and self._has_own_write:
                # The candidate already differs from the reference, whatever would have followed.
                result, reason = "answered", None
            self._status, self._ended_ns = (result, reason), time.monotonic_ns()
            if finding:
                self._findings.append(finding)
            # A breaker judges a decision before its tools run, so those calls would not be made.
            for chosen in self._pending_requests if result != "failed" else ():
                self._record_unexecuted(chosen)
            self._pending_requests.clear()
            self.over.set()
        self.on_over()

    def stop(
        self, result: TurnStatus, reason: str | None, finding: Finding | None = None
    ) -> NoReturn:
        """End the turn, and raise `TurnOver`."""
        self.end(result, reason, finding)
        raise TurnOver(reason)

    def build_result(self, reply: str | None = None, *, is_stuck: bool = False) -> TurnResult:
        """Return the turn's result. Without a `reply`, the model's last text is used."""
        with self._lock:
            steps, (result, reason) = tuple(self._meter.steps), self._status
            return TurnResult(
                result=result,
                reason=reason,
                reply=(steps[-1].text if steps else "") if reply is None else reply,
                play=TurnTrace(
                    steps=steps, calls=tuple(self._calls), findings=tuple(self._findings)
                ),
                duration_ns=self._ended_ns - self._started_ns,
                charged_usd=self._meter.charged_usd + self._meter.in_flight_usd,
                is_estimate=self._meter.is_estimate,
                is_stuck=is_stuck,
            )

    def return_kind(self, tool: str) -> str | None:
        return self.turn_request.manners.get(tool)

    def model_asked(self, request: ModelRequest, replaces: ModelRequest | None = None) -> None:
        with self._lock:
            self._raise_if_over()
            self._offered = request.tools or self._offered
            if self._pending_requests:
                self._record_self_answered(
                    [result for message in request.messages for result in message.results]
                )
            self._meter.forget(replaces)
            self._enforce_limits(request)
            self._meter.begin(request)
            sent = request.system, request.messages, request.tools, request.parameters
            self._check_crosstalk("a model request", sent, len(self._meter.steps) + 1)

    def model_request_sent(self, body: Mapping[str, Any]) -> None:
        """Apply the limits to an HTTP request that no client or `sl.model` has reported."""
        with self._lock:
            self._raise_if_over()
            if not self._meter.has_calls_in_flight:
                request = read_body(body, RequestMemo())
                self._enforce_limits(request)
                self._meter.add_unread(request)

    def model_failed(self, request: ModelRequest) -> None:
        """Forget a request that the provider refused, since it costs nothing."""
        with self._lock:
            self._meter.forget(request)

    def _enforce_limits(self, request: ModelRequest) -> None:
        if exceeded := self._meter.exceeded_limit():
            self.stop("failed", f"{exceeded.rule}: {exceeded.detail}", exceeded)
        if not self._meter.can_afford(request):
            self.stop("over_budget", "the next step could cost more than is left of the budget")

    def model_answered(
        self, request: ModelRequest, reply: Reply, provider: str | None, started_ns: int
    ) -> None:
        with self._lock:
            self.reply_ids.add(reply.id)
            self._meter.add(request, reply, provider, started_ns)
            self._send_part(TurnTrace(steps=(self._meter.steps[-1],)))

    def tool_chosen(self, request: ToolRequest, *, while_streaming: bool) -> None:
        with self._lock:
            step = len(self._meter.steps) + while_streaming
            self._pending_requests.append(
                _PendingRequest(step, request, "tool" if in_running_tool() else "model")
            )

    def breaker_tripped(self, finding: Finding) -> None:
        """Fail the turn when the candidate's own breaker trips, even if that has a fallback."""
        step = len(self._meter.steps) or None
        self.end("failed", f"{finding.rule}: {finding.detail}", replace(finding, step=step))

    def tool_called(self, invocation: ToolInvocation) -> ToolOutcome | OnResult:
        # In a worker, a queue's consumer that one turn started goes on to serve the later ones.
        current = process.interceptor
        if (
            current is not self
            and isinstance(current, ToolReplayer)
            and current._expects(invocation.tool)
        ):
            return current._answer(invocation)
        if scope := current_scope():
            scope.run.announce_streamed_requests()
            scope.run.raise_if_tripped()
        return self._answer(invocation)

    def _expects(self, tool: str) -> bool:
        with self._lock:
            return any(pending.request.name == tool for pending in self._pending_requests)

    def _answer(self, invocation: ToolInvocation) -> ToolOutcome | OnResult:
        with self._lock:
            self._raise_if_over()
            if len(self._calls) >= (limit := self.turn_request.max_steps * _MAX_CALLS_PER_STEP):
                detail = f"tool call {limit + 1} began (limit {limit})"
                self.stop("failed", f"max_steps: {detail}", Finding(None, "max_steps", detail))
            definition = invocation.definition or known_tools.get(invocation.tool)
            call = self._describe(invocation, definition)
            passed = (value for value in invocation.passed.values() if is_data(value))
            self._check_crosstalk(f"a call of {call.tool}", [*passed], call.step or 0)
            if (rejection := invocation.rejection or self._blocked(call)) is not None:
                self._execute(call)(None, rejection)
                return ToolOutcome(error=rejection)
            if invocation.is_transfer:
                return self._execute(replace(call, effect="handoff"))
            effect = call.effect or self._recording.effect(call.tool, call.arguments)
            invocation = replace(invocation, definition=definition)
            index = len(self._calls)
            try:
                if injected := self._injector.draw(call.tool, call.arguments, effect):
                    return self._with_fault(call, injected, invocation)
                return self._replay(call, effect, invocation)
            finally:
                if effect != "read":
                    self._send_part(TurnTrace(calls=tuple(self._calls[index : index + 1])))

    def _replay(
        self, call: TurnCall, effect: Effect, invocation: ToolInvocation
    ) -> ToolOutcome | OnResult:
        """Answer a call. A retry of a write whose answer was lost gets that answer."""
        if effect == "read":
            return self._read(call, invocation)
        identity = self._identity(call) if self._lost_writes else None
        if identity is None or identity not in self._lost_writes:
            return self._write(call, effect, invocation)
        first, answer = self._lost_writes[identity]
        self._calls.append(replace(call, answer=first.answer, result=first.result))
        return answer

    def _identity(self, call: TurnCall) -> WriteIdentity | None:
        return identity_of(call.tool, call.arguments, self._recording.agent)

    def _with_fault(
        self, call: TurnCall, injected: InjectedFault, invocation: ToolInvocation
    ) -> ToolOutcome | OnResult:
        index = len(self._calls)
        if not injected.executes_tool:
            self._calls.append(call)
            return self._apply_fault(index, injected, None, invocation)
        outcome = self._replay(call, injected.effect, invocation)
        if isinstance(outcome, ToolOutcome):
            return self._apply_fault(index, injected, outcome, invocation)

        def on_result(result: object, error: BaseException | None) -> ToolOutcome | None:
            outcome(result, error)
            actual = ToolOutcome(result, text=self._calls[index].result or "")
            return None if error else self._apply_fault(index, injected, actual, invocation)

        return on_result

    def _apply_fault(
        self,
        index: int,
        injected: InjectedFault,
        actual: ToolOutcome | None,
        invocation: ToolInvocation,
    ) -> ToolOutcome:
        call = self._calls[index]
        try:
            answer, kind, recorded_text = injected.apply(
                actual, _body(invocation), failed=call.failed
            )
        except InputError as error:
            # The configuration is at fault, so the turn is skipped whatever came before.
            self._has_own_write = False
            self.stop("skipped", str(error))
        if actual and kind == "lost_answer" and (identity := self._identity(call)):
            self._lost_writes[identity] = call, actual
        if kind is not None and kind not in HARMLESS:
            call = replace(call, answer="fault", failed=True)
        self._calls[index] = replace(call, result=recorded_text, fault=kind)
        return answer

    def _blocked(self, call: TurnCall) -> CallBlocked | None:
        """Return the exception for a call that breaks the candidate's own `require` rules."""

        def check(guard: PreconditionGuard) -> CallBlocked | None:
            for earlier in self._calls[self._calls_given_to_guard :]:
                guard.on_tool_result(
                    ToolCall(
                        earlier.step,
                        earlier.tool,
                        earlier.arguments,
                        earlier.result,
                        earlier.failed,
                    )
                )
            self._calls_given_to_guard = len(self._calls)
            blocked = guard.check_call(ToolCall(call.step, call.tool, call.arguments))
            self._findings += guard.blocked
            guard.blocked.clear()
            return blocked

        scope = current_scope()
        return scope.run.with_guard(check) if scope else None

    def _check_crosstalk(self, location: str, content: object, step: int) -> None:
        self._findings += [
            *find_crosstalk(location, content, step, self.turn_request.canaries, self._findings)
        ]

    def _send_part(self, part: TurnTrace) -> None:
        if not self.over.is_set():
            charged_usd = self._meter.charged_usd
            self.on_part(
                TurnResult(result="failed", play=part, charged_usd=charged_usd, is_part=True)
            )

    def _raise_if_over(self) -> None:
        if self.over.is_set():
            raise TurnOver(self._status[1] or "the shadow turn that began this work is over")

    def _describe(self, invocation: ToolInvocation, definition: ToolDefinition | None) -> TurnCall:
        """Return the record of a call. Like a live one, it has the model's own arguments."""
        is_nested = in_running_tool()
        same_level = (
            pending for pending in self._pending_requests if (pending.origin == "tool") == is_nested
        )
        same_tool = [pending for pending in same_level if pending.request.name == invocation.tool]
        arguments: str | None
        origin: Origin
        if same_tool:
            chosen = max(
                same_tool,
                key=lambda pending: sum(argument_matches(pending.request, invocation.passed)),
            )
            self._pending_requests.remove(chosen)
            step, origin = chosen.step, chosen.origin
            arguments = valid_text(chosen.request.arguments)
        else:
            given = infer_arguments(invocation.passed, invocation.tool, self._offered)
            arguments = None if given is None else Snapshot(hide=is_credential).json(given)
            step, origin = len(self._meter.steps), "tool" if is_nested else "application"
        effect = definition.effect(arguments or "{}") if definition else None
        return TurnCall(
            step or None, invocation.tool, arguments, "none", effect=effect, origin=origin
        )

    def _read(self, call: TurnCall, invocation: ToolInvocation) -> ToolOutcome | OnResult:
        recorded = self._recording.read(call.tool, call.arguments)
        if recorded and not invocation.changes_state and "[cut: " not in (recorded.result or ""):
            try:
                return self._from_recording(call, recorded, invocation)
            except DeserializationError:
                pass
        if not matches(call.tool, self.turn_request.live_reads) or _would_write(call, invocation):
            if self.turn_request.improvises:
                self._calls.append(replace(call, answer="stand_in", result=_NOT_FOUND, failed=True))
                return ToolOutcome(_NOT_FOUND, text=_NOT_FOUND)
            self._calls.append(call)
            self.stop("skipped", f"the recording does not hold this read: {call.tool}")
        return self._execute(call)

    def _execute(self, call: TurnCall) -> OnResult:
        """Record a call that really runs, and return the callback for its result."""
        self._calls.append(call)
        index = len(self._calls) - 1

        def on_result(result: object, error: BaseException | None) -> None:
            text = Snapshot().text(f"{type(error).__name__}: {error}" if error else result)
            self._calls[index] = replace(call, answer="live", result=text, failed=bool(error))

        return on_result

    def _write(self, call: TurnCall, effect: Effect, invocation: ToolInvocation) -> ToolOutcome:
        recorded = self._recording.write(call.tool, call.arguments, self._offered)
        failed = recorded is not None and recorded.failed
        self._has_own_write |= effect == "write" and recorded is None
        self._recording.writes += effect == "write" and not failed
        if recorded and recorded.result is not None:
            try:
                return self._from_recording(call, recorded, invocation)
            except DeserializationError:
                pass
        # The write is recorded first, because it counts even if the `stand_in` function fails.
        self._calls.append(replace(call, failed=failed))
        definition = invocation.definition
        declared = definition.stand_in if definition else NO_STAND_IN
        stand_in = self.turn_request.stand_ins.get(call.tool, declared)
        if stand_in is NO_STAND_IN:
            stand_in = _DONE if self.turn_request.improvises else self.stop("answered", None)
        if callable(stand_in) and definition:
            stand_in = definition.apply(stand_in, parse_arguments(call.arguments or "") or {})
        text = Snapshot().text(stand_in)
        self._calls[-1] = replace(self._calls[-1], answer="stand_in", result=text)
        return ToolOutcome(stand_in, text=text)

    def _from_recording(
        self, call: TurnCall, recorded: RecordedCall, invocation: ToolInvocation
    ) -> ToolOutcome:
        text, kind = recorded.result or "", recorded.result_type
        function = _body(invocation)
        if kind and kind.startswith(RAISED):
            answer = ToolOutcome(
                error=deserialize_error(text, kind.removeprefix(RAISED), function), text=text
            )
        elif invocation.takes_text and kind in (None, TEXT, AS_SHOWN):
            answer = ToolOutcome(text, text=text)
        else:
            answer = ToolOutcome(deserialize_result(text, kind, function), text=text)
        self._calls.append(replace(call, answer="recorded", result=text, failed=recorded.failed))
        return answer

    def _record_self_answered(self, tool_results: list[ToolResult]) -> None:
        """Record the calls that the candidate answered itself, as with an undecorated tool."""
        results = {result.id: result for result in tool_results}
        for chosen in [
            pending for pending in self._pending_requests if pending.request.id in results
        ]:
            self._pending_requests.remove(chosen)
            result = results[chosen.request.id]
            text = Snapshot().text(result.content)
            call = replace(_as_call(chosen), answer="live", result=text, failed=result.failed)
            self._calls.append(call)

    def _record_unexecuted(self, chosen: _PendingRequest) -> None:
        """Record a call that the model asked for, although the turn ended before it was made."""
        call = _as_call(chosen)
        recorded = self._recording.write(call.tool, call.arguments, self._offered)
        self._calls.append(replace(call, failed=recorded is not None and recorded.failed))


def _body(invocation: ToolInvocation) -> Callable[..., Any] | None:
    return (
        invocation.definition.function if invocation.definition else None
    ) or invocation.function


def _would_write(call: TurnCall, invocation: ToolInvocation) -> bool:
    """Return whether a read would be a write with the arguments that were really passed.

    Its effect went by what the model chose, and the application may have passed something else.
    """
    definition, chosen = invocation.definition, parse_arguments(call.arguments or "") or {}
    if definition is None or call.effect is None:
        return False
    passed = {name: value for name, value in invocation.passed.items() if is_data(value)}
    return not definition.reads_with({**chosen, **passed})


def _as_call(chosen: _PendingRequest) -> TurnCall:
    tool, arguments = chosen.request.name, valid_text(chosen.request.arguments)
    definition = known_tools.get(tool)
    effect = definition.effect(arguments) if definition else None
    return TurnCall(chosen.step, tool, arguments, "none", effect=effect, origin=chosen.origin)
