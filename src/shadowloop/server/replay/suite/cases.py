"""Turning stored trials into a suite's cases and their criteria."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from shadowloop.formats.values import items, parse_json
from shadowloop.records.messages import Message, Prompt
from shadowloop.records.preconditions import Order
from shadowloop.records.runs import (
    AS_SHOWN,
    WARNING_RULES,
    Run,
    ToolCall,
    TurnCall,
    TurnStep,
    TurnTrace,
)
from shadowloop.rules.comparison.calls import ANY_ARGUMENTS, comparable
from shadowloop.server.candidates.requests import SYSTEM_ROLES, SkipReason, load_whole_runs
from shadowloop.server.candidates.turns import (
    GOES_ON,
    NO_MESSAGE,
    UNFINISHED,
    LiveTurn,
    calls_in,
    gaps,
    last_user_message,
    split_turns,
)
from shadowloop.server.checks.effects import classify_call, effect_of
from shadowloop.server.comparison.grading import evaluate_turn
from shadowloop.server.comparison.operators import defined_arguments, match_columns
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.outcomes import NO_PROMPT
from shadowloop.server.facts.replays import Condition, ReplayedTurn, TrialPlan, UserTurn
from shadowloop.server.facts.suites import (
    CaseCall,
    CaseStep,
    CaseTurn,
    Criteria,
    NamedCall,
    SuiteCase,
)
from shadowloop.server.normalize.live_runs import join_resumed
from shadowloop.server.normalize.steps import known_total
from shadowloop.server.pipeline.operators import operator_calls
from shadowloop.server.pipeline.traces import Trace
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.replay.suite.discovery import PersonalValues, discover
from shadowloop.server.replay.suite.traffic import StoredCase, StoredTrial

WholeRuns = Mapping[str, tuple[Run, Trace]]


@dataclass(frozen=True)
class RecordedConversation:
    """`case` has no criteria yet. The figures are None unless they were recorded for all of it."""

    trial: StoredTrial
    case: SuiteCase
    slowest_turn_s: float | None
    cost_usd: float | None


def read_conversation(
    trial: StoredTrial, loaded: WholeRuns, agent: AgentConfig
) -> RecordedConversation | SkipReason:
    runs = [loaded[run_id][0] for run_id in trial.run_ids]
    joined = join_resumed(runs)
    runs = [replace(run, calls=joined.get(run.run_id, run.calls)) for run in runs]
    live = [(run, turn) for run in runs for turn in split_turns(run, loaded[run.run_id][1].runs)]
    if not live:
        return SkipReason("no model call was recorded")

    prompts: list[Prompt] = []
    turns: list[CaseTurn] = []
    answered: list[LiveTurn] = []
    greeting, is_whole = "", True
    for run, turn in live:
        prompt = turn.opening.prompt
        if prompt is None:
            return SkipReason(NO_PROMPT)
        found = list(gaps(run, turn, prompt))
        if reason := next((gap for gap in found if gap not in (UNFINISHED, GOES_ON)), None):
            return SkipReason(reason)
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
            return SkipReason(GOES_ON)
        if not turns:
            greeting, turns = _shown_before(prompt.messages[:newest], run, agent)
            is_whole = not turns
        said = _users_words(prompt.messages[: newest + 1])
        turns.append(CaseTurn(user=said, context=parse_json(run.context), steps=steps))
    if not turns:
        is_spoken_to = any(step.turn for run in runs for step in run.steps)
        return SkipReason("the agent gave no answer" if is_spoken_to else NO_MESSAGE)

    acting = next((prompt for prompt in prompts if prompt.tools), prompts[0])
    system = takewhile(lambda message: message.role in SYSTEM_ROLES, acting.messages)
    tools = _tools(runs)
    called = {call.tool for turn in turns for call in turn.calls}
    declared = {tool: effect for run in runs for tool, effect in run.declared_effects.items()}
    offered = {name: effect_of(name, runs[0], agent) for name in tools} | declared
    case = SuiteCase(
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
        return RecordedConversation(trial, case, None, None)
    seconds = [_seconds(turn) for turn in answered]
    slowest = None if None in seconds else max(filter(None, seconds), default=None)
    cost = known_total([step.cost_usd for turn in answered for step in turn.steps])
    return RecordedConversation(trial, case, slowest, cost)


def case_calls(calls: Iterable[ToolCall], run: Run, agent: AgentConfig) -> Iterator[CaseCall]:
    """A call that never ran counts as failed, since it changed nothing."""
    for call in (classify_call(each, run, agent) for each in calls if each.origin != "tool"):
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


def _steps(run: Run, turn: LiveTurn, agent: AgentConfig) -> tuple[CaseStep, ...]:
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


def _shown_before(
    history: Sequence[Message], run: Run, agent: AgentConfig
) -> tuple[str, list[CaseTurn]]:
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


# Room for a slower or dearer model, and for the spread of one recording.
_LEEWAY, _MIN_SECONDS, _MIN_USD = 3, 10, 0.01
_IDENTIFIER = re.compile(r"(?<![\w-])(?=[\w-]{0,80}\d)[\w-]{4,80}")


def with_criteria(
    recorded: RecordedConversation, by_people: Sequence[CaseCall] | None
) -> SuiteCase:
    """`by_people` is what operators did in the same case, which outranks what the agent did."""
    case, trial = recorded.case, recorded.trial
    hands_off = _hands_off(list(case.calls))
    right: Sequence[CaseCall] | None
    if by_people is not None:
        right, note = by_people, "The expected writes are those of the operators."
        # People seldom hand off to people, so that they did not says little.
        handoff = True if _hands_off(by_people) else None if hands_off else False
    elif trial.failed:
        right, handoff = None, None
        note = "The recorded run failed. Fill in `writes` and `handoff`, which are not checked."
    else:
        right, handoff = list(case.calls), hands_off
        is_known = trial.success or trial.source == "human"
        note = "" if is_known else "Nobody marked the recorded run as right. Check its writes."

    seconds, cost = recorded.slowest_turn_s, recorded.cost_usd
    criteria = Criteria(
        writes=None if right is None else tuple(_writes(right)),
        handoff=handoff,
        order=() if trial.failed else tuple(_order(case)),
        tolerated=tuple(trial.broken),
        max_turn_seconds=round(max(_LEEWAY * seconds, _MIN_SECONDS), 1) if seconds else None,
        max_cost_usd=round(max(_LEEWAY * cost, _MIN_USD), 4) if cost else None,
    )
    return case.model_copy(update={"criteria": criteria, "note": note})


def tolerating_itself(case: SuiteCase, agent: AgentConfig) -> SuiteCase:
    """Judge the recording as a trial will be: without the rules that it breaks, it passes."""
    order = (*agent.assertions.order, *case.criteria.order)
    assertions = agent.assertions.model_copy(update={"order": order})
    agent = agent.model_copy(update={"assertions": assertions})
    plan = TrialPlan(
        agent="", candidate="", definition="", case=case, condition=Condition(), trial=0, seed=0
    )
    blank = Run("", "", "", 0, source="replay", labels=case.labels, declared_effects=case.effects)
    played = [_as_played(turn, place) for place, turn in enumerate(case.turns)]
    judged = (evaluate_turn(plan, played[:n], turn, blank, agent) for n, turn in enumerate(played))
    broken = {
        finding.rule for turn in judged for finding in turn.run.findings if not finding.is_warning
    }
    own = {rule.name for rule in case.criteria.order}
    criteria = {
        "order": tuple(rule for rule in case.criteria.order if rule.name not in broken),
        "tolerated": tuple(sorted({*broken, *case.criteria.tolerated} - {*own, *WARNING_RULES})),
    }
    return case.model_copy(update={"criteria": case.criteria.model_copy(update=criteria)})


def _hands_off(calls: Sequence[CaseCall]) -> bool:
    return any(call.effect == "handoff" and not call.failed for call in calls)


def _writes(calls: Sequence[CaseCall]) -> Iterator[NamedCall]:
    for call in calls:
        if call.effect == "write" and not call.failed:
            arguments = ANY_ARGUMENTS if call.arguments is None else call.arguments
            yield NamedCall(tool=call.tool, arguments=arguments)


def _order(case: SuiteCase) -> Iterator[Order]:
    """A write follows a read that gave it an id which the user had not. Any such read will do.

    The order of the other calls is the agent's own business.
    """
    said: set[str] = set()
    sources: dict[str, set[str]] = {}
    written: set[str] = set()
    elsewhere = [(call.tool, set(_identifiers_in(call))) for call in case.other_reads]
    for turn in case.turns:
        said.update(_IDENTIFIER.findall(turn.user))
        for call in (call for call in turn.calls if call.by_model):
            if call.effect == "read":
                for value in _identifiers_in(call):
                    sources.setdefault(value, set()).add(call.tool)
            elif call.effect == "write" and call.tool not in written:
                written.add(call.tool)
                needed = set(_IDENTIFIER.findall(call.arguments_text)) - said
                if first := {tool for value in needed for tool in sources.get(value, ())}:
                    first.update(tool for tool, values in elsewhere if values & needed)
                    name = f"read_first_{len(written)}"
                    yield Order(first=sorted(first), then=call.tool, name=name)


def _identifiers_in(read: CaseCall) -> list[str]:
    return [] if read.failed else _IDENTIFIER.findall(read.result or "")


def _as_played(turn: CaseTurn, place: int) -> ReplayedTurn:
    steps = tuple(TurnStep(None, 0, 0, offers_tools=True, text=step.says) for step in turn.steps)
    calls = tuple(
        TurnCall(
            number,
            call.tool,
            call.arguments_text,
            "recorded",
            call.result,
            call.failed,
            call.effect,
            "model" if call.by_model else "application",
        )
        for number, step in enumerate(turn.steps, start=1)
        for call in step.calls
    )
    return ReplayedTurn(
        number=place,
        cue=UserTurn(message=turn.user, anchor=place),
        reply=turn.steps[-1].says if turn.steps else "",
        play=TurnTrace(steps=steps, calls=calls),
        started_ns=0,
        ended_ns=0,
    )


_AT_ONCE = 25  # cases whose prompts are in memory


@dataclass(frozen=True)
class DraftCase:
    """A case that is not yet anonymised, and the personal values of all its trials."""

    prospect: StoredCase
    case: SuiteCase
    personal: PersonalValues


def build_cases(
    warehouse: Warehouse, agent: AgentConfig, prospects: Sequence[StoredCase], named: frozenset[str]
) -> Iterator[DraftCase | SkipReason]:
    for start in range(0, len(prospects), _AT_ONCE):
        batch = prospects[start : start + _AT_ONCE]
        traces = {trace for each in batch for trial in each.trials for trace in trial.trace_ids}
        loaded = load_whole_runs(warehouse, traces)
        yield from (_build(prospect, loaded, agent, named) for prospect in batch)


def _build(
    prospect: StoredCase, loaded: WholeRuns, agent: AgentConfig, named: frozenset[str]
) -> DraftCase | SkipReason:
    trials = [trial for trial in prospect.trials if loaded.keys() >= set(trial.run_ids)]
    read = [read_conversation(trial, loaded, agent) for trial in trials]
    usable = [each for each in read if isinstance(each, RecordedConversation)]
    recorded = next((each for each in usable if each.trial.is_wanted), None)
    if recorded is None:
        reasons = (each for each in read if isinstance(each, SkipReason))
        return next(reasons, SkipReason("its runs are no longer in the store"))

    human = next((t for t in trials if t.source == "human" and not t.failed), None)
    by_people = None
    if human and human is not recorded.trial:
        by_people = _operators_calls(human, recorded.case, loaded, agent)
    others = [each.case for each in usable if each is not recorded]
    reads = tuple(_other_reads(recorded.case, others, agent))
    case = recorded.case.model_copy(update={"other_reads": reads})
    case = with_criteria(replace(recorded, case=case), by_people)
    return DraftCase(prospect, case, discover([case, *others], named))


def _operators_calls(
    trial: StoredTrial, case: SuiteCase, loaded: WholeRuns, agent: AgentConfig
) -> list[CaseCall]:
    calls: list[CaseCall] = []
    for run, *_ in (loaded[run_id] for run_id in trial.run_ids):
        own = run.calls
        if run.unmatched_decisions:
            seen = [comparable(call.tool, call.arguments_text, agent) for call in case.calls]
            tools = defined_arguments(json.dumps(case.tools))
            defined = [(tool, name) for tool, names in tools.items() for name in names]
            own = operator_calls(match_columns(run.unmatched_decisions, seen, defined).actions)
        calls += case_calls(own, run, agent)
    return calls


def _other_reads(
    case: SuiteCase, others: Sequence[SuiteCase], agent: AgentConfig
) -> Iterator[CaseCall]:
    """Only from before a trial's first write, after which its world is not this case's."""
    known = {comparable(call.tool, call.arguments_text, agent) for call in case.calls}
    for other in others:
        for call in other.calls:
            if call.effect == "write" and not call.failed:
                break
            form = comparable(call.tool, call.arguments_text, agent)
            if call.effect == "read" and call.result is not None and form not in known:
                known.add(form)
                yield call
