"""A trace's reviews to rows."""

from collections.abc import Iterable

from shadowloop.assembly.rows import Rows
from shadowloop.records.reviews import Review


def add_reviews(rows: Rows, reviews: Iterable[Review]) -> None:
    """Of several reviews of one pair, the latest counts."""
    in_order = sorted(reviews, key=lambda each: (each.reviewed_ns, each.model_dump_json()))
    latest = {(each.reference_run_id, each.candidate_run_id, each.step): each for each in in_order}
    for review in latest.values():
        rows.add(
            "reviews",
            reference_run_id=review.reference_run_id,
            candidate_run_id=review.candidate_run_id,
            step=review.step,
            difference=review.difference,
            verdict=review.verdict,
            note=review.note,
            is_blind=review.is_blind,
            reviewed_at=review.reviewed_ns // 1000,
        )
