"""What a whole candidate did with one turn. These are part of the store's format."""

from dataclasses import dataclass
from typing import Literal

from shadowloop.records.faults import FaultKind
from shadowloop.records.messages import Usage
from shadowloop.records.runs import Effect, Finding, Origin

# Where a call's result came from. A call with "none" was only chosen.
Answer = Literal["recorded", "stand_in", "live", "fault", "none"]


@dataclass(frozen=True, slots=True)
class PlayedStep:
    model: str | None
    started_ns: int
    ended_ns: int
    usage: Usage | None = None
    context_tokens: int | None = None
    finish_reason: str | None = None
    cost_usd: float | None = None
    offers_tools: bool = False
    text: str = ""


@dataclass(frozen=True, slots=True)
class PlayedCall:
    """`step` counts from 1 within the turn. `effect` is what the candidate's code declared."""

    step: int | None
    tool: str
    arguments: str | None
    answer: Answer
    result: str | None = None
    failed: bool = False
    effect: Effect | None = None
    origin: Origin = "model"
    fault: FaultKind | None = None  # that a replay injected


@dataclass(frozen=True, slots=True)
class Play:
    """`step_ids` are the reference's steps in this turn.

    `delegated` are the calls of the reference's sub-agents in it. They are in runs of their own,
    whereas all of the candidate's are here.
    """

    step_ids: tuple[str, ...] = ()
    steps: tuple[PlayedStep, ...] = ()
    calls: tuple[PlayedCall, ...] = ()
    findings: tuple[Finding, ...] = ()
    delegated: tuple[PlayedCall, ...] = ()
