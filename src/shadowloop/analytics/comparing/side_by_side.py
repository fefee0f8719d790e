"""A reference and a candidate, named, with all that each said and did."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shadowloop.analytics import queries
from shadowloop.analytics.comparing.alignment import Row, align, differences, shared
from shadowloop.analytics.comparing.pairing import Basis, Pairing, Side, grouped
from shadowloop.records.reviews import ReviewVerdict


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Of a run, or of all the runs of the trial that it opens."""

    run_id: str
    version: str
    source: str
    trial: int | None
    status: str | None
    success: bool | None
    steps: int
    cost_usd: float | None
    findings: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A row of the view `comparisons`, with its review."""

    step: int | None
    kind: str
    timing: str | None
    same_path: bool | None
    reference_handoff: bool
    candidate_handoff: bool
    reply_differs: bool | None
    judge_reason: str | None
    can_be_reviewed: bool
    review: ReviewVerdict | None
    note: str | None


@dataclass(frozen=True, kw_only=True)
class Section:
    """A step, a turn or the whole case. The reference is on the left."""

    number: int | None
    is_mirrored: bool
    rows: Sequence[Row]


@dataclass(frozen=True, kw_only=True)
class SideBySide:
    """`comparisons` is empty for two runs that are not a pair.

    `differences` gathers those that count, where the sides had only the case in common.
    """

    agent: str
    case_id: str
    basis: Basis
    reference: Summary
    candidate: Summary
    comparisons: Sequence[Comparison]
    differences: Sequence[Row]
    sections: Sequence[Section]


def side_by_side(pairing: Pairing) -> SideBySide:
    sides = pairing.reference.moves, pairing.candidate.moves
    return SideBySide(
        agent=pairing.reference.run["agent"],
        case_id=pairing.reference.run["case_id"],
        basis=pairing.basis,
        reference=_summary(pairing.reference),
        candidate=_summary(pairing.candidate),
        comparisons=[_comparison(row) for row in pairing.comparisons],
        differences=differences(*sides, pairing.agent) if pairing.basis == "case" else [],
        sections=list(_sections(pairing)),
    )


def _sections(pairing: Pairing) -> Iterator[Section]:
    basis, agent = pairing.basis, pairing.agent
    theirs, ours = (grouped(side.moves, basis) for side in (pairing.reference, pairing.candidate))
    compared_steps = {pair["step"] for pair in pairing.comparisons} if basis == "step" else set()
    for number in sorted({*theirs, *ours}, key=lambda number: number or 0):
        left, right = theirs.get(number, []), ours.get(number, [])
        if basis == "case":
            yield Section(number=None, is_mirrored=True, rows=align(left, right, agent))
        elif right or number in compared_steps:
            heard = [move for move in left if move.entry.kind == "user"]
            left, right = ([m for m in side if m.entry.kind != "user"] for side in (left, right))
            rows = [*shared(heard), *align(left, right, agent)]
            yield Section(number=number, is_mirrored=True, rows=rows)
        else:
            yield Section(number=number, is_mirrored=False, rows=shared(left))


def _summary(side: Side) -> Summary:
    costs = [member["cost_usd"] for member in side.members if member["steps"]]
    outcomes = [member["success"] for member in side.members if member["success"] is not None]
    return Summary(
        run_id=side.run["run_id"],
        version=side.run["version"],
        source=side.run["source"],
        trial=side.run["trial"],
        status=side.members[-1]["status"],
        success=outcomes[-1] if outcomes else None,
        steps=sum(member["steps"] for member in side.members),
        cost_usd=sum(costs) if costs and None not in costs else None,
        findings=[
            row["rule"] + (" (model-labelled)" if row["is_model_labelled"] else "")
            for row in side.findings
        ],
    )


def _comparison(row: queries.Row) -> Comparison:
    return Comparison(
        step=row["step"],
        kind=row["kind"],
        timing=row["timing"],
        same_path=row["same_path"],
        reference_handoff=row["reference_handoff"],
        candidate_handoff=row["candidate_handoff"],
        reply_differs=row["reply_differs"],
        judge_reason=row["judge_reason"],
        can_be_reviewed=row["can_be_reviewed"],
        review=row["verdict"],
        note=row["note"],
    )
