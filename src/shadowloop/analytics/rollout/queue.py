"""The blind review queue: conversations in which the sides differ, shown as A and B."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from shadowloop.analytics.gate.assessment import Assessment
from shadowloop.records.ids import derive_id
from shadowloop.records.reviews import ReviewVerdict

Choice = Literal["a", "b", "both_fine", "both_wrong"]

_ORDER_DIGITS = 13


@dataclass(frozen=True)
class Queued:
    """One conversation in the queue. Its `ticket` says nothing about either side."""

    ticket: str
    reference: str
    candidate_run_ids: list[str]

    @property
    def reference_is_a(self) -> bool:
        return int(derive_id("side", *self.candidate_run_ids[:1]), 16) % 2 == 0

    def verdict(self, choice: Choice) -> ReviewVerdict:
        if choice == "a" or choice == "b":
            return "reference" if (choice == "a") == self.reference_is_a else "candidate"
        return choice


class ReviewQueue:
    def __init__(self, assessment: Assessment) -> None:
        self._rows = assessment.evidence.conversations
        self._reference = assessment.evidence.target.reference or ""
        self._waiting, self._ranks = assessment.review_queue

    def __len__(self) -> int:
        return len(self._waiting)

    def next(self, after: str = "") -> Queued | None:
        """Return the most useful one, or the next that is as useful after one that was skipped."""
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

    def find(self, ticket: str) -> Queued | None:
        """Return None if the conversation has gone on since the ticket was given out."""
        row = self._row_of(ticket)
        queued = None if row is None else self._queued(row)
        return queued if queued and queued.ticket == ticket else None

    def _row_of(self, ticket: str) -> int | None:
        try:
            rows = np.flatnonzero(self._rows["shuffled"] == int(ticket[:_ORDER_DIGITS], 16))
        except ValueError:
            return None
        return int(rows[0]) if len(rows) else None

    def _queued(self, row: int) -> Queued:
        run_ids = self._rows.table["candidate_run_ids"][row].as_py()
        extent = derive_id(
            str(self._rows["decisions"][row]), str(self._rows["runs"][row]), *run_ids
        )
        ticket = f"{int(self._rows['shuffled'][row]):0{_ORDER_DIGITS}x}{extent[:19]}"
        return Queued(ticket, self._reference, run_ids)
