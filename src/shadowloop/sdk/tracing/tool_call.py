"""One call of a tool, and the arguments that are recorded for it."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from opentelemetry import trace

from shadowloop.records import attributes, runs
from shadowloop.records.runs import TEXT, Status
from shadowloop.rules.breakers.call_loops import LoopCall
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.errors import guarded
from shadowloop.sdk.tool_guards import CallBlocked, ToolBreaker, ToolUnavailable
from shadowloop.sdk.tracing.interceptor import current_interceptor
from shadowloop.sdk.tracing.run import OpenRequest, Scope, child_span
from shadowloop.sdk.tracing.snapshots import (
    Snapshot,
    manner_of,
    result_type,
    valid_text,
)
from shadowloop.sdk.tracing.spans import BaseSpan
from shadowloop.sdk.tracing.tools import (
    ToolDefinition,
    ToolError,
    agreement,
    infer_arguments,
    is_credential,
)


def closest_request(
    requests: Iterable[OpenRequest], tool: str, passed: Mapping[str, Any]
) -> OpenRequest | None:
    """The request that a call answers: the most equal arguments, then the newest step."""
    same_tool = [each for each in requests if each.request.name == tool]
    if len(same_tool) < 2:
        return same_tool[0] if same_tool else None
    return max(same_tool, key=lambda each: (sum(agreement(each.request, passed)), each.step.number))


def has_arguments_of(request: OpenRequest, passed: Mapping[str, Any]) -> bool:
    return all(agreement(request.request, passed))


MAX_STREAMED_ITEMS = 10_000


def claim_request(scope: Scope, tool: str, passed: Mapping[str, Any]) -> OpenRequest | None:
    """Take the model's request that this call answers, so that no other call does."""
    run = scope.run
    with run.lock:
        run.announce_streamed_requests()
        claimed = closest_request(run.open_requests, tool, passed)
        # A tool that calls another for its own ends must not take that one's request.
        if claimed is None or (scope.in_tool and not has_arguments_of(claimed, passed)):
            return None
        run.open_requests.remove(claimed)
        return claimed


class _UnderToolBreaker(BaseSpan):
    """A call that asks its tool's breaker, if there is one, and tells it what came of it."""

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
        self._settle(error)
        super().end(result, error)

    @guarded
    def _settle(self, error: BaseException | None) -> None:
        if self._admitted is None:
            return
        (breaker, ticket, tool), self._admitted = self._admitted, None
        by_a_breaker = isinstance(error, (BreakerTripped, CallBlocked, ToolUnavailable))
        finished = self.status_after(error) in ("ok", "error") and not by_a_breaker
        breaker.settle(ticket, tool, breaker.counts(error) if finished else None)


class UnrecordedToolCall(_UnderToolBreaker):
    """Outside any run there is no span, but the dependency is the same one."""

    def __init__(self, scope: Scope | None, tool: ToolDefinition) -> None:
        super().__init__(None, scope)
        self._admit(tool)


class OpenToolCall(_UnderToolBreaker):
    _paused = False
    _manner: str | None = None
    _guarded: runs.ToolCall | None = None
    _watched: LoopCall | None = None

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
            self._watched = claimed.watched
        else:
            chosen = infer_arguments(passed, tool.name, run.tools)
            arguments = None if chosen is None else snapshot.json(chosen)
            if not scope.in_tool and run.breaker:
                call = self._watched = LoopCall(tool.name, arguments)
                run.apply(lambda watch: watch.on_application_call(number, call))
        run.apply(lambda watch: watch.check_time(number, run.elapsed_s))
        run.refuse_if_tripped(tool.name)

        described: dict[str, Any] = {
            attributes.OPERATION: "execute_tool",
            attributes.TOOL_NAME: tool.name,
        }
        if claimed and claimed.request.id:
            described[attributes.TOOL_CALL_ID] = valid_text(claimed.request.id)
        if effect := tool.effect(arguments or "{}"):
            described[attributes.EFFECT] = effect
        name = f"execute_tool {tool.name}"
        span = child_span(name, trace.SpanKind.INTERNAL, scope, step, described)
        super().__init__(span, Scope(run, step, tool_call=self))
        self._run, self._claimed = run, claimed
        self._tool = tool
        self._arguments = arguments
        self._items: list[object] = []
        if arguments is not None:
            self._record_content(attributes.TOOL_ARGUMENTS, arguments, snapshot)
        # In a shadow the stage asks the guard, since it sees the calls that never get here.
        if run.is_guarded and current_interceptor() is None:
            call_id = claimed.request.id if claimed else None
            asked = self._guarded = runs.ToolCall(number, tool.name, arguments, call_id=call_id)
            if blocked := run.guard(lambda guard: guard.refusal(asked)):
                self._refuse(blocked)
        self._admit(tool)

    def adopt(self, decorated: ToolDefinition) -> bool:
        """Whether a decorated function is the body of the framework's tool that this records."""
        if self.ended or not self._tool.by_framework or decorated.name != self._tool.name:
            return False
        self._tool = decorated
        if effect := decorated.effect(self._arguments or "{}"):
            self.span.set_attribute(attributes.EFFECT, effect)
        return True

    @guarded
    def fail(self, shown: str) -> None:
        """End as failed, where only the text that the model is shown is known."""
        snapshot = Snapshot()
        self._record_content(attributes.TOOL_RESULT, snapshot.text(shown), snapshot)
        self.end(error=ToolError(shown))
        if self._watched:
            self._watched.result = shown

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        if self._watched and not self.ended:
            self._note_failure(self._watched, error)
        super().end(result, error)

    @guarded
    def _note_failure(self, watched: LoopCall, error: BaseException | None) -> None:
        if self.status_after(error) in ("error", "tripped"):
            watched.failed = True
            watched.result = Snapshot(10_000).text(f"{type(error).__name__}: {error}")

    def pause(self) -> None:
        """End as paused. The request is open again, for the call that resumes this one."""
        self._paused = True
        if self._claimed:
            with self._run.lock:
                self._run.open_requests.append(self._claimed)
        self.end()

    def status_after(self, error: BaseException | None) -> Status:
        return "paused" if self._paused else super().status_after(error)

    def returned(self, result: object) -> None:
        if self._tool.return_kind not in (None, return_kind := manner_of(result)):
            self._manner = return_kind

    def add_item(self, item: object) -> None:
        if len(self._items) < MAX_STREAMED_ITEMS:
            self._items.append(item)
        elif len(self._items) == MAX_STREAMED_ITEMS:
            self._items.append(...)  # which the snapshot marks as a cut

    def record(self, result: object, status: Status) -> None:
        if self._step is not None:
            self._step.last_active_ns = time.time_ns()
        if self._guarded:
            made = replace(self._guarded, failed=status != "ok", executed=True)
            self._run.guard(
                lambda guard: guard.called(replace(made, result=Snapshot().text(result)))
            )
        if (status != "ok" and not self._items) or not (self.records_content or self._watched):
            return
        snapshot = Snapshot()
        result = self._items or result
        text = snapshot.text(result)
        if self._watched:
            self._watched.result = text
        if self.records_content:
            self._record_content(attributes.TOOL_RESULT, text, snapshot)
            kind = result_type(result, is_plain=snapshot.is_plain or snapshot.cut)
            kind = f"{self._manner} {kind}" if self._manner else kind
            if kind != TEXT:
                self.span.set_attribute(attributes.RESULT_TYPE, kind)

    def _record_content(self, name: str, text: str, snapshot: Snapshot) -> None:
        if self.records_content:
            self.describe({name: text})
            if snapshot.cut:
                self.span.set_attribute(attributes.CUT, True)
