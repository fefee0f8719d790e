"""The interceptor for one turn. No write or handoff gets past it, and every call is noted."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, NoReturn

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
    revive,
    revive_error,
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
from shadowloop.sdk.tracing.snapshots import Snapshot, is_data, valid_text
from shadowloop.sdk.tracing.tools import (
    NO_STAND_IN,
    ToolDefinition,
    agreement,
    infer_arguments,
    is_credential,
    known_tools,
    parse_arguments,
)

_NOT_FOUND, _DONE = "Error: nothing was found", "ok"
_CALLS_A_STEP = 20  # on average: this ends a loop that calls no model

Ending = Literal["answered", "failed", "skipped", "over_budget"]


class TurnOver(BaseException):
    """Unwinds the candidate. It is no `Exception`, so that a loop which retries on those ends."""


class _Chosen(NamedTuple):
    step: int
    request: ToolRequest
    origin: Origin  # "tool" for the choice of an agent that is itself a running tool


class ToolReplayer:
    def __init__(self, job: TurnRequest) -> None:
        self.job = job
        self.over = threading.Event()
        self.on_over: Callable[[], object] = lambda: None
        self.on_part: Callable[[TurnResult], object] = lambda part: None
        self._started_ns = self._ended_ns = time.monotonic_ns()
        self._has_own_write = False
        self._guard_heard = 0
        self._lock = threading.RLock()
        self._recording = RecordedCalls(job)
        self._injector = FaultInjector(job.faults, job.seed, self._recording.agent)
        self._lost: dict[WriteIdentity, tuple[TurnCall, ToolOutcome]] = {}
        self._meter = TurnMeter(job)
        self._calls: list[TurnCall] = []
        self._chosen: list[_Chosen] = []
        self._findings: list[Finding] = []
        self._offered: list[dict[str, Any]] = []
        self._ending: tuple[Ending, str | None] = ("answered", None)

    def end(self, result: Ending, reason: str | None, finding: Finding | None = None) -> None:
        """The first ending counts, since the candidate may swallow it and go on."""
        with self._lock:
            if self.over.is_set():
                return
            if result == "skipped" and self._has_own_write:
                result, reason = "answered", None  # it differs, whatever would have followed
            self._ending, self._ended_ns = (result, reason), time.monotonic_ns()
            if finding:
                self._findings.append(finding)
            # A breaker judges a decision before its tools run, so those calls would not be made.
            for chosen in self._chosen if result != "failed" else ():
                self._note_unmade(chosen)
            self._chosen.clear()
            self.over.set()
        self.on_over()

    def stop(self, result: Ending, reason: str | None, finding: Finding | None = None) -> NoReturn:
        self.end(result, reason, finding)
        raise TurnOver(reason)

    def build_result(self, reply: str | None = None, *, is_stuck: bool = False) -> TurnResult:
        with self._lock:
            steps, (result, reason) = tuple(self._meter.steps), self._ending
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
        return self.job.manners.get(tool)

    def model_asked(self, request: ModelRequest, replaces: ModelRequest | None = None) -> None:
        with self._lock:
            self._refuse_if_over()
            self._offered = request.tools or self._offered
            if self._chosen:
                self._note_made_unseen([each for said in request.messages for each in said.results])
            self._meter.forget(replaces)
            self._refuse_excess(request)
            self._meter.begin(request)
            sent = request.system, request.messages, request.tools, request.parameters
            self._note_crosstalk("a model request", sent, len(self._meter.steps) + 1)

    def model_request_sent(self, body: Mapping[str, Any]) -> None:
        """Hold to the limits a request that no client or `sl.model` has reported."""
        with self._lock:
            self._refuse_if_over()
            if not self._meter.has_calls_in_flight:
                request = read_body(body, RequestMemo())
                self._refuse_excess(request)
                self._meter.add_unread(request)

    def model_failed(self, request: ModelRequest) -> None:
        """The provider refused the request, so it costs nothing."""
        with self._lock:
            self._meter.forget(request)

    def _refuse_excess(self, request: ModelRequest) -> None:
        if excess := self._meter.excess():
            self.stop("failed", f"{excess.rule}: {excess.detail}", excess)
        if not self._meter.can_afford(request):
            self.stop("over_budget", "the next step could cost more than is left of the budget")

    def model_answered(
        self, request: ModelRequest, reply: Reply, provider: str | None, started_ns: int
    ) -> None:
        with self._lock:
            self._meter.add(request, reply, provider, started_ns)
            self._tell(TurnTrace(steps=(self._meter.steps[-1],)))

    def tool_chosen(self, request: ToolRequest, *, while_streaming: bool) -> None:
        with self._lock:
            step = len(self._meter.steps) + while_streaming
            self._chosen.append(_Chosen(step, request, "tool" if in_running_tool() else "model"))

    def breaker_tripped(self, finding: Finding) -> None:
        """The candidate's own breaker. A fallback in place of an answer is a failure too."""
        step = len(self._meter.steps) or None
        self.end("failed", f"{finding.rule}: {finding.detail}", replace(finding, step=step))

    def tool_called(self, asked: ToolInvocation) -> ToolOutcome | OnResult:
        # In a worker, a queue's consumer that one turn started goes on to serve the later ones.
        present = process.interceptor
        if (
            present is not self
            and isinstance(present, ToolReplayer)
            and present._expects(asked.tool)
        ):
            return present._answer(asked)
        if scope := current_scope():
            scope.run.announce_streamed_requests()
            scope.run.refuse_if_tripped()
        return self._answer(asked)

    def _expects(self, tool: str) -> bool:
        with self._lock:
            return any(each.request.name == tool for each in self._chosen)

    def _answer(self, asked: ToolInvocation) -> ToolOutcome | OnResult:
        with self._lock:
            self._refuse_if_over()
            if len(self._calls) >= (limit := self.job.max_steps * _CALLS_A_STEP):
                detail = f"tool call {limit + 1} began (limit {limit})"
                self.stop("failed", f"max_steps: {detail}", Finding(None, "max_steps", detail))
            definition = asked.definition or known_tools.get(asked.tool)
            call = self._describe(asked, definition)
            passed = (each for each in asked.passed.values() if is_data(each))
            self._note_crosstalk(f"a call of {call.tool}", [*passed], call.step or 0)
            if (rejection := asked.rejection or self._blocked(call)) is not None:
                self._let_run(call)(None, rejection)
                return ToolOutcome(error=rejection)
            if asked.is_transfer:
                return self._let_run(replace(call, effect="handoff"))
            effect = call.effect or self._recording.effect(call.tool, call.arguments)
            asked = replace(asked, definition=definition)
            place = len(self._calls)
            try:
                if strike := self._injector.draw(call.tool, call.arguments, effect):
                    return self._with_fault(call, strike, asked)
                return self._make(call, effect, asked)
            finally:
                if effect != "read":
                    self._tell(TurnTrace(calls=tuple(self._calls[place : place + 1])))

    def _make(
        self, call: TurnCall, effect: Effect, asked: ToolInvocation
    ) -> ToolOutcome | OnResult:
        if effect == "read":
            return self._read(call, asked)
        identity = self._identity(call) if self._lost else None
        if identity is None or identity not in self._lost:
            return self._write(call, effect, asked)
        first, answer = self._lost[identity]
        self._calls.append(replace(call, answer=first.answer, result=first.result))
        return answer

    def _identity(self, call: TurnCall) -> WriteIdentity | None:
        return identity_of(call.tool, call.arguments, self._recording.agent)

    def _with_fault(
        self, call: TurnCall, strike: InjectedFault, asked: ToolInvocation
    ) -> ToolOutcome | OnResult:
        place = len(self._calls)
        if not strike.executes_tool:
            self._calls.append(call)
            return self._spoil(place, strike, None, asked)
        made = self._make(call, strike.effect, asked)
        if isinstance(made, ToolOutcome):
            return self._spoil(place, strike, made, asked)

        def settle(result: object, error: BaseException | None) -> ToolOutcome | None:
            made(result, error)
            true = ToolOutcome(result, text=self._calls[place].result or "")
            return None if error else self._spoil(place, strike, true, asked)

        return settle

    def _spoil(
        self, place: int, strike: InjectedFault, true: ToolOutcome | None, asked: ToolInvocation
    ) -> ToolOutcome:
        call = self._calls[place]
        try:
            answer, kind, noted = strike.apply(true, _body(asked), failed=call.failed)
        except InputError as error:
            self._has_own_write = False  # the mistake is the configuration's, whatever came before
            self.stop("skipped", str(error))
        if true and kind == "lost_answer" and (identity := self._identity(call)):
            self._lost[identity] = call, true
        if kind is not None and kind not in HARMLESS:
            call = replace(call, answer="fault", failed=True)
        self._calls[place] = replace(call, result=noted, fault=kind)
        return answer

    def _blocked(self, call: TurnCall) -> CallBlocked | None:
        """By the `require` rules of the candidate's own breaker."""

        def ask(guard: PreconditionGuard) -> CallBlocked | None:
            for each in self._calls[self._guard_heard :]:
                guard.called(
                    ToolCall(each.step, each.tool, each.arguments, each.result, each.failed)
                )
            self._guard_heard = len(self._calls)
            blocked = guard.refusal(ToolCall(call.step, call.tool, call.arguments))
            self._findings += guard.blocked
            guard.blocked.clear()
            return blocked

        scope = current_scope()
        return scope.run.guard(ask) if scope else None

    def _note_crosstalk(self, place: str, content: object, step: int) -> None:
        self._findings += [*find_crosstalk(place, content, step, self.job.canaries, self._findings)]

    def _tell(self, part: TurnTrace) -> None:
        if not self.over.is_set():
            charged_usd = self._meter.charged_usd
            self.on_part(
                TurnResult(result="failed", play=part, charged_usd=charged_usd, is_part=True)
            )

    def _refuse_if_over(self) -> None:
        if self.over.is_set():
            raise TurnOver(self._ending[1] or "the shadow turn that began this work is over")

    def _describe(self, asked: ToolInvocation, definition: ToolDefinition | None) -> TurnCall:
        """With the arguments that the model chose, as a live call is recorded."""
        is_nested = in_running_tool()
        alongside = (each for each in self._chosen if (each.origin == "tool") == is_nested)
        same_tool = [each for each in alongside if each.request.name == asked.tool]
        arguments: str | None
        origin: Origin
        if same_tool:
            chosen = max(same_tool, key=lambda each: sum(agreement(each.request, asked.passed)))
            self._chosen.remove(chosen)
            step, origin = chosen.step, chosen.origin
            arguments = valid_text(chosen.request.arguments)
        else:
            given = infer_arguments(asked.passed, asked.tool, self._offered)
            arguments = None if given is None else Snapshot(hide=is_credential).json(given)
            step, origin = len(self._meter.steps), "tool" if is_nested else "application"
        effect = definition.effect(arguments or "{}") if definition else None
        return TurnCall(step or None, asked.tool, arguments, "none", effect=effect, origin=origin)

    def _read(self, call: TurnCall, asked: ToolInvocation) -> ToolOutcome | OnResult:
        recorded = self._recording.read(call.tool, call.arguments)
        if recorded and not asked.changes_state and "[cut: " not in (recorded.result or ""):
            try:
                return self._from_recording(call, recorded, asked)
            except DeserializationError:
                pass
        if not matches(call.tool, self.job.live_reads) or _would_write(call, asked):
            if self.job.improvises:
                self._calls.append(replace(call, answer="stand_in", result=_NOT_FOUND, failed=True))
                return ToolOutcome(_NOT_FOUND, text=_NOT_FOUND)
            self._calls.append(call)
            self.stop("skipped", f"the recording does not hold this read: {call.tool}")
        return self._let_run(call)

    def _let_run(self, call: TurnCall) -> OnResult:
        self._calls.append(call)
        place = len(self._calls) - 1

        def settle(result: object, error: BaseException | None) -> None:
            text = Snapshot().text(f"{type(error).__name__}: {error}" if error else result)
            self._calls[place] = replace(call, answer="live", result=text, failed=bool(error))

        return settle

    def _write(self, call: TurnCall, effect: Effect, asked: ToolInvocation) -> ToolOutcome:
        recorded = self._recording.write(call.tool, call.arguments, self._offered)
        failed = recorded is not None and recorded.failed
        self._has_own_write |= effect == "write" and recorded is None
        self._recording.writes += effect == "write" and not failed
        if recorded and recorded.result is not None:
            try:
                return self._from_recording(call, recorded, asked)
            except DeserializationError:
                pass
        # Noted first: the write counts even if the stand-in's function fails.
        self._calls.append(replace(call, failed=failed))
        definition = asked.definition
        declared = definition.stand_in if definition else NO_STAND_IN
        stand_in = self.job.stand_ins.get(call.tool, declared)
        if stand_in is NO_STAND_IN:
            stand_in = _DONE if self.job.improvises else self.stop("answered", None)
        if callable(stand_in) and definition:
            stand_in = definition.apply(stand_in, parse_arguments(call.arguments or "") or {})
        text = Snapshot().text(stand_in)
        self._calls[-1] = replace(self._calls[-1], answer="stand_in", result=text)
        return ToolOutcome(stand_in, text=text)

    def _from_recording(
        self, call: TurnCall, recorded: RecordedCall, asked: ToolInvocation
    ) -> ToolOutcome:
        text, kind = recorded.result or "", recorded.result_type
        function = _body(asked)
        if kind and kind.startswith(RAISED):
            answer = ToolOutcome(
                error=revive_error(text, kind.removeprefix(RAISED), function), text=text
            )
        elif asked.takes_text and kind in (None, TEXT, AS_SHOWN):
            answer = ToolOutcome(text, text=text)
        else:
            answer = ToolOutcome(revive(text, kind, function), text=text)
        self._calls.append(replace(call, answer="recorded", result=text, failed=recorded.failed))
        return answer

    def _note_made_unseen(self, shown: list[ToolResult]) -> None:
        """The candidate answered these calls itself: with an undecorated tool, or a refusal."""
        results = {result.id: result for result in shown}
        for chosen in [each for each in self._chosen if each.request.id in results]:
            self._chosen.remove(chosen)
            result = results[chosen.request.id]
            text = Snapshot().text(result.content)
            call = replace(_as_call(chosen), answer="live", result=text, failed=result.failed)
            self._calls.append(call)

    def _note_unmade(self, chosen: _Chosen) -> None:
        """The turn ended first. The call was chosen all the same."""
        call = _as_call(chosen)
        recorded = self._recording.write(call.tool, call.arguments, self._offered)
        self._calls.append(replace(call, failed=recorded is not None and recorded.failed))


def _body(asked: ToolInvocation) -> Callable[..., Any] | None:
    return (asked.definition.function if asked.definition else None) or asked.function


def _would_write(call: TurnCall, asked: ToolInvocation) -> bool:
    """The effect went by what a model chose, and the application may have passed something else."""
    definition, chosen = asked.definition, parse_arguments(call.arguments or "") or {}
    if definition is None or call.effect is None:
        return False
    passed = {name: value for name, value in asked.passed.items() if is_data(value)}
    return not definition.reads_with({**chosen, **passed})


def _as_call(chosen: _Chosen) -> TurnCall:
    tool, arguments = chosen.request.name, valid_text(chosen.request.arguments)
    definition = known_tools.get(tool)
    effect = definition.effect(arguments) if definition else None
    return TurnCall(chosen.step, tool, arguments, "none", effect=effect, origin=chosen.origin)
