"""Find the pairs that a review is about, and make the facts that record it."""

import time
from collections.abc import Sequence

from shadowloop.analytics.comparing.pairing import PairKey
from shadowloop.analytics.queries import Queries, Row, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.ingest.masked_facts import masker_for
from shadowloop.records.errors import InputError
from shadowloop.records.facts import Fact
from shadowloop.records.reviews import Review, ReviewVerdict

_SQL = Queries("shadowloop.analytics.comparing")


def differing_pairs(derived: Derived, reference: str, run_ids: Sequence[str]) -> list[Row]:
    """Return the pairs of one conversation that can be reviewed, given the candidate's runs."""
    pairs = _pairs_of(derived, run_ids)
    return [pair for pair in pairs if pair["reference"] == reference and pair["can_be_reviewed"]]


def named_pair(derived: Derived, key: PairKey) -> Row:
    """Return one pair. Raises `InputError` if there is none, or nothing to review in it."""
    pairs = _pairs_of(derived, [key.candidate_run_id])
    pair = next((pair for pair in pairs if _key_of(pair) == key), None)
    if pair is None:
        raise InputError(
            "no pair has that reference, candidate and step; only step mode's pairs have a step"
        )
    if not pair["can_be_reviewed"]:
        why = "the candidate gave no answer" if pair["kind"] == "failed" else "the two sides agree"
        raise InputError(f"there is nothing to review: {why}")
    return pair


def review_facts(
    derived: Derived,
    pairs: Sequence[Row],
    verdict: ReviewVerdict,
    note: str | None,
    *,
    is_blind: bool,
) -> list[Fact]:
    masked_note = masker_for(derived.config.privacy).text((note or "").strip()) or None
    now_ns = time.time_ns()
    return [
        Review(
            **_key_of(pair)._asdict(),
            difference=pair["digest"],
            verdict=verdict,
            note=masked_note,
            is_blind=is_blind,
            reviewed_ns=now_ns,
        ).as_fact(pair["trace_id"], pair["conversation_id"])
        for pair in pairs
    ]


def _pairs_of(derived: Derived, run_ids: Sequence[str]) -> list[Row]:
    return with_tables(
        derived,
        ["runs", "comparisons"],
        lambda tables: _SQL.rows(tables, "reviewed_pairs", run_ids=list(run_ids)),
    )


def _key_of(pair: Row) -> PairKey:
    return PairKey(*(pair[name] for name in PairKey._fields))
