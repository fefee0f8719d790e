"""How one side's tool calls differ from another's."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from shadowloop.records.config import Agent
from shadowloop.rules.arguments import canonical_arguments
from shadowloop.rules.matching import MOST_LOOSE_PAIRS, unpaired
from shadowloop.rules.tolerances import is_close

Kind = Literal["same", "arguments", "tool", "action", "failed", "reply"]

ANY_ARGUMENTS = '"(any)"'  # of an operator's action that was noted without them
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
    try:
        theirs, ours = json.loads(reference.arguments), json.loads(candidate.arguments)
        if agent.tolerances and is_close(theirs, ours, reference.tool, agent):
            return True
    except RecursionError:
        return False
    comparator = agent.loaded_comparator
    return comparator is not None and comparator.is_same(reference.tool, theirs, ours)


def compare(
    reference: Sequence[Call], candidate: Sequence[Call] | None, agent: Agent = _EXACT
) -> Difference:
    """Compare two multisets of calls. None is a candidate that gave no answer."""
    theirs, ours = Counter(reference), Counter(candidate or ())
    missed, extra = sorted((theirs - ours).elements()), sorted((ours - theirs).elements())
    if missed and extra and theirs.total() * ours.total() <= MOST_LOOSE_PAIRS:
        fits = partial(is_same_call, agent=agent)
        missed, extra = unpaired(sorted(reference), sorted(candidate or ()), fits)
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
