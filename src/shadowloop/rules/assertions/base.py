"""What every assertion is."""

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TypeVar

import orjson

from shadowloop.records.events import AssistantMessage, Event, PromptEvent, ToolCallEvent
from shadowloop.records.runs import Finding, LogEvent, ToolCall

MAX_FINDINGS = 20  # of one assertion in one run; a runaway breaks the same one at every step
_LONGEST_QUOTE = 240

Follower = TypeVar("Follower")


class Assertion:
    """One instance follows one conversation. Each event is judged, and then heard.

    `evaluate` changes nothing, so it can also be asked about what a candidate chose in an event's
    place, or about a call that the SDK is about to make. Such a call has no result.
    `event_types` are the kinds of event in which it can find anything.
    """

    event_types: tuple[type[Event], ...] = (AssistantMessage, ToolCallEvent, PromptEvent, LogEvent)

    def evaluate(self, event: Event) -> Iterable[Finding]:
        return ()

    def observe(self, event: Event) -> None:
        pass

    def finalize(self, findings: Sequence[Finding]) -> Sequence[Finding]:
        """A run has ended with these findings of this check, which it may merge or withdraw."""
        return findings


def forked(follower: Follower) -> Follower:
    """One that has heard the same, and goes on by itself. Its containers must not be nested."""
    copied = copy.copy(follower)
    for name, value in vars(follower).items():
        if isinstance(value, (list, dict, set, deque)):
            setattr(copied, name, value.copy())
    return copied


def violation(step: int | None, rule: str, detail: str, **evidence: object) -> Finding:
    written = orjson.dumps(evidence, default=str).decode()
    return Finding(step, rule, detail, is_assertion=True, evidence=written)


def quote(text: str | None) -> str | None:
    """Short enough for evidence. The run's page has the whole."""
    if text is None or len(text) <= _LONGEST_QUOTE:
        return text
    return text[: _LONGEST_QUOTE - 1] + "…"


def has_succeeded(call: ToolCall) -> bool:
    """A call whose outcome was not recorded gets the benefit of the doubt.

    A run-mode shadow's call is never executed, and succeeds by being answered.
    """
    was_made = call.executed is not False or call.answer not in (None, "none")
    return was_made and not call.failed and not call.paused
