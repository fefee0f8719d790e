"""Comparison of the candidate's tool calls with the reference's."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any, Literal, NamedTuple

from shadowloop.records.matching import MatchSettings, PlainMatchSettings
from shadowloop.records.privacy import contains_shared_mask
from shadowloop.rules.comparison.arguments import (
    MAX_LOOSE_PAIRS,
    canonical_arguments,
    maximum_matching,
)
from shadowloop.rules.comparison.fields import ArgumentDifference, FieldComparer, is_close

DifferenceKind = Literal["same", "arguments", "tool", "action", "failed", "reply"]

ANY_ARGUMENTS = '"(any)"'
"""The arguments of an operator's action that was recorded without any. They match all others."""
OTHER_ARGUMENTS = "(others)"
"""The key that marks arguments of which an operator recorded only some."""
UNRECORDED = "null"
"""The arguments of a call whose content was not captured."""
_EXACT = PlainMatchSettings()
# Beyond this many pairs, the differing calls of a tool are paired in sorted order.
_MAX_SIMILAR_PAIRS = 400


class Call(NamedTuple):
    """A tool call in the form in which it is compared."""

    tool: str
    arguments: str
    """The arguments as canonical JSON."""


@dataclass(frozen=True, slots=True)
class Difference:
    """How the candidate's calls differ from the reference's."""

    kind: DifferenceKind
    """The kind "same" means that nothing differs firmly. `arguments` may still hold unknowns."""
    tools: tuple[str, ...]
    """The tools that either side called."""
    missed: tuple[Call, ...]
    """The calls that only the reference made."""
    extra: tuple[Call, ...]
    """The calls that only the candidate made."""
    arguments: tuple[ArgumentDifference, ...] = ()
    """Each different or unknown argument of the calls that were paired."""

    @property
    def differing_tools(self) -> tuple[str, ...]:
        """The tools of the missed and extra calls."""
        return tuple(sorted({call.tool for call in self.missed + self.extra}))


def comparable(tool: str, arguments: str | None, agent: MatchSettings) -> Call:
    """Return a call in canonical form. Arguments that were not recorded become `UNRECORDED`."""
    if arguments is None:
        return Call(tool, UNRECORDED)
    ignore, unordered = agent.ignore_arguments, agent.unordered_arguments
    return Call(tool, canonical_arguments(tool, arguments, ignore, unordered))


def is_same_call(reference: Call, candidate: Call, agent: MatchSettings) -> bool:
    """Return whether two calls are equal under the agent's settings. A rewording is not."""
    if reference.tool != candidate.tool:
        return False
    reference, candidate = _shared_arguments(reference, candidate)
    if reference == candidate or ANY_ARGUMENTS in (reference.arguments, candidate.arguments):
        return True
    if not agent.tolerances and agent.loaded_comparator is None:
        return False
    try:
        reference_value, candidate_value = (
            json.loads(reference.arguments),
            json.loads(candidate.arguments),
        )
        if agent.tolerances and is_close(reference_value, candidate_value, reference.tool, agent):
            return True
    except RecursionError:
        return False
    comparator = agent.loaded_comparator
    return comparator is not None and comparator.is_same(
        reference.tool, reference_value, candidate_value
    )


def is_same_but_for_wording(
    reference: Call, candidate: Call, agent: MatchSettings, choices: Collection[str] = ()
) -> bool:
    """Return whether two calls differ at most in prose arguments, and not on firm grounds."""
    return reference.tool == candidate.tool and all(
        difference.may_be_rewording
        or (difference.kind == "mask" and difference.reference == difference.candidate)
        for difference in _argument_differences(reference, candidate, agent, choices)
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
        for reference_call, candidate_call in pairs
        if contains_shared_mask(reference_call.arguments)
        and contains_shared_mask(candidate_call.arguments)
        for found in _argument_differences(reference_call, candidate_call, agent, choices)
    ]
    for tool in sorted({call.tool for call in missed} & {call.tool for call in extra}):
        sides = ([call for call in side if call.tool == tool] for side in (missed, extra))
        for reference_call, candidate_call, found in _pair_similar(
            *sides, agent=agent, choices=choices
        ):
            arguments += found
            if not any(argument.differs for argument in found):
                missed.remove(reference_call)
                extra.remove(candidate_call)
    kind = _kind(reference, candidate) if missed or extra or candidate is None else "same"
    return Difference(kind, tools, tuple(missed), tuple(extra), tuple(arguments))


def _argument_differences(
    reference: Call, candidate: Call, agent: MatchSettings, choices: Collection[str] = ()
) -> list[ArgumentDifference]:
    """Return the arguments of two calls of one tool that are different or unknown."""
    reference, candidate = _shared_arguments(reference, candidate)
    texts = reference.arguments, candidate.arguments
    if ANY_ARGUMENTS in texts:
        return []
    try:
        reference_value, candidate_value = map(json.loads, texts)
        comparator = agent.loaded_comparator
        if (
            comparator
            and reference != candidate
            and comparator.is_same(reference.tool, reference_value, candidate_value)
        ):
            return []
        if isinstance(reference_value, dict) and isinstance(candidate_value, dict):
            found = FieldComparer(reference.tool, agent, choices).differences(
                reference_value, candidate_value
            )
            return list(map(_storable, found))
    except (ValueError, RecursionError):
        pass
    # Garbled and unrecorded arguments have no fields, so they are compared whole.
    if not is_same_call(reference, candidate, agent):
        return [ArgumentDifference(reference.tool, "", True, "value", 0, *texts)]
    is_masked = contains_shared_mask(reference.arguments)
    return [ArgumentDifference(reference.tool, "", None, "mask", 0, *texts)] if is_masked else []


def _shared_arguments(reference: Call, candidate: Call) -> tuple[Call, Call]:
    """Return two calls without the arguments that an operator did not record."""
    if OTHER_ARGUMENTS not in reference.arguments and OTHER_ARGUMENTS not in candidate.arguments:
        return reference, candidate

    def shared(value: Any, other: Any) -> Any:
        if not (isinstance(value, dict) and isinstance(other, dict)):
            return value
        keys = value.keys() & other.keys() if OTHER_ARGUMENTS in other else value.keys()
        return {key: shared(value[key], other.get(key)) for key in keys - {OTHER_ARGUMENTS}}

    try:
        reference_value, candidate_value = (
            json.loads(reference.arguments),
            json.loads(candidate.arguments),
        )
        return (
            comparable(
                reference.tool, json.dumps(shared(reference_value, candidate_value)), _EXACT
            ),
            comparable(
                candidate.tool, json.dumps(shared(candidate_value, reference_value)), _EXACT
            ),
        )
    except (ValueError, RecursionError):
        return reference, candidate


def _storable(found: ArgumentDifference) -> ArgumentDifference:
    """Return a difference whose texts are valid Unicode.

    JSON can escape half of a surrogate pair.
    """
    argument, reference, candidate = (
        text.encode(errors="backslashreplace").decode()
        for text in (found.argument, found.reference, found.candidate)
    )
    return found._replace(argument=argument, reference=reference, candidate=candidate)


def _pair_same(
    reference: list[Call], candidate: list[Call], agent: MatchSettings
) -> tuple[list[tuple[Call, Call]], list[Call], list[Call]]:
    """Return the pairs of calls that are the same, and each side's other calls."""
    if len(reference) * len(candidate) <= MAX_LOOSE_PAIRS:
        indexes = _matching(reference, candidate, partial(is_same_call, agent=agent))
        pairs = [(reference[one], candidate[other]) for one, other in indexes]
    else:
        pairs = [(call, call) for call in (Counter(reference) & Counter(candidate)).elements()]
    missed = Counter(reference) - Counter(call for call, _ in pairs)
    extra = Counter(candidate) - Counter(call for _, call in pairs)
    return pairs, list(missed.elements()), list(extra.elements())


def _pair_similar(
    reference: list[Call], candidate: list[Call], *, agent: MatchSettings, choices: Collection[str]
) -> Iterator[tuple[Call, Call, list[ArgumentDifference]]]:
    """Pair calls of one tool: first those with no firm difference, then the most alike."""
    differences = cache(partial(_argument_differences, agent=agent, choices=choices))

    def distance(one: Call, other: Call) -> tuple[int, int]:
        found = differences(one, other)
        return sum(bool(difference.differs) for difference in found), len(found)

    def rank(pair: tuple[int, int]) -> tuple[object, ...]:
        calls = reference[pair[0]], candidate[pair[1]]
        return distance(*calls), sorted(calls)

    if len(reference) * len(candidate) > _MAX_SIMILAR_PAIRS:
        ranked = [(index, index) for index in range(min(len(reference), len(candidate)))]
    else:
        ranked = sorted(product(range(len(reference)), range(len(candidate))), key=rank)
        ranked[:0] = _matching(reference, candidate, lambda one, other: not distance(one, other)[0])
    free_reference, free_candidate = set(range(len(reference))), set(range(len(candidate)))
    for one, other in ranked:
        if one in free_reference and other in free_candidate:
            free_reference.remove(one)
            free_candidate.remove(other)
            yield reference[one], candidate[other], differences(reference[one], candidate[other])


def _matching(
    reference: list[Call], candidate: list[Call], fits: Callable[[Call, Call], bool]
) -> list[tuple[int, int]]:
    """Return the indexes of as many pairs as possible.

    The result is the same if the sides are swapped.
    """
    if reference <= candidate:
        return [(one, other) for other, one in maximum_matching(reference, candidate, fits).items()]
    return list(maximum_matching(candidate, reference, lambda other, one: fits(one, other)).items())


def _kind(reference: Sequence[Call], candidate: Sequence[Call] | None) -> DifferenceKind:
    if candidate is None:
        return "failed"
    if not reference or not candidate:
        return "action"
    same_tools = sorted(call.tool for call in reference) == sorted(call.tool for call in candidate)
    return "arguments" if same_tools else "tool"
