"""The two things that can refuse a tool call: a `ToolBreaker`, and `require` rules."""

import json
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Literal

from shadowloop.records.events import Event, PromptEvent, ToolCallEvent
from shadowloop.records.messages import Message, PromptView
from shadowloop.records.preconditions import Confirmation, Order
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.rules.assertions.base import MAX_FINDINGS, Assertion
from shadowloop.rules.assertions.events import EventBuilder
from shadowloop.rules.assertions.preconditions import CallOrderAssertion, ConfirmationAssertion
from shadowloop.sdk.errors import log

ToolBreakerState = Literal["closed", "open", "half-open"]

_BAD_REQUEST_ERRORS = (LookupError, ValueError, TypeError, FileNotFoundError)
_BAD_REQUEST_STATUSES = (400, 404, 409, 410, 422)

_EMPTY_PROMPT = PromptView((), (), 0, None)
_BLOCKED_PREFIX = "The call was not made: "


class ToolUnavailable(Exception):
    """Raised in place of a tool call while the tool's `ToolBreaker` is open.

    The tool is not executed, and the run goes on.

    Attributes:
        tool: The tool's name.
        retry_after_s: The seconds until the breaker lets a call through again.

    Example:
        try:
            result = get_order(order_id)
        except sl.ToolUnavailable as error:
            result = str(error)
    """

    def __init__(self, tool: str, retry_after_s: float) -> None:
        super().__init__(tool, retry_after_s)
        self.tool = tool
        self.retry_after_s = retry_after_s

    def __str__(self) -> str:
        return f"{self.tool} keeps failing and was not called; retry in {self.retry_after_s:.1f} s"


class CallBlocked(Exception):
    """Raised in place of a tool call that would break one of a `Breaker`'s `require` rules.

    The tool is not executed, and the run goes on. Give the exception's text to the model as the
    tool's result, so that it can do what is missing and try again. `attach` does this for you.

    Attributes:
        tool: The tool's name.
        rule: The name of the rule.
        detail: What was missing, in words.

    Example:
        try:
            result = refund(**arguments)
        except sl.CallBlocked as blocked:
            result = str(blocked)
    """

    def __init__(self, tool: str, rule: str, detail: str) -> None:
        super().__init__(tool, rule, detail)
        self.tool = tool
        self.rule = rule
        self.detail = detail

    def __str__(self) -> str:
        return f"{_BLOCKED_PREFIX}{self.detail}."


class ToolBreaker:
    """A circuit breaker that stops calls to a tool whose dependency keeps failing.

    It opens after `failures` failed calls in a row, and calls then raise `ToolUnavailable`. After
    `recovery_s` it is half-open and lets one call through: success closes it, and failure opens it
    again. Tools, runs and threads can share one.

    Args:
        failures: How many failed calls in a row open the breaker.
        recovery_s: The seconds to wait before a call is tried again.
        errors: The exception classes that count as failures. By default, all count except those
            that point to a bad request, such as a `KeyError` or an HTTP 404, so that one
            conversation's wrong ids do not block the tool for all the others.
        clock: Returns the time in seconds. Tests can replace it.

    Example:
        orders_api = sl.ToolBreaker(failures=3, recovery_s=60)

        @sl.tool(effect="read", breaker=orders_api)
        def get_order(order_id: str) -> dict: ...
    """

    def __init__(
        self,
        *,
        failures: int = 5,
        recovery_s: float = 30.0,
        errors: type[Exception] | tuple[type[Exception], ...] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        for name, value in (("failures", failures), ("recovery_s", recovery_s)):
            if not value > 0:
                raise ValueError(f"{name} must be above 0, not {value!r}")
        kinds = () if errors is None else errors if isinstance(errors, tuple) else (errors,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise TypeError(f"errors must be an exception class or a tuple of them, not {errors!r}")
        self.errors = None if errors is None else kinds
        self._failure_threshold = failures
        self._recovery_s = recovery_s
        self._clock = clock
        # The lock is reentrant because the garbage collector may end a call while it is held.
        self._lock = threading.RLock()
        self._failure_count = 0
        # This is None while the breaker is closed.
        self._retry_at: float | None = None
        self._probing = False
        # Each change of state begins a new period, so that late outcomes can be ignored.
        self._period = 0

    @property
    def state(self) -> ToolBreakerState:
        """The breaker's state now: "closed", "open" or "half-open"."""
        with self._lock:
            if self._retry_at is None:
                return "closed"
            return "half-open" if self._probing or self._clock() >= self._retry_at else "open"

    def is_failure(self, error: BaseException | None) -> bool:
        """Return whether a call's exception, if any, counts against the dependency."""
        if self.errors is not None:
            return isinstance(error, self.errors)
        return isinstance(error, Exception) and not _is_bad_request(error)

    def admit(self, tool: str) -> int:
        """Let a call through, and return the period number to give to `record_outcome`.

        Raises:
            ToolUnavailable: The breaker is open.
        """
        with self._lock:
            if self._retry_at is not None:
                now = self._clock()
                if now < self._retry_at:
                    raise ToolUnavailable(tool, self._retry_at - now)
                # A probe that hangs holds the others back for one more wait, not for ever.
                self._begin_period(now + self._recovery_s, probing=True)
            return self._period

    def record_outcome(self, period: int, tool: str, failed: bool | None) -> None:
        """Count the outcome of a call, unless the state has changed since it was admitted.

        `failed` is None for a call that says nothing about the dependency, such as a cancelled one.
        """
        with self._lock:
            if period != self._period:
                return
            if failed is None:
                if self._probing:
                    self._begin_period(self._clock())
            elif failed:
                self._failure_count += 1
                if self._probing or self._failure_count >= self._failure_threshold:
                    self._begin_period(self._clock() + self._recovery_s)
                    log.warning("%s keeps failing: refusing calls for %g s", tool, self._recovery_s)
            else:
                self._failure_count = 0
                if self._probing:
                    self._begin_period(None)
                    log.info("%s works again", tool)

    def _begin_period(self, retry_at: float | None, *, probing: bool = False) -> None:
        self._retry_at, self._probing = retry_at, probing
        self._period += 1


class PreconditionGuard:
    """Checks one run's tool calls against the `require` rules before they are made.

    Its `assertions` pass on to the conversation's next run in this process.
    """

    def __init__(self, rules: Iterable[Order | Confirmation]) -> None:
        self.assertions: Sequence[Assertion] = [
            CallOrderAssertion(rule) if isinstance(rule, Order) else ConfirmationAssertion(rule)
            for rule in rules
        ]
        self.blocked: list[Finding] = []
        self._event_builder = EventBuilder()
        self._events: list[Event] = []
        self._prompts: dict[int | None, PromptEvent] = {}

    def resume(self, assertions: Sequence[Assertion]) -> None:
        """Switch to the conversation's assertions, and replay this run's events into them.

        A run may name its conversation only after some of its calls.
        """
        if assertions is not self.assertions:
            self.assertions, events, self._events = assertions, self._events, []
            self._observe(events)

    def on_prompt(self, step: int, messages: Sequence[Message], node: Hashable) -> None:
        self._observe(
            self._event_builder.from_prompt(
                step, PromptView((), messages, len(messages), None), node
            )
        )

    def on_decision(self, step: int, decision: Message) -> None:
        self._observe(self._event_builder.from_decision(step, decision))

    def on_tool_result(self, call: ToolCall) -> None:
        self._observe([self._event_builder.from_call(call)])

    def check_call(self, call: ToolCall) -> CallBlocked | None:
        """Return the exception that blocks a call, or None if the call may be made."""
        self._event_builder.mark_recorded(call)
        # Another model may have been asked since the one that chose this call.
        if prompted := self._prompts.get(call.step):
            self._observe([replace(prompted, opens_run=False)])
        found = (
            finding
            for assertion in self.assertions
            for finding in assertion.evaluate(ToolCallEvent(call))
        )
        finding = next(found, None)
        if finding is None:
            return None
        if len(self.blocked) < MAX_FINDINGS:
            self.blocked.append(replace(finding, detail=f"{finding.detail}; the call was blocked"))
        return CallBlocked(call.tool, finding.rule, finding.detail)

    def _observe(self, events: Iterable[Event]) -> None:
        for event in events:
            # Another process may have served the turn in which a call was blocked.
            if isinstance(event, ToolCallEvent) and _BLOCKED_PREFIX in (event.call.result or ""):
                event = replace(event, call=replace(event.call, failed=True))
            if isinstance(event, PromptEvent):
                event = self._prompts[event.step] = replace(event, prompt=_EMPTY_PROMPT, after=None)
            self._events.append(event)
            for assertion in self.assertions:
                assertion.observe(event)


def _is_bad_request(error: Exception) -> bool:
    response = getattr(error, "response", error)
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    if isinstance(status, int):
        return status in _BAD_REQUEST_STATUSES
    # A broken service sends what is no JSON, and a bad certificate is a `ValueError` too.
    is_broken = isinstance(error, json.JSONDecodeError) or (
        isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
    )
    return isinstance(error, _BAD_REQUEST_ERRORS) and not is_broken
