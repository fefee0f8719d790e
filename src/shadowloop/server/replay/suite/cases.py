"""Conversion of stored trials into a suite's cases and their criteria."""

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
from shadowloop.rules.masking.discovery import PersonalValues
from shadowloop.server.candidates.prompt_edits import instructions_of
from shadowloop.server.candidates.requests import SkipReason, load_whole_runs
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
from shadowloop.server.replay.suite.anonymising import discover
from shadowloop.server.replay.suite.traffic import StoredCase, StoredTrial

WholeRuns = Mapping[str, tuple[Run, Trace]]
"""Runs with their whole prompts, each with its trace, by run id."""

# The limits allow for a slower or more expensive model, and for the variance of one recording.
_LIMIT_FACTOR, _MIN_SECONDS, _MIN_USD = 3, 10, 0.01
_IDENTIFIER = re.compile(r"(?<![\w-])(?=[\w-]{0,80}\d)[\w-]{4,80}")

# This many cases have their prompts in memory at once.
_BATCH_SIZE = 25


@dataclass(frozen=True)
class RecordedConversation:
    """A stored trial as a case without criteria.

    The duration and the cost are None unless they were recorded for the whole conversation.
    """

    trial: StoredTrial
    case: SuiteCase
    slowest_turn_s: float | None
    cost_usd: float | None


@dataclass(frozen=True)
class DraftCase:
    """A case that is not yet anonymised, and the personal values of all its trials."""

    stored_case: StoredCase
    """The stored case that it was built from."""
    case: SuiteCase
    personal: PersonalValues


def build_cases(
    warehouse: Warehouse,
    agent: AgentConfig,
    stored_cases: Sequence[StoredCase],
    personal_fields: frozenset[str],
) -> Iterator[DraftCase | SkipReason]:
    """Yield a draft for each stored case, or the reason why it cannot become a case."""
    for start in range(0, len(stored_cases), _BATCH_SIZE):
        batch = stored_cases[start : start + _BATCH_SIZE]
        traces = {trace for stored in batch for trial in stored.trials for trace in trial.trace_ids}
        loaded = load_whole_runs(warehouse, traces)
        yield from (
            _build_case(stored_case, loaded, agent, personal_fields) for stored_case in batch
        )


def tolerate_recorded_findings(case: SuiteCase, agent: AgentConfig) -> SuiteCase:
    """Return a case that tolerates the rules its own recording breaks, so that it passes."""
    order = (*agent.assertions.order, *case.criteria.order)
    assertions = agent.assertions.model_copy(update={"order": order})
    agent = agent.model_copy(update={"assertions": assertions})
    plan = TrialPlan(
        agent="", candidate="", definition="", case=case, condition=Condition(), trial=0, seed=0
    )
    empty_run = Run(
        "", "", "", 0, source="replay", labels=case.labels, declared_effects=case.effects
    )
    played = [_as_replayed_turn(turn, index) for index, turn in enumerate(case.turns)]
    evaluated = (
        evaluate_turn(plan, played[:index], turn, empty_run, agent)
        for index, turn in enumerate(played)
    )
    violated = {
        finding.rule
        for turn in evaluated
        for finding in turn.run.findings
        if not finding.is_warning
    }
    order_rules = {rule.name for rule in case.criteria.order}
    criteria = {
        "order": tuple(rule for rule in case.criteria.order if rule.name not in violated),
        "tolerated": tuple(
            sorted({*violated, *case.criteria.tolerated} - {*order_rules, *WARNING_RULES})
        ),
    }
    return case.model_copy(update={"criteria": case.criteria.model_copy(update=criteria)})


def _build_case(
    stored_case: StoredCase, loaded: WholeRuns, agent: AgentConfig, personal_fields: frozenset[str]
) -> DraftCase | SkipReason:
    trials = [trial for trial in stored_case.trials if loaded.keys() >= set(trial.run_ids)]
    results = [_read_conversation(trial, loaded, agent) for trial in trials]
    usable = [result for result in results if isinstance(result, RecordedConversation)]
    recorded = next((conversation for conversation in usable if conversation.trial.is_wanted), None)
    if recorded is None:
        reasons = (result for result in results if isinstance(result, SkipReason))
        return next(reasons, SkipReason("its runs are no longer in the store"))

    human = next((trial for trial in trials if trial.source == "human" and not trial.failed), None)
    operator_actions = None
    if human and human is not recorded.trial:
        operator_actions = _operators_calls(human, recorded.case, loaded, agent)
    others = [conversation.case for conversation in usable if conversation is not recorded]
    reads = tuple(_other_reads(recorded.case, others, agent))
    case = recorded.case.model_copy(update={"other_reads": reads})
    case = _with_criteria(replace(recorded, case=case), operator_actions)
    return DraftCase(stored_case, case, discover([case, *others], personal_fields))


def _read_conversation(
    trial: StoredTrial, loaded: WholeRuns, agent: AgentConfig
) -> RecordedConversation | SkipReason:
    """Return a stored trial as a conversation, or the reason why it cannot become a case."""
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
            continue  # The next prompt shows a greeting, or a message that got no answer.
        prompts.append(prompt)
        answered.append(turn)
        if GOES_ON in found and turns:
            turns[-1] = turns[-1].model_copy(update={"steps": (*turns[-1].steps, *steps)})
            continue
        if GOES_ON in found:
            return SkipReason(GOES_ON)
        if not turns:
            greeting, turns = _unrecorded_turns(prompt.messages[:newest], run, agent)
            is_whole = not turns
        user_text = _user_text(prompt.messages[: newest + 1])
        turns.append(CaseTurn(user=user_text, context=parse_json(run.context), steps=steps))
    if not turns:
        is_spoken_to = any(step.turn for run in runs for step in run.steps)
        return SkipReason("the agent gave no answer" if is_spoken_to else NO_MESSAGE)

    acting = next((prompt for prompt in prompts if prompt.tools), prompts[0])
    system = instructions_of(acting.messages)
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


def _with_criteria(
    recorded: RecordedConversation, operator_actions: Sequence[CaseCall] | None
) -> SuiteCase:
    """Return a case whose criteria expect what was recorded.

    `operator_actions` is what people did in the same case, which takes precedence over what the
    agent did.
    """
    case, trial = recorded.case, recorded.trial
    hands_off = _hands_off(list(case.calls))
    expected: Sequence[CaseCall] | None
    if operator_actions is not None:
        expected, note = operator_actions, "The expected writes are those of the operators."
        # Operators seldom hand off, so the absence of a handoff says little.
        handoff = True if _hands_off(operator_actions) else None if hands_off else False
    elif trial.failed:
        expected, handoff = None, None
        note = "The recorded run failed. Fill in `writes` and `handoff`, which are not checked."
    else:
        expected, handoff = list(case.calls), hands_off
        is_known = trial.success or trial.source == "human"
        note = "" if is_known else "Nobody marked the recorded run as right. Check its writes."

    seconds, cost = recorded.slowest_turn_s, recorded.cost_usd
    criteria = Criteria(
        writes=None if expected is None else tuple(_expected_writes(expected)),
        handoff=handoff,
        order=() if trial.failed else tuple(_order_rules(case)),
        tolerated=tuple(trial.broken),
        max_turn_seconds=round(max(_LIMIT_FACTOR * seconds, _MIN_SECONDS), 1) if seconds else None,
        max_cost_usd=round(max(_LIMIT_FACTOR * cost, _MIN_USD), 4) if cost else None,
    )
    return case.model_copy(update={"criteria": criteria, "note": note})


def _case_calls(calls: Iterable[ToolCall], run: Run, agent: AgentConfig) -> Iterator[CaseCall]:
    """Yield a run's calls as a case's calls.

    One that never ran counts as failed, since it changed nothing.
    """
    for call in (classify_call(raw, run, agent) for raw in calls if raw.origin != "tool"):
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
    """Return a turn's steps, without a router's or a tool's own, which the user never saw."""
    numbers = {step.number for step in turn.steps}
    remaining = [call for call in run.calls if (call.step or 1) in numbers]
    remaining += [
        replace(call, origin="application") for call in turn.delegated if call.origin != "tool"
    ]
    steps = []
    for step in turn.steps:
        if step.in_tool or step.decision is None:
            continue
        if step.number >= turn.opening.number or step.decision.requests:
            step_calls = [call for call in remaining if (call.step or 1) <= step.number]
            remaining = [call for call in remaining if (call.step or 1) > step.number]
            calls = tuple(_case_calls(step_calls, run, agent))
            steps.append(CaseStep(says=step.decision.text, calls=calls))
    if steps and remaining:
        calls = (*steps[-1].calls, *_case_calls(remaining, run, agent))
        steps[-1] = steps[-1].model_copy(update={"calls": calls})
    return tuple(step for step in steps if step.says or step.calls)


def _unrecorded_turns(
    history: Sequence[Message], run: Run, agent: AgentConfig
) -> tuple[str, list[CaseTurn]]:
    """Return the greeting and the turns that are known only from the first recorded prompt."""
    shown = [replace(call, result_type=AS_SHOWN) for call in calls_in(history)]
    turns: list[tuple[str, list[CaseStep]]] = [("", [])]
    for index, message in enumerate(history):
        if message.role != "assistant":
            continue
        if user_text := _user_text(history[:index]):
            turns.append((user_text, []))
        calls = _case_calls((call for call in shown if call.step == index), run, agent)
        turns[-1][1].append(CaseStep(says=message.text, calls=tuple(calls)))
    greeting = "\n\n".join(step.says for step in turns[0][1] if step.says)
    return greeting, [
        CaseTurn(user=user_text, steps=tuple(steps)) for user_text, steps in turns[1:]
    ]


def _user_text(messages: Sequence[Message]) -> str:
    """Return everything that the user has said since the agent's last message."""
    since = takewhile(lambda message: message.role != "assistant", reversed(messages))
    return "\n\n".join(reversed([message.text for message in since if message.opens_turn]))


def _tools(runs: Sequence[Run]) -> dict[str, dict[str, Any]]:
    steps = (step for run in runs for step in run.steps if not step.in_tool)
    texts = dict.fromkeys(step.prompt.tools for step in steps if step.prompt)
    tools = (tool for text in texts for tool in items(parse_json(text)) if isinstance(tool, dict))
    # A hosted tool would act on production.
    functions = (
        {key: tool[key] for key in tool if key != "annotations"}  # No candidate is sent those.
        for tool in tools
        if tool.get("type", "function") == "function"
    )
    return {name: tool for tool in functions if isinstance(name := tool.get("name"), str) and name}


def _seconds(turn: LiveTurn) -> float | None:
    lengths = [step.duration_s for step in turn.steps if not step.in_tool]
    return None if None in lengths else sum(filter(None, lengths))


def _hands_off(calls: Sequence[CaseCall]) -> bool:
    return any(call.effect == "handoff" and not call.failed for call in calls)


def _expected_writes(calls: Sequence[CaseCall]) -> Iterator[NamedCall]:
    for call in calls:
        if call.effect == "write" and not call.failed:
            arguments = ANY_ARGUMENTS if call.arguments is None else call.arguments
            yield NamedCall(tool=call.tool, arguments=arguments)


def _order_rules(case: SuiteCase) -> Iterator[Order]:
    """Yield a rule for each write that used an id which came from a read and not from the user.

    Any read that gave the id satisfies the rule. The order of other calls is not constrained.
    """
    user_identifiers: set[str] = set()
    sources: dict[str, set[str]] = {}
    written: set[str] = set()
    elsewhere = [(call.tool, set(_identifiers_in(call))) for call in case.other_reads]
    for turn in case.turns:
        user_identifiers.update(_IDENTIFIER.findall(turn.user))
        for call in (call for call in turn.calls if call.by_model):
            if call.effect == "read":
                for value in _identifiers_in(call):
                    sources.setdefault(value, set()).add(call.tool)
            elif call.effect == "write" and call.tool not in written:
                written.add(call.tool)
                needed = set(_IDENTIFIER.findall(call.arguments_text)) - user_identifiers
                if first := {tool for value in needed for tool in sources.get(value, ())}:
                    first.update(tool for tool, values in elsewhere if values & needed)
                    name = f"read_first_{len(written)}"
                    yield Order(first=sorted(first), then=call.tool, name=name)


def _identifiers_in(read: CaseCall) -> list[str]:
    return [] if read.failed else _IDENTIFIER.findall(read.result or "")


def _as_replayed_turn(turn: CaseTurn, index: int) -> ReplayedTurn:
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
        number=index,
        cue=UserTurn(message=turn.user, anchor=index),
        reply=turn.steps[-1].says if turn.steps else "",
        play=TurnTrace(steps=steps, calls=calls),
        started_ns=0,
        ended_ns=0,
    )


def _operators_calls(
    trial: StoredTrial, case: SuiteCase, loaded: WholeRuns, agent: AgentConfig
) -> list[CaseCall]:
    """Return the calls that operators made in a trial, matched to the case's tools."""
    calls: list[CaseCall] = []
    for run, *_ in (loaded[run_id] for run_id in trial.run_ids):
        run_calls = run.calls
        if run.operator_decisions:
            agent_calls = [comparable(call.tool, call.arguments_text, agent) for call in case.calls]
            tools = defined_arguments(json.dumps(case.tools))
            defined = [(tool, name) for tool, names in tools.items() for name in names]
            run_calls = operator_calls(
                match_columns(run.operator_decisions, agent_calls, defined).actions
            )
        calls += _case_calls(run_calls, run, agent)
    return calls


def _other_reads(
    case: SuiteCase, others: Sequence[SuiteCase], agent: AgentConfig
) -> Iterator[CaseCall]:
    """Yield further reads from a case's other trials.

    Only those before a trial's first write count, because a write changes what later reads return.
    """
    known = {comparable(call.tool, call.arguments_text, agent) for call in case.calls}
    for other in others:
        for call in other.calls:
            if call.effect == "write" and not call.failed:
                break
            form = comparable(call.tool, call.arguments_text, agent)
            if call.effect == "read" and call.result is not None and form not in known:
                known.add(form)
                yield call
