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


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class Condition(_FrozenModel):
    """What a case is played under, such as a rate of faults. `name` is unique in a replay."""

    kind: ConditionKind = "clean"
    name: str = "clean"
    level: float | None = None
    """Orders the conditions of one kind, as a fault rate does."""
    faults: tuple[Fault, ...] = ()
    definition: str = ""
    """A digest of any other setting that decides what the candidate meets."""


class TrialPlan(_FrozenModel):
    """The plan of a trial. Replays that plan the same one share it; the newest criteria count."""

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
        """The seed of all chance in the trial. Candidates share it, so that they are comparable."""
        condition = self.condition.model_dump_json(exclude_defaults=True)
        return derive_id(str(self.seed), self.case.id, condition, str(self.trial))

    @property
    def trial_id(self) -> str:
        return derive_id(self.agent, self.candidate, self.definition, self.case.digest, self.draw)


class UserTurn(_FrozenModel):
    """What the user says next."""

    message: str
    anchor: int | None = None
    """The turn of the case that it stands for. The history before it is then the recorded one.
    Without an anchor, the history is the candidate's own.
    """
    expects: tuple[str, ...] = ()
    """Texts that the reply must hold. A turn with any is a probe."""
    excludes: tuple[str, ...] = ()
    """Texts that the reply must not hold."""
    is_last: bool = False
    """Whether the user has no more to say after this."""
    charged_usd: float = 0.0
    """The cost of the model that wrote the message."""
    is_estimate: bool = False


class ReplayedTurn(_FrozenModel):
    """One turn of a trial, as the candidate played it. `number` counts from 0."""

    record: Literal["turn"] = "turn"
    number: int
    attempt: int = 0
    """A later attempt replaces this turn of an earlier one, and all that followed it."""
    cue: UserTurn
    error: str | None = None
    """Why the candidate gave no answer."""
    reply: str = ""
    play: TurnTrace = TurnTrace()
    started_ns: int
    ended_ns: int
    charged_usd: float = 0.0
    is_estimate: bool = False


class TrialEnding(_FrozenModel):
    """The end of a trial, after this many turns. `charged_usd` is for the user's last word."""

    record: Literal["ending"] = "ending"
    turns: int
    attempt: int = 0
    charged_usd: float = 0.0
    is_estimate: bool = False


class Interruption(_FrozenModel):
    """What was paid for a turn that was given up, as when the budget ended in the middle of it."""

    record: Literal["interruption"] = "interruption"
    time_ns: int
    charged_usd: float
    is_estimate: bool


class Replay(_FrozenModel):
    """The start or the continuation of a replay."""

    record: Literal["replay"] = "replay"
    agent: str
    suite: str
    seed: int
    trials: dict[str, dict[str, tuple[str, ...]]]
    """The ids of its trials, by candidate and then by condition."""

    @property
    def replay_id(self) -> str:
        return derive_id(self.model_dump_json())


ReplayRecord = TrialPlan | ReplayedTurn | TrialEnding | Interruption | Replay
_RECORD: TypeAdapter[ReplayRecord] = TypeAdapter(
    Annotated[ReplayRecord, Field(discriminator="record")]
)


def replay_fact(record: ReplayRecord, trace_id: str, group: str) -> Fact:
    """Return a record as a fact.

    A trial's records have its id for their trace. Grouped by case, they compress well.
    """
    body = record.model_dump_json().encode()
    return Fact("replay", trace_id, group, 0, split_body(body))


def read_replay_fact(fact: Fact) -> ReplayRecord:
    """Return the record that `replay_fact` stored."""
    return _RECORD.validate_json(fact.body)
