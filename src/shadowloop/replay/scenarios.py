"""A scenario: some cases under one condition, and who plays the user in them."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Protocol

from shadowloop.assembly.derived import Derived
from shadowloop.records.candidates import Candidate
from shadowloop.records.config import Agent
from shadowloop.records.replays import Condition, Cue, Ending, Plan, ReplayedTurn
from shadowloop.records.suites import Case, Suite
from shadowloop.sdk.shadowing.jobs import Job, Played
from shadowloop.shadow.budget import Budget

# Is given the trial's turns so far, also after a restart. It raises `UserUnavailable` to leave
# the trial for the next time.
Script = Callable[[Plan, Sequence[ReplayedTurn]], Awaitable[Cue | Ending]]


class UserUnavailable(Exception):
    """The model that plays the user gave no answer, which is no fault of the candidate's."""

    def __init__(self, reason: str, charged_usd: float = 0.0, is_estimate: bool = False) -> None:
        super().__init__(reason)
        self.charged_usd = charged_usd
        self.is_estimate = is_estimate


class Player(Protocol):
    async def prepare(self) -> None: ...
    async def play(self, job: Job) -> Played: ...
    async def close(self) -> None: ...


async def as_recorded(plan: Plan, played: Sequence[ReplayedTurn]) -> Cue | Ending:
    """Each turn starts again from the recorded history, as in run mode."""
    turns, place = plan.case.turns, len(played)
    return (
        Cue(message=turns[place].user, anchor=place) if place < len(turns) else Ending(turns=place)
    )


@dataclass(frozen=True)
class Scenario:
    """With `at_once`, it is played alone, that many trials at a time, by its own `player`."""

    condition: Condition
    cases: Sequence[Case]
    trials: int
    script: Script = as_recorded
    at_once: int | None = None
    player: Callable[[Candidate], Player] | None = None


@dataclass(frozen=True)
class Setup:
    """What scenarios are made from. `closing` is unwound when the replay ends.

    `trials` is k, for the clean condition. `stress_trials` is for each of the others.
    """

    derived: Derived
    suite: Suite
    trials: int
    stress_trials: int
    seed: int
    closing: AsyncExitStack
    budget: Budget

    @property
    def agent(self) -> Agent:
        return self.derived.config.agent(self.suite.agent)
