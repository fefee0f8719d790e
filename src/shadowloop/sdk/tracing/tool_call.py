"""One call of a tool, and the arguments that are recorded for it."""

import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, get_args

from opentelemetry import trace

from shadowloop.formats.values import fields, parse_json
from shadowloop.records import attributes, runs
from shadowloop.records.messages import ToolRequest
from shadowloop.records.runs import TEXT, Effect, Status
from shadowloop.rules.breakers.call_loops import LoopCall
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.errors import guarded
from shadowloop.sdk.tool_guards import CallBlocked, ToolBreaker, ToolUnavailable
from shadowloop.sdk.tracing.interceptor import current_interceptor
from shadowloop.sdk.tracing.requests import named, parameters_of, positional_names
from shadowloop.sdk.tracing.run import OpenRequest, child_span
from shadowloop.sdk.tracing.scope import Scope
from shadowloop.sdk.tracing.snapshots import (
    Snapshot,
    apparent_manner,
    is_data,
    manner_of,
    result_type,
    valid_text,
)
from shadowloop.sdk.tracing.spans import BaseSpan

_CREDENTIAL = re.compile(
    r"(.*[_-])?(secret|password|credentials?|authorization|cookie|token|apikey)|.*[_-]key",
    re.IGNORECASE,
)
_NO_CREDENTIAL = re.compile(
    r"page|next|cursor|continuation|idempotency|sort|object|issue", re.IGNORECASE
)


def is_credential(name: str) -> bool:
    return _CREDENTIAL.fullmatch(name) is not None and _NO_CREDENTIAL.search(name) is None


def parse_arguments(arguments: str) -> dict[str, Any] | None:
    parsed = parse_json(arguments)
    return parsed if isinstance(parsed, dict) else None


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


def agreement(request: ToolRequest, passed: Mapping[str, Any]) -> list[bool]:
    values = dict(passed)
    for value in passed.values():  # a tool may take its arguments as one dict or model
        values = {**(fields(value) if is_data(value) else {}), **values}
    chosen = parse_arguments(request.arguments) or {}
    return [is_data(values.get(key)) and values.get(key) == chosen[key] for key in chosen]


def presumably_chosen(
    passed: Mapping[str, Any], tool: str, offered: Iterable[Mapping[str, Any]]
) -> dict[str, Any] | None:
    """For a call that no request explains: what the tool's schema lists, else what is plain data.

    None where there are arguments but none of them can be recorded.
    """
    for definition in offered:
        listed = fields(fields(definition.get("parameters")).get("properties"))
        if definition["name"] == tool and listed:
            return {name: value for name, value in passed.items() if name in listed}
    given = {name: value for name, value in passed.items() if name not in ("self", "cls")}
    chosen = {name: value for name, value in given.items() if is_data(value)}
    return None if given and not chosen else chosen


EFFECTS = get_args(Effect)
MAX_STREAMED_ITEMS = 10_000

EffectRule = Effect | Callable[..., Effect] | None

NO_STAND_IN: Any = object()

# By name, for a shadow that takes a framework's call before the decorated function is reached.
known_tools: dict[str, "ToolDefinition"] = {}


class ToolError(Exception):
    """Stands for a failure that a framework reports as a result."""


class ToolDefinition:
    """`function` is None for a tool that is known only through a framework."""

    def __init__(
        self,
        function: Callable[..., Any] | None,
        name: str,
        effect: EffectRule,
        breaker: ToolBreaker | None,
        stand_in: Any = NO_STAND_IN,
    ) -> None:
        if function is not None or (effect is not None and name not in known_tools):
            known_tools[name] = self
        self.name = name
        self.function = function
        self.manner = apparent_manner(function) if function else None
        self.stand_in = stand_in
        self.breaker = breaker
        self._effect = effect
        self.by_framework = function is None
        self._parameters = parameters_of(function) if function else {}
        self._positional = positional_names(self._parameters)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        passed = named(self._positional, args, kwargs)
        if rest := args[len(self._positional) :]:
            passed["args"] = rest
        return passed

    def effect(self, arguments: str) -> Effect | None:
        if not callable(self._effect):
            return self._effect
        return self._ask(self._effect, parse_arguments(arguments) or {}) or "write"

    def reads_with(self, passed: Mapping[str, Any]) -> bool:
        """By the arguments that the function would get, which need not be those of a model."""
        rule = self._effect
        return (self._ask(rule, dict(passed)) if callable(rule) else rule) == "read"

    @guarded
    def _ask(self, rule: Callable[..., Effect], chosen: dict[str, Any]) -> Effect:
        effect: Effect = self.apply(rule, chosen)
        if effect not in EFFECTS:
            raise ValueError(f"the effect of {self.name} must be one of {EFFECTS}, not {effect!r}")
        return effect

    def apply(self, rule: Callable[..., Any], chosen: dict[str, Any]) -> Any:
        """The rule takes arguments by name, or all of them as one dict under a name of its own."""
        own = self._parameters
        defaults = {
            name: each.default for name, each in own.items() if each.default is not each.empty
        }
        arguments = {**defaults, **chosen}
        wanted = parameters_of(rule)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
        if len(wanted) == 1 and not takes_any and wanted.keys().isdisjoint(arguments):
            return rule(arguments)
        return rule(**{name: arguments[name] for name in arguments if takes_any or name in wanted})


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
            chosen = presumably_chosen(passed, tool.name, run.tools)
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
        if self._tool.manner not in (None, manner := manner_of(result)):
            self._manner = manner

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
