"""The pairs of runs behind a verdict: as a filtered list, as patterns, and as a review queue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shadowloop.records.base import derive_id
from shadowloop.records.runs import TRIP_RULES
from shadowloop.server.analytics import queries
from shadowloop.server.analytics.patterns import describe
from shadowloop.server.analytics.queries import ANALYSING, Connection, Queries, with_views
from shadowloop.server.facts.reviews import ReviewVerdict
from shadowloop.server.gate.assessment import Assessment
from shadowloop.server.pipeline.warehouse import Warehouse

_SQL = Queries("shadowloop.server.gate.rollout")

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


Choice = Literal["a", "b", "both_fine", "both_wrong"]

_TICKET_ORDER_DIGITS = 13


@dataclass(frozen=True, kw_only=True)
class PairFilter:
    """The filters of the list of pairs.

    `first` and `last` count conversations from 1, in the order in which they began.
    """

    side: Side = "candidate"
    show: Show = "diverged"
    pattern: str | None = None
    first: int | None = None
    last: int | None = None


@dataclass(frozen=True, kw_only=True)
class ListedPair:
    """One row of the list of pairs."""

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
    reviewer: str | None


@dataclass(frozen=True, kw_only=True)
class PairList:
    """One page of pairs, the newest first. `total` and `conversations` count all pages."""

    total: int = 0
    conversations: int = 0
    page: int = 1
    pages: int = 1
    pairs: Sequence[ListedPair] = ()


@dataclass(frozen=True, kw_only=True)
class DivergencePattern:
    """One way of differing, with the conversations in which the candidate and the control did."""

    pattern: str
    description: str
    conversations: int
    control_conversations: int


@dataclass(frozen=True)
class GatedPairs:
    """The pairs of the assessed conversations.

    `_table` has the columns of pairs.sql, and `_patterns` maps each pattern to its description.
    """

    _table: pa.Table
    _patterns: Mapping[str, str]

    def select(self, selection: PairFilter, settled: int, page: int) -> PairList:
        """Return one page of the pairs that match.

        The first `settled` conversations have settled.
        """
        wanted = pc.field(selection.show) & (
            pc.field("is_control") == (selection.side == "control")
        )
        if selection.pattern is not None:
            wanted &= pc.field("pattern") == selection.pattern
        if selection.first is not None:
            wanted &= pc.field("conversation_index") >= selection.first - 1
        if selection.last is not None:
            wanted &= pc.field("conversation_index") < selection.last
        matching = self._table.filter(wanted)
        pages = max(-(-len(matching) // PAGE_SIZE), 1)
        page = min(page, pages)
        pairs = [
            ListedPair(
                conversation=row["conversation_index"] + 1,
                case_id=row["case_id"],
                reference_run_id=row["reference_run_id"],
                candidate_run_id=row["candidate_run_id"],
                step=row["step"],
                kind=row["kind"],
                description=self._patterns.get(row["pattern"]) or _describe_limits(row["limits"]),
                is_settled=row["conversation_index"] < settled,
                is_forgiven=row["forgiven"],
                review=row["verdict"],
                reviewer=row["reviewer"],
            )
            for row in matching.slice((page - 1) * PAGE_SIZE, PAGE_SIZE).to_pylist()
        ]
        conversations = pc.count_distinct(matching["conversation_index"]).as_py()
        return PairList(
            total=len(matching), conversations=conversations, page=page, pages=pages, pairs=pairs
        )

    def commonest_patterns(self) -> list[DivergencePattern]:
        with_pattern = self._table.filter(pc.field("pattern").is_valid())
        grouped = with_pattern.group_by(["pattern", "is_control"]).aggregate(
            [("conversation_index", "count_distinct")]
        )
        counts = {
            (row["pattern"], row["is_control"]): row["conversation_index_count_distinct"]
            for row in grouped.to_pylist()
        }
        patterns = [
            DivergencePattern(
                pattern=pattern,
                description=self._patterns[pattern],
                conversations=conversations,
                control_conversations=counts.get((pattern, True), 0),
            )
            for (pattern, is_control), conversations in counts.items()
            if not is_control
        ]
        patterns.sort(
            key=lambda pattern: (-pattern.conversations, pattern.description, pattern.pattern)
        )
        return patterns[:_MAX_PATTERNS]


_PAIRS_CACHE: WeakKeyDictionary[Assessment, GatedPairs] = WeakKeyDictionary()


def read_pairs(warehouse: Warehouse, assessment: Assessment) -> GatedPairs:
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

    if assessment not in _PAIRS_CACHE:
        _PAIRS_CACHE[assessment] = with_views(warehouse, read, ANALYSING)
    return _PAIRS_CACHE[assessment]


def _members(assessment: Assessment) -> pa.Table:
    """Return each run that names a pair, with its conversation's index in the gate's order."""
    rows = assessment.evidence.conversations
    is_forgiven = np.pad(assessment.is_forgiven, (0, len(rows) - len(assessment.settled)))
    is_flagged = rows.flags("tripped") | rows.flags("broke_assertion")
    is_flagged |= rows.lists_any("judged_rules", *rows.counts_of("judged_rules"))
    parts = []
    for name in ("candidate_run_ids", "further_run_ids", "control_run_ids"):
        run_ids, is_control = rows.table[name].combine_chunks(), name == "control_run_ids"
        indices = pc.list_parent_indices(run_ids).to_numpy()
        part = {
            "run_id": run_ids.flatten(),
            "conversation_index": indices,
            "is_control": np.full(len(indices), is_control),
            "is_forgiven": is_forgiven[indices] & (not is_control),
            "is_flagged": is_flagged[indices],
        }
        is_current = ~(rows.flags("lacks_current_control")[indices] & is_control)
        parts.append(pa.table(part).filter(is_current))
    return pa.concat_tables(parts)


def _describe_limits(limits: Sequence[str]) -> str | None:
    """Describe a pair whose kind is `same` by the other ways in which it differs, or may."""
    return f"counts under {', '.join(limits).replace('_', ' ')}" if limits else None


@dataclass(frozen=True)
class QueuedReview:
    """One conversation in the review queue. Its `ticket` reveals nothing about either side."""

    ticket: str
    reference: str
    candidate_run_ids: list[str]

    @property
    def reference_is_a(self) -> bool:
        return int(derive_id("side", *self.candidate_run_ids[:1]), 16) % 2 == 0

    def verdict(self, choice: Choice) -> ReviewVerdict:
        """Return the verdict that a blind choice of side A or B amounts to."""
        if choice == "a" or choice == "b":
            return "reference" if (choice == "a") == self.reference_is_a else "candidate"
        return choice


class ReviewQueue:
    """The conversations that wait for a blind review, the most useful first."""

    def __init__(self, assessment: Assessment) -> None:
        self._rows = assessment.evidence.conversations
        self._reference = assessment.evidence.target.reference or ""
        self._waiting, self._ranks = assessment.review_queue

    def __len__(self) -> int:
        return len(self._waiting)

    def next(self, after: str = "") -> QueuedReview | None:
        """Return the most useful conversation, or the next in the group of the ticket `after`."""
        if not len(self):
            return None
        row, order = self._row_of(after), self._rows["shuffled"]
        if row is None:
            return self._queued(int(self._waiting[0]))
        others = self._waiting[self._waiting != row]
        # One that has been reviewed no longer has a rank, so the queue goes on in the best group.
        rank = self._ranks[row if len(others) < len(self) else self._waiting[0]]
        ranks = self._ranks[others]
        later = others[(ranks > rank) | ((ranks == rank) & (order[others] > order[row]))]
        is_group_over = len(others) == len(self) and len(later) and self._ranks[later[0]] > rank
        return self._queued(int(later[0] if len(later) and not is_group_over else self._waiting[0]))

    def find(self, ticket: str) -> QueuedReview | None:
        """Return a ticket's conversation, or None if it has changed since the ticket was issued."""
        row = self._row_of(ticket)
        queued = None if row is None else self._queued(row)
        return queued if queued and queued.ticket == ticket else None

    def _row_of(self, ticket: str) -> int | None:
        try:
            rows = np.flatnonzero(self._rows["shuffled"] == int(ticket[:_TICKET_ORDER_DIGITS], 16))
        except ValueError:
            return None
        return int(rows[0]) if len(rows) else None

    def _queued(self, row: int) -> QueuedReview:
        run_ids = self._rows.table["candidate_run_ids"][row].as_py()
        extent = derive_id(
            str(self._rows["decisions"][row]), str(self._rows["runs"][row]), *run_ids
        )
        ticket = f"{int(self._rows['shuffled'][row]):0{_TICKET_ORDER_DIGITS}x}{extent[:19]}"
        return QueuedReview(ticket, self._reference, run_ids)
