"""Enforce a breaker's `require` rules: a call that would break one is not made."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from shadowloop.records.dialogue import Called, Event, Prompted
from shadowloop.records.messages import Message, Shown
from shadowloop.records.preconditions import Confirmation, Order
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.rules.assertions.check import MOST_FINDINGS, Check
from shadowloop.rules.assertions.confirmation import ConfirmationCheck
from shadowloop.rules.assertions.narration import Narrator
from shadowloop.rules.assertions.order import OrderCheck

_NOT_KEPT = Shown((), (), 0, None)
_BLOCKED = "The call was not made: "


class CallBlocked(Exception):
    """The tool did not run, since it would have broken `rule`. The run itself goes on.

    Its text is meant for the model, which can then do what is missing and try again.
    """

    def __init__(self, tool: str, rule: str, detail: str) -> None:
        super().__init__(tool, rule, detail)
        self.tool = tool
        self.rule = rule
        self.detail = detail

    def __str__(self) -> str:
        return f"{_BLOCKED}{self.detail}."


class Guard:
    """Follows one run. Its `checks` go on to the conversation's next run in this process."""

    def __init__(self, rules: Iterable[Order | Confirmation]) -> None:
        self.checks: Sequence[Check] = [
            OrderCheck(rule) if isinstance(rule, Order) else ConfirmationCheck(rule)
            for rule in rules
        ]
        self.blocked: list[Finding] = []
        self._narrator = Narrator()
        self._heard: list[Event] = []
        self._prompts: dict[int | None, Prompted] = {}

    def resume(self, checks: Sequence[Check]) -> None:
        """The run has learnt its conversation, perhaps after some of its calls."""
        if checks is not self.checks:
            self.checks, heard, self._heard = checks, self._heard, []
            self._hear(heard)

    def prompted(self, step: int, messages: Sequence[Message], node: Hashable) -> None:
        self._hear(self._narrator.prompted(step, Shown((), messages, len(messages), None), node))

    def decided(self, step: int, decision: Message) -> None:
        self._hear(self._narrator.decided(step, decision))

    def called(self, call: ToolCall) -> None:
        self._hear([self._narrator.called(call)])

    def refusal(self, call: ToolCall) -> CallBlocked | None:
        self._narrator.began(call)
        # Another model may have been asked since the one that chose this call.
        if prompted := self._prompts.get(call.step):
            self._hear([replace(prompted, opens_run=False)])
        found = (finding for check in self.checks for finding in check.judge(Called(call)))
        finding = next(found, None)
        if finding is None:
            return None
        if len(self.blocked) < MOST_FINDINGS:
            self.blocked.append(replace(finding, detail=f"{finding.detail}; the call was blocked"))
        return CallBlocked(call.tool, finding.rule, finding.detail)

    def _hear(self, events: Iterable[Event]) -> None:
        for event in events:
            # Another process may have served the turn in which a call was blocked.
            if isinstance(event, Called) and _BLOCKED in (event.call.result or ""):
                event = replace(event, call=replace(event.call, failed=True))
            if isinstance(event, Prompted):
                event = self._prompts[event.step] = replace(event, shown=_NOT_KEPT, after=None)
            self._heard.append(event)
            for check in self.checks:
                check.hear(event)
