"""The facts that a replay writes as it goes. They are its log, and part of the store's format.

A charge `is_estimate` if it rests on an assumed price, or on tokens that were not reported.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from shadowloop.records.base import derive_id
from shadowloop.records.faults import Fault
from shadowloop.records.runs import TurnTrace
from shadowloop.server.facts.fact import Fact, split_body
from shadowloop.server.facts.suites import SuiteCase

EMPTY_REPLY = "the reply is empty"

ConditionKind = Literal["clean", "faults", "typos", "paraphrase", "persona", "long", "load"]


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Condition(_Stored):
    """What a case is played under. `name` is unique in a replay.

    `level` orders those of a kind, as a fault rate does. `definition` is a digest of any other
    setting that decides what the candidate meets.
    """

    kind: ConditionKind = "clean"
    name: str = "clean"
    level: float | None = None
    faults: tuple[Fault, ...] = ()
    definition: str = ""


class TrialPlan(_Stored):
    """One trial. Replays that plan the same trial share it, and the newest criteria count."""

    record: Literal["plan"] = "plan"
    agent: str
    candidate: str
    definition: str
    case: SuiteCase
    condition: Condition
    trial: int
    seed: int

    @property
    def draw(self) -> str:
        """Seeds all chance in the trial. Every candidate gets the same, so they can be compared."""
        condition = self.condition.model_dump_json(exclude_defaults=True)
        return derive_id(str(self.seed), self.case.id, condition, str(self.trial))

    @property
    def trial_id(self) -> str:
        return derive_id(self.agent, self.candidate, self.definition, self.case.digest, self.draw)


class UserTurn(_Stored):
    """What the user says next.

    With an `anchor`, it stands for that turn of the case, and the history before it is the
    recorded one. Without, the history is the candidate's own. A probe has `expects`: texts that
    the reply must hold, and `excludes`, which it must not. `charged_usd` is what a model cost
    that wrote the message. After one that `is_last`, the user has no more to say.
    """

    message: str
    anchor: int | None = None
    expects: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    is_last: bool = False
    charged_usd: float = 0.0
    is_estimate: bool = False


class ReplayedTurn(_Stored):
    """`number` counts from 0. With an `error`, the candidate gave no answer.

    A later `attempt` takes the place of this turn of an earlier one, and of all that followed it.
    """

    record: Literal["turn"] = "turn"
    number: int
    attempt: int = 0
    cue: UserTurn
    error: str | None = None
    reply: str = ""
    play: TurnTrace = TurnTrace()
    started_ns: int
    ended_ns: int
    charged_usd: float = 0.0
    is_estimate: bool = False


class TrialEnding(_Stored):
    """The trial is over, after this many turns. `charged_usd` is for the user's last word."""

    record: Literal["ending"] = "ending"
    turns: int
    attempt: int = 0
    charged_usd: float = 0.0
    is_estimate: bool = False


class Interruption(_Stored):
    """What was paid for a turn that was given up, as when the budget ended in the middle of it."""

    record: Literal["interruption"] = "interruption"
    time_ns: int
    charged_usd: float
    is_estimate: bool


class Replay(_Stored):
    """`replay` began, or went on, with these trials: by candidate, and then by condition."""

    record: Literal["replay"] = "replay"
    agent: str
    suite: str
    seed: int
    trials: dict[str, dict[str, tuple[str, ...]]]

    @property
    def replay_id(self) -> str:
        return derive_id(self.model_dump_json())


ReplayRecord = TrialPlan | ReplayedTurn | TrialEnding | Interruption | Replay
_RECORD: TypeAdapter[ReplayRecord] = TypeAdapter(
    Annotated[ReplayRecord, Field(discriminator="record")]
)


def replay_fact(record: ReplayRecord, trace_id: str, group: str) -> Fact:
    """A trial's records have its id for their trace. Grouped by case, they compress well."""
    body = record.model_dump_json().encode()
    return Fact("replay", trace_id, group, 0, split_body(body))


def read_replay_fact(fact: Fact) -> ReplayRecord:
    return _RECORD.validate_json(fact.body)
