"""Assertions on what a candidate did, in the conversation that the reference had up to there."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from shadowloop.records.events import (
    AssistantMessage,
    Event,
    InputMessage,
    PromptEvent,
    ToolCallEvent,
)
from shadowloop.records.messages import PromptView
from shadowloop.records.runs import Finding, Run, Step, ToolCall
from shadowloop.rules.assertions.events import EventBuilder
from shadowloop.rules.comparison.arguments import canonical_arguments
from shadowloop.server.checks.effects import classify_call
from shadowloop.server.checks.runner import AssertionRunner, CheckedRun, CustomAssertions, by_step
from shadowloop.server.config.root import AgentConfig


def check_steps(reference: CheckedRun, shadow: Run) -> tuple[Finding, ...]:
    """Step mode: each decision is judged in place of the reference's, which is the one heard."""
    checker = reference.checker_at_start()
    waiting = {step.number: step for step in shadow.steps}
    mirrored = set(waiting)
    # The words of a model inside a tool are that tool's, for the reference too.
    speaks = {event.step for event in reference.events if isinstance(event, PromptEvent)}
    ours, theirs = by_step(shadow.calls), by_step(reference.calls)
    # The same calls would have had the same results, by which the later ones are judged.
    agreed = {number for number in waiting if _chosen(ours[number]) == _chosen(theirs[number])}

    def judge_candidate(step: Step) -> None:
        for event in _events(step, ours[step.number]):
            is_call = isinstance(event, ToolCallEvent)
            if (step.number not in agreed) if is_call else (step.number in speaks):
                checker.evaluate(event)

    for event in reference.events:
        if isinstance(event, (AssistantMessage, ToolCallEvent)) and event.step in waiting:
            judge_candidate(waiting.pop(event.step))
        shared = agreed if isinstance(event, ToolCallEvent) else mirrored
        if event.step in shared and not isinstance(event, AssistantMessage):
            checker.evaluate(event)
        checker.observe(event)
    for step in waiting.values():
        judge_candidate(step)
    return checker.finalize()


def check_turns(
    reference: CheckedRun, shadow: Run, turns: Mapping[int, Sequence[Step]], agent: AgentConfig
) -> tuple[Finding, ...]:
    """Run mode: `turns` has the shadow's steps, by the reference's first step in each turn."""
    calls = by_step(shadow.calls)
    findings: list[Finding] = []
    played: list[Event] = []
    events, before = reference.events, reference.checker_at_start()
    told: dict[int | None, list[Event]] = defaultdict(list)
    for event in events:
        if isinstance(event, InputMessage):
            told[event.step].append(event)
    for place, event in enumerate(events):
        if isinstance(event, PromptEvent) and event.step in turns:
            checker = before.fork()
            for given in _setting(event, islice(events, place + 1, None), turns):
                checker.observe(given)
            turn: list[Event] = [*map(ToolCallEvent, calls[None])] if not played else []
            for step in turns[event.step]:
                turn += _events(step, calls[step.number])
            checker.process(turn)
            findings += checker.finalize()
            played += [*told[event.step], *turn]
        before.observe(event)
    return (*findings, *CustomAssertions(agent, reference.earlier).check(shadow, played))


def check_alone(
    turn: Run, shown: PromptView, reply: str, agent: AgentConfig
) -> tuple[Finding, ...]:
    """One turn of a replay. `reply` is what the entry returned, which may not be its model's."""

    def classed(event: Event) -> Event:
        return (
            ToolCallEvent(classify_call(event.call, turn, agent), True)
            if isinstance(event, ToolCallEvent)
            else event
        )

    first, last = (turn.steps[0].number, turn.steps[-1].number) if turn.steps else (0, 0)
    *earlier, prompted = map(classed, EventBuilder().from_prompt(first, shown))
    assert isinstance(prompted, PromptEvent)
    calls = by_step(turn.calls)
    numbers = {step.number for step in turn.steps}
    played: list[Event] = [ToolCallEvent(call) for call in turn.calls if call.step not in numbers]
    played += [each for step in turn.steps for each in _events(step, calls[step.number])]
    if reply and not any(
        isinstance(each, AssistantMessage) and each.text == reply for each in played
    ):
        played.append(AssistantMessage(last, reply))
    checker = AssertionRunner(agent, [*earlier, *_setting(prompted, (), ())])
    checker.process(played)
    return (*checker.finalize(), *CustomAssertions(agent).check(turn, [*earlier, *played]))


def _setting(first: PromptEvent, later: Iterable[Event], turns: Container[int]) -> Iterator[Event]:
    """What the reference's nodes were given in one turn. The candidate's prompts are not recorded.

    Its tools are taken to do what the reference's do, but are not held to their schemas.
    """
    yield first
    acting = first
    for event in later:
        if event.step != first.step and event.step in turns:
            break
        if isinstance(event, InputMessage) and event.by == "system":
            yield event
        elif isinstance(event, PromptEvent) and event.shown.tools and not acting.shown.tools:
            acting = event  # what came first was a router or a guardrail
            yield event
    yield replace(acting, shown=replace(acting.shown, tools=None), after=None, opens_run=False)


def _events(step: Step, calls: Sequence[ToolCall]) -> Iterator[Event]:
    if step.decision and (text := step.decision.text):
        yield AssistantMessage(step.number, text, with_calls=bool(step.decision.requests))
    yield from map(ToolCallEvent, calls)


def _chosen(calls: Sequence[ToolCall]) -> list[tuple[str, str]]:
    return [
        (call.tool, canonical_arguments(call.tool, call.arguments or ""))
        for call in calls
        if call.origin == "model"
    ]
