"""The pairs behind a verdict, a page or a pattern at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shadowloop.analytics import queries
from shadowloop.analytics.gate.assessment import Assessment
from shadowloop.analytics.patterns import describe
from shadowloop.analytics.queries import ANALYSING, Connection, Queries, with_views
from shadowloop.assembly.derived import Derived
from shadowloop.records.reviews import ReviewVerdict
from shadowloop.records.rule_names import TRIP_RULES

_SQL = Queries("shadowloop.analytics.rollout")

PAGE_SIZE = 25
_MAX_PATTERNS = 12

Side = Literal["candidate", "control"]
# Each is a column of pairs.sql.
Show = Literal[
    "diverged",
    "evidence",
    "missed",
    "extra",
    "reads",
    "stopping",
    "texts",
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

    total: int = 0
    conversations: int = 0
    page: int = 1
    pages: int = 1
    pairs: Sequence[Pair] = ()


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """In how many conversations the candidate, and the control, differed in one way."""

    pattern: str
    description: str
    conversations: int
    control_conversations: int


@dataclass(frozen=True)
class GatedPairs:
    """`_table` has the columns of pairs.sql, and `_patterns` describes each pattern."""

    _table: pa.Table
    _patterns: Mapping[str, str]

    def select(self, selection: Selection, settled: int, page: int) -> Pairs:
        wanted = pc.field(selection.show) & (
            pc.field("is_control") == (selection.side == "control")
        )
        if selection.pattern is not None:
            wanted &= pc.field("pattern") == selection.pattern
        if selection.first is not None:
            wanted &= pc.field("place") >= selection.first - 1
        if selection.last is not None:
            wanted &= pc.field("place") < selection.last
        found = self._table.filter(wanted)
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
                description=self._patterns.get(row["pattern"]) or _in_words(row["limits"]),
                is_settled=row["place"] < settled,
                is_forgiven=row["forgiven"],
                review=row["verdict"],
            )
            for row in found.slice((page - 1) * PAGE_SIZE, PAGE_SIZE).to_pylist()
        ]
        conversations = pc.count_distinct(found["place"]).as_py()
        return Pairs(
            total=len(found), conversations=conversations, page=page, pages=pages, pairs=pairs
        )

    def commonest_patterns(self) -> list[Pattern]:
        shaped = self._table.filter(pc.field("pattern").is_valid())
        grouped = shaped.group_by(["pattern", "is_control"]).aggregate(
            [("place", "count_distinct")]
        )
        counts = {
            (row["pattern"], row["is_control"]): row["place_count_distinct"]
            for row in grouped.to_pylist()
        }
        patterns = [
            Pattern(
                pattern=pattern,
                description=self._patterns[pattern],
                conversations=conversations,
                control_conversations=counts.get((pattern, True), 0),
            )
            for (pattern, is_control), conversations in counts.items()
            if not is_control
        ]
        patterns.sort(key=lambda each: (-each.conversations, each.description, each.pattern))
        return patterns[:_MAX_PATTERNS]


_READ: WeakKeyDictionary[Assessment, GatedPairs] = WeakKeyDictionary()


def read_pairs(derived: Derived, assessment: Assessment) -> GatedPairs:
    """Return the pairs of the assessed conversations. They are kept as long as the assessment."""
    reference = assessment.evidence.target.reference

    def read(views: Connection) -> GatedPairs:
        views.register("members", _members(assessment))
        _SQL.execute(views, "gated_pairs", reference=reference)
        queries.execute(views, "scope_divergences")
        queries.execute(views, "scope_shapes")
        patterns = {
            row["pattern"]: describe({**row, "reference": reference})
            for row in _SQL.rows(views, "patterns")
        }
        return GatedPairs(_SQL.table(views, "pairs", trip_rules=list(TRIP_RULES)), patterns)

    if assessment not in _READ:
        _READ[assessment] = with_views(derived, read, ANALYSING)
    return _READ[assessment]


def _members(assessment: Assessment) -> pa.Table:
    """Return each run that names a pair, with its conversation's place in the gate's order."""
    rows = assessment.evidence.conversations
    is_forgiven = np.pad(assessment.is_forgiven, (0, len(rows) - len(assessment.settled)))
    is_flagged = rows.flags("tripped") | rows.flags("broke_assertion")
    parts = []
    for name in ("candidate_run_ids", "further_run_ids", "control_run_ids"):
        run_ids, is_control = rows.table[name].combine_chunks(), name == "control_run_ids"
        places = pc.list_parent_indices(run_ids).to_numpy()
        part = {
            "run_id": run_ids.flatten(),
            "place": places,
            "is_control": np.full(len(places), is_control),
            "is_forgiven": is_forgiven[places] & (not is_control),
            "is_flagged": is_flagged[places],
        }
        is_current = ~(rows.flags("lacks_current_control")[places] & is_control)
        parts.append(pa.table(part).filter(is_current))
    return pa.concat_tables(parts)


def _in_words(limits: Sequence[str]) -> str | None:
    """Describe a pair whose kind is `same` by the other ways in which it differs, or may."""
    return f"counts under {', '.join(limits).replace('_', ' ')}" if limits else None
