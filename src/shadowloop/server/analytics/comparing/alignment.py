"""The alignment of what two runs said and did, so that corresponding entries share a row."""

import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Literal

from shadowloop.rules.comparison.calls import Call, comparable, is_same_call
from shadowloop.server.config.root import AgentConfig

MAX_TEXT_LENGTH = 4000
_MAX_ARGUMENTS = 60
_MAX_DEPTH = 8


# Past this many entries, the commonest ones are not used as anchors, which bounds the time.
_MAX_EXACT = 1000

Change = Literal["arguments", "tool", "one_side"]


@dataclass(frozen=True, kw_only=True)
class ArgumentLine:
    """One value of a call's arguments, at a path such as `items[0].id`.

    A value that `is_ignored` is never compared.
    """

    path: str
    value: str
    differs: bool = False
    is_ignored: bool = False


@dataclass(frozen=True, kw_only=True)
class DialogueEntry:
    """One message, call, result or error of a run. A call's `text` is its result."""

    kind: Literal["system", "user", "reply", "call", "result", "error"]
    text: str | None = None
    tool: str | None = None
    arguments: Sequence[ArgumentLine] = ()
    effect: str | None = None
    failed: bool | None = None
    counts: bool = False
    """Whether the call is among a comparison's missed or extra calls."""
    run_id: str | None = None
    step: int | None = None
    turn: int | None = None


@dataclass(frozen=True)
class ComparableEntry:
    """An entry, with its call in the normalised form that is compared."""

    entry: DialogueEntry
    call: Call | None = None

    def changed(self, **fields: object) -> "ComparableEntry":
        """Return a copy in which these fields of the entry are replaced."""
        return ComparableEntry(replace(self.entry, **fields), self.call)  # type: ignore[arg-type]


_Key = Callable[[ComparableEntry], Hashable]
# The keys to align on, in order. Equal calls are the first anchors. Between those come the
# differences that count in one tool, then other calls of one tool, and then entries of one kind.
_KEYS: Sequence[_Key] = (
    lambda item: item.call or object(),
    lambda item: item.entry.tool if item.entry.counts else object(),
    lambda item: item.entry.tool or object(),
    lambda item: item.entry.kind,
)


@dataclass(frozen=True, kw_only=True)
class AlignedRow:
    """One row of a comparison: an entry on either side, or one that both sides were given."""

    left: DialogueEntry | None = None
    right: DialogueEntry | None = None
    shared: DialogueEntry | None = None
    change: Change | None = None
    """How the calls in the row differ. A difference in text is never a change."""

    @property
    def counts(self) -> bool:
        return any(side is not None and side.counts for side in (self.left, self.right))


def align(
    left: Sequence[ComparableEntry], right: Sequence[ComparableEntry], agent: AgentConfig
) -> list[AlignedRow]:
    """Return the entries of two sides as rows, with corresponding entries in the same row."""
    return [
        _row(left_item, right_item, agent) for left_item, right_item in _paired(left, right, _KEYS)
    ]


def differences(
    left: Sequence[ComparableEntry], right: Sequence[ComparableEntry], agent: AgentConfig
) -> list[AlignedRow]:
    """Return only the calls that count, aligned however far apart they were made."""

    def counting(side: Sequence[ComparableEntry]) -> list[ComparableEntry]:
        calls = (item.changed(text=None) for item in side if item.entry.counts)
        return sorted(calls, key=lambda item: item.entry.tool or "")

    return align(counting(left), counting(right), agent)


def shared(items: Sequence[ComparableEntry]) -> list[AlignedRow]:
    """Return rows for entries that both sides were given."""
    return [AlignedRow(shared=with_differences_marked(item, None)) for item in items]


def truncate(text: str | None, max_length: int = MAX_TEXT_LENGTH) -> str | None:
    """Return the text, cut to `max_length` with a marker if it is longer."""
    return text if text is None or len(text) <= max_length else f"{text[:max_length]} … [cut]"


def call_entry(tool: str, arguments: str | None, agent: AgentConfig) -> ComparableEntry:
    """Return the entry of a tool call, with a line for each value in its arguments."""
    call = comparable(tool, arguments, agent)
    compared = dict(_leaves(json.loads(call.arguments)))
    unfiltered = comparable(tool, arguments, agent.model_copy(update={"ignore_arguments": ()}))
    lines = [
        ArgumentLine(path=path, value=value, is_ignored=path not in compared)
        for path, value in _leaves(json.loads(unfiltered.arguments))
    ]
    lines = [replace(line, value=compared.get(line.path, line.value)) for line in lines]
    return ComparableEntry(DialogueEntry(kind="call", tool=tool, arguments=lines), call)


def with_differences_marked(item: ComparableEntry, other: ComparableEntry | None) -> DialogueEntry:
    """Return the entry, with the arguments marked in which it differs from `other`.

    If there are too many arguments to show, those that differ are kept.
    """
    other_values = {line.path: line.value for line in other.entry.arguments} if other else None
    lines = [
        replace(
            line,
            value=truncate(line.value) or "",
            differs=other_values is not None
            and not line.is_ignored
            and other_values.get(line.path) != line.value,
        )
        for line in item.entry.arguments
    ]
    if (left_out := len(lines) - _MAX_ARGUMENTS) > 0:
        lines = sorted(lines, key=lambda line: not line.differs)[:_MAX_ARGUMENTS]
        lines.append(ArgumentLine(path="…", value=f"{left_out:,} more", is_ignored=True))
    return replace(item.entry, arguments=lines)


def _leaves(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield the path and the JSON text of each innermost value."""
    if isinstance(value, dict) and (value or not path) and depth < _MAX_DEPTH:
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key, depth + 1)
    elif isinstance(value, list) and value and depth < _MAX_DEPTH:
        for index, inner in enumerate(value):
            yield from _leaves(inner, f"{path}[{index}]", depth + 1)
    else:
        yield path, json.dumps(value, ensure_ascii=False)


def _paired(
    left: Sequence[ComparableEntry], right: Sequence[ComparableEntry], keys: Sequence[_Key]
) -> Iterator[tuple[ComparableEntry | None, ComparableEntry | None]]:
    """Yield pairs of entries, aligning on the first key and on the later keys between anchors."""
    if not (left and right and keys):
        if len(left) == len(right) == 1:  # For example, a call in place of a reply.
            yield left[0], right[0]
        else:
            yield from ((item, None) for item in left)
            yield from ((None, item) for item in right)
        return
    left_keys, right_keys = ([keys[0](item) for item in side] for side in (left, right))
    matcher = SequenceMatcher(None, left_keys, right_keys, autojunk=len(right) > _MAX_EXACT)
    for tag, i, end_i, j, end_j in matcher.get_opcodes():
        if tag == "equal":
            yield from zip(left[i:end_i], right[j:end_j], strict=True)
        else:
            yield from _paired(left[i:end_i], right[j:end_j], keys[1:])


def _row(
    left: ComparableEntry | None, right: ComparableEntry | None, agent: AgentConfig
) -> AlignedRow:
    left_call, right_call = (item.call if item else None for item in (left, right))
    change: Change | None = "one_side" if left_call or right_call else None
    if left_call and right_call:
        change = "arguments" if left_call.tool == right_call.tool else "tool"
        change = None if is_same_call(left_call, right_call, agent) else change
    mark_arguments = change == "arguments"
    return AlignedRow(
        left=with_differences_marked(left, right if mark_arguments else None) if left else None,
        right=with_differences_marked(right, left if mark_arguments else None) if right else None,
        change=change,
    )
