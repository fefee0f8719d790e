"""A run's steps to the turns that a whole candidate is given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shadowloop.records.messages import Message
from shadowloop.records.runs import Run, Step, ToolCall


@dataclass(frozen=True, slots=True)
class LiveTurn:
    """The steps that answered one user message. `delegated` are the calls of sub-agents in it."""

    steps: Sequence[Step]
    delegated: Sequence[ToolCall]
    is_last: bool

    @property
    def step_id(self) -> str:
        return self.steps[0].step_id

    @property
    def opening(self) -> Step:
        """The step whose prompt is the conversation: not a router's, nor a tool's own."""
        own = [step for step in self.steps if step.prompt and not step.in_tool] or [self.steps[0]]
        with_tools = (step for step in own if step.offers_tools)
        return next(with_tools, None) or max(own, key=lambda step: step.turn or 0)


def split_turns(run: Run, trace_runs: Sequence[Run]) -> list[LiveTurn]:
    groups: list[list[Step]] = []
    acted = {call.step for call in run.calls}
    before: Step | None = None
    for step in run.steps:
        if not groups or (before and _opens_turn(step, before, before.number in acted)):
            groups.append([])
        groups[-1].append(step)
        before = before if step.in_tool or not step.decision else step

    delegated: list[list[ToolCall]] = [[] for _ in groups]
    for inner in _sub_agents(run, trace_runs) if groups else ():
        begun = sum((steps[0].started_ns or 0) <= (inner.started_ns or 0) for steps in groups)
        delegated[max(begun - 1, 0)] += inner.calls
    return [
        LiveTurn(steps, calls, steps is groups[-1])
        for steps, calls in zip(groups, delegated, strict=True)
    ]


def last_user_message(messages: Sequence[Message]) -> int | None:
    places = (place for place in reversed(range(len(messages))) if messages[place].opens_turn)
    return next(places, None)


def _opens_turn(step: Step, before: Step, before_acted: bool) -> bool:
    """The user has spoken since the last step's reply, which is now part of the history."""
    if step.in_tool or step.prompt is None or before.decision is None:
        return False
    if before_acted and not before.decision.requests:
        return False  # a ReAct loop, which shows its model each result as a user message
    messages = step.prompt.messages
    newest = last_user_message(messages)
    if newest is None or any(message.role == "assistant" for message in messages[newest:]):
        return False
    replies = [message for message in messages[:newest] if message.role == "assistant"]
    return bool(replies) and replies[-1].text.strip() == before.decision.text.strip()


def _sub_agents(run: Run, trace_runs: Sequence[Run]) -> Iterator[Run]:
    """Not those inside a tool, since the recording answers for the whole of that."""
    for other in trace_runs:
        if other.parent_run_id == run.run_id and not other.called_by_tool:
            yield other
            yield from _sub_agents(other, trace_runs)
