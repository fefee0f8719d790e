"""How one side's tool calls differ from another's."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shadowloop.records.config import Agent
from shadowloop.rules.arguments import canonical_arguments
from shadowloop.rules.tolerances import is_close

Kind = Literal["same", "arguments", "tool", "action", "failed", "reply"]

ANY_ARGUMENTS = '"(any)"'  # of an operator's action that was noted without them
_MOST_LOOSE_PAIRS = 40_000  # past this, a runaway's calls are compared exactly
_EXACT = Agent()


class Call(NamedTuple):
    """A tool call in the form in which it is compared."""

    tool: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Difference:
    """`missed` is what only the reference did, and `extra` what only the candidate did."""

    kind: Kind
    tools: tuple[str, ...]
    missed: tuple[Call, ...]
    extra: tuple[Call, ...]

    @property
    def differing_tools(self) -> tuple[str, ...]:
        return tuple(sorted({call.tool for call in self.missed + self.extra}))


def comparable(tool: str, arguments: str | None, agent: Agent) -> Call:
    """Arguments that were not recorded read as `null`."""
    if arguments is None:
        return Call(tool, "null")
    ignore, unordered = agent.ignore_arguments, agent.unordered_arguments
    return Call(tool, canonical_arguments(tool, arguments, ignore, unordered))


def is_same_call(reference: Call, candidate: Call, agent: Agent) -> bool:
    if reference.tool != candidate.tool:
        return False
    if reference == candidate or ANY_ARGUMENTS in (reference.arguments, candidate.arguments):
        return True
    if not agent.tolerances and agent.loaded_comparator is None:
        return False
    theirs, ours = json.loads(reference.arguments), json.loads(candidate.arguments)
    if agent.tolerances and is_close(theirs, ours, reference.tool, agent):
        return True
    comparator = agent.loaded_comparator
    return comparator is not None and comparator.is_same(reference.tool, theirs, ours)


def compare(
    reference: Sequence[Call], candidate: Sequence[Call] | None, agent: Agent = _EXACT
) -> Difference:
    """Compare two multisets of calls. None is a candidate that gave no answer."""
    theirs, ours = Counter(reference), Counter(candidate or ())
    missed, extra = sorted((theirs - ours).elements()), sorted((ours - theirs).elements())
    if missed and extra and theirs.total() * ours.total() <= _MOST_LOOSE_PAIRS:
        missed, extra = _unpaired(sorted(reference), sorted(candidate or ()), agent)
    return Difference(
        kind=_kind(reference, candidate) if missed or extra or candidate is None else "same",
        tools=tuple(sorted({call.tool for call in theirs + ours})),
        missed=tuple(missed),
        extra=tuple(extra),
    )


def _kind(reference: Sequence[Call], candidate: Sequence[Call] | None) -> Kind:
    if candidate is None:
        return "failed"
    if not reference or not candidate:
        return "action"
    same_tools = sorted(call.tool for call in reference) == sorted(call.tool for call in candidate)
    return "arguments" if same_tools else "tool"


def _unpaired(theirs: list[Call], ours: list[Call], agent: Agent) -> tuple[list[Call], list[Call]]:
    """Pair as many as can be. A call that is close to two must leave the other one a partner."""
    fitting = [
        [index for index, other in enumerate(ours) if is_same_call(call, other, agent)]
        for call in theirs
    ]
    partners: dict[int, int] = {}  # a place in `ours` to one in `theirs`

    def pair(place: int, tried: set[int]) -> bool:
        for index in sorted(fitting[place], key=lambda each: each in partners):
            if index not in tried:
                tried.add(index)
                if index not in partners or pair(partners[index], tried):
                    partners[index] = place
                    return True
        return False

    missed = [call for place, call in enumerate(theirs) if not pair(place, set())]
    return missed, [call for index, call in enumerate(ours) if index not in partners]
