"""A conversation's differences, with nothing that says which side is which.

A shadow's tools do not run, so neither side shows the result of a write. Between two differences,
the reference's own words are left out of what both sides were given next.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shadowloop.analytics.comparing.alignment import Row, align, differences, shared
from shadowloop.analytics.comparing.entries import Move
from shadowloop.analytics.comparing.pairing import Basis, Pairing, Side, grouped
from shadowloop.analytics.comparing.words import history, instructions
from shadowloop.records.config import Agent
from shadowloop.records.messages import Message, Shown

_Aligner = Callable[[Sequence[Move], Sequence[Move], Agent], list[Row]]


@dataclass(frozen=True)
class Blind:
    """`context` is what both sides were given. Side A is on the left of `rows`."""

    context: Sequence[Row]
    rows: Sequence[Row]
    differences: Sequence[Row] = ()


def blind(pairings: Sequence[Pairing], *, reference_is_a: bool) -> Blind:
    """`pairings` are a conversation's runs that differ, in order, or else one pair of trials."""
    agent = pairings[0].agent

    def aligned(theirs: Sequence[Move], ours: Sequence[Move], how: _Aligner = align) -> list[Row]:
        sides = (theirs, ours) if reference_is_a else (ours, theirs)
        a, b = ([_unplaced(move) for move in side] for side in sides)
        return how(a, b, agent)

    if pairings[0].basis == "case":
        reference, candidate = pairings[0].reference, pairings[0].candidate
        opening = _shown(reference, 1) or _shown(candidate, 1)
        context = instructions(opening) if opening else []
        if not (_has_only_calls(reference) or _has_only_calls(candidate)):
            moves = reference.moves, candidate.moves
            return Blind(shared(context), aligned(*moves), aligned(*moves, differences))
        told = candidate if any(member["steps"] for member in candidate.members) else reference
        context += [_unplaced(move) for move in told.moves if move.entry.kind == "user"]
        return Blind(shared(context), aligned(_writes(reference), _writes(candidate)))

    context, rows, seen = [], list[Row](), 0
    for pairing in pairings:
        for shown, theirs, ours in _decisions(pairing):
            if shown and rows:
                rows += shared(list(history(_since(shown, seen, pairing.basis), agent)))
            elif shown:
                context = [*instructions(shown), *history(shown.messages, agent)]
            seen = shown.length if shown else seen
            rows += aligned(theirs, ours)
    return Blind(shared(context), rows)


def _decisions(pairing: Pairing) -> Iterator[tuple[Shown | None, list[Move], list[Move]]]:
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


def _since(shown: Shown, seen: int, basis: Basis) -> Sequence[Message]:
    """Return the messages after the first `seen` and the reference's answer to those."""
    if basis == "step" and shown.length > seen + 1:
        return shown.messages[seen + 1 :]
    return [message for message in shown.messages if message.opens_turn][-1:]


def _chosen(moves: Sequence[Move], *, is_turn: bool, is_cut: bool = False) -> list[Move]:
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


def _has_only_calls(side: Side) -> bool:
    """An operator's decision has no words, and a shadow beside one has no results."""
    return bool(side.run["mirrored_run_id"]) or not any(each["steps"] for each in side.members)


def _writes(side: Side) -> list[Move]:
    made = [move for move in side.moves if move.entry.effect == "write" or move.entry.counts]
    done = sorted((move for move in made if not move.entry.failed), key=lambda move: str(move.call))
    return [move.changed(effect="write") for move in _chosen(done, is_turn=False)]


def _shown(side: Side, step: int) -> Shown | None:
    steps = side.recorded.steps if side.recorded else ()
    return next((each.shown for each in steps if each.number == step), None)


def _unplaced(move: Move) -> Move:
    return move.changed(run_id=None, step=None, turn=None)
