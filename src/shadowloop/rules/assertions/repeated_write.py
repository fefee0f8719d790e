"""A write made again, though the first may have taken effect."""

from collections.abc import Iterator

from shadowloop.records.config import Agent
from shadowloop.records.dialogue import Called, Event
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.rules.arguments import canonical_arguments, matches
from shadowloop.rules.assertions.check import Check, broken, quote
from shadowloop.rules.assertions.identifiers import leaves
from shadowloop.rules.assertions.results import has_worked, is_in_doubt, is_write


class RepeatedWriteCheck(Check):
    def __init__(self, agent: Agent) -> None:
        self._rules, self._agent = agent.assertions, agent
        self._in_doubt: dict[tuple[str, str], ToolCall] = {}

    def judge(self, event: Event) -> Iterator[Finding]:
        if not self._in_doubt or not isinstance(event, Called):
            return
        call = event.call
        first = self._in_doubt.get(self._subject(call))
        if first is None or (self._keys(call) and self._keys(call) == self._keys(first)):
            return
        lack = "a different" if self._keys(call) else "no"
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
            self._in_doubt[self._subject(call)] = call
        elif self._in_doubt and has_worked(call) and not event.is_recalled:
            self._in_doubt.pop(self._subject(call), None)

    def _keys(self, call: ToolCall) -> dict[str, object]:
        names = self._rules.idempotency_keys
        given = leaves(call.arguments or "")
        return {name: key for name, key in given if key != "" and matches(name.lower(), names)}

    def _subject(self, call: ToolCall) -> tuple[str, str]:
        keys = (f"*.{name}" for name in (*self._keys(call), *self._rules.idempotency_keys))
        ignore, unordered = (*self._agent.ignore_arguments, *keys), self._agent.unordered_arguments
        return call.tool, canonical_arguments(call.tool, call.arguments or "", ignore, unordered)
