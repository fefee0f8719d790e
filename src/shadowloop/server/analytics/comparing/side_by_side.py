"""The views of two runs side by side, with names or blind, and the facts that record a review."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shadowloop.records.errors import InputError
from shadowloop.records.messages import Message, PromptView
from shadowloop.server.analytics.comparing.alignment import (
    AlignedRow,
    ComparableEntry,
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

_Aligner = Callable[
    [Sequence[ComparableEntry], Sequence[ComparableEntry], AgentConfig], list[AlignedRow]
]


_SQL = Queries("shadowloop.server.analytics.comparing")


@dataclass(frozen=True, kw_only=True)
class SideSummary:
    """The summary of a run, or of all the runs of the trial that it opens."""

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
    reviewer: str | None


@dataclass(frozen=True, kw_only=True)
class Section:
    """The rows of a step, a turn or the whole case. The reference is on the left."""

    number: int | None
    is_mirrored: bool
    rows: Sequence[AlignedRow]


@dataclass(frozen=True, kw_only=True)
class SideBySide:
    """Two runs side by side, with their names."""

    agent: str
    case_id: str
    basis: Basis
    reference: SideSummary
    candidate: SideSummary
    comparisons: Sequence[ComparisonRow]
    """Empty for two runs that are not a pair."""
    differences: Sequence[AlignedRow]
    """The calls that count, gathered where the sides had only the case in common."""
    sections: Sequence[Section]


@dataclass(frozen=True)
class BlindComparison:
    """A conversation's differences, with nothing that says which side is which.

    `context` is what both sides were given. Side A is on the left of `rows`.
    """

    context: Sequence[AlignedRow]
    rows: Sequence[AlignedRow]
    differences: Sequence[AlignedRow] = ()


def side_by_side(pair: RunPair) -> SideBySide:
    """Return two runs side by side, in sections."""
    sides = pair.reference.items, pair.candidate.items
    return SideBySide(
        agent=pair.reference.run["agent"],
        case_id=pair.reference.run["case_id"],
        basis=pair.basis,
        reference=_summary(pair.reference),
        candidate=_summary(pair.candidate),
        comparisons=[_comparison(row) for row in pair.comparisons],
        differences=differences(*sides, pair.agent) if pair.basis == "case" else [],
        sections=list(_sections(pair)),
    )


def _sections(pair: RunPair) -> Iterator[Section]:
    basis, agent = pair.basis, pair.agent
    reference_items, candidate_items = (
        grouped(side.items, basis) for side in (pair.reference, pair.candidate)
    )
    compared_steps = {row["step"] for row in pair.comparisons} if basis == "step" else set()
    for number in sorted({*reference_items, *candidate_items}, key=lambda number: number or 0):
        left, right = reference_items.get(number, []), candidate_items.get(number, [])
        if basis == "case":
            yield Section(number=None, is_mirrored=True, rows=align(left, right, agent))
        elif right or number in compared_steps:
            user_items = [item for item in left if item.entry.kind == "user"]
            left, right = (
                [item for item in side if item.entry.kind != "user"] for side in (left, right)
            )
            rows = [*shared(user_items), *align(left, right, agent)]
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


def _comparison(row: Row) -> ComparisonRow:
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
        reviewer=row["reviewer"],
    )


def blind(pairs: Sequence[RunPair], *, reference_is_a: bool) -> BlindComparison:
    """Return the blind view of a conversation's differing runs in order, or of one pair of trials.

    A shadow's tools do not run, so neither side shows the result of a write. Between two
    differences, the reference's own words are left out of what both sides were given next. Either
    would reveal which side is which.
    """
    agent = pairs[0].agent

    def aligned(
        reference_items: Sequence[ComparableEntry],
        candidate_items: Sequence[ComparableEntry],
        how: _Aligner = align,
    ) -> list[AlignedRow]:
        sides = (
            (reference_items, candidate_items)
            if reference_is_a
            else (candidate_items, reference_items)
        )
        a, b = ([_anonymous(item) for item in side] for side in sides)
        return how(a, b, agent)

    if pairs[0].basis == "case":
        reference, candidate = pairs[0].reference, pairs[0].candidate
        opening = _prompt_at(reference, 1) or _prompt_at(candidate, 1)
        context = instructions(opening) if opening else []
        if not (_has_only_calls(reference) or _has_only_calls(candidate)):
            items = reference.items, candidate.items
            return BlindComparison(shared(context), aligned(*items), aligned(*items, differences))
        with_messages = (
            candidate if any(member["steps"] for member in candidate.members) else reference
        )
        context += [_anonymous(item) for item in with_messages.items if item.entry.kind == "user"]
        return BlindComparison(shared(context), aligned(_writes(reference), _writes(candidate)))

    context, rows, prompt_length = [], list[AlignedRow](), 0
    for pair in pairs:
        for prompt, reference_items, candidate_items in _decisions(pair):
            if prompt and rows:
                rows += shared(
                    list(history(_messages_since(prompt, prompt_length, pair.basis), agent))
                )
            elif prompt:
                context = [*instructions(prompt), *history(prompt.messages, agent)]
            prompt_length = prompt.length if prompt else prompt_length
            rows += aligned(reference_items, candidate_items)
    return BlindComparison(shared(context), rows)


def _decisions(
    pair: RunPair,
) -> Iterator[tuple[PromptView | None, list[ComparableEntry], list[ComparableEntry]]]:
    """Yield each step that differs, or each turn: what was shown, and what each side did."""
    is_turn = pair.basis == "turn"
    reference_items, candidate_items = (
        grouped(side.items, pair.basis) for side in (pair.reference, pair.candidate)
    )
    steps = [row["step"] for row in pair.comparisons if row["can_be_reviewed"]]
    for key in sorted(candidate_items, key=lambda turn: turn or 0) if is_turn else steps:
        first_step = next(
            (item.entry.step for item in reference_items[key] if item.entry.step), key
        )
        # A shadow's turn may end at a write of its own. Both sides are then cut at their
        # difference.
        is_cut = is_turn and candidate_items[key][-1].entry.kind != "reply"
        sides = (
            _replies_and_calls(side[key], is_turn=is_turn, is_cut=is_cut)
            for side in (reference_items, candidate_items)
        )
        yield _prompt_at(pair.reference, first_step or 1), next(sides), next(sides)


def _messages_since(prompt: PromptView, prompt_length: int, basis: Basis) -> Sequence[Message]:
    """Return the messages that came after the first `prompt_length` and the reference's answer."""
    if basis == "step" and prompt.length > prompt_length + 1:
        return prompt.messages[prompt_length + 1 :]
    return [message for message in prompt.messages if message.opens_turn][-1:]


def _replies_and_calls(
    items: Sequence[ComparableEntry], *, is_turn: bool, is_cut: bool = False
) -> list[ComparableEntry]:
    """Return the replies and calls. In a turn, reads have their results on both sides."""
    differing = [index for index, item in enumerate(items) if item.entry.counts]
    kept = items[: differing[-1] + 1] if differing and is_cut else items
    return [
        item
        if item.call is None or (is_turn and item.entry.effect == "read")
        else item.changed(text=None, failed=None)
        for item in kept
        if item.entry.kind in ("reply", "call")
    ]


def _has_only_calls(side: ComparedSide) -> bool:
    """Return whether a side is an operator's decision, which has no text, or a shadow of one."""
    return bool(side.run["mirrored_run_id"]) or not any(member["steps"] for member in side.members)


def _writes(side: ComparedSide) -> list[ComparableEntry]:
    made = [item for item in side.items if item.entry.effect == "write" or item.entry.counts]
    done = sorted((item for item in made if not item.entry.failed), key=lambda item: str(item.call))
    return [item.changed(effect="write") for item in _replies_and_calls(done, is_turn=False)]


def _prompt_at(side: ComparedSide, step: int) -> PromptView | None:
    steps = side.recorded.steps if side.recorded else ()
    return next((recorded.prompt_view for recorded in steps if recorded.number == step), None)


def _anonymous(item: ComparableEntry) -> ComparableEntry:
    return item.changed(run_id=None, step=None, turn=None)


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
    reviewer: str | None = None,
) -> list[Fact]:
    """Return a fact for each pair that records the verdict, with the note masked."""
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
            reviewer=reviewer,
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
