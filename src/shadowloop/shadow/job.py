"""A live turn to the job that has a candidate play it, or the reason why it cannot."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from shadowloop.assembly.ledger import Ledger
from shadowloop.records.candidates import Candidate
from shadowloop.records.config import Agent, Config
from shadowloop.records.formats.values import parse_json
from shadowloop.records.messages import Image, Message, Opaque, Prompt
from shadowloop.records.outcomes import NO_PROMPT
from shadowloop.records.runs import AS_SHOWN, Run, ToolCall
from shadowloop.rules.effects import judge_call
from shadowloop.sdk.shadowing.jobs import Job, Recorded
from shadowloop.sdk.shapes import split_manner
from shadowloop.shadow.request import KEPT_ELSEWHERE, SYSTEM_ROLES, Unaskable, openai_messages
from shadowloop.shadow.turns import LiveTurn, last_user_message

NO_MESSAGE = "no user message came before these steps"
UNFINISHED = "the reference did not finish the turn"
GOES_ON = "the run goes on with a turn that began before it"

# A gap in the request's tools or parameters does not matter here: the candidate has its own.
_GAPS_BESIDE_THE_HISTORY = ("which is never recorded", "JSON schema")


def build_job(run: Run, turn: LiveTurn, candidate: Candidate, config: Config) -> Job | Unaskable:
    prompt = turn.opening.prompt
    if prompt is None:
        return Unaskable(NO_PROMPT)
    if reason := next(gaps(run, turn, prompt), None):
        return Unaskable(reason)
    newest = last_user_message(prompt.messages)
    if newest is None:
        return Unaskable(NO_MESSAGE)

    earlier = prompt.messages[:newest]
    system = list(itertools.takewhile(lambda message: message.role in SYSTEM_ROLES, earlier))
    agent = config.agent(run.agent)
    links = [step.link for step in run.steps if step.link]
    return job_for(
        candidate,
        agent,
        config,
        (*run.calls, *turn.delegated),
        history=list(openai_messages(earlier[len(system) :])),
        message=prompt.messages[newest].text,
        context=parse_json(run.context),
        instructions="\n\n".join(message.text for message in system) or None,
        recorded=list(_recording(run, turn, earlier, agent)),
        live_ids=sorted({link.conversation for link in links if link.conversation}),
        effects=dict(run.declared_effects),
    )


def job_for(
    candidate: Candidate, agent: Agent, config: Config, calls: Iterable[ToolCall], **turn: Any
) -> Job:
    """`turn` has the fields that no setting gives. `calls` show how each tool gives its results."""
    manners = ((call.tool, split_manner(call.result_type)[0]) for call in calls)
    return Job(
        manners={tool: manner for tool, manner in manners if manner},
        prices=config.prices,
        **{name: getattr(agent, name) for name in Job.model_fields.keys() & Agent.model_fields},
        **candidate.model_dump(include=set(Job.model_fields)),
        **turn,
    )


def gaps(run: Run, turn: LiveTurn, prompt: Prompt) -> Iterator[str]:
    if prompt.gap and not any(mark in prompt.gap for mark in _GAPS_BESIDE_THE_HISTORY):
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


def _recording(
    run: Run, turn: LiveTurn, history: Sequence[Message], agent: Agent
) -> Iterator[Recorded]:
    """The turn's own calls, then the run's other calls, then those that only its history shows."""
    first, last = turn.steps[0].number, turn.steps[-1].number
    judged = partial(judge_call, run=run, agent=agent)
    calls = [call for call in run.calls if call.origin != "tool"]
    during = [call for call in calls if first <= (call.step or 1) <= last]
    after = [call for call in calls if (call.step or 1) > last]
    # Lazily, since the search backwards ends at the first write.
    before = (call for call in reversed(calls) if (call.step or 1) < first)
    shown = (replace(call, result_type=AS_SHOWN) for call in reversed(calls_in(history)))
    yield from recorded_from([*map(judged, (*during, *turn.delegated))], [*map(judged, after)])
    yield from recorded_before(map(judged, before))
    yield from recorded_before(map(judged, shown))


def recorded_from(during: Sequence[ToolCall], after: Sequence[ToolCall]) -> Iterator[Recorded]:
    writes = 0
    for place, call in enumerate((*during, *after)):
        yield _as_recorded(call, place < len(during), writes)
        writes += _changed_the_world(call)


def recorded_before(latest_first: Iterable[ToolCall]) -> Iterator[Recorded]:
    for call in latest_first:
        if _changed_the_world(call):
            break  # what was read before it may no longer hold
        yield _as_recorded(call, False, 0)


def _changed_the_world(call: ToolCall) -> bool:
    return call.effect == "write" and not call.failed and call.executed is not False


def _as_recorded(call: ToolCall, in_turn: bool, writes: int) -> Recorded:
    return Recorded(
        tool=call.tool,
        arguments=call.arguments,
        result=call.result,
        result_type=split_manner(call.result_type)[1],
        failed=bool(call.failed),
        effect=call.effect or "write",
        in_turn=in_turn,
        writes_before=writes,
    )


def calls_in(history: Sequence[Message]) -> Sequence[ToolCall]:
    ledger = Ledger()
    for place, message in enumerate(history):
        for request in message.requests:
            ledger.requested(place, request)
        for result in message.results:
            ledger.answered(result)
    return ledger.calls()
