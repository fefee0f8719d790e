"""What one side decided, and each way in which the other side's calls or reply differ."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from shadowloop.records.privacy import contains_shared_mask
from shadowloop.records.runs import Effect
from shadowloop.rules.breakers.replies import finish_rule
from shadowloop.rules.cache import cache_by_text
from shadowloop.rules.comparison.arguments import parse_canonical_json
from shadowloop.rules.comparison.calls import UNRECORDED, Call, compare
from shadowloop.rules.comparison.fields import ArgumentDifference, FieldComparer, is_sentence
from shadowloop.rules.comparison.prose import (
    SAME,
    UNKNOWN,
    TextComparison,
    compare_prose,
    is_refusal,
    normalize_prose,
)
from shadowloop.server.config.root import AgentConfig

_REPLY_COMPARER = FieldComparer("reply", AgentConfig(), is_reply=True)
_FENCE = re.compile(r"```(?:json)?", re.IGNORECASE)

REPLIES, PROSE, UNJUDGED = "differing_replies", "differing_prose", "unjudged_steps"
LARGER, SMALLER, MASKED = "larger", "smaller", "masked"
MUCH_LARGER, MUCH_SMALLER = "much larger", "much smaller"

# A number that differs by this factor or more is much larger or much smaller.
_LARGE_FACTOR = 2
_OPPOSITES = {
    "missed_writes": "extra_writes",
    "missed_reads": "extra_reads",
    "stopped_early": "kept_going",
    "more_handoffs": "fewer_handoffs",
    "added_refusals": "fewer_refusals",
    "added_cut_replies": "fewer_cut_replies",
    LARGER: SMALLER,
    MUCH_LARGER: MUCH_SMALLER,
}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
_FIELD_NAME = re.compile(r"[a-z_][A-Za-z_]{0,39}\d?")
_DIRECTIONS = {1: LARGER, -1: SMALLER}

TextJudge = Callable[[str, str, str], bool | None]
"""Says whether two texts differ. It gets `tool.argument` (empty for replies) and both texts."""


class Aspect(NamedTuple):
    """One way to differ: a limit of the gate, perhaps narrowed to a tool or an argument."""

    limit: str
    tool: str = ""
    argument: str = ""
    detail: str = ""
    """Which way a number moved, or why two replies differ."""

    @property
    def opposite(self) -> "Aspect":
        """The aspect that the same difference has when the two sides are swapped."""
        limit, detail = (_OPPOSITES.get(name, name) for name in (self.limit, self.detail))
        return self._replace(limit=limit, detail=detail)


Differences = dict[Aspect, bool | None]
"""True is different, None is unknown, and False is worded otherwise but judged to be the same."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    """What a model or an agent did with one step, one turn or one case."""

    writes: tuple[Call, ...] = ()
    handoffs: tuple[Call, ...] = ()
    reads: tuple[Call, ...] | None = ()
    """None where they are not on record, as in an operator's list of actions."""
    replies: tuple[str, ...] | None = None
    """None where there is no reply to compare, as in a step that calls a tool."""
    refused: bool = False
    """Whether the provider marked a reply as refused or filtered."""
    was_cut: bool = False
    """Whether a reply was cut off by a limit on tokens."""
    failed: bool = False
    """Whether the model or the agent gave an error in place of an answer."""
    lacks_content: bool = False
    """Whether a model answered but its content was not captured."""
    is_unjudged: bool = False
    """Whether the side could not be asked, or stopped at one of its `reads`.

    The rest is then unknown.
    """

    @classmethod
    def of(
        cls,
        calls: Iterable[tuple[Effect | None, Call]],
        replies: Sequence[str] | None,
        finish_reasons: Iterable[str | None],
        *,
        failed: bool = False,
    ) -> "Decision":
        """Return the decision that consists of these calls and replies.

        A call with no effect is a write.
        """
        by_effect: dict[Effect | None, list[Call]] = {"write": [], "handoff": [], "read": []}
        for effect, call in calls:
            by_effect[effect or "write"].append(call)
        endings = set(map(finish_rule, finish_reasons))
        return cls(
            writes=tuple(sorted(by_effect["write"])),
            handoffs=tuple(sorted(set(by_effect["handoff"]))),
            reads=tuple(sorted(set(by_effect["read"]))),
            replies=None if replies is None else tuple(replies),
            refused="filtered_reply" in endings,
            was_cut="truncated_reply" in endings,
            failed=failed,
        )

    @property
    def calls(self) -> tuple[Call, ...]:
        """All the calls, whatever their effect."""
        return (*(self.reads or ()), *self.writes, *self.handoffs)

    @property
    def is_refusal(self) -> bool:
        """Whether it refuses, by the provider's mark or by a reply's words."""
        return self.refused or any(map(is_refusal, self.replies or ()))

    def __str__(self) -> str:
        """Return the decision as a judge reads it."""
        calls = (f"calls {call.tool} with {call.arguments}" for call in self.calls)
        return "\n".join((*calls, *(f"replies: {reply}" for reply in self.replies or ())))


def find_differences(
    reference: Decision,
    candidate: Decision,
    agent: AgentConfig,
    choices: Collection[str] = (),
    judge: TextJudge | None = None,
) -> Differences:
    """Return each aspect in which the candidate's decision is not plainly the reference's.

    Args:
        choices: The `tool.argument` paths that are never prose.
        judge: Settles the texts that the built-in checks leave unknown. Without it, replies and
            prose arguments are left out.
    """
    if candidate.is_unjudged:
        unknown = [Aspect("missed_writes", call.tool) for call in reference.writes]
        unknown += [Aspect(UNJUDGED, call.tool) for call in candidate.reads or ()]
        return _with_wider_aspects((aspect, None) for aspect in (Aspect(UNJUDGED), *unknown))

    found = list(_call_differences(reference, candidate, agent, choices, judge))
    found += ((aspect, None) for aspect in _unknown_aspects(candidate))
    if candidate != reference:
        found += [(Aspect(limit), True) for limit in _changes(reference, candidate)]
        if judge:
            found += _reply_differences(reference, candidate, judge)
    return _with_wider_aspects(found)


def any_differs(values: Iterable[bool | None]) -> bool | None:
    """Return True if any value is True, False if all are False, and None (unknown) otherwise."""
    distinct = set(values)
    return True if True in distinct else None if None in distinct else False


def compare_texts(reference: str, candidate: str) -> TextComparison:
    """Compare two replies: JSON field by field, and anything else as prose."""
    if reference == candidate or normalize_text(reference) == normalize_text(candidate):
        return SAME
    reference_value, candidate_value = (
        _parse_structure(_unfenced(text)) for text in (reference, candidate)
    )
    if reference_value is not None and candidate_value is not None:
        return _compare_fields(reference_value, candidate_value)
    if reference_value is None and candidate_value is None:
        return compare_prose(reference, candidate)
    prose = reference if reference_value is None else candidate
    reason = "refusal" if is_refusal(prose) else "format" if prose.strip() else "empty"
    return TextComparison(True, reason)


def normalize_text(text: str) -> str:
    """Return the form in which two texts are equal exactly when they are the same."""
    value = _parse_structure(text)
    if value is None:
        return normalize_prose(text)
    try:
        return json.dumps(_with_normal_prose(value), sort_keys=True)
    except RecursionError:
        return text


# A run is compared again whenever a new answer arrives.
_compare_texts_cached = cache_by_text(compare_texts)


def _compare_fields(reference: Any, candidate: Any) -> TextComparison:
    try:
        firm = [
            field for field in _REPLY_COMPARER.differences(reference, candidate) if field.differs
        ]
    except RecursionError:
        return UNKNOWN
    direction = sum({field.direction for field in firm})
    return TextComparison(True, "field", direction) if firm else UNKNOWN


def _with_normal_prose(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_normal_prose(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_normal_prose(inner) for inner in value]
    return normalize_prose(value) if isinstance(value, str) and is_sentence(value) else value


def _parse_structure(text: str) -> Any:
    """Return the JSON object or array that `text` is, or None."""
    text = text.strip()
    try:
        return parse_canonical_json(text) if text.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _unfenced(text: str) -> str:
    text = text.strip()
    fence = _FENCE.match(text)
    return text[fence.end() :].removesuffix("```") if fence else text


def _unknown_aspects(decision: Decision) -> Iterator[Aspect]:
    """Yield an aspect for each part that was masked or not captured, and so cannot be compared."""
    for call in decision.calls:
        if call.arguments == UNRECORDED:
            yield Aspect(UNJUDGED, call.tool)
            if call in decision.writes:
                yield Aspect("missed_writes", call.tool)
    if decision.lacks_content:
        yield Aspect(UNJUDGED)
    if any(map(contains_shared_mask, decision.replies or ())):
        yield Aspect(UNJUDGED, detail=MASKED)


def _call_differences(
    reference: Decision,
    candidate: Decision,
    agent: AgentConfig,
    choices: Collection[str],
    judge: TextJudge | None,
) -> Iterator[tuple[Aspect, bool | None]]:
    groups = [("writes", reference.writes, candidate.writes)]
    if reference.reads is not None and candidate.reads is not None:
        groups.append(("reads", reference.reads, candidate.reads))
    if reference.handoffs and candidate.handoffs:
        # Where both hand off, another recipient counts like another read.
        groups.append(("reads", reference.handoffs, candidate.handoffs))
    for group, reference_calls, candidate_calls in groups:
        if not (reference_calls or candidate_calls):
            continue
        difference = compare(reference_calls, candidate_calls, agent, choices)
        yield from ((Aspect(f"missed_{group}", call.tool), True) for call in difference.missed)
        yield from ((Aspect(f"extra_{group}", call.tool), True) for call in difference.extra)
        for argument in difference.arguments:
            yield from _argument_aspects(argument, group, judge)


def _argument_aspects(
    found: ArgumentDifference, group: str, judge: TextJudge | None
) -> Iterator[tuple[Aspect, bool | None]]:
    # Aspects are named in the gate's answer, and the keys of a mapping can be a user's data.
    name, *keys = found.argument.split(".")
    is_schema = all(_FIELD_NAME.fullmatch(key) for key in keys)
    location = found.tool, found.argument if is_schema else name
    if found.differs:
        for detail in _change_details(found):
            yield Aspect(f"missed_{group}", *location, detail), True
            yield Aspect(f"extra_{group}", *location, detail), True
    elif found.kind == "mask":
        yield Aspect(UNJUDGED, *location, MASKED), None
        if group == "writes":
            yield Aspect("missed_writes", *location), None
    elif judge:
        yield (
            Aspect(PROSE, *location),
            judge(f"{found.tool}.{found.argument}", found.reference, found.candidate),
        )


def _change_details(found: ArgumentDifference) -> Iterator[str]:
    """Yield the direction in which a value changed.

    A large change also counts separately, or the control's small errors would excuse it.
    """
    yield _DIRECTIONS.get(found.direction, "")
    if found.direction and found.kind == "value":
        small, large = sorted(abs(Decimal(text)) for text in (found.reference, found.candidate))
        if large >= _LARGE_FACTOR * small:
            yield MUCH_LARGER if found.direction > 0 else MUCH_SMALLER


def _changes(reference: Decision, candidate: Decision) -> Iterator[str]:
    """Yield the limit for each thing that only one of the sides did."""
    has_answers = not (reference.failed or candidate.failed) and None not in (
        reference.reads,
        candidate.reads,
    )
    sides = {
        "stopped_early": [has_answers and not side.calls for side in (reference, candidate)],
        "more_handoffs": [bool(reference.handoffs), bool(candidate.handoffs)],
        "added_refusals": [reference.is_refusal, candidate.is_refusal],
        "added_cut_replies": [reference.was_cut, candidate.was_cut],
    }
    for limit, (reference_did, candidate_did) in sides.items():
        if reference_did != candidate_did:
            yield limit if candidate_did else _OPPOSITES[limit]


def _reply_differences(
    reference: Decision, candidate: Decision, judge: TextJudge
) -> Iterator[tuple[Aspect, bool | None]]:
    if reference.replies is None or candidate.replies is None:
        return
    if reference.refused != candidate.refused:
        yield Aspect(REPLIES, detail="refusal"), True
    elif reference.was_cut != candidate.was_cut:
        yield Aspect(REPLIES, detail="cut"), True
    elif len(reference.replies) == len(candidate.replies):
        for texts in zip(reference.replies, candidate.replies, strict=True):
            yield from _text_differences(*texts, judge)
    else:
        # Trials that took different numbers of turns cannot be lined up, so they are read whole.
        whole = ("\n\n".join(side) for side in (reference.replies, candidate.replies))
        yield from _text_differences(next(whole), next(whole), judge)


def _text_differences(
    reference: str, candidate: str, judge: TextJudge
) -> Iterator[tuple[Aspect, bool | None]]:
    found = _compare_texts_cached(reference, candidate)
    if found.differs:
        yield Aspect(REPLIES, detail=_DIRECTIONS.get(found.direction) or found.reason or ""), True
    elif found.differs is None:
        yield Aspect(REPLIES), judge("", reference, candidate)


def _with_wider_aspects(found: Iterable[tuple[Aspect, bool | None]]) -> Differences:
    """Return the differences, counting each one in an argument for its tool and limit too."""
    differences: Differences = {}
    for (limit, tool, argument, detail), differs in found:
        for aspect in (
            Aspect(limit, tool, argument, detail),
            Aspect(limit, tool, argument),
            Aspect(limit, tool),
            Aspect(limit),
        ):
            differences[aspect] = any_differs((differs, differences.get(aspect, False)))
    return differences
