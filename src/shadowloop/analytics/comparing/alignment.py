"""Two lists of moves to rows, so that what corresponds is side by side."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Literal

from shadowloop.analytics.comparing.entries import Entry, Move, marked
from shadowloop.records.config import Agent
from shadowloop.rules.comparison import is_same_call

_MOST_EXACT = 1000  # moves; past it, those that repeat most do not anchor, which bounds the time
_Key = Callable[[Move], Hashable]
# Equal calls anchor first. Between those come the differences that count in one tool, then other
# calls of one tool, and then whatever is of one kind.
_KEYS: Sequence[_Key] = (
    lambda move: move.call or object(),
    lambda move: move.entry.tool if move.entry.counts else object(),
    lambda move: move.entry.tool or object(),
    lambda move: move.entry.kind,
)

Change = Literal["arguments", "tool", "one_side"]


@dataclass(frozen=True, kw_only=True)
class Row:
    """`shared` is what both sides were given. Texts are never a `change`."""

    left: Entry | None = None
    right: Entry | None = None
    shared: Entry | None = None
    change: Change | None = None

    @property
    def counts(self) -> bool:
        return any(side is not None and side.counts for side in (self.left, self.right))


def align(left: Sequence[Move], right: Sequence[Move], agent: Agent) -> list[Row]:
    return [_row(ours, theirs, agent) for ours, theirs in _paired(left, right, _KEYS)]


def differences(left: Sequence[Move], right: Sequence[Move], agent: Agent) -> list[Row]:
    """The calls that count, however far apart they were made."""

    def counting(side: Sequence[Move]) -> list[Move]:
        calls = (move.changed(text=None) for move in side if move.entry.counts)
        return sorted(calls, key=lambda move: move.entry.tool or "")

    return align(counting(left), counting(right), agent)


def shared(moves: Sequence[Move]) -> list[Row]:
    return [Row(shared=marked(move, None)) for move in moves]


def _paired(
    left: Sequence[Move], right: Sequence[Move], keys: Sequence[_Key]
) -> Iterator[tuple[Move | None, Move | None]]:
    if not (left and right and keys):
        if len(left) == len(right) == 1:  # a call in place of a reply
            yield left[0], right[0]
        else:
            yield from ((move, None) for move in left)
            yield from ((None, move) for move in right)
        return
    ours, theirs = ([keys[0](move) for move in side] for side in (left, right))
    matcher = SequenceMatcher(None, ours, theirs, autojunk=len(right) > _MOST_EXACT)
    for tag, i, end_i, j, end_j in matcher.get_opcodes():
        if tag == "equal":
            yield from zip(left[i:end_i], right[j:end_j], strict=True)
        else:
            yield from _paired(left[i:end_i], right[j:end_j], keys[1:])


def _row(left: Move | None, right: Move | None, agent: Agent) -> Row:
    ours, theirs = (move.call if move else None for move in (left, right))
    change: Change | None = "one_side" if ours or theirs else None
    if ours and theirs:
        change = "arguments" if ours.tool == theirs.tool else "tool"
        change = None if is_same_call(ours, theirs, agent) else change
    by_argument = change == "arguments"
    return Row(
        left=marked(left, right if by_argument else None) if left else None,
        right=marked(right, left if by_argument else None) if right else None,
        change=change,
    )
