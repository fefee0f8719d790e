"""What human operators did in a case. The JSON is part of the store's format."""

from dataclasses import dataclass

import orjson

from shadowloop.records.base import derive_id
from shadowloop.records.runs import OperatorAction
from shadowloop.server.facts.fact import Fact, split_body


@dataclass(frozen=True, slots=True)
class OperatorDecision:
    """All that one file, request or span says of a case. Without actions, nothing was done.

    Only the decisions with a case's highest `correction` count.
    """

    agent: str
    case: str
    actions: tuple[OperatorAction, ...]
    correction: int = 0

    def as_fact(self) -> Fact:
        """Return the fact. The decisions of a case share a trace, and so become one run."""
        trace_id = decisions_trace_id(self.agent, self.case)
        return Fact("decision", trace_id, trace_id, 0, split_body(orjson.dumps(self)))

    @classmethod
    def of(cls, fact: Fact) -> "OperatorDecision":
        stored = orjson.loads(fact.body)
        actions = tuple(OperatorAction(**action) for action in stored["actions"])
        return cls(stored["agent"], stored["case"], actions, stored["correction"])


def decisions_trace_id(agent: str, case: str) -> str:
    """Return the id of the trace that holds a case's decisions."""
    return derive_id("decision", agent, case)
