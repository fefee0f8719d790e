"""What human operators did in a case. The JSON is part of the store's format."""

from dataclasses import dataclass

import orjson

from shadowloop.records.facts import Fact, split_body
from shadowloop.records.ids import derive_id

# The span of `sl.decision`, and its attributes that other spans do not have.
DECISION_SPAN = "shadowloop.decision"
CORRECTION = "shadowloop.decision.correction"
TIMES = "shadowloop.decision.times"


@dataclass(frozen=True, slots=True)
class Action:
    """One use of a tool by an operator."""

    tool: str
    arguments: str | None
    """The text of a JSON object, or None where they were not noted."""
    columns: str | None = None
    """A table's further cells, as a JSON object. Those that match an argument give its value."""


@dataclass(frozen=True, slots=True)
class Decision:
    """All that one file, request or span says of a case. Without actions, nothing was done.

    Only the decisions with a case's highest `correction` count.
    """

    agent: str
    case: str
    actions: tuple[Action, ...]
    correction: int = 0

    def as_fact(self) -> Fact:
        """The decisions of a case share a trace, and so become one run."""
        trace_id = decisions_trace_id(self.agent, self.case)
        return Fact("decision", trace_id, trace_id, 0, split_body(orjson.dumps(self)))

    @classmethod
    def of(cls, fact: Fact) -> "Decision":
        stored = orjson.loads(fact.body)
        actions = tuple(Action(**each) for each in stored["actions"])
        return cls(stored["agent"], stored["case"], actions, stored["correction"])


def decisions_trace_id(agent: str, case: str) -> str:
    return derive_id("decision", agent, case)
