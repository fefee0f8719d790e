"""The blind queue: the candidate's divergences and the control's, shuffled, as sides A and B."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal

import pyarrow.compute as pc

from shadowloop.analytics.comparing.pairing import PairKey
from shadowloop.analytics.rollout.evidence import Evidence
from shadowloop.records.ids import derive_id
from shadowloop.records.reviews import ReviewVerdict

Choice = Literal["a", "b", "both_fine", "both_wrong"]


@dataclass(frozen=True)
class Queued:
    key: PairKey

    @property
    def reference_is_a(self) -> bool:
        """A digest of its own, so that the ticket does not give it away."""
        return int(derive_id("side", *map(str, self.key)), 16) % 2 == 0

    def verdict(self, choice: Choice) -> ReviewVerdict:
        if choice == "a" or choice == "b":
            return "reference" if (choice == "a") == self.reference_is_a else "candidate"
        return choice


def waiting_tickets(evidence: Evidence) -> list[str]:
    """Tickets are digests, so their order mixes the two kinds of pair."""
    if evidence.pairs is None:
        return []
    waiting = evidence.pairs.filter(pc.field("can_be_reviewed") & ~pc.field("reviewed"))
    return sorted(waiting["ticket"].to_pylist())


def next_ticket(waiting: list[str], after: str) -> str | None:
    """Those that were skipped come round again."""
    return waiting[bisect_right(waiting, after) % len(waiting)] if waiting else None


def find_ticket(evidence: Evidence, ticket: str) -> Queued | None:
    if evidence.pairs is None:
        return None
    for row in evidence.pairs.filter(pc.field("ticket") == ticket).to_pylist():
        key = PairKey(row["reference_run_id"], row["candidate_run_id"], row["step"])
        return Queued(key)
    return None
