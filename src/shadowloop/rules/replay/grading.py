"""Whether a trial met its case's criteria."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shadowloop.records.config import Agent
from shadowloop.records.faults import GRACEFUL, FaultOutcome
from shadowloop.records.rule_names import CROSSTALK
from shadowloop.records.suites import Criteria
from shadowloop.rules.arguments import matches
from shadowloop.rules.comparison import Call, comparable, is_same_call, unequal_calls
from shadowloop.rules.replay.fault_outcomes import outcome_of, worst
from shadowloop.rules.replay.turns import JudgedTurn


class Failure(NamedTuple):
    """`turn` is the depth of the turn that is to blame, where there is one."""

    criterion: str
    detail: str
    turn: int | None = None


@dataclass(frozen=True, slots=True)
class Grade:
    """It is `completed` if the task was done, where passing may excuse that under faults.

    `outcomes` and `correct` have an entry for each turn.
    """

    failures: Sequence[Failure]
    completed: bool
    outcome: FaultOutcome | None
    outcomes: Sequence[FaultOutcome | None]
    correct: Sequence[bool]

    @property
    def passed(self) -> bool:
        return not self.failures


def grade(criteria: Criteria, turns: Sequence[JudgedTurn], agent: Agent) -> Grade:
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
    criteria: Criteria, turn: JudgedTurn, outcome: FaultOutcome | None
) -> Iterator[Failure]:
    played, depth = turn.played, turn.depth
    if played.error:
        yield Failure("answer", played.error, depth)
    cue, reply = played.cue, played.reply.casefold()
    for expected in cue.expects:
        if expected.casefold() not in reply:
            yield Failure("probe", f'the reply lacks "{expected}"', depth)
    if unasked := [text for text in cue.excludes if text.casefold() in reply]:
        yield Failure("probe", f'the reply has "{unasked[0]}", which was not asked for', depth)
    ordering = {rule.name for rule in criteria.order}
    for finding in turn.run.findings:
        if finding.rule == CROSSTALK:
            yield Failure(CROSSTALK, finding.detail, depth)
            continue
        if finding.is_warning or matches(finding.rule, criteria.tolerated):
            continue
        if finding.rule in ordering:
            yield Failure("order", finding.detail, depth)
        elif criteria.assertions or not finding.is_assertion:
            yield Failure("assertions", f"{finding.rule}: {finding.detail}", depth)
    if criteria.graceful_errors and outcome and outcome not in GRACEFUL:
        yield Failure("graceful_errors", f"after a fault: {outcome.replace('_', ' ')}", depth)
    limit = criteria.max_turn_seconds
    # A turn that met a fault was made to wait, or to retry.
    if limit is not None and turn.duration_s > limit and not turn.faulted:
        yield Failure("latency", f"a turn took {turn.duration_s:.1f} s (limit {limit:g} s)", depth)


def _writes(
    criteria: Criteria, turns: Sequence[JudgedTurn], excused: Sequence[JudgedTurn], agent: Agent
) -> Iterator[Failure]:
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
            yield Failure("writes", f"missed {call.tool} {call.arguments}", due)
    for call in (*extra, *late):
        made = next((turn.depth for turn in reversed(turns) if among(call, turn.writes)), None)
        yield Failure("writes", f"extra {call.tool} {call.arguments}", made)


def _all_writes(turns: Sequence[JudgedTurn], agent: Agent) -> tuple[list[Call], list[Call]]:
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


def _as_recorded(made: Counter[Call], recorded: Sequence[Call], agent: Agent) -> Counter[Call]:
    """Take out of `made` the calls that match these, and give them as they were recorded."""
    ours = list(made.elements())
    missed, extra = unequal_calls(recorded, ours, agent)
    made.subtract(Counter(ours) - Counter(extra))
    return Counter(recorded) - Counter(missed)


def _handoff(
    criteria: Criteria, turns: Sequence[JudgedTurn], excused: Sequence[JudgedTurn]
) -> Iterator[Failure]:
    handed = [
        turn
        for turn in turns
        if any(call.effect == "handoff" and not call.failed for call in turn.run.calls)
    ]
    if criteria.handoff and not handed and not excused:
        due = (t for t in turns if any(call.effect == "handoff" for call in t.recorded or ()))
        yield Failure("handoff", "it did not hand off", next((turn.depth for turn in due), None))
    if criteria.handoff is False:
        for turn in handed:
            if not any(turn is each for each in excused):
                yield Failure("handoff", "it handed off", turn.depth)


def _cost(criteria: Criteria, turns: Sequence[JudgedTurn]) -> Iterator[Failure]:
    # A turn that met a fault was made to retry, or to read a huge result.
    # Only known costs count: a price that the budget assumed is no fault of the candidate's.
    steps = (step for turn in turns if not turn.faulted for step in turn.played.play.steps)
    spent = sum(step.cost_usd or 0.0 for step in steps)
    limit = criteria.max_cost_usd
    if limit is not None and spent > limit:
        yield Failure("cost", f"it cost ${spent:,.4f} (limit ${limit:g})")
