"""What a trial of a case must do, as far as the recording can tell."""

import re
from collections.abc import Iterator, Sequence

from shadowloop.records.config import Agent
from shadowloop.records.plays import Play, PlayedCall, PlayedStep
from shadowloop.records.preconditions import Order
from shadowloop.records.replays import Condition, Cue, Plan, ReplayedTurn
from shadowloop.records.rule_names import WARNING_RULES
from shadowloop.records.runs import Run
from shadowloop.records.suites import Case, CaseCall, CaseTurn, Criteria, NamedCall
from shadowloop.replay.suite.conversations import Conversation
from shadowloop.rules.comparison import ANY_ARGUMENTS
from shadowloop.rules.replay.turns import judge_turn

# Room for a slower or dearer model, and for the spread of one recording.
_LEEWAY, _LEAST_SECONDS, _LEAST_USD = 3, 10, 0.01
_IDENTIFIER = re.compile(r"(?<![\w-])(?=[\w-]{0,80}\d)[\w-]{4,80}")


def with_criteria(recorded: Conversation, by_people: Sequence[CaseCall] | None) -> Case:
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
        max_turn_seconds=round(max(_LEEWAY * seconds, _LEAST_SECONDS), 1) if seconds else None,
        max_cost_usd=round(max(_LEEWAY * cost, _LEAST_USD), 4) if cost else None,
    )
    return case.model_copy(update={"criteria": criteria, "note": note})


def tolerating_itself(case: Case, agent: Agent) -> Case:
    """Judge the recording as a trial will be: without the rules that it breaks, it passes."""
    order = (*agent.assertions.order, *case.criteria.order)
    assertions = agent.assertions.model_copy(update={"order": order})
    agent = agent.model_copy(update={"assertions": assertions})
    plan = Plan(
        agent="", candidate="", definition="", case=case, condition=Condition(), trial=0, seed=0
    )
    blank = Run("", "", "", 0, source="replay", labels=case.labels, declared_effects=case.effects)
    played = [_as_played(turn, place) for place, turn in enumerate(case.turns)]
    judged = (judge_turn(plan, played[:n], turn, blank, agent) for n, turn in enumerate(played))
    broken = {
        finding.rule for turn in judged for finding in turn.run.findings if not finding.is_warning
    }
    derived = {rule.name for rule in case.criteria.order}
    criteria = {
        "order": tuple(rule for rule in case.criteria.order if rule.name not in broken),
        "tolerated": tuple(
            sorted({*broken, *case.criteria.tolerated} - {*derived, *WARNING_RULES})
        ),
    }
    return case.model_copy(update={"criteria": case.criteria.model_copy(update=criteria)})


def _hands_off(calls: Sequence[CaseCall]) -> bool:
    return any(call.effect == "handoff" and not call.failed for call in calls)


def _writes(calls: Sequence[CaseCall]) -> Iterator[NamedCall]:
    for call in calls:
        if call.effect == "write" and not call.failed:
            arguments = ANY_ARGUMENTS if call.arguments is None else call.arguments
            yield NamedCall(tool=call.tool, arguments=arguments)


def _order(case: Case) -> Iterator[Order]:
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
    steps = tuple(PlayedStep(None, 0, 0, offers_tools=True, text=step.says) for step in turn.steps)
    calls = tuple(
        PlayedCall(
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
        cue=Cue(message=turn.user, anchor=place),
        reply=turn.steps[-1].says if turn.steps else "",
        play=Play(steps=steps, calls=calls),
        started_ns=0,
        ended_ns=0,
    )
