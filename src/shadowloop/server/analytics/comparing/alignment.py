"""What two runs said and did, aligned so that what corresponds is in one row."""

import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Literal

from shadowloop.rules.comparison.calls import Call, comparable, is_same_call
from shadowloop.server.config.root import AgentConfig

LONGEST_TEXT = 4000
_MAX_ARGUMENTS = 60
_DEEPEST = 8


@dataclass(frozen=True, kw_only=True)
class ArgumentLine:
    """A value at a path such as `items[0].id`. One that `is_ignored` is never compared."""

    path: str
    value: str
    differs: bool = False
    is_ignored: bool = False


@dataclass(frozen=True, kw_only=True)
class DialogueEntry:
    """A call's `text` is its result. It `counts` if it is among a comparison's missed or extra."""

    kind: Literal["system", "user", "reply", "call", "result", "error"]
    text: str | None = None
    tool: str | None = None
    arguments: Sequence[ArgumentLine] = ()
    effect: str | None = None
    failed: bool | None = None
    counts: bool = False
    run_id: str | None = None
    step: int | None = None
    turn: int | None = None


@dataclass(frozen=True)
class DialogueStep:
    """An entry, with the form in which its call is compared."""

    entry: DialogueEntry
    call: Call | None = None

    def changed(self, **fields: object) -> "DialogueStep":
        return DialogueStep(replace(self.entry, **fields), self.call)  # type: ignore[arg-type]


def cut(text: str | None, longest: int = LONGEST_TEXT) -> str | None:
    return text if text is None or len(text) <= longest else f"{text[:longest]} … [cut]"


def call_move(tool: str, arguments: str | None, agent: AgentConfig) -> DialogueStep:
    call = comparable(tool, arguments, agent)
    compared = dict(_leaves(json.loads(call.arguments)))
    whole = comparable(tool, arguments, agent.model_copy(update={"ignore_arguments": ()}))
    lines = [
        ArgumentLine(path=path, value=value, is_ignored=path not in compared)
        for path, value in _leaves(json.loads(whole.arguments))
    ]
    lines = [replace(each, value=compared.get(each.path, each.value)) for each in lines]
    return DialogueStep(DialogueEntry(kind="call", tool=tool, arguments=lines), call)


def marked(move: DialogueStep, other: DialogueStep | None) -> DialogueEntry:
    """With the arguments in which it differs from `other`, which stay where there are too many."""
    theirs = {each.path: each.value for each in other.entry.arguments} if other else None
    lines = [
        replace(
            each,
            value=cut(each.value) or "",
            differs=theirs is not None
            and not each.is_ignored
            and theirs.get(each.path) != each.value,
        )
        for each in move.entry.arguments
    ]
    if (left_out := len(lines) - _MAX_ARGUMENTS) > 0:
        lines = sorted(lines, key=lambda each: not each.differs)[:_MAX_ARGUMENTS]
        lines.append(ArgumentLine(path="…", value=f"{left_out:,} more", is_ignored=True))
    return replace(move.entry, arguments=lines)


def _leaves(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and (value or not path) and depth < _DEEPEST:
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key, depth + 1)
    elif isinstance(value, list) and value and depth < _DEEPEST:
        for index, inner in enumerate(value):
            yield from _leaves(inner, f"{path}[{index}]", depth + 1)
    else:
        yield path, json.dumps(value, ensure_ascii=False)


_MAX_EXACT = 1000  # moves; past it, those that repeat most do not anchor, which bounds the time
_Key = Callable[[DialogueStep], Hashable]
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
class AlignedRow:
    """`shared` is what both sides were given. Texts are never a `change`."""

    left: DialogueEntry | None = None
    right: DialogueEntry | None = None
    shared: DialogueEntry | None = None
    change: Change | None = None

    @property
    def counts(self) -> bool:
        return any(side is not None and side.counts for side in (self.left, self.right))


def align(
    left: Sequence[DialogueStep], right: Sequence[DialogueStep], agent: AgentConfig
) -> list[AlignedRow]:
    return [_row(ours, theirs, agent) for ours, theirs in _paired(left, right, _KEYS)]


def differences(
    left: Sequence[DialogueStep], right: Sequence[DialogueStep], agent: AgentConfig
) -> list[AlignedRow]:
    """The calls that count, however far apart they were made."""

    def counting(side: Sequence[DialogueStep]) -> list[DialogueStep]:
        calls = (move.changed(text=None) for move in side if move.entry.counts)
        return sorted(calls, key=lambda move: move.entry.tool or "")

    return align(counting(left), counting(right), agent)


def shared(moves: Sequence[DialogueStep]) -> list[AlignedRow]:
    return [AlignedRow(shared=marked(move, None)) for move in moves]


def _paired(
    left: Sequence[DialogueStep], right: Sequence[DialogueStep], keys: Sequence[_Key]
) -> Iterator[tuple[DialogueStep | None, DialogueStep | None]]:
    if not (left and right and keys):
        if len(left) == len(right) == 1:  # a call in place of a reply
            yield left[0], right[0]
        else:
            yield from ((move, None) for move in left)
            yield from ((None, move) for move in right)
        return
    ours, theirs = ([keys[0](move) for move in side] for side in (left, right))
    matcher = SequenceMatcher(None, ours, theirs, autojunk=len(right) > _MAX_EXACT)
    for tag, i, end_i, j, end_j in matcher.get_opcodes():
        if tag == "equal":
            yield from zip(left[i:end_i], right[j:end_j], strict=True)
        else:
            yield from _paired(left[i:end_i], right[j:end_j], keys[1:])


def _row(left: DialogueStep | None, right: DialogueStep | None, agent: AgentConfig) -> AlignedRow:
    ours, theirs = (move.call if move else None for move in (left, right))
    change: Change | None = "one_side" if ours or theirs else None
    if ours and theirs:
        change = "arguments" if ours.tool == theirs.tool else "tool"
        change = None if is_same_call(ours, theirs, agent) else change
    by_argument = change == "arguments"
    return AlignedRow(
        left=marked(left, right if by_argument else None) if left else None,
        right=marked(right, left if by_argument else None) if right else None,
        change=change,
    )
