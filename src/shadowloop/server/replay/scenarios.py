"""Scenarios, each of which is some cases under one condition, and the requests for their turns."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from shadowloop.formats.chat import dump_messages
from shadowloop.records.base import derive_id
from shadowloop.records.runs import ToolCall
from shadowloop.rules.comparison.calls import comparable, is_same_but_for_wording
from shadowloop.sdk.candidate.protocol import RecordedCall, TurnRequest
from shadowloop.server.candidates.budget import Budget
from shadowloop.server.candidates.runners import CandidateRunner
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

Script = Callable[[TrialPlan, Sequence[ReplayedTurn]], Awaitable[UserTurn | TrialEnding]]
"""Returns the user's next message, or the end of the trial.

It is given the trial's turns so far, also after a restart. It raises `UserUnavailable` to leave the
trial for the next command.
"""


class UserUnavailable(Exception):
    """The model that plays the user gave no answer, which is no fault of the candidate's."""

    def __init__(self, reason: str, charged_usd: float = 0.0, is_estimate: bool = False) -> None:
        super().__init__(reason)
        self.charged_usd = charged_usd
        self.is_estimate = is_estimate


async def as_recorded(plan: TrialPlan, played: Sequence[ReplayedTurn]) -> UserTurn | TrialEnding:
    """Return the next recorded message, which follows the recorded history, as in run mode."""
    turns, index = plan.case.turns, len(played)
    return (
        UserTurn(message=turns[index].user, anchor=index)
        if index < len(turns)
        else TrialEnding(turns=index)
    )


@dataclass(frozen=True)
class Scenario:
    """Some cases, to be played under one condition."""

    condition: Condition
    cases: Sequence[SuiteCase]
    trials: int
    """How often each case is played."""
    script: Script = as_recorded
    concurrency: int | None = None
    """If set, no other condition is played meanwhile, and so many trials are played at once."""
    make_runner: Callable[[Candidate], CandidateRunner] | None = None
    """Makes the runner for such a scenario, in place of the candidate's usual one."""


@dataclass(frozen=True)
class ScenarioContext:
    """What a condition makes its scenarios from."""

    warehouse: Warehouse
    suite: Suite
    trials: int
    """The trials of each case under the clean condition, which is the k of pass^k."""
    stress_trials: int
    """The trials of each case under each other condition."""
    seed: int
    exit_stack: AsyncExitStack
    """Closed when the replay ends."""
    budget: Budget

    @property
    def agent(self) -> AgentConfig:
        return self.warehouse.config.agent(self.suite.agent)


def next_request(
    plan: TrialPlan,
    played: Sequence[ReplayedTurn],
    user_turn: UserTurn,
    candidate: Candidate,
    config: Config,
) -> TurnRequest:
    """Return the request for a trial's next turn, with the calls that can answer its tools."""
    case, agent = plan.case, config.agent(plan.agent)
    recorded_calls = (
        _unanchored(case, played, agent)
        if user_turn.anchor is None
        else _anchored(case, user_turn.anchor)
    )
    recorded_turn = case.turns[
        min(len(played), len(case.turns) - 1) if user_turn.anchor is None else user_turn.anchor
    ]
    return turn_request_for(
        candidate,
        agent,
        config,
        _calls(case.calls),
        history=list(dump_messages(history_before(case, played, user_turn))),
        message=user_turn.message,
        context=recorded_turn.context,
        instructions=case.instructions,
        recorded=[*recorded_calls, *_fallback_reads(case)],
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
    """Return the recorded calls for a turn that stands for the case's turn at `anchor`."""
    before, during, after = (
        _calls(call for turn in turns for call in turn.calls)
        for turns in (case.turns[:anchor], [case.turns[anchor]], case.turns[anchor + 1 :])
    )
    return [*recorded_from(during, after), *recorded_before(reversed(before))]


def _unanchored(
    case: SuiteCase, played: Sequence[ReplayedTurn], agent: AgentConfig
) -> list[RecordedCall]:
    """Return the recorded calls for a turn that follows no recorded one.

    Any call may come in any turn, except the writes that have already been made.
    """
    recorded, writes_made = list(recorded_from(_calls(case.calls), ())), 0
    for call in (call for turn in played for call in turn.play.calls if not call.failed):
        made_call = comparable(call.tool, call.arguments, agent)
        writes = (option for option in recorded if option.effect == "write" and not option.failed)
        same = (
            write
            for write in writes
            if is_same_but_for_wording(
                comparable(write.tool, write.arguments, agent), made_call, agent
            )
        )
        if match := next(same, None):
            recorded.remove(match)
            writes_made += 1
    return [
        call.model_copy(update={"writes_before": call.writes_before - writes_made})
        for call in recorded
    ]


def _fallback_reads(case: SuiteCase) -> list[RecordedCall]:
    """Return all recorded reads. One from before or after a write is a better answer than none."""
    reads = _calls(call for call in (*case.calls, *case.other_reads) if call.effect == "read")
    return [read.model_copy(update={"is_last_resort": True}) for read in recorded_from((), reads)]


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
