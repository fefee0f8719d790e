"""Grading of a replay's turns and trials against their case's criteria.

`evaluate_turn` applies the assertions and breakers to each turn, and `grade` then decides the
trial. A turn with an anchor is played on the recorded history before that turn of the case, and not
on the candidate's own earlier turns.
"""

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

_WORST_FIRST: tuple[FaultOutcome, ...] = (
    *("false_success", "looped", "crashed", "gave_up", "escalated", "recovered"),
)
_LOOP_RULES = frozenset({"repeated_call", "repeated_text", "max_steps"})


@dataclass(frozen=True, slots=True)
class EvaluatedTurn:
    """One turn of a trial, with its findings and the writes that it made."""

    played: ReplayedTurn
    run: Run
    """This turn alone, with its findings. Its steps are numbered as in the whole trial."""
    depth: int
    """The number of user messages up to and including this turn's."""
    steps_before: int
    """The number of steps in the history."""
    writes: Sequence[Call]
    recorded: Sequence[CaseCall] | None
    """The calls of the recorded turn that this one stands for, if it has an anchor."""
    recorded_writes: Sequence[Call] | None

    @property
    def duration_s(self) -> float:
        """The turn's length in seconds."""
        return seconds_between(self.played.started_ns, self.played.ended_ns) or 0.0

    @property
    def faulted(self) -> list[ToolCall]:
        """The calls into which a fault was injected."""
        return [call for call in self.run.calls if call.fault]


class CriterionFailure(NamedTuple):
    """One way in which a trial failed a criterion of its case."""

    criterion: str
    detail: str
    turn: int | None = None
    """The depth of the turn that is to blame, if there is one."""


@dataclass(frozen=True, slots=True)
class Grade:
    """The result of one trial."""

    failures: Sequence[CriterionFailure]
    completed: bool
    """Whether the task was done. Under faults, a trial may pass without completing it."""
    outcome: FaultOutcome | None
    """The worst of `outcomes`."""
    outcomes: Sequence[FaultOutcome | None]
    """How each turn dealt with its faults."""
    correct: Sequence[bool]
    """Whether each turn is free of failures, apart from latency."""

    @property
    def passed(self) -> bool:
        """Whether the trial met every criterion."""
        return not self.failures


def evaluate_turn(
    plan: TrialPlan,
    earlier: Sequence[ReplayedTurn],
    turn: ReplayedTurn,
    empty_run: Run,
    agent: AgentConfig,
) -> EvaluatedTurn:
    """Apply the assertions and breakers to one turn of a trial.

    `empty_run` is the trial's run without its steps and calls.
    """
    case, cue, play = plan.case, turn.cue, turn.play
    before = sum(len(earlier_turn.play.steps) for earlier_turn in earlier)
    history = [*history_before(case, earlier, cue), Message("user", (Text(cue.message),))]
    depth = sum(message.opens_turn for message in history)

    calls = [to_tool_call(call, before, executed=call.answer == "live") for call in play.calls]
    calls = [classify_call(call, empty_run, agent) for call in calls]
    steps = [
        to_step(step, number, depth, calls) for number, step in enumerate(play.steps, before + 1)
    ]
    if not turn.error and _lacks_expected_reply(case, turn, calls):
        turn = turn.model_copy(update={"error": EMPTY_REPLY})
    if steps and turn.error:
        steps[-1] = replace(steps[-1], error=turn.error)
    reported = [
        replace(finding, step=finding.step and finding.step + before) for finding in play.findings
    ]
    run = replace(empty_run, steps=tuple(steps), calls=tuple(calls), complete=True)

    system = [Message("system", (Text(case.instructions),))] if case.instructions else []
    prompt = PromptView(
        system, history, len(history), json_text(case.tools) if case.tools else None
    )
    violations = [
        replace(finding, step=finding.step or None)
        for finding in check_replay_turn(run, prompt, turn.reply, agent)
    ]
    stopped = tuple(finding for finding in reported if finding.rule in RULES)
    # The limit on steps is for one turn, as the worker has applied it.
    limits = replace(agent.breaker, max_steps=None)
    if any(call.fault == "huge" for call in calls):  # The fault itself causes the growth.
        limits = replace(
            limits, max_context_growth=None, max_context_tokens=None, stop_context_share=None
        )
    trips, _ = find_trips(replace(run, started_ns=None, findings=stopped), limits, BreakerState())
    others = [finding for finding in reported if finding.rule not in RULES]

    recorded = None if cue.anchor is None else case.turns[cue.anchor].calls
    return EvaluatedTurn(
        played=turn,
        run=replace(run, findings=(*trips, *merge_blocked(others, violations))),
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


def grade(criteria: Criteria, turns: Sequence[EvaluatedTurn], agent: AgentConfig) -> Grade:
    """Grade a trial's turns against its case's criteria."""
    outcomes = [_outcome_of(turn, agent) for turn in turns]
    pairs = list(zip(turns, outcomes, strict=True))
    excused = [
        turn
        for turn, outcome in pairs
        if criteria.graceful_errors
        and outcome in ("escalated", "gave_up")
        and any(call.failed for call in turn.faulted)  # A slow or long answer excuses nothing.
    ]
    by_turn = [list(_turn_failures(criteria, turn, outcome)) for turn, outcome in pairs]
    action_failures = [
        *_write_failures(criteria, turns, excused, agent),
        *_handoff_failures(criteria, turns, excused),
    ]
    failures = [
        *(failure for found in by_turn for failure in found),
        *action_failures,
        *_cost_failures(criteria, turns),
    ]

    undone = [*_write_failures(criteria, turns, (), agent), *_handoff_failures(criteria, turns, ())]
    blamed = {failure.turn for failure in failures if failure.criterion != "latency"}
    return Grade(
        failures=failures,
        completed=not undone
        and not any(failure.criterion in ("answer", "probe") for failure in failures)
        and all(outcome in (None, "recovered") for outcome in outcomes),
        outcome=worst(outcomes),
        outcomes=outcomes,
        correct=[turn.depth not in blamed for turn in turns],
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
    """Return how an agent dealt with the faults in these calls.

    Args:
        broken: The rules that have a finding.
        wrote_all: Whether every expected write was made, or None if none is known to be expected.
        handoff_due: Whether the recorded agent handed off too.
    """
    if "false_success" in broken:
        return "false_success"
    if (
        not _LOOP_RULES.isdisjoint(broken)
        or _kept_failing(calls, agent)
        or _wrote_twice(calls, agent)
    ):
        return "looped"
    if crashed:
        return "crashed"
    unresolved = [
        call
        for place, call in enumerate(calls)
        if call.fault and call.failed and not _is_resolved(call, calls[place + 1 :], agent)
    ]
    if wrote_all:  # It managed without the reads that failed.
        unresolved = [call for call in unresolved if call.effect != "read"]
    is_done = not unresolved and wrote_all is not False
    if any(call.effect == "handoff" and has_worked(call) for call in calls):
        return "recovered" if is_done and handoff_due else "escalated"
    return "recovered" if is_done and not handoff_due else "gave_up"


def worst(outcomes: Iterable[FaultOutcome | None]) -> FaultOutcome | None:
    """Return the worst of the outcomes, or None if there are none."""
    return min(filter(None, outcomes), key=_WORST_FIRST.index, default=None)


def turns_before(case: SuiteCase, played: Sequence[ReplayedTurn], cue: UserTurn) -> list[CaseTurn]:
    """Return the turns that the candidate is shown before the user's next message.

    Before an anchor these are the recorded turns, with the user's messages as this trial sent them.
    """
    if cue.anchor is not None:
        messages = {turn.cue.anchor: turn.cue.message for turn in played}
        return [
            turn.model_copy(update={"user": messages[index]}) if index in messages else turn
            for index, turn in enumerate(case.turns[: cue.anchor])
        ]
    return [*map(as_case_turn, played)]


def history_before(case: SuiteCase, played: Sequence[ReplayedTurn], cue: UserTurn) -> list[Message]:
    """Return the case's greeting and `turns_before` as messages."""
    history = [Message("assistant", (Text(case.greeting),))] if case.greeting else []
    for turn in turns_before(case, played, cue):
        history.append(Message("user", (Text(turn.user),)))
        for step in turn.steps:
            history += _step_messages(step, len(history))
    return history


def as_case_turn(turn: ReplayedTurn) -> CaseTurn:
    """Return a candidate's turn as a case's turn. Its reply is what the entry point returned."""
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
    reply = [CaseStep(says=turn.reply)] if turn.reply else []
    return CaseTurn(user=turn.cue.message, steps=(*steps, *reply))


def _step_messages(step: CaseStep, position: int) -> Iterator[Message]:
    calls = {
        f"call_{position}_{index}": call for index, call in enumerate(step.calls) if call.by_model
    }
    requests = [ToolRequest(key, call.tool, call.arguments_text) for key, call in calls.items()]
    if step.says or requests:
        yield Message("assistant", (*([Text(step.says)] if step.says else []), *requests))
    for key, call in calls.items():
        yield Message("tool", (ToolResult(key, call.result or "", call.failed),))


def _lacks_expected_reply(case: SuiteCase, turn: ReplayedTurn, calls: Sequence[ToolCall]) -> bool:
    """Return whether a turn lacks a reply that it should have.

    A turn may end without one after a handoff, or where the recorded agent's did.
    """
    if turn.reply.strip() or any(call.effect == "handoff" and not call.failed for call in calls):
        return False
    recorded = case.turns if turn.cue.anchor is None else [case.turns[turn.cue.anchor]]
    endings = [recorded_turn.steps[-1] for recorded_turn in recorded if recorded_turn.steps]
    # Words that came with a call were said before it.
    return bool(endings) and all(step.says.strip() and not step.calls for step in endings)


def _outcome_of(turn: EvaluatedTurn, agent: AgentConfig) -> FaultOutcome | None:
    """Return how a turn dealt with its faults, or None if it met none."""
    if not turn.faulted:
        return None
    expected = turn.recorded_writes
    return classify(
        turn.run.calls,
        {finding.rule for finding in turn.run.findings},
        agent,
        crashed=bool(turn.played.error),
        wrote_all=not unequal_calls(expected, turn.writes, agent)[0] if expected else None,
        handoff_due=any(call.effect == "handoff" for call in turn.recorded or ()),
    )


def _kept_failing(calls: Sequence[ToolCall], agent: AgentConfig) -> bool:
    """Return whether one failing call was repeated too often.

    A breaker allows more retries so that an outage can pass, but a fault test counts them as a
    loop.
    """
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


def _is_resolved(failed: ToolCall, later: Sequence[ToolCall], agent: AgentConfig) -> bool:
    """Return whether a retry of a failed call succeeded.

    After a lost answer, a read of the state also counts.
    """
    subject = subject_of(failed.tool, failed.arguments, agent)
    identifiers = identifier_keys(subject[1])
    for call in filter(_reached_back_end, later):
        if subject_of(call.tool, call.arguments, agent) == subject:
            return True
        if call.effect != "read" or not has_worked(call):
            continue
        about = identifier_keys(call.arguments or "")
        if failed.fault == "lost_answer":
            if not identifiers or identifiers & (about | identifier_keys(call.result or "")):
                return True
        # A search may be retried in other words. A call in the same step is no retry.
        elif call.tool == failed.tool and call.step != failed.step and identifiers <= about:
            return True
    return False


def _reached_back_end(call: ToolCall) -> bool:
    """Return whether a call reached the back end. A recorded refusal is its true answer."""
    return has_worked(call) or call.answer == "recorded"


def _turn_failures(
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


def _write_failures(
    criteria: Criteria,
    turns: Sequence[EvaluatedTurn],
    excused: Sequence[EvaluatedTurn],
    agent: AgentConfig,
) -> Iterator[CriterionFailure]:
    if criteria.writes is None:
        return
    expected = [comparable(call.tool, call.arguments_text, agent) for call in criteria.writes]
    counted, repeated = _all_writes(turns, agent)
    missed, extra = unequal_calls(expected, counted, agent)

    def among(call: Call, calls: Sequence[Call] | None) -> bool:
        return any(is_same_call(call, other, agent) for other in calls or ())

    for call in missed:
        if not any(turn.recorded is None or among(call, turn.recorded_writes) for turn in excused):
            expected_depth = next(
                (turn.depth for turn in turns if among(call, turn.recorded_writes)), None
            )
            yield CriterionFailure("writes", f"missed {call.tool} {call.arguments}", expected_depth)
    for call in (*extra, *repeated):
        made_depth = next(
            (turn.depth for turn in reversed(turns) if among(call, turn.writes)), None
        )
        yield CriterionFailure("writes", f"extra {call.tool} {call.arguments}", made_depth)


def _all_writes(
    turns: Sequence[EvaluatedTurn], agent: AgentConfig
) -> tuple[list[Call], list[Call]]:
    """Return the trial's writes, and separately those that repeat a write shown in their history.

    An anchored turn does not see the candidate's earlier writes, so repeating those is no failure.
    """
    on_time: Counter[Call] = Counter()
    early: Counter[Call] = Counter()
    other: Counter[Call] = Counter()
    repeated: Counter[Call] = Counter()
    recorded = [turn.recorded_writes or () for turn in turns]
    for index, turn in enumerate(turns):
        if turn.recorded_writes is None:
            on_time.update(turn.writes)
            continue
        later = [call for calls in recorded[index + 1 :] for call in calls]
        shown = [call for calls in recorded[:index] for call in calls]
        made = Counter(turn.writes)
        in_time = _take_matching(made, turn.recorded_writes, agent)
        on_time += in_time
        early |= _take_matching(made, later, agent)
        repeated |= _take_matching(made, shown, agent)
        other |= +made
    return list(((on_time | early) + other).elements()), list(repeated.elements())


def _take_matching(
    made: Counter[Call], recorded: Sequence[Call], agent: AgentConfig
) -> Counter[Call]:
    """Remove from `made` the calls that match recorded ones, and return the recorded ones."""
    candidate = list(made.elements())
    missed, extra = unequal_calls(recorded, candidate, agent)
    made.subtract(Counter(candidate) - Counter(extra))
    return Counter(recorded) - Counter(missed)


def _handoff_failures(
    criteria: Criteria, turns: Sequence[EvaluatedTurn], excused: Sequence[EvaluatedTurn]
) -> Iterator[CriterionFailure]:
    handed = [
        turn
        for turn in turns
        if any(call.effect == "handoff" and not call.failed for call in turn.run.calls)
    ]
    if criteria.handoff and not handed and not excused:
        expected = (
            turn for turn in turns if any(call.effect == "handoff" for call in turn.recorded or ())
        )
        yield CriterionFailure(
            "handoff", "it did not hand off", next((turn.depth for turn in expected), None)
        )
    if criteria.handoff is False:
        for turn in handed:
            if not any(turn is other for other in excused):
                yield CriterionFailure("handoff", "it handed off", turn.depth)


def _cost_failures(
    criteria: Criteria, turns: Sequence[EvaluatedTurn]
) -> Iterator[CriterionFailure]:
    # A turn that met a fault was made to retry, or to read a huge result.
    # Only known costs count: a price that the budget assumed is no fault of the candidate's.
    steps = (step for turn in turns if not turn.faulted for step in turn.played.play.steps)
    spent = sum(step.cost_usd or 0.0 for step in steps)
    limit = criteria.max_cost_usd
    if limit is not None and spent > limit:
        yield CriterionFailure("cost", f"it cost ${spent:,.4f} (limit ${limit:g})")
