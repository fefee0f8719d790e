"""Find the reference's call that answers one of the candidate's."""

import json
from collections import defaultdict
from collections.abc import Sequence

from shadowloop.records.assertions import Assertions
from shadowloop.records.config import Agent
from shadowloop.records.runs import Effect
from shadowloop.rules.arguments import matches
from shadowloop.rules.comparison import (
    Call,
    choice_arguments,
    comparable,
    is_same_but_for_wording,
    is_same_call,
)
from shadowloop.sdk.shadowing.jobs import Job, Recorded


class Recording:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.agent = Agent.model_construct(
            ignore_arguments=job.ignore_arguments,
            unordered_arguments=job.unordered_arguments,
            tolerances=job.tolerances,
            assertions=Assertions.model_construct(
                idempotency_keys=job.idempotency_keys, idempotent_tools=job.idempotent_tools
            ),
        )
        self._by_tool: dict[str, list[tuple[Call, Recorded]]] = defaultdict(list)
        for recorded in job.recorded:
            form = comparable(recorded.tool, recorded.arguments, self.agent)
            self._by_tool[recorded.tool].append((form, recorded))
        self._used: set[int] = set()
        self.writes = 0  # that the candidate has made without error

    def effect(self, tool: str, arguments: str | None) -> Effect:
        """For a tool that the candidate's own code does not class."""
        job = self._job
        if same := self._matching(tool, arguments):
            return same[0].effect
        if tool in job.effects:
            return job.effects[tool]
        if matches(tool, job.handoff_tools):
            return "handoff"
        return "read" if matches(tool, job.read_tools) else "write"

    def read(self, tool: str, arguments: str | None) -> Recorded | None:
        """Equal reads are answered in order, as a poll is, and from the world after as many writes.

        Another turn's read serves only if it saw the world after the same writes.
        """
        same = [each for each in self._matching(tool, arguments) if each.result is not None]
        last_resort = [each for each in same if each.is_last_resort][:1]
        same = [each for each in same if not each.is_last_resort]
        current = [each for each in same if each.writes_before == self.writes]
        in_turn = [each for each in same if each.in_turn]
        fitting = [each for each in current if each.in_turn] or current or in_turn or last_resort
        return self._take(fitting) or (fitting[-1] if fitting else None)

    def write(self, tool: str, arguments: str | None, offered: Sequence[object]) -> Recorded | None:
        """Return the recorded write that answers this one. Each answers once.

        What the back end refused it would refuse again. Failing an equal write, one that worked
        and differs only in prose answers, so that a reworded note does not end the turn.

        Args:
            offered: The tool definitions, which tell which arguments are never prose.
        """
        same = [each for each in self._matching(tool, arguments) if each.in_turn]
        if found := self._take(same) or (same[-1] if same and same[-1].failed else None):
            return found
        ours = comparable(tool, arguments, self.agent)
        choices = choice_arguments(json.dumps(offered or self._job.tools, default=str))
        reworded = [
            each
            for theirs, each in self._by_tool.get(tool, ())
            if each.in_turn
            and not each.failed
            and is_same_but_for_wording(theirs, ours, self.agent, choices)
        ]
        return self._take(reworded)

    def _matching(self, tool: str, arguments: str | None) -> list[Recorded]:
        ours = comparable(tool, arguments, self.agent)
        known = self._by_tool.get(tool, ())
        exact = [recorded for theirs, recorded in known if theirs == ours]
        return exact or [each for theirs, each in known if is_same_call(theirs, ours, self.agent)]

    def _take(self, fitting: list[Recorded]) -> Recorded | None:
        unused = next((each for each in fitting if id(each) not in self._used), None)
        if unused:
            self._used.add(id(unused))
        return unused
