"""A reviewer's answer to the fact that records it."""

import time

from shadowloop.analytics.comparing.pairing import PairKey
from shadowloop.analytics.comparing.side_by_side import can_be_reviewed
from shadowloop.analytics.queries import Queries, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.ingest.masked_facts import masker_for
from shadowloop.records.errors import InputError
from shadowloop.records.facts import Fact
from shadowloop.records.reviews import Review, ReviewVerdict

_SQL = Queries("shadowloop.analytics.comparing")


def review_fact(
    derived: Derived, key: PairKey, verdict: ReviewVerdict, note: str | None, *, is_blind: bool
) -> Fact:
    pairs = with_tables(
        derived,
        ["runs", "comparisons"],
        lambda tables: _SQL.rows(tables, "reviewed_pair", **key._asdict()),
    )
    if not pairs:
        raise InputError(
            "no pair has that reference, candidate and step; only step mode's pairs have a step"
        )
    pair = pairs[0]
    if not can_be_reviewed(pair):
        why = "the candidate gave no answer" if pair["kind"] == "failed" else "the two sides agree"
        raise InputError(f"there is nothing to review: {why}")
    review = Review(
        **key._asdict(),
        difference=pair["difference"],
        verdict=verdict,
        note=masker_for(derived.config.privacy).text((note or "").strip()) or None,
        is_blind=is_blind,
        reviewed_ns=time.time_ns(),
    )
    return review.as_fact(pair["trace_id"], pair["conversation_id"])
