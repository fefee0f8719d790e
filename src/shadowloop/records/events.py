"""A conversation as assertions see it: the events in it, in order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shadowloop.records.base import record
from shadowloop.records.messages import PromptView
from shadowloop.records.runs import Effect, LogEvent, Status, ToolCall

# A conversation as assertions see it: what was said and done, in order.
#
# An event whose `step` is None was not recorded as it happened. It is known from a later prompt's
# history, or came before the run's first model call.


@record
class InputMessage:
    """Text that the agent was given. A tool's is a result in a form that its call does not hold."""

    step: int | None
    by: Literal["user", "system", "tool"]
    text: str


@record
class Exchange:
    """The user's last message, and what the agent said before it, if this run knows that."""

    question: str
    answer: str


@record
class PromptEvent:
    """A model was asked. `after` is the same node's last prompt, where this does not go on from it.

    So with `after`, the history was cut, summarised or edited. `is_whole` is False where a provider
    keeps the rest of the history. `exchange` is as this node saw it: a router or a guardrail
    beside it has a user and replies of its own.
    """

    step: int
    shown: PromptView
    after: PromptView | None
    is_whole: bool = True
    exchange: Exchange | None = None
    opens_run: bool = False


@record
class AssistantMessage:
    """The agent's text. `with_calls` marks text that came in one decision with tool calls."""

    step: int | None
    text: str
    with_calls: bool = False


@record
class ToolCallEvent:
    """`is_recalled` marks a call that is known only from a prompt's history."""

    call: ToolCall
    is_recalled: bool = False

    @property
    def step(self) -> int | None:
        return self.call.step


Event = InputMessage | PromptEvent | AssistantMessage | ToolCallEvent | LogEvent


@dataclass(frozen=True)
class ConductLine:
    """A message of the user's or a reply. `step` is None in history that was not recorded."""

    step: int | None
    by: str
    text: str


@dataclass(frozen=True)
class ConductCall:
    """`arguments` is empty where they were not captured, or are no JSON object."""

    step: int | None
    tool: str
    arguments: Mapping[str, Any]
    result: str | None
    failed: bool | None
    effect: Effect | None


@dataclass(frozen=True)
class Conduct:
    """`events` are the run's own, in order. `earlier` are those of its conversation before it."""

    agent: str
    version: str | None
    status: Status | None
    success: bool | None
    labels: Mapping[str, str]
    events: tuple[ConductLine | ConductCall, ...]
    earlier: tuple[ConductLine | ConductCall, ...]

    @property
    def calls(self) -> list[ConductCall]:
        return [event for event in self.events if isinstance(event, ConductCall)]

    @property
    def replies(self) -> list[ConductLine]:
        return self._lines("agent")

    @property
    def user_messages(self) -> list[ConductLine]:
        return self._lines("user")

    def _lines(self, by: str) -> list[ConductLine]:
        return [event for event in self.events if isinstance(event, ConductLine) and event.by == by]
