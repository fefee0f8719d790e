"""What one run did, kept in the index so that comparing a case reloads no facts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import TypeAdapter

from shadowloop.assembly.pairs import Move, Pair
from shadowloop.records.config import Agent
from shadowloop.records.runs import Mode, Run, ToolCall
from shadowloop.rules.comparison import ANY_ARGUMENTS, Call, comparable


class Write(NamedTuple):
    turn: int | None
    call: Call


@dataclass(frozen=True, slots=True)
class Mirroring:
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
class Deeds:
    run_id: str
    agent: str
    version: str | None
    by_human: bool
    case: str
    trial: int | None
    conversation: str | None
    time_ns: int
    complete: bool
    answered: bool
    starts_afresh: bool
    turns: int | None
    steps: int
    writes: tuple[Write, ...]
    handed_off: bool
    path: tuple[Move, ...]
    mirroring: Mirroring | None = None

    @classmethod
    def of(cls, run: Run, agent: Agent, mirroring: Mirroring | None = None) -> "Deeds":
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
            if not call.failed and (call.executed is not False or mirroring)
        ]
        return cls(
            run_id=run.run_id,
            agent=run.agent,
            version=run.version,
            by_human=by_human,
            case=run.case_id,
            trial=run.trial,
            # However often a sub-agent is called within one run, that is one attempt.
            conversation=run.conversation_id or (run.trace_id if run.parent_run_id else None),
            time_ns=run.started_ns or run.received_ns,
            complete=run.complete,
            answered=(bool(run.steps or run.calls) or by_human or mirroring is not None)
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
            mirroring=mirroring,
        )

    def encode(self) -> str:
        return _CODEC.dump_json(self).decode()

    @classmethod
    def decode(cls, data: str) -> "Deeds":
        return _CODEC.validate_json(data)


_CODEC = TypeAdapter(Deeds)


def hands_off(calls: Iterable[ToolCall]) -> bool:
    return any(call.effect == "handoff" and not call.failed for call in calls)
