"""A pair with nothing that says which side is which.

A shadow's tools do not run, so neither side shows a result that a shadow could lack. Nor does it
show what came after the difference, since only the reference has a future.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shadowloop.analytics.comparing.alignment import Row, align, differences, shared
from shadowloop.analytics.comparing.entries import Move
from shadowloop.analytics.comparing.pairing import Pairing, Side, grouped
from shadowloop.analytics.comparing.words import history, instructions
from shadowloop.records.config import Agent
from shadowloop.records.messages import Shown

_Aligner = Callable[[Sequence[Move], Sequence[Move], Agent], list[Row]]


@dataclass(frozen=True)
class Blind:
    """`context` is what both sides were given. Side A is on the left of `rows`."""

    context: Sequence[Row]
    rows: Sequence[Row]
    differences: Sequence[Row] = ()


def blind(pairing: Pairing, step: int | None, *, reference_is_a: bool) -> Blind:
    def aligned(theirs: Sequence[Move], ours: Sequence[Move], how: _Aligner = align) -> list[Row]:
        sides = (theirs, ours) if reference_is_a else (ours, theirs)
        a, b = ([_unplaced(move) for move in side] for side in sides)
        return how(a, b, pairing.agent)

    reference, candidate = pairing.reference, pairing.candidate
    if pairing.basis == "case":
        opening = _shown(reference, 1) or _shown(candidate, 1)
        context = instructions(opening) if opening else []
        if not (_has_only_calls(reference) or _has_only_calls(candidate)):
            moves = reference.moves, candidate.moves
            return Blind(shared(context), aligned(*moves), aligned(*moves, differences))
        told = candidate if any(member["steps"] for member in candidate.members) else reference
        context += [_unplaced(move) for move in told.moves if move.entry.kind == "user"]
        return Blind(shared(context), aligned(_writes(reference), _writes(candidate)))

    theirs, ours = (grouped(side.moves, pairing.basis) for side in (reference, candidate))
    keys = [step] if pairing.basis == "step" else _differing_turns(pairing)
    rows: list[Row] = []
    for key in keys:
        if rows:
            rows += shared([_unplaced(move) for move in theirs[key] if move.entry.kind == "user"])
        is_turn = pairing.basis == "turn"
        rows += aligned(_chosen(theirs[key], is_turn=is_turn), _chosen(ours[key], is_turn=is_turn))
    steps = (move.entry.step for key in keys for move in theirs[key] if move.entry.step)
    shown = _shown(reference, step or next(steps, 1))
    context = [*instructions(shown), *history(shown.messages, pairing.agent)] if shown else []
    return Blind(shared(context), rows)


def _differing_turns(pairing: Pairing) -> list[int | None]:
    """Where no write differs, the replies or the reads do, and those may be in any turn."""
    moves = (*pairing.reference.moves, *pairing.candidate.moves)
    turns = {move.entry.turn for move in moves if move.entry.counts}
    turns = turns or {move.entry.turn for move in pairing.candidate.moves}
    return sorted(turns, key=lambda turn: turn or 0)


def _chosen(moves: Sequence[Move], *, is_turn: bool) -> list[Move]:
    """A shadow's turn may end at a write of its own, so both sides' do. Its reads have results."""
    differing = [place for place, move in enumerate(moves) if move.entry.counts]
    kept = moves[: differing[-1] + 1] if differing and is_turn else moves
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
