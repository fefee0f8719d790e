"""How one side's tool calls differ from another's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shadowloop.records.config import Agent
from shadowloop.rules.arguments import canonical_arguments

Kind = Literal["same", "arguments", "tool", "action", "failed"]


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


def compare(reference: Sequence[Call], candidate: Sequence[Call] | None) -> Difference:
    """Compare two multisets of calls. None is a candidate that gave no answer."""
    theirs, ours = Counter(reference), Counter(candidate or ())
    return Difference(
        kind=_kind(reference, candidate),
        tools=tuple(sorted({call.tool for call in theirs + ours})),
        missed=tuple(sorted((theirs - ours).elements())),
        extra=tuple(sorted((ours - theirs).elements())),
    )


def _kind(reference: Sequence[Call], candidate: Sequence[Call] | None) -> Kind:
    if candidate is None:
        return "failed"
    if sorted(reference) == sorted(candidate):
        return "same"
    if not reference or not candidate:
        return "action"
    same_tools = sorted(call.tool for call in reference) == sorted(call.tool for call in candidate)
    return "arguments" if same_tools else "tool"
