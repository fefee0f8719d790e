"""Applying an agent's built-in and custom assertions to a conversation, run by run."""

import copy
import itertools
import logging
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from shadowloop.formats.values import fields, parse_json
from shadowloop.records.events import (
    AssistantMessage,
    Conduct,
    ConductCall,
    ConductLine,
    Event,
    InputMessage,
    ToolCallEvent,
)
from shadowloop.records.runs import Finding, Run, ToolCall
from shadowloop.rules.assertions.base import MAX_FINDINGS, Assertion, forked, quote, violation
from shadowloop.rules.assertions.events import EventBuilder
from shadowloop.rules.assertions.preconditions import CallOrderAssertion, ConfirmationAssertion
from shadowloop.server.checks.bad_arguments import BadArgumentsAssertion
from shadowloop.server.checks.conduct import (
    PersonalDataAssertion,
    PromiseAssertion,
    RepeatedWriteAssertion,
)
from shadowloop.server.checks.effects import classify_call
from shadowloop.server.checks.false_success import FalseSuccessAssertion
from shadowloop.server.checks.identifiers import LostFactAssertion, UnknownIdentifierAssertion
from shadowloop.server.config.assertions import CustomAssertion
from shadowloop.server.config.root import AgentConfig


def content_checks(agent: AgentConfig) -> list[Assertion]:
    rules = agent.assertions
    table = (
        (rules.false_success, FalseSuccessAssertion),
        (rules.unknown_identifier, UnknownIdentifierAssertion),
        (rules.lost_fact, LostFactAssertion),
        (rules.repeated_write, RepeatedWriteAssertion),
        (rules.personal_data, PersonalDataAssertion),
        (rules.bad_arguments, BadArgumentsAssertion),
    )
    return [
        *map(PromiseAssertion, rules.promise),
        *(check(agent) for is_on, check in table if is_on),
    ]


log = logging.getLogger(__name__)


class AssertionRunner:
    """One follows one conversation."""

    def __init__(self, agent: AgentConfig, earlier: Iterable[Event] = ()) -> None:
        rules = agent.assertions
        self._checks: list[Assertion] = [
            *map(CallOrderAssertion, rules.order),
            *map(ConfirmationAssertion, rules.confirmation),
            *content_checks(agent),
        ]
        self._found: list[list[Finding]] = [[] for _ in self._checks]
        self._judging = _by_kind(self._checks)
        for event in earlier:
            self.observe(event)

    def fork(self) -> "AssertionRunner":
        """One that has heard the same, has found nothing yet, and goes on by itself."""
        copied = copy.copy(self)
        copied._checks = [forked(check) for check in self._checks]
        copied._found = [[] for _ in self._checks]
        copied._judging = _by_kind(copied._checks)
        return copied

    def observe(self, event: Event) -> None:
        for check in self._checks:
            try:
                check.observe(event)
            except Exception:  # noqa: BLE001 (one conversation must not stop a whole store)
                self._give_up(check)

    def evaluate(self, event: Event) -> None:
        if is_recalled(event):
            return
        for place, check in self._judging[type(event)]:
            try:
                self._found[place].extend(check.evaluate(event))
            except Exception:  # noqa: BLE001 (as in `observe`)
                self._give_up(check)

    def _give_up(self, check: Assertion) -> None:
        log.exception("%s failed, and skips the rest of a conversation", type(check).__name__)
        self._checks[self._checks.index(check)] = Assertion()
        self._judging = _by_kind(self._checks)

    def process(self, events: Iterable[Event]) -> None:
        for event in events:
            self.evaluate(event)
            self.observe(event)

    def finalize(self) -> tuple[Finding, ...]:
        """What was found since this was last called."""
        findings = [
            finding
            for check, found in zip(self._checks, self._found, strict=True)
            for finding in check.finalize(found)[:MAX_FINDINGS]
        ]
        self._found = [[] for _ in self._checks]
        return tuple(sorted(findings, key=lambda finding: finding.step or 0))


class EventLog:
    """A conversation's events, and a checker for any point in it. Ask for the points in order."""

    def __init__(self, agent: AgentConfig) -> None:
        self.events: list[Event] = []
        self._agent = agent
        self._checker: AssertionRunner | None = None
        self._heard = 0

    def up_to(self, place: int) -> AssertionRunner:
        if self._checker is None or place < self._heard:
            self._checker, self._heard = AssertionRunner(self._agent), 0
        for event in self.events[self._heard : place]:
            self._checker.observe(event)
        self._heard = place
        return self._checker.fork()


def _by_kind(checks: Sequence[Assertion]) -> Mapping[type[Event], list[tuple[int, Assertion]]]:
    judging = defaultdict(list)
    for place, check in enumerate(checks):
        for kind in check.event_types:
            judging[kind].append((place, check))
    return judging


def is_recalled(event: Event) -> bool:
    """Whether it is history from before the run, which was judged when it happened, if ever."""
    return event.is_recalled if isinstance(event, ToolCallEvent) else event.step is None


def narrate(
    run: Run, narrator: EventBuilder, classed: Callable[[ToolCall], ToolCall]
) -> Iterator[Event]:
    """`classed` gives a call from a prompt's history its effect, and says whether it failed."""
    calls = by_step(run.calls)
    narrator.start_run()
    first = next((step.number for step in run.steps if step.shown and not step.in_tool), None)
    if first is None:
        yield from map(narrator.from_call, calls[None])
    for step in run.steps:
        if step.shown and not step.in_tool:
            node, is_whole = (step.node, step.offers_tools), not (step.link and step.link.continues)
            for event in narrator.from_prompt(step.number, step.shown, node, is_whole=is_whole):
                yield (
                    ToolCallEvent(classed(event.call), True)
                    if isinstance(event, ToolCallEvent)
                    else event
                )
        if step.number == first:
            # These came sooner, but after the message that the prompt is the first to show.
            yield from map(narrator.from_call, calls[None])
        if step.decision and not step.in_tool:
            yield from narrator.from_decision(step.number, step.decision)
        for call in calls[step.number]:
            narrator.mark_recorded(call)
            yield narrator.from_call(call)
    yield from run.logged


def by_step(calls: Sequence[ToolCall]) -> Mapping[int | None, list[ToolCall]]:
    grouped: dict[int | None, list[ToolCall]] = defaultdict(list)
    for call in calls:
        grouped[call.step].append(call)
    return grouped


class CustomAssertions:
    """One follows one conversation."""

    def __init__(self, agent: AgentConfig, earlier: Iterable[Event] = ()) -> None:
        self._assertions = agent.assertions.loaded
        self._earlier = list(_as_given(earlier)) if self._assertions else []

    def check(self, run: Run, events: Sequence[Event]) -> list[Finding]:
        """A run that is still arriving would seem to have left undone what it has yet to do."""
        if not self._assertions:
            return []
        self._earlier += _as_given(filter(is_recalled, events))
        conduct = Conduct(
            agent=run.agent,
            version=run.version,
            status=run.status,
            success=run.success,
            labels=dict(run.labels),
            events=tuple(_as_given(event for event in events if not is_recalled(event))),
            earlier=tuple(self._earlier),
        )
        self._earlier += conduct.events
        return [
            finding
            for assertion in (self._assertions if run.complete else ())
            for finding in itertools.islice(_apply(assertion, conduct), MAX_FINDINGS)
        ]


def _as_given(events: Iterable[Event]) -> Iterator[ConductLine | ConductCall]:
    for event in events:
        if isinstance(event, ToolCallEvent):
            call = event.call
            arguments = fields(parse_json(call.arguments))
            yield ConductCall(
                call.step, call.tool, arguments, call.result, call.failed, call.effect
            )
        elif isinstance(event, AssistantMessage):
            yield ConductLine(event.step, "agent", event.text)
        elif isinstance(event, InputMessage) and event.by == "user":
            yield ConductLine(event.step, "user", event.text)


def _apply(assertion: CustomAssertion, conduct: Conduct) -> Iterator[Finding]:
    """An assertion that cannot run must neither stop ingest nor pass for one that holds."""
    rule = assertion.name
    try:
        answer = assertion.function(conduct)
        for complaint in answer if isinstance(answer, (Iterator, list)) else [answer]:
            if complaint is not None and complaint is not True:
                yield _finding(rule, complaint)
    except (Exception, SystemExit) as error:  # noqa: BLE001 (the user's code may raise anything)
        place = traceback.extract_tb(error.__traceback__)[-1]
        if isinstance(error, AssertionError):
            detail = _plain(error) or place.line or f"{rule} does not hold"
        else:
            detail = f"the assertion itself raised {type(error).__name__}: {_plain(error)}"
        yield violation(None, rule, detail, function=place.name, line=place.lineno)


def _finding(rule: str, complaint: object) -> Finding:
    match complaint:
        case (ConductCall() as call, detail):
            evidence = {"tool": call.tool, "arguments": _plain(call.arguments)}
            return violation(call.step, rule, _plain(detail), **evidence, result=quote(call.result))
        case (ConductLine() as line, detail):
            return violation(
                line.step, rule, _plain(detail), **{f"{line.by}_said": quote(line.text)}
            )
        case False:
            return violation(None, rule, f"{rule} does not hold")
        case str():
            return violation(None, rule, _plain(complaint))
    raise TypeError(f"give a sentence, or a call or line and a sentence, not {complaint!r:.60}")


def _plain(value: object) -> str:
    return quote(str(value).encode(errors="replace").decode()) or ""


@dataclass(frozen=True, slots=True)
class CheckedRun:
    """`calls` are the run's, with their effects and failures.

    The runs of a conversation share its events, of which this run's are `start` to `end`.
    """

    calls: tuple[ToolCall, ...]
    findings: tuple[Finding, ...]
    conversation: EventLog
    start: int
    end: int

    @property
    def earlier(self) -> Sequence[Event]:
        return self.conversation.events[: self.start]

    @property
    def events(self) -> Sequence[Event]:
        return self.conversation.events[self.start : self.end]

    def checker_at_start(self) -> AssertionRunner:
        return self.conversation.up_to(self.start)

    @property
    def input_length(self) -> int | None:
        told = (
            event for event in self.events if isinstance(event, InputMessage) and event.by == "user"
        )
        lengths = [len(event.text) for event in told if event.step is not None]
        return sum(lengths) if lengths else None


class CheckedConversation:
    def __init__(self, agent: AgentConfig) -> None:
        self._agent = agent
        self._narrator = EventBuilder()
        self._checker = AssertionRunner(agent)
        self._own = CustomAssertions(agent)
        self._hearing = EventLog(agent)

    def fork(self) -> "CheckedConversation":
        """Between runs: one that goes on by itself."""
        copied = CheckedConversation(self._agent)
        copied._narrator, copied._own = forked(self._narrator), forked(self._own)
        copied._checker = self._checker.fork()
        copied._hearing.events += self._hearing.events
        return copied

    def check(self, run: Run) -> CheckedRun:
        """Give it the conversation's runs in the order in which they began."""

        def classed(call: ToolCall) -> ToolCall:
            return classify_call(call, run, self._agent)

        calls = tuple(map(classed, run.calls))
        events = list(narrate(replace(run, calls=calls), self._narrator, classed))
        self._checker.process(events)
        found = [*self._checker.finalize(), *self._own.check(run, events)]
        start = len(self._hearing.events)
        self._hearing.events += events
        findings = merge_blocked([_with_evidence(each, calls) for each in run.blocked], found)
        return CheckedRun(calls, findings, self._hearing, start, start + len(events))


def _with_evidence(blocked: Finding, calls: Sequence[ToolCall]) -> Finding:
    unmade = (call for call in calls if call.step == blocked.step and call.executed is False)
    call = next((call for call in unmade if blocked.detail.startswith(f"{call.tool} ")), None)
    evidence = {"tool": call.tool, "arguments": quote(call.arguments)} if call else {}
    return violation(blocked.step, blocked.rule, blocked.detail, **evidence)


def merge_blocked(blocked: Sequence[Finding], found: Sequence[Finding]) -> tuple[Finding, ...]:
    """A rule that is both enforced in the SDK and declared here notices a call once."""
    noted = {(finding.step, finding.rule) for finding in blocked}
    return (*blocked, *(each for each in found if (each.step, each.rule) not in noted))
