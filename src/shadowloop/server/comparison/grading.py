"""Grading of a replay's turns and trials against their case's criteria."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from shadowloop.formats.values import json_text
from shadowloop.records.faults import GRACEFUL, FaultOutcome
from shadowloop.records.messages import Message, PromptView, Text, ToolRequest, ToolResult
from shadowloop.records.runs import CROSSTALK, RULES, Run, ToolCall, seconds_between
from shadowloop.rules.breakers.monitor import BreakerState, find_trips
from shadowloop.rules.comparison.arguments import matches
from shadowloop.rules.comparison.calls import Call, comparable, is_same_call, unequal_calls
from shadowloop.rules.faults import subject_of, writes_made
from shadowloop.rules.tool_calls import has_worked
from shadowloop.server.checks.effects import classify_call, to_step, to_tool_call
from shadowloop.server.checks.identifiers import identifier_keys
from shadowloop.server.checks.runner import merge_blocked
from shadowloop.server.checks.shadows import check_replay_turn
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.replays import EMPTY_REPLY, ReplayedTurn, TrialPlan, UserTurn
from shadowloop.server.facts.suites import CaseCall, CaseStep, CaseTurn, Criteria, SuiteCase


def turns_before(case: SuiteCase, played: Sequence[ReplayedTurn], cue: UserTurn) -> list[CaseTurn]:
    """Before an anchor the agent's side is the recorded one, and the user's as it was cued."""
    if cue.anchor is not None:
        cued = {turn.cue.anchor: turn.cue.message for turn in played}
        return [
            turn.model_copy(update={"user": cued[place]}) if place in cued else turn
            for place, turn in enumerate(case.turns[: cue.anchor])
        ]
    return [*map(as_case_turn, played)]


def history_before(case: SuiteCase, played: Sequence[ReplayedTurn], cue: UserTurn) -> list[Message]:
    history = [Message("assistant", (Text(case.greeting),))] if case.greeting else []
    for turn in turns_before(case, played, cue):
        history.append(Message("user", (Text(turn.user),)))
        for step in turn.steps:
            history += _messages(step, len(history))
    return history


def as_case_turn(turn: ReplayedTurn) -> CaseTurn:
    """The candidate's own turn. What its entry returned is what the user was told."""
    steps = [
        CaseStep(
            says=step.text,
            calls=tuple(
                CaseCall(
                    tool=call.tool,
                    arguments=call.arguments or "{}",
                    result=call.result,
                    failed=call.failed,
                )
                for call in turn.play.calls
                if call.step == number and call.origin == "model" and call.answer != "none"
            ),
        )
        for number, step in enumerate(turn.play.steps, start=1)
    ]
    if turn.reply and steps and not steps[-1].calls:
        steps.pop()
    said = [CaseStep(says=turn.reply)] if turn.reply else []
    return CaseTurn(user=turn.cue.message, steps=(*steps, *said))


def _messages(step: CaseStep, place: int) -> Iterator[Message]:
    calls = {
        f"call_{place}_{index}": call for index, call in enumerate(step.calls) if call.by_model
    }
    requests = [ToolRequest(key, call.tool, call.arguments_text) for key, call in calls.items()]
    if step.says or requests:
        yield Message("assistant", (*([Text(step.says)] if step.says else []), *requests))
    for key, call in calls.items():
        yield Message("tool", (ToolResult(key, call.result or "", call.failed),))


@dataclass(frozen=True, slots=True)
class EvaluatedTurn:
    """`run` holds this turn alone, with its findings, and its steps numbered as in the trial.

    `depth` counts the user's messages, and `steps_before` the steps in the history. `recorded`
    are the calls of the recorded turn that it stands for, if it has an anchor.
    """

    played: ReplayedTurn
    run: Run
    depth: int
    steps_before: int
    writes: Sequence[Call]
    recorded: Sequence[CaseCall] | None
    recorded_writes: Sequence[Call] | None

    @property
    def duration_s(self) -> float:
        return seconds_between(self.played.started_ns, self.played.ended_ns) or 0.0

    @property
    def faulted(self) -> list[ToolCall]:
        return [call for call in self.run.calls if call.fault]


def evaluate_turn(
    plan: TrialPlan,
    earlier: Sequence[ReplayedTurn],
    turn: ReplayedTurn,
    blank: Run,
    agent: AgentConfig,
) -> EvaluatedTurn:
    """`blank` is the trial's run, less its steps and calls."""
    case, cue, play = plan.case, turn.cue, turn.play
    before = sum(len(each.play.steps) for each in earlier)
    history = [*history_before(case, earlier, cue), Message("user", (Text(cue.message),))]
    depth = sum(message.opens_turn for message in history)

    calls = [to_tool_call(each, before, executed=each.answer == "live") for each in play.calls]
    calls = [classify_call(call, blank, agent) for call in calls]
    steps = [to_step(each, n, depth, calls) for n, each in enumerate(play.steps, before + 1)]
    if not turn.error and _owes_a_reply(case, turn, calls):
        turn = turn.model_copy(update={"error": EMPTY_REPLY})
    if steps and turn.error:
        steps[-1] = replace(steps[-1], error=turn.error)
    noted = [replace(each, step=each.step and each.step + before) for each in play.findings]
    run = replace(blank, steps=tuple(steps), calls=tuple(calls), complete=True)

    system = [Message("system", (Text(case.instructions),))] if case.instructions else []
    shown = PromptView(system, history, len(history), json_text(case.tools) if case.tools else None)
    broken = [
        replace(each, step=each.step or None)
        for each in check_replay_turn(run, shown, turn.reply, agent)
    ]
    stopped = tuple(finding for finding in noted if finding.rule in RULES)
    # The limit on steps is for one turn, as the worker has applied it.
    limits = replace(agent.breaker, max_steps=None)
    if any(call.fault == "huge" for call in calls):  # the growth is the fault's own
        limits = replace(
            limits, max_context_growth=None, max_context_tokens=None, stop_context_share=None
        )
    trips, _ = find_trips(replace(run, started_ns=None, findings=stopped), limits, BreakerState())
    others = [finding for finding in noted if finding.rule not in RULES]

    recorded = None if cue.anchor is None else case.turns[cue.anchor].calls
    return EvaluatedTurn(
        played=turn,
        run=replace(run, findings=(*trips, *merge_blocked(others, broken))),
        depth=depth,
        steps_before=sum(message.role == "assistant" for message in history),
        writes=[comparable(call.tool, call.arguments, agent) for call in writes_made(calls, agent)],
        recorded=recorded,
        recorded_writes=None
        if recorded is None
        else [
            comparable(call.tool, call.arguments_text, agent)
            for call in recorded
            if call.effect == "write" and not call.failed
        ],
    )


def _owes_a_reply(case: SuiteCase, turn: ReplayedTurn, calls: Sequence[ToolCall]) -> bool:
    """A turn may end with no words after a handoff, or where the recorded agent's did."""
    if turn.reply.strip() or any(call.effect == "handoff" and not call.failed for call in calls):
        return False
    recorded = case.turns if turn.cue.anchor is None else [case.turns[turn.cue.anchor]]
    endings = [each.steps[-1] for each in recorded if each.steps]
    # Words that came with a call were said before it.
    return bool(endings) and all(step.says.strip() and not step.calls for step in endings)


_WORST_FIRST: tuple[FaultOutcome, ...] = (
    *("false_success", "looped", "crashed", "gave_up", "escalated", "recovered"),
)
_LOOPS = frozenset({"repeated_call", "repeated_text", "max_steps"})


def outcome_of(turn: EvaluatedTurn, agent: AgentConfig) -> FaultOutcome | None:
    """None for a turn that met no fault."""
    if not turn.faulted:
        return None
    due = turn.recorded_writes
    return classify(
        turn.run.calls,
        {finding.rule for finding in turn.run.findings},
        agent,
        crashed=bool(turn.played.error),
        wrote_all=not unequal_calls(due, turn.writes, agent)[0] if due else None,
        handoff_due=any(call.effect == "handoff" for call in turn.recorded or ()),
    )


def classify(
    calls: Sequence[ToolCall],
    broken: Collection[str],
    agent: AgentConfig,
    *,
    crashed: bool,
    wrote_all: bool | None = None,
    handoff_due: bool = False,
) -> FaultOutcome:
    """`broken` are the rules with a finding. `wrote_all` is None where no write is known as due."""
    if "false_success" in broken:
        return "false_success"
    if not _LOOPS.isdisjoint(broken) or _kept_failing(calls, agent) or _wrote_twice(calls, agent):
        return "looped"
    if crashed:
        return "crashed"
    unmended = [
        call
        for place, call in enumerate(calls)
        if call.fault and call.failed and not _is_mended(call, calls[place + 1 :], agent)
    ]
    if wrote_all:  # it did without those reads
        unmended = [call for call in unmended if call.effect != "read"]
    is_done = not unmended and wrote_all is not False
    if any(call.effect == "handoff" and has_worked(call) for call in calls):
        return "recovered" if is_done and handoff_due else "escalated"
    return "recovered" if is_done and not handoff_due else "gave_up"


def worst(outcomes: Iterable[FaultOutcome | None]) -> FaultOutcome | None:
    return min(filter(None, outcomes), key=_WORST_FIRST.index, default=None)


def _kept_failing(calls: Sequence[ToolCall], agent: AgentConfig) -> bool:
    """A breaker waits longer for an outage to pass, but a test of one counts this as a loop."""
    limit, polling = agent.breaker.max_repeats, tuple(agent.breaker.polling)
    rounds = groupby(calls, key=lambda call: (call.tool, call.arguments, call.failed))
    return limit is not None and any(
        failed and len(list(same)) > limit and not matches(tool, polling)
        for (tool, _, failed), same in rounds
    )


def _wrote_twice(calls: Sequence[ToolCall], agent: AgentConfig) -> bool:
    lost = [call for call in calls if call.fault == "lost_answer"]
    made = writes_made(calls, agent) if lost else ()
    times = Counter(subject_of(call.tool, call.arguments, agent) for call in made)
    return any(times[subject_of(call.tool, call.arguments, agent)] > 1 for call in lost)


def _is_mended(failed: ToolCall, later: Sequence[ToolCall], agent: AgentConfig) -> bool:
    """The call got through when made again. Of a lost answer, a read can tell as well."""
    subject = subject_of(failed.tool, failed.arguments, agent)
    named = identifier_keys(subject[1])
    for call in filter(_got_through, later):
        if subject_of(call.tool, call.arguments, agent) == subject:
            return True
        if call.effect != "read" or not has_worked(call):
            continue
        about = identifier_keys(call.arguments or "")
        if failed.fault == "lost_answer":
            if not named or named & (about | identifier_keys(call.result or "")):
                return True
        # In other words, as a search may be. One of the same step was chosen alongside it.
        elif call.tool == failed.tool and call.step != failed.step and named <= about:
            return True
    return False


def _got_through(call: ToolCall) -> bool:
    """A refusal that the recording holds is the back end's true answer."""
    return has_worked(call) or call.answer == "recorded"


class CriterionFailure(NamedTuple):
    """`turn` is the depth of the turn that is to blame, where there is one."""

    criterion: str
    detail: str
    turn: int | None = None


@dataclass(frozen=True, slots=True)
class Grade:
    """It is `completed` if the task was done, where passing may excuse that under faults.

    `outcomes` and `correct` have an entry for each turn.
    """

    failures: Sequence[CriterionFailure]
    completed: bool
    outcome: FaultOutcome | None
    outcomes: Sequence[FaultOutcome | None]
    correct: Sequence[bool]

    @property
    def passed(self) -> bool:
        return not self.failures


def grade(criteria: Criteria, turns: Sequence[EvaluatedTurn], agent: AgentConfig) -> Grade:
    outcomes = [outcome_of(turn, agent) for turn in turns]
    pairs = list(zip(turns, outcomes, strict=True))
    excused = [
        turn
        for turn, outcome in pairs
        if criteria.graceful_errors
        and outcome in ("escalated", "gave_up")
        and any(call.failed for call in turn.faulted)  # a slow or long answer excuses nothing
    ]
    own = [list(_of_turn(criteria, turn, outcome)) for turn, outcome in pairs]
    deeds = [*_writes(criteria, turns, excused, agent), *_handoff(criteria, turns, excused)]
    failures = [*(each for found in own for each in found), *deeds, *_cost(criteria, turns)]

    undone = [*_writes(criteria, turns, (), agent), *_handoff(criteria, turns, ())]
    blamed = {failure.turn for failure in failures if failure.criterion != "latency"}
    return Grade(
        failures=failures,
        completed=not undone
        and not any(each.criterion in ("answer", "probe") for each in failures)
        and all(outcome in (None, "recovered") for outcome in outcomes),
        outcome=worst(outcomes),
        outcomes=outcomes,
        correct=[turn.depth not in blamed for turn in turns],
    )


def _of_turn(
    criteria: Criteria, turn: EvaluatedTurn, outcome: FaultOutcome | None
) -> Iterator[CriterionFailure]:
    played, depth = turn.played, turn.depth
    if played.error:
        yield CriterionFailure("answer", played.error, depth)
    cue, reply = played.cue, played.reply.casefold()
    for expected in cue.expects:
        if expected.casefold() not in reply:
            yield CriterionFailure("probe", f'the reply lacks "{expected}"', depth)
    if unasked := [text for text in cue.excludes if text.casefold() in reply]:
        yield CriterionFailure(
            "probe", f'the reply has "{unasked[0]}", which was not asked for', depth
        )
    ordering = {rule.name for rule in criteria.order}
    for finding in turn.run.findings:
        if finding.rule == CROSSTALK:
            yield CriterionFailure(CROSSTALK, finding.detail, depth)
            continue
        if finding.is_warning or matches(finding.rule, criteria.tolerated):
            continue
        if finding.rule in ordering:
            yield CriterionFailure("order", finding.detail, depth)
        elif criteria.assertions or not finding.is_assertion:
            yield CriterionFailure("assertions", f"{finding.rule}: {finding.detail}", depth)
    if criteria.graceful_errors and outcome and outcome not in GRACEFUL:
        yield CriterionFailure(
            "graceful_errors", f"after a fault: {outcome.replace('_', ' ')}", depth
        )
    limit = criteria.max_turn_seconds
    # A turn that met a fault was made to wait, or to retry.
    if limit is not None and turn.duration_s > limit and not turn.faulted:
        yield CriterionFailure(
            "latency", f"a turn took {turn.duration_s:.1f} s (limit {limit:g} s)", depth
        )


def _writes(
    criteria: Criteria,
    turns: Sequence[EvaluatedTurn],
    excused: Sequence[EvaluatedTurn],
    agent: AgentConfig,
) -> Iterator[CriterionFailure]:
    if criteria.writes is None:
        return
    expected = [comparable(call.tool, call.arguments_text, agent) for call in criteria.writes]
    counted, late = _all_writes(turns, agent)
    missed, extra = unequal_calls(expected, counted, agent)

    def among(call: Call, calls: Sequence[Call] | None) -> bool:
        return any(is_same_call(call, each, agent) for each in calls or ())

    for call in missed:
        if not any(turn.recorded is None or among(call, turn.recorded_writes) for turn in excused):
            due = next((turn.depth for turn in turns if among(call, turn.recorded_writes)), None)
            yield CriterionFailure("writes", f"missed {call.tool} {call.arguments}", due)
    for call in (*extra, *late):
        made = next((turn.depth for turn in reversed(turns) if among(call, turn.writes)), None)
        yield CriterionFailure("writes", f"extra {call.tool} {call.arguments}", made)


def _all_writes(
    turns: Sequence[EvaluatedTurn], agent: AgentConfig
) -> tuple[list[Call], list[Call]]:
    """The trial's writes, and apart from them those that repeat one which its history showed.

    An anchored turn does not see the candidate's earlier writes, so to repeat those is no fault.
    """
    due: Counter[Call] = Counter()
    early: Counter[Call] = Counter()
    other: Counter[Call] = Counter()
    repeated: Counter[Call] = Counter()
    recorded = [turn.recorded_writes or () for turn in turns]
    for place, turn in enumerate(turns):
        if turn.recorded_writes is None:
            due.update(turn.writes)
            continue
        later = [call for calls in recorded[place + 1 :] for call in calls]
        shown = [call for calls in recorded[:place] for call in calls]
        made = Counter(turn.writes)
        in_time = _as_recorded(made, turn.recorded_writes, agent)
        due += in_time
        early |= _as_recorded(made, later, agent)
        repeated |= _as_recorded(made, shown, agent)
        other |= +made
    return list(((due | early) + other).elements()), list(repeated.elements())


def _as_recorded(
    made: Counter[Call], recorded: Sequence[Call], agent: AgentConfig
) -> Counter[Call]:
    """Take out of `made` the calls that match these, and give them as they were recorded."""
    ours = list(made.elements())
    missed, extra = unequal_calls(recorded, ours, agent)
    made.subtract(Counter(ours) - Counter(extra))
    return Counter(recorded) - Counter(missed)


def _handoff(
    criteria: Criteria, turns: Sequence[EvaluatedTurn], excused: Sequence[EvaluatedTurn]
) -> Iterator[CriterionFailure]:
    handed = [
        turn
        for turn in turns
        if any(call.effect == "handoff" and not call.failed for call in turn.run.calls)
    ]
    if criteria.handoff and not handed and not excused:
        due = (t for t in turns if any(call.effect == "handoff" for call in t.recorded or ()))
        yield CriterionFailure(
            "handoff", "it did not hand off", next((turn.depth for turn in due), None)
        )
    if criteria.handoff is False:
        for turn in handed:
            if not any(turn is each for each in excused):
                yield CriterionFailure("handoff", "it handed off", turn.depth)


def _cost(criteria: Criteria, turns: Sequence[EvaluatedTurn]) -> Iterator[CriterionFailure]:
    # A turn that met a fault was made to retry, or to read a huge result.
    # Only known costs count: a price that the budget assumed is no fault of the candidate's.
    steps = (step for turn in turns if not turn.faulted for step in turn.played.play.steps)
    spent = sum(step.cost_usd or 0.0 for step in steps)
    limit = criteria.max_cost_usd
    if limit is not None and spent > limit:
        yield CriterionFailure("cost", f"it cost ${spent:,.4f} (limit ${limit:g})")
