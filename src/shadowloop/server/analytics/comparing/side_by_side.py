"""Two runs side by side, with names or blind, and the facts that record their review."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shadowloop.records.errors import InputError
from shadowloop.records.messages import Message, PromptView
from shadowloop.server.analytics import queries
from shadowloop.server.analytics.comparing.alignment import (
    AlignedRow,
    DialogueStep,
    align,
    differences,
    shared,
)
from shadowloop.server.analytics.comparing.pairing import (
    Basis,
    ComparedSide,
    PairKey,
    RunPair,
    grouped,
    history,
    instructions,
)
from shadowloop.server.analytics.queries import Queries, Row, with_tables
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.fact import Fact
from shadowloop.server.facts.reviews import Review, ReviewVerdict
from shadowloop.server.ingest.masking import masker_for
from shadowloop.server.pipeline.warehouse import Warehouse


@dataclass(frozen=True, kw_only=True)
class SideSummary:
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
class ComparisonRow:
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
    rows: Sequence[AlignedRow]


@dataclass(frozen=True, kw_only=True)
class SideBySide:
    """`comparisons` is empty for two runs that are not a pair.

    `differences` gathers those that count, where the sides had only the case in common.
    """

    agent: str
    case_id: str
    basis: Basis
    reference: SideSummary
    candidate: SideSummary
    comparisons: Sequence[ComparisonRow]
    differences: Sequence[AlignedRow]
    sections: Sequence[Section]


def side_by_side(pairing: RunPair) -> SideBySide:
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


def _sections(pairing: RunPair) -> Iterator[Section]:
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


def _summary(side: ComparedSide) -> SideSummary:
    costs = [member["cost_usd"] for member in side.members if member["steps"]]
    outcomes = [member["success"] for member in side.members if member["success"] is not None]
    return SideSummary(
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


def _comparison(row: queries.Row) -> ComparisonRow:
    return ComparisonRow(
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


# A conversation's differences, with nothing that says which side is which.
#
# A shadow's tools do not run, so neither side shows the result of a write. Between two differences,
# the reference's own words are left out of what both sides were given next.


_Aligner = Callable[[Sequence[DialogueStep], Sequence[DialogueStep], AgentConfig], list[AlignedRow]]


@dataclass(frozen=True)
class BlindComparison:
    """`context` is what both sides were given. Side A is on the left of `rows`."""

    context: Sequence[AlignedRow]
    rows: Sequence[AlignedRow]
    differences: Sequence[AlignedRow] = ()


def blind(pairings: Sequence[RunPair], *, reference_is_a: bool) -> BlindComparison:
    """`pairings` are a conversation's runs that differ, in order, or else one pair of trials."""
    agent = pairings[0].agent

    def aligned(
        theirs: Sequence[DialogueStep], ours: Sequence[DialogueStep], how: _Aligner = align
    ) -> list[AlignedRow]:
        sides = (theirs, ours) if reference_is_a else (ours, theirs)
        a, b = ([_unplaced(move) for move in side] for side in sides)
        return how(a, b, agent)

    if pairings[0].basis == "case":
        reference, candidate = pairings[0].reference, pairings[0].candidate
        opening = _shown(reference, 1) or _shown(candidate, 1)
        context = instructions(opening) if opening else []
        if not (_has_only_calls(reference) or _has_only_calls(candidate)):
            moves = reference.moves, candidate.moves
            return BlindComparison(shared(context), aligned(*moves), aligned(*moves, differences))
        told = candidate if any(member["steps"] for member in candidate.members) else reference
        context += [_unplaced(move) for move in told.moves if move.entry.kind == "user"]
        return BlindComparison(shared(context), aligned(_writes(reference), _writes(candidate)))

    context, rows, seen = [], list[AlignedRow](), 0
    for pairing in pairings:
        for shown, theirs, ours in _decisions(pairing):
            if shown and rows:
                rows += shared(list(history(_since(shown, seen, pairing.basis), agent)))
            elif shown:
                context = [*instructions(shown), *history(shown.messages, agent)]
            seen = shown.length if shown else seen
            rows += aligned(theirs, ours)
    return BlindComparison(shared(context), rows)


def _decisions(
    pairing: RunPair,
) -> Iterator[tuple[PromptView | None, list[DialogueStep], list[DialogueStep]]]:
    """Yield each step that differs, or each turn: what was shown, and what each side did."""
    is_turn = pairing.basis == "turn"
    theirs, ours = (
        grouped(side.moves, pairing.basis) for side in (pairing.reference, pairing.candidate)
    )
    steps = [pair["step"] for pair in pairing.comparisons if pair["can_be_reviewed"]]
    for key in sorted(ours, key=lambda turn: turn or 0) if is_turn else steps:
        first_step = next((move.entry.step for move in theirs[key] if move.entry.step), key)
        # A shadow's turn may end at a write of its own, and then both sides' do.
        is_cut = is_turn and ours[key][-1].entry.kind != "reply"
        sides = (_chosen(side[key], is_turn=is_turn, is_cut=is_cut) for side in (theirs, ours))
        yield _shown(pairing.reference, first_step or 1), next(sides), next(sides)


def _since(shown: PromptView, seen: int, basis: Basis) -> Sequence[Message]:
    """Return the messages after the first `seen` and the reference's answer to those."""
    if basis == "step" and shown.length > seen + 1:
        return shown.messages[seen + 1 :]
    return [message for message in shown.messages if message.opens_turn][-1:]


def _chosen(
    moves: Sequence[DialogueStep], *, is_turn: bool, is_cut: bool = False
) -> list[DialogueStep]:
    """Return the replies and calls. In a turn, reads have their results on both sides."""
    differing = [place for place, move in enumerate(moves) if move.entry.counts]
    kept = moves[: differing[-1] + 1] if differing and is_cut else moves
    return [
        move
        if move.call is None or (is_turn and move.entry.effect == "read")
        else move.changed(text=None, failed=None)
        for move in kept
        if move.entry.kind in ("reply", "call")
    ]


def _has_only_calls(side: ComparedSide) -> bool:
    """An operator's decision has no words, and a shadow beside one has no results."""
    return bool(side.run["mirrored_run_id"]) or not any(each["steps"] for each in side.members)


def _writes(side: ComparedSide) -> list[DialogueStep]:
    made = [move for move in side.moves if move.entry.effect == "write" or move.entry.counts]
    done = sorted((move for move in made if not move.entry.failed), key=lambda move: str(move.call))
    return [move.changed(effect="write") for move in _chosen(done, is_turn=False)]


def _shown(side: ComparedSide, step: int) -> PromptView | None:
    steps = side.recorded.steps if side.recorded else ()
    return next((each.shown for each in steps if each.number == step), None)


def _unplaced(move: DialogueStep) -> DialogueStep:
    return move.changed(run_id=None, step=None, turn=None)


_SQL = Queries("shadowloop.server.analytics.comparing")


def differing_pairs(warehouse: Warehouse, reference: str, run_ids: Sequence[str]) -> list[Row]:
    """Return the pairs of one conversation that can be reviewed, given the candidate's runs."""
    pairs = _pairs_of(warehouse, run_ids)
    return [pair for pair in pairs if pair["reference"] == reference and pair["can_be_reviewed"]]


def named_pair(warehouse: Warehouse, key: PairKey) -> Row:
    """Return one pair. Raises `InputError` if there is none, or nothing to review in it."""
    pairs = _pairs_of(warehouse, [key.candidate_run_id])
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
    warehouse: Warehouse,
    pairs: Sequence[Row],
    verdict: ReviewVerdict,
    note: str | None,
    *,
    is_blind: bool,
) -> list[Fact]:
    masked_note = masker_for(warehouse.config.privacy).text((note or "").strip()) or None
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


def _pairs_of(warehouse: Warehouse, run_ids: Sequence[str]) -> list[Row]:
    return with_tables(
        warehouse,
        ["runs", "comparisons"],
        lambda tables: _SQL.rows(tables, "reviewed_pairs", run_ids=list(run_ids)),
    )


def _key_of(pair: Row) -> PairKey:
    return PairKey(*(pair[name] for name in PairKey._fields))
