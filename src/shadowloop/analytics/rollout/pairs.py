"""The pairs behind a ruling, a page or a pattern at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow.compute as pc

from shadowloop.analytics.rollout.evidence import Evidence
from shadowloop.records.reviews import ReviewVerdict

PAGE_SIZE = 25
_MOST_PATTERNS = 12

Side = Literal["candidate", "control"]
# Each is a column of pairs.sql.
Show = Literal[
    "diverged",
    "evidence",
    "missed",
    "extra",
    "more_handoffs",
    "fewer_handoffs",
    "failed",
    "tripped",
    "broke_assertion",
    "forgiven",
    "reviewed",
]


@dataclass(frozen=True, kw_only=True)
class Selection:
    """`first` and `last` count conversations from 1, in the order that they began."""

    side: Side = "candidate"
    show: Show = "diverged"
    pattern: str | None = None
    first: int | None = None
    last: int | None = None


@dataclass(frozen=True, kw_only=True)
class Pair:
    conversation: int
    case_id: str
    reference_run_id: str
    candidate_run_id: str
    step: int | None
    kind: str
    description: str | None
    is_settled: bool
    is_forgiven: bool
    review: ReviewVerdict | None


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """The newest first. `total` and `conversations` are of all pages."""

    total: int
    conversations: int
    page: int
    pages: int
    pairs: Sequence[Pair]


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """In how many conversations the candidate, and the control, differed in one way."""

    pattern: str
    description: str
    conversations: int
    control_conversations: int


def select_pairs(evidence: Evidence, selection: Selection, settled: int, page: int) -> Pairs:
    if evidence.pairs is None:
        return Pairs(total=0, conversations=0, page=1, pages=1, pairs=[])
    wanted = pc.field(selection.show) & (pc.field("is_control") == (selection.side == "control"))
    if selection.pattern is not None:
        wanted &= pc.field("pattern") == selection.pattern
    if selection.first is not None:
        wanted &= pc.field("place") >= selection.first - 1
    if selection.last is not None:
        wanted &= pc.field("place") < selection.last
    found = evidence.pairs.filter(wanted)
    pages = max(-(-len(found) // PAGE_SIZE), 1)
    page = min(page, pages)
    pairs = [
        Pair(
            conversation=row["place"] + 1,
            case_id=row["case_id"],
            reference_run_id=row["reference_run_id"],
            candidate_run_id=row["candidate_run_id"],
            step=row["step"],
            kind=row["kind"],
            description=evidence.patterns.get(row["pattern"]),
            is_settled=row["place"] < settled,
            is_forgiven=row["forgiven"],
            review=row["verdict"],
        )
        for row in found.slice((page - 1) * PAGE_SIZE, PAGE_SIZE).to_pylist()
    ]
    conversations = pc.count_distinct(found["place"]).as_py()
    return Pairs(total=len(found), conversations=conversations, page=page, pages=pages, pairs=pairs)


def commonest_patterns(evidence: Evidence) -> list[Pattern]:
    if evidence.pairs is None:
        return []
    shaped = evidence.pairs.filter(pc.field("pattern").is_valid())
    grouped = shaped.group_by(["pattern", "is_control"]).aggregate([("place", "count_distinct")])
    counts = {
        (row["pattern"], row["is_control"]): row["place_count_distinct"]
        for row in grouped.to_pylist()
    }
    patterns = [
        Pattern(
            pattern=pattern,
            description=evidence.patterns[pattern],
            conversations=conversations,
            control_conversations=counts.get((pattern, True), 0),
        )
        for (pattern, is_control), conversations in counts.items()
        if not is_control
    ]
    patterns.sort(key=lambda each: (-each.conversations, each.description, each.pattern))
    return patterns[:_MOST_PATTERNS]
