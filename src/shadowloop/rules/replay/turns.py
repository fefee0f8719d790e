"""One turn of a trial, judged by itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shadowloop.records.config import Agent
from shadowloop.records.formats.values import json_text
from shadowloop.records.messages import Message, Shown, Text
from shadowloop.records.replays import EMPTY_REPLY, Plan, ReplayedTurn
from shadowloop.records.rule_names import RULES
from shadowloop.records.runs import Run, ToolCall, seconds_between
from shadowloop.records.suites import Case, CaseCall
from shadowloop.rules.assertions.dialogue import with_blocked
from shadowloop.rules.assertions.shadows import check_alone
from shadowloop.rules.breakers import Memory, find_trips
from shadowloop.rules.comparison import Call, comparable
from shadowloop.rules.effects import judge_call
from shadowloop.rules.idempotency import writes_made
from shadowloop.rules.played import played_call, played_step
from shadowloop.rules.replay.histories import history_before


@dataclass(frozen=True, slots=True)
class JudgedTurn:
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


def judge_turn(
    plan: Plan, earlier: Sequence[ReplayedTurn], turn: ReplayedTurn, blank: Run, agent: Agent
) -> JudgedTurn:
    """`blank` is the trial's run, less its steps and calls."""
    case, cue, play = plan.case, turn.cue, turn.play
    before = sum(len(each.play.steps) for each in earlier)
    history = [*history_before(case, earlier, cue), Message("user", (Text(cue.message),))]
    depth = sum(message.opens_turn for message in history)

    calls = [played_call(each, before, executed=each.answer == "live") for each in play.calls]
    calls = [judge_call(call, blank, agent) for call in calls]
    steps = [played_step(each, n, depth, calls) for n, each in enumerate(play.steps, before + 1)]
    if not turn.error and _owes_a_reply(case, turn, calls):
        turn = turn.model_copy(update={"error": EMPTY_REPLY})
    if steps and turn.error:
        steps[-1] = replace(steps[-1], error=turn.error)
    noted = [replace(each, step=each.step and each.step + before) for each in play.findings]
    run = replace(blank, steps=tuple(steps), calls=tuple(calls), complete=True)

    system = [Message("system", (Text(case.instructions),))] if case.instructions else []
    shown = Shown(system, history, len(history), json_text(case.tools) if case.tools else None)
    broken = [
        replace(each, step=each.step or None) for each in check_alone(run, shown, turn.reply, agent)
    ]
    stopped = tuple(finding for finding in noted if finding.rule in RULES)
    # The limit on steps is for one turn, as the worker has applied it.
    limits = replace(agent.breaker, max_steps=None)
    if any(call.fault == "huge" for call in calls):  # the growth is the fault's own
        limits = replace(
            limits, max_context_growth=None, max_context_tokens=None, stop_context_share=None
        )
    trips, _ = find_trips(replace(run, started_ns=None, findings=stopped), limits, Memory())
    others = [finding for finding in noted if finding.rule not in RULES]

    recorded = None if cue.anchor is None else case.turns[cue.anchor].calls
    return JudgedTurn(
        played=turn,
        run=replace(run, findings=(*trips, *with_blocked(others, broken))),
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


def _owes_a_reply(case: Case, turn: ReplayedTurn, calls: Sequence[ToolCall]) -> bool:
    """A turn may end with no words after a handoff, or where the recorded agent's did."""
    if turn.reply.strip() or any(call.effect == "handoff" and not call.failed for call in calls):
        return False
    recorded = case.turns if turn.cue.anchor is None else [case.turns[turn.cue.anchor]]
    endings = [each.steps[-1] for each in recorded if each.steps]
    # Words that came with a call were said before it.
    return bool(endings) and all(step.says.strip() and not step.calls for step in endings)
