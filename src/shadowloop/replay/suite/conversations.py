"""A trial's runs to the conversation that a case holds, or the reason why they make none."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from shadowloop.assembly.pauses import join_resumed
from shadowloop.assembly.steps import known_total
from shadowloop.assembly.traces import Trace
from shadowloop.records.config import Agent
from shadowloop.records.formats.values import items, parse_json
from shadowloop.records.messages import Message, Prompt
from shadowloop.records.outcomes import NO_PROMPT
from shadowloop.records.runs import AS_SHOWN, Run, ToolCall
from shadowloop.records.suites import Case, CaseCall, CaseStep, CaseTurn
from shadowloop.replay.suite.traffic import Trial
from shadowloop.rules.effects import effect_of, judge_call
from shadowloop.shadow.job import GOES_ON, NO_MESSAGE, UNFINISHED, calls_in, gaps
from shadowloop.shadow.request import SYSTEM_ROLES, Unaskable
from shadowloop.shadow.turns import LiveTurn, last_user_message, split_turns

WholeRuns = Mapping[str, tuple[Run, Trace]]


@dataclass(frozen=True)
class Conversation:
    """`case` has no criteria yet. The figures are None unless they were recorded for all of it."""

    trial: Trial
    case: Case
    slowest_turn_s: float | None
    cost_usd: float | None


def read_conversation(trial: Trial, loaded: WholeRuns, agent: Agent) -> Conversation | Unaskable:
    runs = [loaded[run_id][0] for run_id in trial.run_ids]
    joined = join_resumed(runs)
    runs = [replace(run, calls=joined.get(run.run_id, run.calls)) for run in runs]
    live = [(run, turn) for run in runs for turn in split_turns(run, loaded[run.run_id][1].runs)]
    if not live:
        return Unaskable("no model call was recorded")

    prompts: list[Prompt] = []
    turns: list[CaseTurn] = []
    answered: list[LiveTurn] = []
    greeting, is_whole = "", True
    for run, turn in live:
        prompt = turn.opening.prompt
        if prompt is None:
            return Unaskable(NO_PROMPT)
        found = list(gaps(run, turn, prompt))
        if reason := next((gap for gap in found if gap not in (UNFINISHED, GOES_ON)), None):
            return Unaskable(reason)
        newest = last_user_message(prompt.messages)
        steps = _steps(run, turn, agent)
        if newest is None or not steps:
            continue  # a greeting is in the next prompt, and so is a message that got no answer
        prompts.append(prompt)
        answered.append(turn)
        if GOES_ON in found and turns:
            turns[-1] = turns[-1].model_copy(update={"steps": (*turns[-1].steps, *steps)})
            continue
        if GOES_ON in found:
            return Unaskable(GOES_ON)
        if not turns:
            greeting, turns = _shown_before(prompt.messages[:newest], run, agent)
            is_whole = not turns
        said = _users_words(prompt.messages[: newest + 1])
        turns.append(CaseTurn(user=said, context=parse_json(run.context), steps=steps))
    if not turns:
        is_spoken_to = any(step.turn for run in runs for step in run.steps)
        return Unaskable("the agent gave no answer" if is_spoken_to else NO_MESSAGE)

    acting = next((prompt for prompt in prompts if prompt.tools), prompts[0])
    system = takewhile(lambda message: message.role in SYSTEM_ROLES, acting.messages)
    tools = _tools(runs)
    called = {call.tool for turn in turns for call in turn.calls}
    declared = {tool: effect for run in runs for tool, effect in run.declared_effects.items()}
    offered = {name: effect_of(name, runs[0], agent) for name in tools} | declared
    case = Case(
        id=trial.trial_id,
        run_id=trial.trial_id,
        labels={name: value for run in runs for name, value in run.labels.items()},
        instructions="\n\n".join(message.text for message in system) or None,
        tools=tuple(tools.values()),
        greeting=greeting,
        turns=tuple(turns),
        other_effects={name: offered[name] for name in sorted(offered.keys() - called)},
    )
    if not is_whole or trial.source == "human":
        return Conversation(trial, case, None, None)
    seconds = [_seconds(turn) for turn in answered]
    slowest = None if None in seconds else max(filter(None, seconds), default=None)
    cost = known_total([step.cost_usd for turn in answered for step in turn.steps])
    return Conversation(trial, case, slowest, cost)


def case_calls(calls: Iterable[ToolCall], run: Run, agent: Agent) -> Iterator[CaseCall]:
    """A call that never ran counts as failed, since it changed nothing."""
    for call in (judge_call(each, run, agent) for each in calls if each.origin != "tool"):
        parsed = parse_json(call.arguments)
        yield CaseCall(
            tool=call.tool,
            arguments=parsed if isinstance(parsed, dict) else call.arguments,
            result=call.result,
            result_type=call.result_type,
            effect=call.effect or "write",
            failed=bool(call.failed) or call.executed is False,
            by_model=call.origin == "model",
        )


def _steps(run: Run, turn: LiveTurn, agent: Agent) -> tuple[CaseStep, ...]:
    """Not those of a router or of a tool's own model, which the user never heard."""
    numbers = {step.number for step in turn.steps}
    left = [call for call in run.calls if (call.step or 1) in numbers]
    left += [
        replace(call, origin="application") for call in turn.delegated if call.origin != "tool"
    ]
    steps = []
    for step in turn.steps:
        if step.in_tool or step.decision is None:
            continue
        if step.number >= turn.opening.number or step.decision.requests:
            own = [call for call in left if (call.step or 1) <= step.number]
            left = [call for call in left if (call.step or 1) > step.number]
            calls = tuple(case_calls(own, run, agent))
            steps.append(CaseStep(says=step.decision.text, calls=calls))
    if steps and left:
        calls = (*steps[-1].calls, *case_calls(left, run, agent))
        steps[-1] = steps[-1].model_copy(update={"calls": calls})
    return tuple(step for step in steps if step.says or step.calls)


def _shown_before(history: Sequence[Message], run: Run, agent: Agent) -> tuple[str, list[CaseTurn]]:
    """The greeting, and the turns that only the first recorded prompt knows of."""
    shown = [replace(call, result_type=AS_SHOWN) for call in calls_in(history)]
    turns: list[tuple[str, list[CaseStep]]] = [("", [])]
    for place, message in enumerate(history):
        if message.role != "assistant":
            continue
        if said := _users_words(history[:place]):
            turns.append((said, []))
        calls = case_calls((call for call in shown if call.step == place), run, agent)
        turns[-1][1].append(CaseStep(says=message.text, calls=tuple(calls)))
    greeting = "\n\n".join(step.says for step in turns[0][1] if step.says)
    return greeting, [CaseTurn(user=said, steps=tuple(steps)) for said, steps in turns[1:]]


def _users_words(messages: Sequence[Message]) -> str:
    """All that the user has said since the agent last did."""
    since = takewhile(lambda message: message.role != "assistant", reversed(messages))
    return "\n\n".join(reversed([message.text for message in since if message.opens_turn]))


def _tools(runs: Sequence[Run]) -> dict[str, dict[str, Any]]:
    steps = (step for run in runs for step in run.steps if not step.in_tool)
    texts = dict.fromkeys(step.prompt.tools for step in steps if step.prompt)
    tools = (tool for text in texts for tool in items(parse_json(text)) if isinstance(tool, dict))
    # A hosted tool would act on production.
    own = (tool for tool in tools if tool.get("type", "function") == "function")
    return {name: tool for tool in own if isinstance(name := tool.get("name"), str) and name}


def _seconds(turn: LiveTurn) -> float | None:
    lengths = [step.duration_s for step in turn.steps if not step.in_tool]
    return None if None in lengths else sum(filter(None, lengths))
