"""Assertions on what a candidate did, in the conversation that the reference had up to there."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from shadowloop.records.config import Agent
from shadowloop.records.dialogue import Called, Event, Prompted, Said, Told
from shadowloop.records.runs import Finding, Run, Step, ToolCall
from shadowloop.rules.arguments import canonical_arguments
from shadowloop.rules.assertions.checker import Checker, by_step
from shadowloop.rules.assertions.dialogue import Checked
from shadowloop.rules.assertions.own import check_own


def check_steps(reference: Checked, shadow: Run, agent: Agent) -> tuple[Finding, ...]:
    """Step mode: each decision is judged in place of the reference's, which is the one heard."""
    checker = Checker(agent, reference.earlier)
    waiting = {step.number: step for step in shadow.steps}
    mirrored = set(waiting)
    ours, theirs = by_step(shadow.calls), by_step(reference.calls)
    # The same calls would have had the same results, by which the later ones are judged.
    agreed = {number for number in waiting if _chosen(ours[number]) == _chosen(theirs[number])}

    def judge_candidate(step: Step) -> None:
        for event in _events(step, ours[step.number]):
            if not (isinstance(event, Called) and step.number in agreed):
                checker.judge(event)

    for event in reference.events:
        if isinstance(event, (Said, Called)) and event.step in waiting:
            judge_candidate(waiting.pop(event.step))
        shared = agreed if isinstance(event, Called) else mirrored
        if event.step in shared and not isinstance(event, Said):
            checker.judge(event)
        checker.hear(event)
    for step in waiting.values():
        judge_candidate(step)
    return checker.conclude()


def check_turns(
    reference: Checked, shadow: Run, turns: Mapping[int, Sequence[Step]], agent: Agent
) -> tuple[Finding, ...]:
    """Run mode: `turns` has the shadow's steps, by the reference's first step in each turn."""
    calls = by_step(shadow.calls)
    findings: list[Finding] = []
    played: list[Event] = []
    events = reference.events
    for place, event in enumerate(events):
        if not isinstance(event, Prompted) or event.step not in turns:
            continue
        # The candidate offers its model tools of its own, which are not recorded.
        asked = replace(event, shown=replace(event.shown, tools=None))
        checker = Checker(agent, [*reference.earlier, *events[:place], asked])
        turn: list[Event] = [*map(Called, calls[None])] if not played else []
        turn += [each for step in turns[event.step] for each in _events(step, calls[step.number])]
        checker.follow(turn)
        findings += checker.conclude()
        played += [*_told_at(event.step, events), *turn]
    return (*findings, *check_own(shadow, reference.earlier, played, agent))


def _told_at(step: int, events: Sequence[Event]) -> Iterator[Event]:
    return (event for event in events if isinstance(event, Told) and event.step == step)


def _events(step: Step, calls: Sequence[ToolCall]) -> Iterator[Event]:
    if step.decision and (text := step.decision.text):
        yield Said(step.number, text, with_calls=bool(step.decision.requests))
    yield from map(Called, calls)


def _chosen(calls: Sequence[ToolCall]) -> list[tuple[str, str]]:
    return [
        (call.tool, canonical_arguments(call.tool, call.arguments or ""))
        for call in calls
        if call.origin == "model"
    ]
