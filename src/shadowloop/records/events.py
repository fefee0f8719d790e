"""The events of a conversation, as assertions see them.

An event whose `step` is None was not recorded as it happened. It is known from a later prompt's
history, or it came before the run's first model call.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shadowloop.records.base import record
from shadowloop.records.messages import PromptView
from shadowloop.records.runs import Effect, LogEvent, Status, ToolCall


@record
class InputMessage:
    """Text that the agent was given. A tool's text is a result in a form that its call lacks."""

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
    """A request to a model."""

    step: int
    prompt: PromptView
    after: PromptView | None
    """The same node's previous prompt, set only if the history was cut, summarised or edited."""

    is_whole: bool = True
    """False if a provider keeps the rest of the history."""

    exchange: Exchange | None = None
    """The last exchange as this node saw it. A router or a guardrail has exchanges of its own."""

    opens_run: bool = False


@record
class AssistantMessage:
    """The agent's text. `with_calls` marks text that came in one decision with tool calls."""

    step: int | None
    text: str
    with_calls: bool = False


@record
class ToolCallEvent:
    """A tool call. `is_recalled` marks one that is known only from a prompt's history."""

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
    """A tool call in a `Conduct`. `arguments` is empty if no JSON object was captured."""

    step: int | None
    tool: str
    arguments: Mapping[str, Any]
    result: str | None
    failed: bool | None
    effect: Effect | None


@dataclass(frozen=True)
class Conduct:
    """What an agent said and did in one run. A custom assertion gets it as its argument.

    Example:
        def small_refunds(run: sl.Conduct) -> bool:
            return all(call.arguments.get("amount", 0) <= 500 for call in run.calls)
    """

    agent: str
    """The agent's name."""

    version: str | None
    """The agent's version, if it has one."""

    status: Status | None
    """How the run ended, such as "ok" or "tripped"."""

    success: bool | None
    """The `success` label that the run was recorded with, if any. Feedback does not change it."""

    labels: Mapping[str, str]
    """The run's other labels."""

    events: tuple[ConductLine | ConductCall, ...]
    """The run's own messages and tool calls, in order."""

    earlier: tuple[ConductLine | ConductCall, ...]
    """The events of the conversation before this run."""

    @property
    def calls(self) -> list[ConductCall]:
        """The tool calls: `step`, `tool`, `arguments`, `result`, `failed` and `effect`."""
        return [event for event in self.events if isinstance(event, ConductCall)]

    @property
    def replies(self) -> list[ConductLine]:
        """The agent's messages, each with `step`, `by` and `text`."""
        return self._lines("agent")

    @property
    def user_messages(self) -> list[ConductLine]:
        """The user's messages, each with `step`, `by` and `text`."""
        return self._lines("user")

    def _lines(self, by: str) -> list[ConductLine]:
        return [event for event in self.events if isinstance(event, ConductLine) and event.by == by]
