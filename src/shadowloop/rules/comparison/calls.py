"""How one side's tool calls differ from another's."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any, Literal, NamedTuple

from shadowloop.records.matching import MatchSettings, PlainMatchSettings
from shadowloop.records.privacy import holds_shared_mask
from shadowloop.rules.comparison.arguments import (
    MAX_LOOSE_PAIRS,
    canonical_arguments,
    maximum_matching,
)
from shadowloop.rules.comparison.fields import ArgumentDifference as ArgumentDifference
from shadowloop.rules.comparison.fields import FieldComparer, is_close
from shadowloop.rules.comparison.fields import choice_arguments as choice_arguments

Kind = Literal["same", "arguments", "tool", "action", "failed", "reply"]

ANY_ARGUMENTS = '"(any)"'  # of an operator's action that was noted without them
OTHER_ARGUMENTS = "(others)"  # a key among arguments of which an operator noted only some
UNRECORDED = "null"  # the arguments of a call whose content was not captured
_EXACT = PlainMatchSettings()
_MAX_ALIKE_PAIRS = 400  # Past this, the differing calls of a tool are paired in sorted order.


class Call(NamedTuple):
    """A tool call in the form in which it is compared."""

    tool: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Difference:
    """How the candidate's calls differ from the reference's."""

    kind: Kind
    """The kind "same" means that nothing differs firmly. `arguments` may still hold unknowns."""
    tools: tuple[str, ...]
    missed: tuple[Call, ...]
    """The calls that only the reference made."""
    extra: tuple[Call, ...]
    """The calls that only the candidate made."""
    arguments: tuple[ArgumentDifference, ...] = ()
    """Each different or unknown argument of the calls that were paired."""

    @property
    def differing_tools(self) -> tuple[str, ...]:
        return tuple(sorted({call.tool for call in self.missed + self.extra}))


def comparable(tool: str, arguments: str | None, agent: MatchSettings) -> Call:
    """Arguments that were not recorded read as `null`."""
    if arguments is None:
        return Call(tool, UNRECORDED)
    ignore, unordered = agent.ignore_arguments, agent.unordered_arguments
    return Call(tool, canonical_arguments(tool, arguments, ignore, unordered))


def is_same_call(reference: Call, candidate: Call, agent: MatchSettings) -> bool:
    """Return whether two calls are equal under the agent's settings. A rewording is not."""
    if reference.tool != candidate.tool:
        return False
    reference, candidate = _noted_on_both(reference, candidate)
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


def is_same_but_for_wording(
    reference: Call, candidate: Call, agent: MatchSettings, choices: Collection[str] = ()
) -> bool:
    """Return whether two calls differ at most in prose arguments, and not on firm grounds."""
    return reference.tool == candidate.tool and all(
        each.may_be_rewording or (each.kind == "mask" and each.reference == each.candidate)
        for each in _argument_differences(reference, candidate, agent, choices)
    )


def unequal_calls(
    reference: Sequence[Call], candidate: Sequence[Call], agent: MatchSettings
) -> tuple[list[Call], list[Call]]:
    """Return the calls of each side that `is_same_call` pairs with none of the other's.

    This is for callers that must pass or fail, where an unknown difference cannot pass.
    """
    _, missed, extra = _pair_same(sorted(reference), sorted(candidate), agent)
    return missed, extra


def compare(
    reference: Sequence[Call],
    candidate: Sequence[Call] | None,
    agent: MatchSettings = _EXACT,
    choices: Collection[str] = (),
) -> Difference:
    """Compare two multisets of calls.

    Args:
        candidate: None for a candidate that gave no answer.
        choices: The `tool.argument` paths that are never prose, from `choice_arguments`.
    """
    tools = tuple(sorted({call.tool for call in (*reference, *(candidate or ()))}))
    missed, extra = sorted(reference), sorted(candidate or ())
    if missed == extra:
        pairs, missed, extra = [(call, call) for call in missed], [], []
    else:
        pairs, missed, extra = _pair_same(missed, extra, agent)
    arguments = [
        found
        for theirs, ours in pairs
        if holds_shared_mask(theirs.arguments) and holds_shared_mask(ours.arguments)
        for found in _argument_differences(theirs, ours, agent, choices)
    ]
    for tool in sorted({call.tool for call in missed} & {call.tool for call in extra}):
        sides = ([call for call in side if call.tool == tool] for side in (missed, extra))
        for theirs, ours, found in _pair_alike(*sides, agent=agent, choices=choices):
            arguments += found
            if not any(each.differs for each in found):
                missed.remove(theirs)
                extra.remove(ours)
    kind = _kind(reference, candidate) if missed or extra or candidate is None else "same"
    return Difference(kind, tools, tuple(missed), tuple(extra), tuple(arguments))


def _argument_differences(
    reference: Call, candidate: Call, agent: MatchSettings, choices: Collection[str] = ()
) -> list[ArgumentDifference]:
    """Return the arguments of two calls of one tool that are different or unknown."""
    reference, candidate = _noted_on_both(reference, candidate)
    texts = reference.arguments, candidate.arguments
    if ANY_ARGUMENTS in texts:
        return []
    try:
        theirs, ours = map(json.loads, texts)
        comparator = agent.loaded_comparator
        if (
            comparator
            and reference != candidate
            and comparator.is_same(reference.tool, theirs, ours)
        ):
            return []
        if isinstance(theirs, dict) and isinstance(ours, dict):
            found = FieldComparer(reference.tool, agent, choices).differences(theirs, ours)
            return list(map(_storable, found))
    except (ValueError, RecursionError):
        pass
    # Garbled and unrecorded arguments have no fields, so they are compared whole.
    if not is_same_call(reference, candidate, agent):
        return [ArgumentDifference(reference.tool, "", True, "value", 0, *texts)]
    is_masked = holds_shared_mask(reference.arguments)
    return [ArgumentDifference(reference.tool, "", None, "mask", 0, *texts)] if is_masked else []


def _noted_on_both(reference: Call, candidate: Call) -> tuple[Call, Call]:
    """Return two calls without the arguments that an operator did not note."""
    if OTHER_ARGUMENTS not in reference.arguments and OTHER_ARGUMENTS not in candidate.arguments:
        return reference, candidate

    def noted(own: Any, other: Any) -> Any:
        if not (isinstance(own, dict) and isinstance(other, dict)):
            return own
        keys = own.keys() & other.keys() if OTHER_ARGUMENTS in other else own.keys()
        return {key: noted(own[key], other.get(key)) for key in keys - {OTHER_ARGUMENTS}}

    try:
        theirs, ours = json.loads(reference.arguments), json.loads(candidate.arguments)
        return (
            comparable(reference.tool, json.dumps(noted(theirs, ours)), _EXACT),
            comparable(candidate.tool, json.dumps(noted(ours, theirs)), _EXACT),
        )
    except (ValueError, RecursionError):
        return reference, candidate


def _storable(found: ArgumentDifference) -> ArgumentDifference:
    """JSON can escape half of an emoji, which is then no valid text."""
    argument, reference, candidate = (
        text.encode(errors="backslashreplace").decode()
        for text in (found.argument, found.reference, found.candidate)
    )
    return found._replace(argument=argument, reference=reference, candidate=candidate)


def _pair_same(
    theirs: list[Call], ours: list[Call], agent: MatchSettings
) -> tuple[list[tuple[Call, Call]], list[Call], list[Call]]:
    """Return the pairs of calls that are the same, and each side's other calls."""
    if len(theirs) * len(ours) <= MAX_LOOSE_PAIRS:
        places = _matching(theirs, ours, partial(is_same_call, agent=agent))
        pairs = [(theirs[one], ours[other]) for one, other in places]
    else:
        pairs = [(call, call) for call in (Counter(theirs) & Counter(ours)).elements()]
    missed = Counter(theirs) - Counter(call for call, _ in pairs)
    extra = Counter(ours) - Counter(call for _, call in pairs)
    return pairs, list(missed.elements()), list(extra.elements())


def _pair_alike(
    theirs: list[Call], ours: list[Call], *, agent: MatchSettings, choices: Collection[str]
) -> Iterator[tuple[Call, Call, list[ArgumentDifference]]]:
    """Pair calls of one tool: first those with no firm difference, then the most alike."""
    differences = cache(partial(_argument_differences, agent=agent, choices=choices))

    def distance(one: Call, other: Call) -> tuple[int, int]:
        found = differences(one, other)
        return sum(bool(each.differs) for each in found), len(found)

    def rank(pair: tuple[int, int]) -> tuple[object, ...]:
        calls = theirs[pair[0]], ours[pair[1]]
        return distance(*calls), sorted(calls)

    if len(theirs) * len(ours) > _MAX_ALIKE_PAIRS:
        ranked = [(place, place) for place in range(min(len(theirs), len(ours)))]
    else:
        ranked = sorted(product(range(len(theirs)), range(len(ours))), key=rank)
        ranked[:0] = _matching(theirs, ours, lambda one, other: not distance(one, other)[0])
    free_theirs, free_ours = set(range(len(theirs))), set(range(len(ours)))
    for one, other in ranked:
        if one in free_theirs and other in free_ours:
            free_theirs.remove(one)
            free_ours.remove(other)
            yield theirs[one], ours[other], differences(theirs[one], ours[other])


def _matching(
    theirs: list[Call], ours: list[Call], fits: Callable[[Call, Call], bool]
) -> list[tuple[int, int]]:
    """Return the places of as many pairs as can be made, whichever side is the reference."""
    if theirs <= ours:
        return [(one, other) for other, one in maximum_matching(theirs, ours, fits).items()]
    return list(maximum_matching(ours, theirs, lambda other, one: fits(one, other)).items())


def _kind(reference: Sequence[Call], candidate: Sequence[Call] | None) -> Kind:
    if candidate is None:
        return "failed"
    if not reference or not candidate:
        return "action"
    same_tools = sorted(call.tool for call in reference) == sorted(call.tool for call in candidate)
    return "arguments" if same_tools else "tool"
