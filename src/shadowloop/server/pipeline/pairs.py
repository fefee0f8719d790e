"""A row of `comparisons`: two runs or steps, and the pattern in which they differ."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import orjson

from shadowloop.records.base import derive_id
from shadowloop.records.runs import Mode
from shadowloop.rules.comparison.calls import Call, Difference


def changes_json(missed: Sequence[Call], extra: Sequence[Call]) -> str:
    """A list of `tool`, `change` and the `arguments` that differ. Arguments must be valid JSON."""
    changes = []
    for tool in sorted({call.tool for call in (*missed, *extra)}):
        theirs = Counter(call.arguments for call in missed if call.tool == tool)
        ours = Counter(call.arguments for call in extra if call.tool == tool)
        change = _change(theirs, ours)
        names = _differing_names(theirs, ours) if change == "arguments" else []
        changes.append({"tool": tool, "change": change, "arguments": names})
    return orjson.dumps(changes).decode()


def _change(theirs: Counter[str], ours: Counter[str]) -> str:
    if theirs == ours:
        return "moved"
    if theirs.total() == ours.total():
        return "arguments"
    if all(ours[each] > count for each, count in theirs.items()):
        return "extra"
    if all(theirs[each] > count for each, count in ours.items()):
        return "missed"
    return "more" if ours.total() > theirs.total() else "fewer"


def _differing_names(theirs: Counter[str], ours: Counter[str]) -> list[str]:
    surplus: Counter[tuple[str, str]] = Counter()
    for side, calls in ((-1, theirs), (1, ours)):
        for arguments in map(json.loads, calls.elements()):
            for name, value in arguments.items() if isinstance(arguments, dict) else ():
                surplus[name, repr(value)] += side
    return sorted({name for (name, _), count in surplus.items() if count})


Side = Literal["reference", "candidate"]
Timing = Literal["premature", "deferred"]


class PathCall(NamedTuple):
    """One call on a run's path, with a digest in place of its arguments."""

    step: int
    tool: str
    digest: str

    @classmethod
    def of(cls, step: int | None, call: Call) -> "PathCall":
        return cls(step or 1, call.tool, derive_id(call.arguments)[:8])


@dataclass(frozen=True, slots=True, kw_only=True)
class Pair:
    """`parts_at_step` is the reference's step at which the two first do something different.

    `mirrored_run_id` is the candidate's. `one_is_a_list` of an operator's actions, with no steps.
    """

    agent: str
    reference: str | None
    candidate: str | None
    mode: Mode
    case_id: str
    reference_run_id: str
    candidate_run_id: str
    definition: str | None = None
    mirrored_run_id: str | None = None
    operators_side: Side | None = None
    one_is_a_list: bool = False
    step: int | None = None
    turn: int | None
    difference: Difference
    reference_writes: int
    candidate_writes: int
    missed_writes: int
    extra_writes: int
    reference_handoff: bool
    candidate_handoff: bool
    same_path: bool | None = None
    parts_at_step: int | None
    timing: Timing | None = None
    reply_differs: bool | None = None
    judge_model: str | None = None
    judge_reason: str | None = None
    limits: tuple[str, ...] = ()
    """The gate's limits in which the two differ, or may."""
    can_be_reviewed: bool = False

    @property
    def digest(self) -> str:
        """What a review names the difference by, so that it lapses if the calls change."""
        calls = calls_json(self.difference.missed) + calls_json(self.difference.extra)
        return hashlib.md5(calls.encode(), usedforsecurity=False).hexdigest()


def valid_json(text: str) -> str:
    """Arguments that a model garbled become a JSON string, so that no query fails on them."""
    try:
        orjson.dumps(orjson.loads(text))  # writing refuses what is nested too deep to show
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return orjson.dumps(text).decode() if text.strip() else "{}"
    return text


def calls_json(calls: Sequence[Call]) -> str:
    listed = [
        {"tool": call.tool, "arguments": orjson.Fragment(valid_json(call.arguments))}
        for call in calls
    ]
    return orjson.dumps(listed).decode()


def operators_side(*, reference_is_human: bool, candidate_is_human: bool = False) -> Side | None:
    """None unless people are compared with an agent."""
    if reference_is_human == candidate_is_human:
        return None
    return "reference" if reference_is_human else "candidate"


def first_parting(
    reference: Sequence[PathCall], candidate: Sequence[PathCall], start: int = 1
) -> int:
    """`start` is the reference's first step, where they part if it made no call."""
    for theirs, ours in zip(reference, (*candidate, None), strict=False):
        if ours is None or theirs[1:] != ours[1:]:
            return theirs.step
    return reference[-1].step + 1 if reference else start


def has_same_path(reference: Sequence[PathCall], candidate: Sequence[PathCall]) -> bool:
    return [move.tool for move in reference] == [move.tool for move in candidate]
