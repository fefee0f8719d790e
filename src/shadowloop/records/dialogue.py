"""A conversation as assertions see it: what was said and done, in order.

An event whose `step` is None was not recorded as it happened. It is known from a later prompt's
history, or came before the run's first model call.
"""

from typing import Literal

from shadowloop.records.frozen import record
from shadowloop.records.messages import Shown
from shadowloop.records.runs import Logged, ToolCall


@record
class Told:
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
class Prompted:
    """A model was asked. `after` is the same node's last prompt, where this does not go on from it.

    So with `after`, the history was cut, summarised or edited. `is_whole` is False where a provider
    keeps the rest of the history. `exchange` is as this node saw it: a router or a guardrail
    beside it has a user and replies of its own.
    """

    step: int
    shown: Shown
    after: Shown | None
    is_whole: bool = True
    exchange: Exchange | None = None
    opens_run: bool = False


@record
class Said:
    """The agent's text. `with_calls` marks text that came in one decision with tool calls."""

    step: int | None
    text: str
    with_calls: bool = False


@record
class Called:
    """`is_recalled` marks a call that is known only from a prompt's history."""

    call: ToolCall
    is_recalled: bool = False

    @property
    def step(self) -> int | None:
        return self.call.step


Event = Told | Prompted | Said | Called | Logged
