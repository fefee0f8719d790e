"""Turning a recorded run into the turns that a run-mode candidate is given."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shadowloop.formats.chat import dump_messages
from shadowloop.formats.values import parse_json
from shadowloop.records.messages import Image, Message, Opaque, Prompt
from shadowloop.records.runs import AS_SHOWN, Run, Step, ToolCall
from shadowloop.sdk.candidate.protocol import RecordedCall, TurnRequest
from shadowloop.sdk.tracing.snapshots import split_return_kind
from shadowloop.server.candidates.prompt_edits import instructions_of
from shadowloop.server.candidates.requests import KEPT_ELSEWHERE, SkipReason
from shadowloop.server.checks.effects import classify_call
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.root import AgentConfig, Config
from shadowloop.server.facts.outcomes import NO_PROMPT
from shadowloop.server.normalize.steps import ToolCallMatcher

NO_MESSAGE = "no user message came before these steps"
UNFINISHED = "the reference did not finish the turn"
GOES_ON = "the run goes on with a turn that began before it"

# A gap in the request's tools or parameters does not matter here: the candidate has its own.
_HARMLESS_GAPS = ("which is never recorded", "JSON schema")


@dataclass(frozen=True, slots=True)
class LiveTurn:
    """The steps of a recorded run that answered one user message."""

    steps: Sequence[Step]
    delegated: Sequence[ToolCall]
    """The tool calls that sub-agents made during the turn."""
    is_last: bool

    @property
    def step_id(self) -> str:
        """The id of the first step, which identifies the turn."""
        return self.steps[0].step_id

    @property
    def opening(self) -> Step:
        """The step whose prompt is the conversation: not a router's, nor a tool's own."""
        own = [step for step in self.steps if step.prompt and not step.in_tool] or [self.steps[0]]
        with_tools = (step for step in own if step.offers_tools)
        return next(with_tools, None) or max(own, key=lambda step: step.turn or 0)


def split_turns(run: Run, trace_runs: Sequence[Run]) -> list[LiveTurn]:
    """Return the turns of a run. Its sub-agents are looked for among `trace_runs`."""
    groups: list[list[Step]] = []
    steps_with_calls = {call.step for call in run.calls}
    before: Step | None = None
    for step in run.steps:
        if not groups or (before and _opens_turn(step, before, before.number in steps_with_calls)):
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
    """Return the index of the newest message that opens a turn, if there is one."""
    indexes = (index for index in reversed(range(len(messages))) if messages[index].opens_turn)
    return next(indexes, None)


def build_turn_request(
    run: Run, turn: LiveTurn, candidate: Candidate, config: Config
) -> TurnRequest | SkipReason:
    """Return the request that gives a candidate this turn, or why there can be none."""
    prompt = turn.opening.prompt
    if prompt is None:
        return SkipReason(NO_PROMPT)
    if reason := next(gaps(run, turn, prompt), None):
        return SkipReason(reason)
    newest = last_user_message(prompt.messages)
    if newest is None:
        return SkipReason(NO_MESSAGE)

    earlier = prompt.messages[:newest]
    system = instructions_of(earlier)
    agent = config.agent(run.agent)
    links = [step.link for step in run.steps if step.link]
    return turn_request_for(
        candidate,
        agent,
        config,
        (*run.calls, *turn.delegated),
        history=list(dump_messages(earlier[len(system) :])),
        message=prompt.messages[newest].text,
        context=parse_json(run.context),
        instructions="\n\n".join(message.text for message in system) or None,
        recorded=list(_recorded_calls(run, turn, earlier, agent)),
        live_ids=sorted({link.conversation for link in links if link.conversation}),
        effects=dict(run.declared_effects),
    )


def turn_request_for(
    candidate: Candidate, agent: AgentConfig, config: Config, calls: Iterable[ToolCall], **turn: Any
) -> TurnRequest:
    """Return a turn request with the settings of the candidate and its agent.

    Args:
        calls: Recorded calls, which show how each tool returns its results.
        turn: The fields of `TurnRequest` that no setting gives.
    """
    return_kinds = ((call.tool, split_return_kind(call.result_type)[0]) for call in calls)
    return TurnRequest(
        manners={tool: kind for tool, kind in return_kinds if kind},
        prices=config.prices,
        **{
            name: getattr(agent, name)
            for name in TurnRequest.model_fields.keys() & AgentConfig.model_fields
        },
        **candidate.model_dump(include=set(TurnRequest.model_fields)),
        **turn,
    )


def gaps(run: Run, turn: LiveTurn, prompt: Prompt) -> Iterator[str]:
    """Yield each reason why the turn's recording is not enough to play it again."""
    if prompt.gap and not any(phrase in prompt.gap for phrase in _HARMLESS_GAPS):
        yield prompt.gap
    if turn.opening.link and turn.opening.link.continues:
        yield KEPT_ELSEWHERE
    if turn.is_last and run.status in ("error", "cancelled"):
        yield UNFINISHED
    if any(step.decision is None and step.error is None for step in turn.steps):
        yield "a reply of the reference was not captured"
    newest = last_user_message(prompt.messages)
    if newest is None:
        return
    if any(isinstance(part, (Image, Opaque)) for part in prompt.messages[newest].parts):
        yield "the user's message is not all text"
    if any(message.requests for message in prompt.messages[newest:]):
        yield GOES_ON


def recorded_from(during: Sequence[ToolCall], after: Sequence[ToolCall]) -> Iterator[RecordedCall]:
    """Yield the calls in and after a turn, each with the number of writes that came before it."""
    writes = 0
    for index, call in enumerate((*during, *after)):
        yield _as_recorded(call, index < len(during), writes)
        writes += _is_effective_write(call)


def recorded_before(latest_first: Iterable[ToolCall]) -> Iterator[RecordedCall]:
    """Yield the calls before a turn, back to the most recent write."""
    for call in latest_first:
        if _is_effective_write(call):
            break  # What was read before it may no longer hold.
        yield _as_recorded(call, False, 0)


def calls_in(history: Sequence[Message]) -> Sequence[ToolCall]:
    """Return the tool calls in a history, matched with their results."""
    matcher = ToolCallMatcher()
    for index, message in enumerate(history):
        for request in message.requests:
            matcher.requested(index, request)
        for result in message.results:
            matcher.answered(result)
    return matcher.calls()


def _opens_turn(step: Step, before: Step, previous_made_calls: bool) -> bool:
    """Return whether the user has spoken since the last reply, which is now in the history."""
    if step.in_tool or step.prompt is None or before.decision is None:
        return False
    if previous_made_calls and not before.decision.requests:
        return False  # A ReAct loop shows its model each result as a user message.
    messages = step.prompt.messages
    newest = last_user_message(messages)
    if newest is None or any(message.role == "assistant" for message in messages[newest:]):
        return False
    replies = [message for message in messages[:newest] if message.role == "assistant"]
    return bool(replies) and replies[-1].text.strip() == before.decision.text.strip()


def _sub_agents(run: Run, trace_runs: Sequence[Run]) -> Iterator[Run]:
    """Yield a run's sub-agents, except those inside a tool, whose result is replayed whole."""
    for other in trace_runs:
        if other.parent_run_id == run.run_id and not other.called_by_tool:
            yield other
            yield from _sub_agents(other, trace_runs)


def _recorded_calls(
    run: Run, turn: LiveTurn, history: Sequence[Message], agent: AgentConfig
) -> Iterator[RecordedCall]:
    """Yield the turn's calls, then the run's other calls, then those only its history shows."""
    first, last = turn.steps[0].number, turn.steps[-1].number
    with_effect = partial(classify_call, run=run, agent=agent)
    calls = [call for call in run.calls if call.origin != "tool"]
    during = [call for call in calls if first <= (call.step or 1) <= last]
    after = [call for call in calls if (call.step or 1) > last]
    # These are lazy, since the search backwards ends at the first write.
    before = (call for call in reversed(calls) if (call.step or 1) < first)
    shown = (replace(call, result_type=AS_SHOWN) for call in reversed(calls_in(history)))
    yield from recorded_from(
        [*map(with_effect, (*during, *turn.delegated))], [*map(with_effect, after)]
    )
    yield from recorded_before(map(with_effect, before))
    yield from recorded_before(map(with_effect, shown))


def _is_effective_write(call: ToolCall) -> bool:
    return call.effect == "write" and not call.failed and call.executed is not False


def _as_recorded(call: ToolCall, in_turn: bool, writes: int) -> RecordedCall:
    return RecordedCall(
        tool=call.tool,
        arguments=call.arguments,
        result=call.result,
        result_type=split_return_kind(call.result_type)[1],
        failed=bool(call.failed),
        effect=call.effect or "write",
        in_turn=in_turn,
        writes_before=writes,
    )
