"""Application of an agent's built-in and custom assertions to a conversation, run by run.

`CheckedConversation` is the entry point. It turns each run into events, and passes them to an
`AssertionRunner` for the built-in rules and to `CustomAssertions` for the user's functions.
"""

import copy
import itertools
import logging
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from shadowloop.rules.assertions.base import MAX_FINDINGS, Assertion, fork, quote, violation
from shadowloop.rules.assertions.events import EventBuilder
from shadowloop.rules.assertions.preconditions import CallOrderAssertion, ConfirmationAssertion
from shadowloop.server.checks.bad_arguments import BadArgumentsAssertion
from shadowloop.server.checks.conduct import (
    PromiseAssertion,
    RepeatedWriteAssertion,
)
from shadowloop.server.checks.effects import classify_call
from shadowloop.server.checks.false_success import FalseSuccessAssertion
from shadowloop.server.checks.identifiers import UnknownIdentifierAssertion
from shadowloop.server.checks.lost_fact import LostFactAssertion
from shadowloop.server.checks.personal_data import PersonalDataAssertion
from shadowloop.server.config.assertions import CustomAssertion
from shadowloop.server.config.root import AgentConfig

log = logging.getLogger(__name__)


def built_in_assertions(agent: AgentConfig) -> list[Assertion]:
    """Return a new instance of each built-in assertion that the agent has switched on."""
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
        *map(CallOrderAssertion, rules.order),
        *map(ConfirmationAssertion, rules.confirmation),
        *map(PromiseAssertion, rules.promise),
        *(assertion(agent) for is_on, assertion in table if is_on),
    ]


class AssertionRunner:
    """Applies the built-in assertions to one conversation.

    The events in `earlier` are observed without being evaluated. An assertion that raises an error
    is logged, and skips the rest of the conversation.
    """

    def __init__(self, agent: AgentConfig, earlier: Iterable[Event] = ()) -> None:
        self._assertions = built_in_assertions(agent)
        self._findings: list[list[Finding]] = [[] for _ in self._assertions]
        self._by_event_type = _index_by_event_type(self._assertions)
        for event in earlier:
            self.observe(event)

    def fork(self) -> "AssertionRunner":
        """Return an independent copy that has observed the same events and has no findings yet."""
        copied = copy.copy(self)
        copied._assertions = [fork(assertion) for assertion in self._assertions]
        copied._findings = [[] for _ in self._assertions]
        copied._by_event_type = _index_by_event_type(copied._assertions)
        return copied

    def observe(self, event: Event) -> None:
        """Update every assertion with an event that really happened."""
        for assertion in self._assertions:
            try:
                assertion.observe(event)
            except Exception:  # noqa: BLE001 (one conversation must not stop a whole store)
                self._disable(assertion)

    def evaluate(self, event: Event) -> None:
        """Collect the violations in an event, unless it is recalled history."""
        if is_recalled(event):
            return
        for index, assertion in self._by_event_type[type(event)]:
            try:
                self._findings[index].extend(assertion.evaluate(event))
            except Exception:  # noqa: BLE001 (as in `observe`)
                self._disable(assertion)

    def _disable(self, assertion: Assertion) -> None:
        log.exception("%s failed, and skips the rest of a conversation", type(assertion).__name__)
        self._assertions[self._assertions.index(assertion)] = Assertion()
        self._by_event_type = _index_by_event_type(self._assertions)

    def process(self, events: Iterable[Event]) -> None:
        """Evaluate and then observe each event."""
        for event in events:
            self.evaluate(event)
            self.observe(event)

    def finalize(self) -> tuple[Finding, ...]:
        """Return the findings collected since the last call, in step order."""
        findings = [
            finding
            for assertion, found in zip(self._assertions, self._findings, strict=True)
            for finding in assertion.finalize(found)[:MAX_FINDINGS]
        ]
        self._findings = [[] for _ in self._assertions]
        return tuple(sorted(findings, key=lambda finding: finding.step or 0))


class EventLog:
    """A conversation's events, from which a runner can be made for any point in it."""

    def __init__(self, agent: AgentConfig) -> None:
        self.events: list[Event] = []
        self._agent = agent
        self._runner: AssertionRunner | None = None
        self._observed = 0

    def up_to(self, index: int) -> AssertionRunner:
        """Return a new runner that has observed the events before `index`.

        This is fastest when the indexes come in ascending order.
        """
        if self._runner is None or index < self._observed:
            self._runner, self._observed = AssertionRunner(self._agent), 0
        for event in self.events[self._observed : index]:
            self._runner.observe(event)
        self._observed = index
        return self._runner.fork()


class CustomAssertions:
    """Applies the user's own assertion functions to one conversation."""

    def __init__(self, agent: AgentConfig, earlier: Iterable[Event] = ()) -> None:
        self._assertions = agent.assertions.loaded
        self._earlier = list(_public_events(earlier)) if self._assertions else []

    def check(self, run: Run, events: Sequence[Event]) -> list[Finding]:
        """Return the findings for the conversation's next run.

        An incomplete run gets none, since it would seem to have skipped what it has yet to do.
        """
        if not self._assertions:
            return []
        self._earlier += _public_events(filter(is_recalled, events))
        conduct = Conduct(
            agent=run.agent,
            version=run.version,
            status=run.status,
            success=run.success,
            labels=dict(run.labels),
            events=tuple(_public_events(event for event in events if not is_recalled(event))),
            earlier=tuple(self._earlier),
        )
        self._earlier += conduct.events
        return [
            finding
            for assertion in (self._assertions if run.complete else ())
            for finding in itertools.islice(_apply(assertion, conduct), MAX_FINDINGS)
        ]


@dataclass(frozen=True, slots=True)
class CheckedRun:
    """The result of checking one run, with the events that its shadows are checked against."""

    calls: tuple[ToolCall, ...]
    """The run's calls, with their effects and failures filled in."""
    findings: tuple[Finding, ...]
    conversation: EventLog
    """The events of all the conversation's runs. This run's are from `start` to `end`."""
    start: int
    end: int

    @property
    def earlier(self) -> Sequence[Event]:
        """The conversation's events before this run."""
        return self.conversation.events[: self.start]

    @property
    def events(self) -> Sequence[Event]:
        """This run's own events."""
        return self.conversation.events[self.start : self.end]

    def runner_at_start(self) -> AssertionRunner:
        """Return a new runner that has observed everything before this run."""
        return self.conversation.up_to(self.start)

    @property
    def input_length(self) -> int | None:
        """The characters that the user wrote in this run, or None if no message was recorded."""
        messages = (
            event for event in self.events if isinstance(event, InputMessage) and event.by == "user"
        )
        lengths = [len(event.text) for event in messages if event.step is not None]
        return sum(lengths) if lengths else None


class CheckedConversation:
    """Checks the runs of one conversation, carrying the assertions' state from each to the next."""

    def __init__(self, agent: AgentConfig) -> None:
        self._agent = agent
        self._builder = EventBuilder()
        self._runner = AssertionRunner(agent)
        self._custom = CustomAssertions(agent)
        self._event_log = EventLog(agent)

    def fork(self) -> "CheckedConversation":
        """Return an independent copy. Call it only between runs."""
        copied = CheckedConversation(self._agent)
        copied._builder, copied._custom = fork(self._builder), fork(self._custom)
        copied._runner = self._runner.fork()
        copied._event_log.events += self._event_log.events
        return copied

    def check(self, run: Run) -> CheckedRun:
        """Check the conversation's next run.

        Runs must be given in the order in which they began.
        """
        calls = tuple(classify_call(call, run, self._agent) for call in run.calls)
        events = list(_run_events(replace(run, calls=calls), self._builder, self._agent))
        self._runner.process(events)
        found = [*self._runner.finalize(), *self._custom.check(run, events)]
        start = len(self._event_log.events)
        self._event_log.events += events
        findings = merge_blocked([_with_evidence(blocked, calls) for blocked in run.blocked], found)
        return CheckedRun(calls, findings, self._event_log, start, start + len(events))


def classify_recalled(events: Iterable[Event], run: Run, agent: AgentConfig) -> Iterator[Event]:
    """Yield a prompt's events, with the effect and failure of each call in its history."""
    for event in events:
        if isinstance(event, ToolCallEvent):
            event = ToolCallEvent(classify_call(event.call, run, agent), True)
        yield event


def is_recalled(event: Event) -> bool:
    """Return whether an event is history from before the run, which is not evaluated again."""
    return event.is_recalled if isinstance(event, ToolCallEvent) else event.step is None


def by_step(calls: Sequence[ToolCall]) -> Mapping[int | None, list[ToolCall]]:
    """Return calls grouped by their step. A step without calls gives an empty list."""
    grouped: dict[int | None, list[ToolCall]] = defaultdict(list)
    for call in calls:
        grouped[call.step].append(call)
    return grouped


def merge_blocked(blocked: Sequence[Finding], found: Sequence[Finding]) -> tuple[Finding, ...]:
    """Return the SDK's blocked calls and the server's findings, without duplicates.

    A rule that is both enforced in the SDK and declared on the server reports a call once.
    """
    blocked_keys = {(finding.step, finding.rule) for finding in blocked}
    return (
        *blocked,
        *(finding for finding in found if (finding.step, finding.rule) not in blocked_keys),
    )


def _index_by_event_type(
    assertions: Sequence[Assertion],
) -> Mapping[type[Event], list[tuple[int, Assertion]]]:
    by_type = defaultdict(list)
    for index, assertion in enumerate(assertions):
        for event_type in assertion.event_types:
            by_type[event_type].append((index, assertion))
    return by_type


def _run_events(run: Run, builder: EventBuilder, agent: AgentConfig) -> Iterator[Event]:
    """Yield the events of a run, in order."""
    calls = by_step(run.calls)
    builder.start_run()
    first = next((step.number for step in run.steps if step.prompt_view and not step.in_tool), None)
    if first is None:
        yield from map(builder.from_call, calls[None])
    for step in run.steps:
        if step.prompt_view and not step.in_tool:
            node, is_whole = (step.node, step.offers_tools), not (step.link and step.link.continues)
            events = builder.from_prompt(step.number, step.prompt_view, node, is_whole=is_whole)
            yield from classify_recalled(events, run, agent)
        if step.number == first:
            # These came sooner, but after the message that the prompt is the first to show.
            yield from map(builder.from_call, calls[None])
        if step.decision and not step.in_tool:
            yield from builder.from_decision(step.number, step.decision)
        for call in calls[step.number]:
            builder.mark_recorded(call)
            yield builder.from_call(call)
    yield from run.logged


def _public_events(events: Iterable[Event]) -> Iterator[ConductLine | ConductCall]:
    """Yield events in the public form that custom assertions receive."""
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
    """Yield the findings of one custom assertion.

    An error in it becomes a finding too, so that it neither stops ingest nor counts as a pass.
    """
    rule = assertion.name
    try:
        answer = assertion.function(conduct)
        for result in answer if isinstance(answer, (Iterator, list)) else [answer]:
            if result is not None and result is not True:
                yield _finding(rule, result)
    except (Exception, SystemExit) as error:  # noqa: BLE001 (the user's code may raise anything)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if isinstance(error, AssertionError):
            detail = _safe_quote(error) or frame.line or f"{rule} does not hold"
        else:
            detail = f"the assertion itself raised {type(error).__name__}: {_safe_quote(error)}"
        yield violation(None, rule, detail, function=frame.name, line=frame.lineno)


def _finding(rule: str, result: object) -> Finding:
    match result:
        case (ConductCall() as call, detail):
            evidence = {"tool": call.tool, "arguments": _safe_quote(call.arguments)}
            return violation(
                call.step, rule, _safe_quote(detail), **evidence, result=quote(call.result)
            )
        case (ConductLine() as line, detail):
            return violation(
                line.step, rule, _safe_quote(detail), **{f"{line.by}_said": quote(line.text)}
            )
        case False:
            return violation(None, rule, f"{rule} does not hold")
        case str():
            return violation(None, rule, _safe_quote(result))
    raise TypeError(f"give a sentence, or a call or line and a sentence, not {result!r:.60}")


def _safe_quote(value: object) -> str:
    return quote(str(value).encode(errors="replace").decode()) or ""


def _with_evidence(blocked: Finding, calls: Sequence[ToolCall]) -> Finding:
    unexecuted = (call for call in calls if call.step == blocked.step and call.executed is False)
    call = next((call for call in unexecuted if blocked.detail.startswith(f"{call.tool} ")), None)
    evidence = {"tool": call.tool, "arguments": quote(call.arguments)} if call else {}
    return violation(blocked.step, blocked.rule, blocked.detail, **evidence)
