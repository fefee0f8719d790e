"""A write made again, though the first may have taken effect."""

from collections.abc import Iterator

from shadowloop.records.config import Agent
from shadowloop.records.dialogue import Called, Event
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.rules.arguments import matches
from shadowloop.rules.assertions.check import Check, broken, quote
from shadowloop.rules.assertions.results import has_worked, is_in_doubt, is_write
from shadowloop.rules.idempotency import keys_of, subject_of


class RepeatedWriteCheck(Check):
    judges = (Called,)

    def __init__(self, agent: Agent) -> None:
        self._rules, self._agent = agent.assertions, agent
        self._in_doubt: dict[tuple[str, str], ToolCall] = {}

    def judge(self, event: Event) -> Iterator[Finding]:
        if not self._in_doubt or not isinstance(event, Called):
            return
        call = event.call
        first = self._in_doubt.get(subject_of(call.tool, call.arguments, self._agent))
        keys = keys_of(call.arguments, self._agent) if first else {}
        if first is None or (keys and keys == keys_of(first.arguments, self._agent)):
            return
        lack = "a different" if keys else "no"
        yield broken(
            call.step,
            "repeated_write",
            f"{call.tool} was repeated with {lack} idempotency key, and may have acted twice",
            tool=call.tool,
            arguments=quote(call.arguments),
            first_step=first.step,
            first_failure=quote(first.result or first.result_type),
        )

    def hear(self, event: Event) -> None:
        if not isinstance(event, Called) or event.call.arguments is None:
            return
        call = event.call
        if not is_write(call):
            return
        if is_in_doubt(call) and not matches(call.tool, self._rules.idempotent_tools):
            self._in_doubt[subject_of(call.tool, call.arguments, self._agent)] = call
        elif self._in_doubt and has_worked(call) and not event.is_recalled:
            self._in_doubt.pop(subject_of(call.tool, call.arguments, self._agent), None)
