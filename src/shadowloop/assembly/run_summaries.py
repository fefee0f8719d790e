"""What one run did, kept in the index so that comparing a case reloads no facts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import TypeAdapter

from shadowloop.assembly.pairs import Move, Pair
from shadowloop.assembly.steps import run_cost
from shadowloop.records.config import Agent
from shadowloop.records.runs import Mode, Run, Source, Status, ToolCall
from shadowloop.rules.comparison import ANY_ARGUMENTS, Call, comparable

_CLOCK_SKEW_NS = 60 * 10**9


class Write(NamedTuple):
    turn: int | None
    call: Call


@dataclass(frozen=True, slots=True)
class ShadowSummary:
    """What only a shadow has. It `is_whole` if no part of the mirrored run went unjudged.

    In run mode, `pair` compares the two, and `extra` is when the shadow made its extra writes.
    """

    run_id: str
    definition: str
    mode: Mode
    is_whole: bool
    pair: Pair | None = None
    extra: tuple[Write, ...] = ()


@dataclass(frozen=True, slots=True)
class RunSummary:
    run_id: str
    agent: str
    version: str | None
    source: Source
    case: str
    trial: int | None
    conversation_key: str
    can_continue: bool
    time_ns: int
    received_ns: int
    began_ns: int
    active_ns: int
    has_times: bool
    complete: bool
    status: Status | None
    success: bool | None
    labels: Mapping[str, str]
    cost_usd: float | None
    answered: bool
    starts_afresh: bool
    turns: int | None
    steps: int
    writes: tuple[Write, ...]
    handed_off: bool
    path: tuple[Move, ...]
    shadow: ShadowSummary | None = None

    @property
    def by_human(self) -> bool:
        return self.source == "human"

    @classmethod
    def of(cls, run: Run, agent: Agent, shadow: ShadowSummary | None = None) -> "RunSummary":
        """`run` has been judged, so each of its calls has an effect."""
        by_human = run.source == "human"
        turn_of = {step.number: step.turn for step in run.steps}
        turns = [turn for turn in turn_of.values() if turn is not None]
        compared = [
            Call(call.tool, ANY_ARGUMENTS)
            if by_human and call.arguments is None
            else comparable(call.tool, call.arguments, agent)
            for call in run.calls
        ]
        # A shadow's calls are never executed, and count as soon as they are chosen.
        done = [
            (call, form)
            for call, form in zip(run.calls, compared, strict=True)
            if not call.failed and (call.executed is not False or shadow)
        ]
        return cls(
            run_id=run.run_id,
            agent=run.agent,
            version=run.version,
            source=run.source,
            case=run.case_id,
            trial=run.trial,
            conversation_key=run.conversation_key,
            can_continue=run.conversation_id is not None,
            time_ns=run.started_ns or run.received_ns,
            received_ns=run.received_ns,
            began_ns=min(run.started_ns or run.received_ns, run.received_ns),
            active_ns=_last_active_ns(run),
            has_times=run.started_ns is not None,
            complete=run.complete,
            status=run.status,
            success=run.success,
            labels=run.labels,
            cost_usd=run_cost(run),
            answered=(bool(run.steps or run.calls) or by_human or shadow is not None)
            and run.status not in ("error", "tripped"),
            starts_afresh=bool(turns) and turns[0] <= 1,
            turns=max(turns, default=None),
            steps=len(run.steps),
            writes=tuple(
                Write(turn_of.get(call.step or 1), form)
                for call, form in done
                if call.effect == "write"
            ),
            handed_off=hands_off(call for call, _ in done),
            path=tuple(map(Move.of, (call.step for call in run.calls), compared)),
            shadow=shadow,
        )

    def encode(self) -> str:
        return _CODEC.dump_json(self).decode()

    @classmethod
    def decode(cls, data: str) -> "RunSummary":
        return _CODEC.validate_json(data)


_CODEC = TypeAdapter(RunSummary)


def hands_off(calls: Iterable[ToolCall]) -> bool:
    return any(call.effect == "handoff" and not call.failed for call in calls)


def _last_active_ns(run: Run) -> int:
    """A sender whose clock runs ahead must not keep its conversations open."""
    if run.ended_ns is None:
        return run.received_ns
    duration_ns = max(run.ended_ns - (run.started_ns or run.ended_ns), 0)
    return min(run.ended_ns, run.received_ns + duration_ns + _CLOCK_SKEW_NS)
