"""Records one call of a tool, and matches it to the model's request for it."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from opentelemetry import trace

from shadowloop.formats.values import valid_text
from shadowloop.records import attributes, runs
from shadowloop.records.runs import TEXT, Status
from shadowloop.rules.breakers.call_loops import LoopCall
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.tool_guards import CallBlocked, ToolBreaker, ToolUnavailable
from shadowloop.sdk.tracing.interceptor import current_interceptor
from shadowloop.sdk.tracing.run import OpenRequest, Scope, child_span
from shadowloop.sdk.tracing.snapshots import Snapshot, result_type, return_kind_of
from shadowloop.sdk.tracing.spans import BaseSpan
from shadowloop.sdk.tracing.tools import (
    ToolDefinition,
    ToolError,
    argument_matches,
    infer_arguments,
    is_credential,
)

MAX_STREAMED_ITEMS = 10_000


def claim_request(scope: Scope, tool: str, passed: Mapping[str, Any]) -> OpenRequest | None:
    """Remove and return the model's request that this call answers, if there is one."""
    run = scope.run
    with run.lock:
        run.announce_streamed_requests()
        claimed = _closest_request(run.open_requests, tool, passed)
        # A tool that calls another for its own ends must not take that one's request.
        if claimed is None or (scope.in_tool and not _has_arguments_of(claimed, passed)):
            return None
        run.open_requests.remove(claimed)
        return claimed


class _BaseToolCall(BaseSpan):
    """A tool call that asks the tool's breaker for admission, and reports its outcome to it."""

    _admitted: tuple[ToolBreaker, int, str] | None = None
    _refused = False

    def _admit(self, tool: ToolDefinition) -> None:
        if tool.breaker is None:
            return
        try:
            self._admitted = (tool.breaker, tool.breaker.admit(tool.name), tool.name)
        except ToolUnavailable as refusal:
            self._refuse(refusal)

    def _refuse(self, refusal: Exception) -> NoReturn:
        self._refused = True
        self.end(error=refusal)
        raise refusal

    def status_after(self, error: BaseException | None) -> Status:
        return "tripped" if self._refused else super().status_after(error)

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        self._report_to_breaker(error)
        super().end(result, error)

    @never_raises
    def _report_to_breaker(self, error: BaseException | None) -> None:
        if self._admitted is None:
            return
        (breaker, period, tool), self._admitted = self._admitted, None
        by_a_breaker = isinstance(error, (BreakerTripped, CallBlocked, ToolUnavailable))
        finished = self.status_after(error) in ("ok", "error") and not by_a_breaker
        breaker.record_outcome(period, tool, breaker.is_failure(error) if finished else None)


class UnrecordedToolCall(_BaseToolCall):
    """A tool call with no span of its own, as outside a run. The tool's breaker still applies."""

    def __init__(self, scope: Scope | None, tool: ToolDefinition) -> None:
        super().__init__(None, scope)
        self._admit(tool)


class OpenToolCall(_BaseToolCall):
    """A tool call in progress. Creating one raises if a breaker or a `require` rule refuses it.

    If a model asked for the call, `claimed` is that request, and its arguments are recorded.
    Otherwise they are inferred from `passed`, without those that look like credentials.
    """

    _paused = False
    _return_kind: str | None = None
    _checked_call: runs.ToolCall | None = None
    _loop_call: LoopCall | None = None

    def __init__(
        self,
        scope: Scope,
        tool: ToolDefinition,
        passed: Mapping[str, Any],
        claimed: OpenRequest | None,
    ) -> None:
        run = scope.run
        step = self._step = claimed.step if claimed else scope.step or run.step
        number = step.number if step else None
        snapshot = Snapshot(hide=None if claimed else is_credential)
        arguments: str | None
        if claimed:
            arguments = snapshot.text(claimed.request.arguments)
            self._loop_call = claimed.loop_call
        else:
            chosen = infer_arguments(passed, tool.name, run.tools)
            arguments = None if chosen is None else snapshot.json(chosen)
            if not scope.in_tool and run.breaker:
                call = self._loop_call = LoopCall(tool.name, arguments)
                run.check_breaker(lambda monitor: monitor.on_application_call(number, call))
        run.check_breaker(lambda monitor: monitor.check_time(number, run.elapsed_s))
        run.raise_if_tripped(tool.name)

        span_attributes: dict[str, Any] = {
            attributes.OPERATION: "execute_tool",
            attributes.TOOL_NAME: tool.name,
        }
        if claimed and claimed.request.id:
            span_attributes[attributes.TOOL_CALL_ID] = valid_text(claimed.request.id)
        if effect := tool.effect(arguments or "{}"):
            span_attributes[attributes.EFFECT] = effect
        name = f"execute_tool {tool.name}"
        span = child_span(name, trace.SpanKind.INTERNAL, scope, step, span_attributes)
        super().__init__(span, Scope(run, step, tool_call=self))
        self._run, self._claimed = run, claimed
        self._tool = tool
        self._arguments = arguments
        self._items: list[object] = []
        if arguments is not None:
            self._record_content(attributes.TOOL_ARGUMENTS, arguments, snapshot)
        # In a shadow, `ToolReplayer` asks the guard, since it sees calls that never get here.
        if run.is_guarded and current_interceptor() is None:
            call_id = claimed.request.id if claimed else None
            planned = self._checked_call = runs.ToolCall(
                number, tool.name, arguments, call_id=call_id
            )
            if blocked := run.with_guard(lambda guard: guard.check_call(planned)):
                self._refuse(blocked)
        self._admit(tool)

    def adopt(self, decorated: ToolDefinition) -> bool:
        """Take a decorated function as the body of this framework's tool, if the names match.

        Returns whether it did. The decorator then records no second call.
        """
        if self.ended or not self._tool.by_framework or decorated.name != self._tool.name:
            return False
        self._tool = decorated
        if effect := decorated.effect(self._arguments or "{}"):
            self.span.set_attribute(attributes.EFFECT, effect)
        return True

    @never_raises
    def fail(self, message: str) -> None:
        """End the call as failed, when only the message that the model gets is known."""
        snapshot = Snapshot()
        self._record_content(attributes.TOOL_RESULT, snapshot.text(message), snapshot)
        self.end(error=ToolError(message))
        if self._loop_call:
            self._loop_call.result = message

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        if self._loop_call and not self.ended:
            self._record_failure(self._loop_call, error)
        super().end(result, error)

    @never_raises
    def _record_failure(self, loop_call: LoopCall, error: BaseException | None) -> None:
        if self.status_after(error) in ("error", "tripped"):
            loop_call.failed = True
            loop_call.result = Snapshot(10_000).text(f"{type(error).__name__}: {error}")

    def pause(self) -> None:
        """End the call as paused, and reopen its request for the call that will resume it."""
        self._paused = True
        if self._claimed:
            with self._run.lock:
                self._run.open_requests.append(self._claimed)
        self.end()

    def status_after(self, error: BaseException | None) -> Status:
        return "paused" if self._paused else super().status_after(error)

    def on_return(self, result: object) -> None:
        if self._tool.return_kind not in (None, return_kind := return_kind_of(result)):
            self._return_kind = return_kind

    def add_item(self, item: object) -> None:
        if len(self._items) < MAX_STREAMED_ITEMS:
            self._items.append(item)
        elif len(self._items) == MAX_STREAMED_ITEMS:
            self._items.append(...)  # The snapshot marks this as a cut.

    def record(self, result: object, status: Status) -> None:
        if self._step is not None:
            self._step.last_active_ns = time.time_ns()
        if self._checked_call:
            executed_call = replace(self._checked_call, failed=status != "ok", executed=True)
            self._run.with_guard(
                lambda guard: guard.on_tool_result(
                    replace(executed_call, result=Snapshot().text(result))
                )
            )
        if (status != "ok" and not self._items) or not (self.records_content or self._loop_call):
            return
        snapshot = Snapshot()
        result = self._items or result
        text = snapshot.text(result)
        if self._loop_call:
            self._loop_call.result = text
        if self.records_content:
            self._record_content(attributes.TOOL_RESULT, text, snapshot)
            kind = result_type(result, is_plain=snapshot.is_plain or snapshot.cut)
            kind = f"{self._return_kind} {kind}" if self._return_kind else kind
            if kind != TEXT:
                self.span.set_attribute(attributes.RESULT_TYPE, kind)

    def _record_content(self, name: str, text: str, snapshot: Snapshot) -> None:
        if self.records_content:
            self.set_content_attributes({name: text})
            if snapshot.cut:
                self.span.set_attribute(attributes.CUT, True)


def _closest_request(
    requests: Iterable[OpenRequest], tool: str, passed: Mapping[str, Any]
) -> OpenRequest | None:
    """Return the tool's request with the most equal arguments. The newest step wins a tie."""
    same_tool = [pending for pending in requests if pending.request.name == tool]
    if len(same_tool) < 2:
        return same_tool[0] if same_tool else None
    return max(
        same_tool,
        key=lambda pending: (sum(argument_matches(pending.request, passed)), pending.step.number),
    )


def _has_arguments_of(request: OpenRequest, passed: Mapping[str, Any]) -> bool:
    return all(argument_matches(request.request, passed))
