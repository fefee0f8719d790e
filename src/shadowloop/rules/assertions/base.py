"""The base class of assertions, and helpers that build their findings."""

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TypeVar

import orjson

from shadowloop.records.events import AssistantMessage, Event, PromptEvent, ToolCallEvent
from shadowloop.records.runs import Finding, LogEvent

# This caps the findings of one assertion in one run, since a runaway repeats the same violation at
# every step.
MAX_FINDINGS = 20
_MAX_QUOTE_CHARS = 240

_Stateful = TypeVar("_Stateful")


class Assertion:
    """Base class for rules that check a conversation one event at a time.

    Each conversation gets its own instance. For every event, `evaluate` is called first and
    `observe` second. Keep state in flat lists, dicts, sets or deques, so that `fork` can copy it.
    To apply a new assertion, add it to `built_in_assertions` in `server.checks.runner`.

    Example:
        class SecondRefundAssertion(Assertion):
            event_types = (ToolCallEvent,)

            def __init__(self, agent: AgentConfig) -> None:
                self._has_refunded = False

            def evaluate(self, event: Event) -> Iterator[Finding]:
                if self._has_refunded and event.call.tool == "refund":
                    yield violation(event.step, "second_refund", "refund was called again")

            def observe(self, event: Event) -> None:
                if isinstance(event, ToolCallEvent) and event.call.tool == "refund":
                    self._has_refunded |= has_succeeded(event.call)
    """

    event_types: tuple[type[Event], ...] = (AssistantMessage, ToolCallEvent, PromptEvent, LogEvent)
    """The events passed to `evaluate`. `observe` receives all events."""

    def evaluate(self, event: Event) -> Iterable[Finding]:
        """Return the violations in `event`, given the events observed so far.

        It must not change state, because it is also called with events that never happen: a
        candidate's tool call, or a call that the SDK may block. Such a call may have no result.
        """
        return ()

    def observe(self, event: Event) -> None:
        """Update the state with an event that really happened."""

    def finalize(self, findings: Sequence[Finding]) -> Sequence[Finding]:
        """Merge or drop this assertion's findings at the end of a run."""
        return findings


def fork(stateful: _Stateful) -> _Stateful:
    """Return an independent copy of an object whose state is held in flat containers."""
    copied = copy.copy(stateful)
    for name, value in vars(stateful).items():
        if isinstance(value, (list, dict, set, deque)):
            setattr(copied, name, value.copy())
    return copied


def violation(step: int | None, rule: str, detail: str, **evidence: object) -> Finding:
    """Return an assertion's finding.

    Args:
        step: The step to blame, or None for the run as a whole.
        rule: The rule's name, as users see it.
        detail: One sentence that says what went wrong.
        evidence: Values to show with the finding. Shorten long texts with `quote`.
    """
    evidence_json = orjson.dumps(evidence, default=str).decode()
    return Finding(step, rule, detail, is_assertion=True, evidence=evidence_json)


def quote(text: str | None) -> str | None:
    """Return a text shortened for use as evidence. The run's page shows all of it."""
    if text is None or len(text) <= _MAX_QUOTE_CHARS:
        return text
    return text[: _MAX_QUOTE_CHARS - 1] + "…"
