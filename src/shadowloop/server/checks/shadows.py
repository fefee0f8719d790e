"""Assertions on a candidate's decisions, in the context of the reference's conversation."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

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
from shadowloop.server.checks.runner import (
    AssertionRunner,
    CheckedRun,
    CustomAssertions,
    by_step,
    classify_recalled,
    is_recalled,
)
from shadowloop.server.config.root import AgentConfig


class Recorded(NamedTuple):
    """What the reference said or called, as context for a shadow's later decisions."""

    event: AssistantMessage | ToolCallEvent


def beside_recording(
    reference: CheckedRun, shadow: Run, turns: Mapping[int, Sequence[Step]]
) -> list[Event | Recorded]:
    """Return the reference's events, with each of a shadow's steps or turns where it was played.

    `turns` is as in `Shadow`. The list ends with the shadow's last event.
    """
    calls, pending = by_step(shadow.calls), dict(turns)
    # The words of a model inside a tool are that tool's, for the reference too.
    agent_steps = {event.step for event in reference.events if isinstance(event, PromptEvent)}
    # A run-mode candidate's code may call a tool before any model.
    before_steps = [ToolCallEvent(replace(call, step=1)) for call in calls[None]]
    events: list[Event | Recorded] = []

    def play(number: int) -> None:
        events.extend(before_steps)
        before_steps.clear()
        for step in pending.pop(number):
            played = _step_events(step, calls[step.number])
            events.extend(
                event
                for event in played
                if number in agent_steps or isinstance(event, ToolCallEvent)
            )

    for event in reference.events:
        is_own = not is_recalled(event) and isinstance(event, (AssistantMessage, ToolCallEvent))
        reached = (event.step or 0) + is_own  # A step's inputs come before its decision.
        for number in [number for number in pending if number < reached]:
            play(number)
        if not pending:
            break
        if is_own and isinstance(event, (AssistantMessage, ToolCallEvent)):
            events.append(Recorded(event))
        else:
            events.append(event)
    for number in list(pending):
        play(number)
    return events


def check_steps(reference: CheckedRun, shadow: Run) -> tuple[Finding, ...]:
    """Return the findings of a step-mode shadow.

    Each of its decisions is evaluated in place of the reference's. Only the reference's is
    observed, because the conversation continued from that one.
    """
    runner = reference.runner_at_start()
    pending = {step.number: step for step in shadow.steps}
    mirrored = set(pending)
    # The words of a model inside a tool are that tool's, for the reference too.
    agent_steps = {event.step for event in reference.events if isinstance(event, PromptEvent)}
    candidate_calls, reference_calls = by_step(shadow.calls), by_step(reference.calls)
    # The same calls would have had the same results, on which the later findings depend.
    agreed = {
        number
        for number in pending
        if _model_calls(candidate_calls[number]) == _model_calls(reference_calls[number])
    }

    def evaluate_candidate(step: Step) -> None:
        for event in _step_events(step, candidate_calls[step.number]):
            is_call = isinstance(event, ToolCallEvent)
            if (step.number not in agreed) if is_call else (step.number in agent_steps):
                runner.evaluate(event)

    for event in reference.events:
        if isinstance(event, (AssistantMessage, ToolCallEvent)) and event.step in pending:
            evaluate_candidate(pending.pop(event.step))
        shared = agreed if isinstance(event, ToolCallEvent) else mirrored
        if event.step in shared and not isinstance(event, AssistantMessage):
            runner.evaluate(event)
        runner.observe(event)
    for step in pending.values():
        evaluate_candidate(step)
    return runner.finalize()


def check_turns(
    reference: CheckedRun, shadow: Run, turns: Mapping[int, Sequence[Step]], agent: AgentConfig
) -> tuple[Finding, ...]:
    """Return the findings of a run-mode shadow.

    `turns` maps the reference's first step in each turn to the shadow's steps in that turn.
    """
    calls = by_step(shadow.calls)
    findings: list[Finding] = []
    candidate_events: list[Event] = []
    events, before = reference.events, reference.runner_at_start()
    inputs: dict[int | None, list[Event]] = defaultdict(list)
    for event in events:
        if isinstance(event, InputMessage):
            inputs[event.step].append(event)
    for index, event in enumerate(events):
        if isinstance(event, PromptEvent) and event.step in turns:
            runner = before.fork()
            for context_event in _turn_context(event, islice(events, index + 1, None), turns):
                runner.observe(context_event)
            turn: list[Event] = [*map(ToolCallEvent, calls[None])] if not candidate_events else []
            for step in turns[event.step]:
                turn += _step_events(step, calls[step.number])
            runner.process(turn)
            findings += runner.finalize()
            candidate_events += [*inputs[event.step], *turn]
        before.observe(event)
    return (*findings, *CustomAssertions(agent, reference.earlier).check(shadow, candidate_events))


def check_replay_turn(
    turn: Run, prompt: PromptView, reply: str, agent: AgentConfig
) -> tuple[Finding, ...]:
    """Return the findings of one turn of a replay, which has no reference.

    `reply` is what the candidate's entry point returned, which may differ from its model's text.
    """
    first, last = (turn.steps[0].number, turn.steps[-1].number) if turn.steps else (0, 0)
    *earlier, prompt_event = classify_recalled(
        EventBuilder().from_prompt(first, prompt), turn, agent
    )
    assert isinstance(prompt_event, PromptEvent)
    calls = by_step(turn.calls)
    numbers = {step.number for step in turn.steps}
    events: list[Event] = [ToolCallEvent(call) for call in turn.calls if call.step not in numbers]
    events += [event for step in turn.steps for event in _step_events(step, calls[step.number])]
    if reply and not any(
        isinstance(event, AssistantMessage) and event.text == reply for event in events
    ):
        events.append(AssistantMessage(last, reply))
    runner = AssertionRunner(agent, [*earlier, *_turn_context(prompt_event, (), ())])
    runner.process(events)
    return (*runner.finalize(), *CustomAssertions(agent).check(turn, [*earlier, *events]))


def _turn_context(
    first: PromptEvent, later: Iterable[Event], turns: Container[int]
) -> Iterator[Event]:
    """Yield what the reference's nodes were given in one turn.

    This stands in for the candidate's prompts, which are not recorded. The candidate's tools are
    assumed to do what the reference's do, but are not held to their schemas.
    """
    yield first
    acting = first
    for event in later:
        if event.step != first.step and event.step in turns:
            break
        if isinstance(event, InputMessage) and event.by == "system":
            yield event
        elif isinstance(event, PromptEvent) and event.prompt.tools and not acting.prompt.tools:
            acting = event  # The first prompt was a router's or a guardrail's.
            yield event
    yield replace(acting, prompt=replace(acting.prompt, tools=None), after=None, opens_run=False)


def _step_events(step: Step, calls: Sequence[ToolCall]) -> Iterator[Event]:
    if step.decision and (text := step.decision.text):
        yield AssistantMessage(step.number, text, with_calls=bool(step.decision.requests))
    yield from map(ToolCallEvent, calls)


def _model_calls(calls: Sequence[ToolCall]) -> list[tuple[str, str]]:
    return [
        (call.tool, canonical_arguments(call.tool, call.arguments or ""))
        for call in calls
        if call.origin == "model"
    ]
