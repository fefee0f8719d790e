"""A trial's next turn as the job that run mode gives to a candidate."""

from collections.abc import Iterable, Sequence

from shadowloop.records.candidates import Candidate
from shadowloop.records.config import Agent, Config
from shadowloop.records.ids import derive_id
from shadowloop.records.replays import Cue, Plan, ReplayedTurn
from shadowloop.records.runs import ToolCall
from shadowloop.records.suites import Case, CaseCall
from shadowloop.rules.comparison import comparable, is_same_but_for_wording
from shadowloop.rules.replay.histories import history_before
from shadowloop.sdk.shadowing.jobs import Job, Recorded
from shadowloop.shadow.job import job_for, recorded_before, recorded_from
from shadowloop.shadow.request import openai_messages


def next_job(
    plan: Plan, played: Sequence[ReplayedTurn], cue: Cue, candidate: Candidate, config: Config
) -> Job:
    case, agent = plan.case, config.agent(plan.agent)
    own = _unanchored(case, played, agent) if cue.anchor is None else _anchored(case, cue.anchor)
    recorded_turn = case.turns[
        min(len(played), len(case.turns) - 1) if cue.anchor is None else cue.anchor
    ]
    return job_for(
        candidate,
        agent,
        config,
        _calls(case.calls),
        history=list(openai_messages(history_before(case, played, cue))),
        message=cue.message,
        context=recorded_turn.context,
        instructions=case.instructions,
        recorded=[*own, *_as_a_last_resort(case)],
        live_ids=[],
        effects=case.effects,
        improvises=True,
        tools=case.tools,
        faults=plan.condition.faults,
        idempotency_keys=agent.assertions.idempotency_keys,
        idempotent_tools=agent.assertions.idempotent_tools,
        seed=derive_id(plan.draw, str(len(played))),
    )


def _anchored(case: Case, anchor: int) -> list[Recorded]:
    before, during, after = (
        _calls(call for turn in turns for call in turn.calls)
        for turns in (case.turns[:anchor], [case.turns[anchor]], case.turns[anchor + 1 :])
    )
    return [*recorded_from(during, after), *recorded_before(reversed(before))]


def _unanchored(case: Case, played: Sequence[ReplayedTurn], agent: Agent) -> list[Recorded]:
    """Any recorded call may come in any turn, but for the writes that have been made."""
    recorded, made = list(recorded_from(_calls(case.calls), ())), 0
    for call in (call for turn in played for call in turn.play.calls if not call.failed):
        ours = comparable(call.tool, call.arguments, agent)
        writes = (each for each in recorded if each.effect == "write" and not each.failed)
        same = (
            w
            for w in writes
            if is_same_but_for_wording(comparable(w.tool, w.arguments, agent), ours, agent)
        )
        if write := next(same, None):
            recorded.remove(write)
            made += 1
    return [
        each.model_copy(update={"writes_before": each.writes_before - made}) for each in recorded
    ]


def _as_a_last_resort(case: Case) -> list[Recorded]:
    """A read from before or after a write is a better answer than none."""
    reads = _calls(call for call in (*case.calls, *case.other_reads) if call.effect == "read")
    return [each.model_copy(update={"is_last_resort": True}) for each in recorded_from((), reads)]


def _calls(calls: Iterable[CaseCall]) -> list[ToolCall]:
    return [
        ToolCall(
            None,
            call.tool,
            call.arguments_text,
            call.result,
            call.failed,
            call.effect,
            result_type=call.result_type,
        )
        for call in calls
    ]
