"""A scenario, which is some cases under one condition, and each turn of its trials."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Protocol

from shadowloop.formats.chat import dump_messages
from shadowloop.records.base import derive_id
from shadowloop.records.runs import ToolCall
from shadowloop.rules.comparison.calls import comparable, is_same_but_for_wording
from shadowloop.sdk.candidate.protocol import RecordedCall, TurnRequest, TurnResult
from shadowloop.server.candidates.budget import Budget
from shadowloop.server.candidates.turns import recorded_before, recorded_from, turn_request_for
from shadowloop.server.comparison.grading import history_before
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.root import AgentConfig, Config
from shadowloop.server.facts.replays import (
    Condition,
    ReplayedTurn,
    TrialEnding,
    TrialPlan,
    UserTurn,
)
from shadowloop.server.facts.suites import CaseCall, Suite, SuiteCase
from shadowloop.server.pipeline.warehouse import Warehouse

# Is given the trial's turns so far, also after a restart. It raises `UserUnavailable` to leave
# the trial for the next time.
Script = Callable[[TrialPlan, Sequence[ReplayedTurn]], Awaitable[UserTurn | TrialEnding]]


class UserUnavailable(Exception):
    """The model that plays the user gave no answer, which is no fault of the candidate's."""

    def __init__(self, reason: str, charged_usd: float = 0.0, is_estimate: bool = False) -> None:
        super().__init__(reason)
        self.charged_usd = charged_usd
        self.is_estimate = is_estimate


class CandidateRunner(Protocol):
    async def prepare(self) -> None: ...
    async def play(self, job: TurnRequest) -> TurnResult: ...
    async def close(self) -> None: ...


async def as_recorded(plan: TrialPlan, played: Sequence[ReplayedTurn]) -> UserTurn | TrialEnding:
    """Each turn starts again from the recorded history, as in run mode."""
    turns, place = plan.case.turns, len(played)
    return (
        UserTurn(message=turns[place].user, anchor=place)
        if place < len(turns)
        else TrialEnding(turns=place)
    )


@dataclass(frozen=True)
class Scenario:
    """With `at_once`, it is played alone, that many trials at a time, by its own `player`."""

    condition: Condition
    cases: Sequence[SuiteCase]
    trials: int
    script: Script = as_recorded
    at_once: int | None = None
    player: Callable[[Candidate], CandidateRunner] | None = None


@dataclass(frozen=True)
class ScenarioContext:
    """What scenarios are made from. `closing` is unwound when the replay ends.

    `trials` is k, for the clean condition. `stress_trials` is for each of the others.
    """

    warehouse: Warehouse
    suite: Suite
    trials: int
    stress_trials: int
    seed: int
    closing: AsyncExitStack
    budget: Budget

    @property
    def agent(self) -> AgentConfig:
        return self.warehouse.config.agent(self.suite.agent)


def next_job(
    plan: TrialPlan,
    played: Sequence[ReplayedTurn],
    cue: UserTurn,
    candidate: Candidate,
    config: Config,
) -> TurnRequest:
    case, agent = plan.case, config.agent(plan.agent)
    own = _unanchored(case, played, agent) if cue.anchor is None else _anchored(case, cue.anchor)
    recorded_turn = case.turns[
        min(len(played), len(case.turns) - 1) if cue.anchor is None else cue.anchor
    ]
    return turn_request_for(
        candidate,
        agent,
        config,
        _calls(case.calls),
        history=list(dump_messages(history_before(case, played, cue))),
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


def _anchored(case: SuiteCase, anchor: int) -> list[RecordedCall]:
    before, during, after = (
        _calls(call for turn in turns for call in turn.calls)
        for turns in (case.turns[:anchor], [case.turns[anchor]], case.turns[anchor + 1 :])
    )
    return [*recorded_from(during, after), *recorded_before(reversed(before))]


def _unanchored(
    case: SuiteCase, played: Sequence[ReplayedTurn], agent: AgentConfig
) -> list[RecordedCall]:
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


def _as_a_last_resort(case: SuiteCase) -> list[RecordedCall]:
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
