"""Hold a conversation's runs, and what candidates did in their place, to an agent's assertions."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from shadowloop.records.config import Agent
from shadowloop.records.dialogue import Called, Event
from shadowloop.records.runs import Finding, Run, ToolCall
from shadowloop.rules.assertions.check import MOST_FINDINGS, Check, forked
from shadowloop.rules.assertions.confirmation import ConfirmationCheck
from shadowloop.rules.assertions.content import content_checks
from shadowloop.rules.assertions.narration import Narrator
from shadowloop.rules.assertions.order import OrderCheck

log = logging.getLogger(__name__)


class Checker:
    """One follows one conversation."""

    def __init__(self, agent: Agent, earlier: Iterable[Event] = ()) -> None:
        rules = agent.assertions
        self._checks: list[Check] = [
            *map(OrderCheck, rules.order),
            *map(ConfirmationCheck, rules.confirmation),
            *content_checks(agent),
        ]
        self._found: list[list[Finding]] = [[] for _ in self._checks]
        self._judging = _by_kind(self._checks)
        for event in earlier:
            self.hear(event)

    def fork(self) -> "Checker":
        """One that has heard the same, has found nothing yet, and goes on by itself."""
        copied = copy.copy(self)
        copied._checks = [forked(check) for check in self._checks]
        copied._found = [[] for _ in self._checks]
        copied._judging = _by_kind(copied._checks)
        return copied

    def hear(self, event: Event) -> None:
        for check in self._checks:
            try:
                check.hear(event)
            except Exception:  # noqa: BLE001 (one conversation must not stop a whole store)
                self._give_up(check)

    def judge(self, event: Event) -> None:
        if is_recalled(event):
            return
        for place, check in self._judging[type(event)]:
            try:
                self._found[place].extend(check.judge(event))
            except Exception:  # noqa: BLE001 (as in `hear`)
                self._give_up(check)

    def _give_up(self, check: Check) -> None:
        log.exception("%s failed, and skips the rest of a conversation", type(check).__name__)
        self._checks[self._checks.index(check)] = Check()
        self._judging = _by_kind(self._checks)

    def follow(self, events: Iterable[Event]) -> None:
        for event in events:
            self.judge(event)
            self.hear(event)

    def conclude(self) -> tuple[Finding, ...]:
        """What was found since this was last called."""
        findings = [
            finding
            for check, found in zip(self._checks, self._found, strict=True)
            for finding in check.conclude(found)[:MOST_FINDINGS]
        ]
        self._found = [[] for _ in self._checks]
        return tuple(sorted(findings, key=lambda finding: finding.step or 0))


class Hearing:
    """A conversation's events, and a checker for any point in it. Ask for the points in order."""

    def __init__(self, agent: Agent) -> None:
        self.events: list[Event] = []
        self._agent = agent
        self._checker: Checker | None = None
        self._heard = 0

    def up_to(self, place: int) -> Checker:
        if self._checker is None or place < self._heard:
            self._checker, self._heard = Checker(self._agent), 0
        for event in self.events[self._heard : place]:
            self._checker.hear(event)
        self._heard = place
        return self._checker.fork()


def _by_kind(checks: Sequence[Check]) -> Mapping[type[Event], list[tuple[int, Check]]]:
    judging = defaultdict(list)
    for place, check in enumerate(checks):
        for kind in check.judges:
            judging[kind].append((place, check))
    return judging


def is_recalled(event: Event) -> bool:
    """Whether it is history from before the run, which was judged when it happened, if ever."""
    return event.is_recalled if isinstance(event, Called) else event.step is None


def narrate(
    run: Run, narrator: Narrator, classed: Callable[[ToolCall], ToolCall]
) -> Iterator[Event]:
    """`classed` gives a call from a prompt's history its effect, and says whether it failed."""
    calls = by_step(run.calls)
    narrator.run_begins()
    first = next((step.number for step in run.steps if step.shown and not step.in_tool), None)
    if first is None:
        yield from map(narrator.called, calls[None])
    for step in run.steps:
        if step.shown and not step.in_tool:
            node, is_whole = (step.node, step.offers_tools), not (step.link and step.link.continues)
            for event in narrator.prompted(step.number, step.shown, node, is_whole=is_whole):
                yield Called(classed(event.call), True) if isinstance(event, Called) else event
        if step.number == first:
            # These came sooner, but after the message that the prompt is the first to show.
            yield from map(narrator.called, calls[None])
        if step.decision and not step.in_tool:
            yield from narrator.decided(step.number, step.decision)
        for call in calls[step.number]:
            narrator.began(call)
            yield narrator.called(call)
    yield from run.logged


def by_step(calls: Sequence[ToolCall]) -> Mapping[int | None, list[ToolCall]]:
    grouped: dict[int | None, list[ToolCall]] = defaultdict(list)
    for call in calls:
        grouped[call.step].append(call)
    return grouped
