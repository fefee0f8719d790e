"""An outcome that was given apart from its run. The JSON is part of the store's format."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import orjson

from shadowloop.records.base import derive_id
from shadowloop.server.facts.fact import Fact, split_body

Level = Literal["run", "conversation", "case"]


class FeedbackTarget(NamedTuple):
    """The run, conversation or case that feedback is about. `key` is a digest of agent and id."""

    level: Level
    key: str

    @classmethod
    def of(cls, level: Level, agent: str, target_id: str) -> "FeedbackTarget":
        return cls(level, derive_id(agent, target_id))

    @property
    def trace_id(self) -> str:
        """The id of the trace that holds all the feedback on it."""
        return derive_id("feedback", self.level, self.key)


@dataclass(frozen=True, slots=True)
class Feedback:
    """Whether a run, a conversation or a case succeeded."""

    agent: str
    level: Level
    target_id: str
    success: bool
    comment: str | None
    given_ns: int
    """By the sender's clock if it came as a span, so that a span that comes again is no newer."""

    @property
    def target(self) -> FeedbackTarget:
        return FeedbackTarget.of(self.level, self.agent, self.target_id)

    def as_fact(self) -> Fact:
        trace_id = self.target.trace_id
        return Fact("feedback", trace_id, trace_id, self.given_ns, split_body(orjson.dumps(self)))

    @classmethod
    def of(cls, fact: Fact) -> "Feedback":
        return cls(**orjson.loads(fact.body))
