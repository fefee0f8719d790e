"""A stored conversation, checked run by run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shadowloop.records.config import Agent
from shadowloop.records.dialogue import Event, Told
from shadowloop.records.runs import Finding, Run, ToolCall
from shadowloop.rules.assertions.check import broken, forked, quote
from shadowloop.rules.assertions.checker import Checker, Hearing, narrate
from shadowloop.rules.assertions.narration import Narrator
from shadowloop.rules.assertions.own import OwnChecks
from shadowloop.rules.effects import judge_call


@dataclass(frozen=True, slots=True)
class Checked:
    """`calls` are the run's, with their effects and failures.

    The runs of a conversation share its events, of which this run's are `start` to `end`.
    """

    calls: tuple[ToolCall, ...]
    findings: tuple[Finding, ...]
    conversation: Hearing
    start: int
    end: int

    @property
    def earlier(self) -> Sequence[Event]:
        return self.conversation.events[: self.start]

    @property
    def events(self) -> Sequence[Event]:
        return self.conversation.events[self.start : self.end]

    def checker_at_start(self) -> Checker:
        return self.conversation.up_to(self.start)

    @property
    def input_length(self) -> int | None:
        told = (event for event in self.events if isinstance(event, Told) and event.by == "user")
        lengths = [len(event.text) for event in told if event.step is not None]
        return sum(lengths) if lengths else None


class Dialogue:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._narrator = Narrator()
        self._checker = Checker(agent)
        self._own = OwnChecks(agent)
        self._hearing = Hearing(agent)

    def fork(self) -> "Dialogue":
        """Between runs: one that goes on by itself."""
        copied = Dialogue(self._agent)
        copied._narrator, copied._own = forked(self._narrator), forked(self._own)
        copied._checker = self._checker.fork()
        copied._hearing.events += self._hearing.events
        return copied

    def check(self, run: Run) -> Checked:
        """Give it the conversation's runs in the order in which they began."""

        def classed(call: ToolCall) -> ToolCall:
            return judge_call(call, run, self._agent)

        calls = tuple(map(classed, run.calls))
        events = list(narrate(replace(run, calls=calls), self._narrator, classed))
        self._checker.follow(events)
        found = [*self._checker.conclude(), *self._own.check(run, events)]
        start = len(self._hearing.events)
        self._hearing.events += events
        findings = with_blocked([_with_evidence(each, calls) for each in run.blocked], found)
        return Checked(calls, findings, self._hearing, start, start + len(events))


def _with_evidence(blocked: Finding, calls: Sequence[ToolCall]) -> Finding:
    unmade = (call for call in calls if call.step == blocked.step and call.executed is False)
    call = next((call for call in unmade if blocked.detail.startswith(f"{call.tool} ")), None)
    evidence = {"tool": call.tool, "arguments": quote(call.arguments)} if call else {}
    return broken(blocked.step, blocked.rule, blocked.detail, **evidence)


def with_blocked(blocked: Sequence[Finding], found: Sequence[Finding]) -> tuple[Finding, ...]:
    """A rule that is both enforced in the SDK and declared here notices a call once."""
    noted = {(finding.step, finding.rule) for finding in blocked}
    return (*blocked, *(each for each in found if (each.step, each.rule) not in noted))
